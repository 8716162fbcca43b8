"""The inputs of a figure: settings, plugins, and optionally the model of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from robustkit.builders.config import build_config
from robustkit.builders.models import load
from robustkit.builders.standalone import Adversary
from robustkit.config import layers
from robustkit.config.runs import Run
from robustkit.config.schema import Config, TrainConfig
from robustkit.data.files import create_file_store
from robustkit.data.stores import ResizeCrop, convert_to_float
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.registry import PluginManager
from robustkit.models.classifier import Classifier
from robustkit.runtime.files import PathLike

_MAX_IMAGE_SIZE = 512

PluginReferences = Plugin | PathLike | Sequence[Plugin | PathLike]
"""Plugin names, `.py` files or instances. A string may hold several, separated by commas."""


def normalize_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Convert one path or several to a list of `Path`, with `~` expanded."""
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


@dataclass(frozen=True)
class FigureContext:
    """The resolved settings, the plugins and the optional model that a figure or an analysis uses."""

    config: Config
    plugins: PluginManager
    model: Classifier | None

    @classmethod
    def open(
        cls, run: Path | None, settings: Mapping[str, Any], default_plugins: Sequence[str] = ()
    ) -> "FigureContext":
        """Resolve the settings, create the plugins, and load the model of `run`.

        Args:
            run: A run directory, which supplies the model and the defaults of `plugins`, `eps` and `norm`.
            settings: Settings and plugin options, which override those of `run`. None values are ignored.
            default_plugins: The plugins to use without `run`, unless `settings` selects others.

        Returns:
            The context. Its `model` is None without `run`.
        """
        defaults: layers.Settings = {"plugins": default_plugins}
        overrides, model = layers.expand_dotted_keys(settings), None
        if run:
            train_settings = Run.open(run).read_config()
            model = load(run)
            defaults = {
                key: train_settings[key]
                for key in train_settings
                if key in ("eps", "norm") or key not in TrainConfig.model_fields
            }
            defaults["plugins"] = [*dict.fromkeys([*train_settings["plugins"], *model.spec.plugins])]
        config = build_config(Config, defaults, overrides)
        return cls(config, PluginManager.from_names(config.plugins, config.options), model)

    def create_adversary(self, attack: str) -> Adversary:
        """Create an adversary that runs `attack` on `model`, which requires a run."""
        assert self.model is not None
        assert self.config.eps is not None
        return Adversary(self.model, attack, eps=self.config.eps, norm=self.config.norm, seed=self.config.seed)

    def read_image(self, path: Path) -> Tensor:
        """Read a CHW image in [0, 1]: at the model's input size, else `config.size`, else at most 512 pixels."""
        store, size = create_file_store([path]), self.config.size
        channel_count, height, width = store.get_shape(0)
        scale = min(_MAX_IMAGE_SIZE / max(height, width), 1)
        shape = (size, size) if size else (max(round(height * scale), 1), max(round(width * scale), 1))
        return convert_to_float(
            store.read_images([0], self.model.spec.resize_crop if self.model else ResizeCrop((channel_count, *shape)))
        )[0]
