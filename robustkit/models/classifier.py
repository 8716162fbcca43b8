"""The classifier: a backbone with its normalisation and plugin modules, for images in [0, 1]."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.data.decoding import ResizeCrop, Shape
from robustkit.models.binary_logits import SingleOutput, compute_binary_logits
from robustkit.models.modes import get_model_device
from robustkit.models.outputs import select_logits
from robustkit.models.stages import STAGE_VERSION, Stage

_OPTIONAL_KEYS = ("interpolation", "crop_mode", "always_crop", "fingerprint", "single_output")
"""The fields of `ModelSpec` that are stored only if they differ from their defaults."""


@dataclass
class ModelSpec:
    """The description from which a classifier is rebuilt, excluding its weights. A run stores it in `run.json`."""

    architecture: str
    classes: tuple[str, ...]
    image_shape: Shape
    crop: float = 1.0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    plugins: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The options of each plugin that has modules in the model, in the order they were attached."""
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    always_crop: bool = False
    fingerprint: str = ""
    """A hash of the code and other state that affects the outputs and is not in the state dict."""
    stage_version: int = STAGE_VERSION
    """The version of the rules that placed the plugins' modules. See `Stages.version`."""
    single_output: SingleOutput = ""
    """If the backbone has one output for its two classes: `logit`, `sigmoid` or `probability`."""

    @property
    def backbone_output_count(self) -> int:
        return 1 if self.single_output else len(self.classes)

    @property
    def resize_crop(self) -> ResizeCrop:
        border_color = self.mean if self.crop_mode == "border" else ()
        return ResizeCrop(
            self.image_shape, self.crop, self.interpolation, self.crop_mode, self.always_crop, border_color
        )

    def to_json(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in asdict(self).items()
            if key not in _OPTIONAL_KEYS or value != getattr(ModelSpec, key)
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ModelSpec":
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in data.items()
        }
        fields.setdefault("stage_version", 1 if data.get("plugins") else STAGE_VERSION)
        return cls(**fields)


class Normalize(nn.Module):
    """Per-channel normalisation, with `mean` and `std` in the state dict."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class StageHook(nn.Module):
    """Applies a plugin's module to the output of a stage. As a forward hook, it keeps the backbone's weight keys."""

    def __init__(self, stage: Stage, module: nn.Module) -> None:
        super().__init__()
        self.stage, self.module = stage, module

    def forward(self, features: Tensor) -> Tensor:
        return self.stage.apply_module(self.module, features)

    def transform_output(self, _module: nn.Module, _inputs: object, output: Any) -> Any:
        # A deep copy rebinds a bound method to the copied module, whereas a closure would keep the original.
        return self(output) if isinstance(output, Tensor) else type(output)([self(output[0]), *output[1:]])


def find_external_hooks(backbone: nn.Module) -> list[tuple[nn.Module, int]]:
    """List the (module, hook id) of each `StageHook` that a `Classifier` outside `backbone` registered in it."""
    modules = set(backbone.modules())
    return [
        (module, hook_id)
        for module in modules
        for hook_id, hook in module._forward_hooks.items()
        if isinstance(owner := getattr(hook, "__self__", None), StageHook) and owner not in modules
    ]


def remove_external_hooks(backbone: nn.Module) -> nn.Module:
    """Detach the plugin modules of an earlier `Classifier` from `backbone` in place, and return `backbone`."""
    for module, hook_id in find_external_hooks(backbone):
        del module._forward_hooks[hook_id]
    return backbone


class Classifier(nn.Module):
    """Maps NCHW images in [0, 1] to logits: input transforms, normalisation, then the backbone and its stage modules.

    Args:
        backbone: The network that maps normalised images to logits.
        spec: The classes, image shape and normalisation of the model.
    """

    def __init__(self, backbone: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.run: Path | None = None
        """The directory of the run that trained the model, which stores the ids of its held-out images."""
        self.notes: list[str] = []
        """What was decided in building it, one sentence each. Commands print them at the start."""
        self.file_metadata: Mapping[str, str] = {}
        """The metadata of the weights file or the exported model from which it was built."""
        self.front = nn.ModuleDict()
        self.normalize = Normalize(spec.mean, spec.std) if spec.mean else nn.Identity()
        self.backbone = backbone
        self.features = nn.ModuleDict()
        self._input_stage_hooks: list[StageHook] = []

    @property
    def fingerprint(self) -> str:
        """A hash of the code and other state that affects the outputs and is not in the state dict."""
        return self.spec.fingerprint

    @fingerprint.setter
    def fingerprint(self, value: str) -> None:
        self.spec.fingerprint = value

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.normalize(self.transform_images(images))
        if self.spec.single_output and not isinstance(self.backbone, Classifier):
            return compute_binary_logits(self.backbone, inputs, self.spec.single_output)
        logits = select_logits(self.backbone(inputs), len(self.spec.classes), training=self.training)
        # A backbone that ends in squeeze() drops the batch dimension of a single image.
        return logits[None] if logits.ndim == 1 and len(images) == 1 else logits

    def transform_images(self, images: Tensor) -> Tensor:
        """Apply the plugins' input transforms, then their modules at stage 0.

        Args:
            images: NCHW images in [0, 1].

        Returns:
            The transformed images, before normalisation.
        """
        for transform in (*self.front.values(), *self._input_stage_hooks):
            images = transform(images)
        return images

    def get_plugin_modules(self, plugin: str) -> list[nn.Module]:
        """Get the modules that a plugin's `feature_hook` inserted.

        Args:
            plugin: The name of the plugin.

        Returns:
            The modules in the order that the hook returned them, or an empty list.
        """
        hooks = self.features[plugin].children() if plugin in self.features else ()
        return [hook.module for hook in hooks if isinstance(hook, StageHook)]

    def add_plugin_modules(
        self, name: str, options: dict[str, Any], transform: nn.Module | None, stage_modules: Mapping[Stage, nn.Module]
    ) -> None:
        """Insert a plugin's modules, on this model's device and in its training mode.

        Args:
            name: The name of the plugin.
            options: The plugin's options, which `spec` records if any module is inserted.
            transform: The input transform, which runs after those already inserted.
            stage_modules: The module to apply to the output of each stage.
        """
        device = get_model_device(self)
        if transform is not None:
            self.front[name] = transform.to(device).train(self.training)
        if stage_modules:
            hooks = [StageHook(stage, module) for stage, module in stage_modules.items()]
            self.features[name] = nn.ModuleList(hooks).to(device).train(self.training)
            for hook in hooks:
                self._register_stage_hook(hook)
        if transform is not None or stage_modules:
            self.spec.plugins[name] = options

    def _register_stage_hook(self, hook: StageHook) -> None:
        if hook.stage.name:
            self.backbone.get_submodule(hook.stage.name).register_forward_hook(hook.transform_output)
        else:
            self._input_stage_hooks.append(hook)
