"""The conformance checks of training plugins and attacks."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, cast
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.testing import assert_close

from robustkit.attacks.target import Target
from robustkit.attacks.threat import Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.builders.config import build_config, resolve_plugin_reference
from robustkit.builders.model_definitions import create_backbone
from robustkit.builders.models import load
from robustkit.config import layers
from robustkit.config.runs import Run
from robustkit.config.schema import Norm, TrainConfig
from robustkit.config.shipped import DEFAULT_MODEL, ONE_STEP_ATTACK
from robustkit.data.stores import Shape
from robustkit.hooks import registry
from robustkit.hooks.contexts import Update
from robustkit.hooks.plugin import Attack, Plugin
from robustkit.hooks.specs import hookimpl
from robustkit.models.graphs.cache import GRAPHS_ENVIRONMENT_VARIABLE, CaptureWarning
from robustkit.models.weights import hash_weights
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds
from robustkit.testing.fake_device import FAKE_DEVICE, FakeDeviceMode
from robustkit.testing.fixtures import create_phase, toy_images
from robustkit.testing.simulated_graphs import simulate_graphs
from robustkit.training.api import Trained, train
from robustkit.training.learned_modules import holds_modules

SHORT_RUN_SETTINGS: dict[str, Any] = {
    "epochs": 1,
    "batch_size": 7,
    "test_images": 0,
    "validation_attack": ONE_STEP_ATTACK,
    "device": "cpu",
    "precision": "fp32",
    "quiet": True,
}
_DEFAULT_SHAPE, _OTHER_SHAPES = (3, 16, 16), ((1, 16, 16), (3, 13, 18))
_EPS_BY_NORM = {"linf": 0.05, "l2": 0.5, "l1": 5.0}
_CPU = DeviceConfig(torch.device("cpu"))


class Interruption(Plugin):
    """Raises `InterruptedError` once, in the middle of an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.pending_indices = [4]  # A list, so that the copies that each run makes share it.

    @hookimpl
    @contextmanager
    def around_update(self, update: Update) -> Iterator[None]:
        if update.index in self.pending_indices:
            self.pending_indices.clear()
            raise InterruptedError
        yield


@dataclass
class PluginUnderTest:
    """Runs one plugin in short trainings or attacks."""

    reference: Any
    """The plugin's name, file or object."""
    name: str
    options: dict[str, Any]
    instance: Plugin
    settings: Mapping[str, Any]
    """The caller's settings, which every training receives."""
    temporary_directory: Path

    @classmethod
    def from_reference(
        cls, reference: PathLike | Plugin, settings: Mapping[str, Any], temporary_directory: Path
    ) -> "PluginUnderTest":
        """Resolve the plugin `reference`, and validate its hooks and `settings`."""
        name = resolve_plugin_reference(reference)[0]
        config = build_config(TrainConfig, {}, layers.expand_dotted_keys({"plugins": [reference], **settings}))
        instance = registry.PluginManager.from_names([name], config.options)[name]
        return cls(reference, name, config.options.get(name, {}), instance, settings, temporary_directory)

    def create_output_directory(self) -> str:
        return mkdtemp(dir=self.temporary_directory)

    def copy_reference(self) -> Any:
        """Return the reference for one run. An object with modules is copied, because they are trained in place."""
        is_modified = isinstance(self.reference, Plugin) and holds_modules(self.reference)
        return copy.deepcopy(self.reference) if is_modified else self.reference

    def train_model(
        self, shape: Shape = _DEFAULT_SHAPE, extra_plugin: Plugin | None = None, **overrides: Any
    ) -> Trained:
        plugins = [self.copy_reference(), *filter(None, [extra_plugin])]
        defaults = SHORT_RUN_SETTINGS | ({} if isinstance(self.instance, Attack) else {"attack.steps": 1})
        overrides = {**defaults, "out": self.create_output_directory(), **overrides}
        return train(data=toy_images(30, shape), plugins=plugins, **overrides, **self.settings)

    def load_model(self, run: Trained, **arguments: Any) -> nn.Module:
        return load(run, plugins=[self.reference], trust_code=True, **arguments)

    def run_attack(
        self, shape: Shape = _DEFAULT_SHAPE, norm: Norm | None = None, device_config: DeviceConfig = _CPU
    ) -> tuple[Tensor, Tensor]:
        """Attack an untrained model, and return the images and their examples without projecting them."""
        assert isinstance(self.instance, Attack)
        norm, device = norm or cast(Norm, self.instance.norms[0]), device_config.device
        threat = Threat(norm, _EPS_BY_NORM[norm])
        with Seeds(0, device).seed_global_rng():
            model = create_backbone(DEFAULT_MODEL, shape, 3).to(device)
            images = toy_images(3, shape)[0].to(device)
            initial_hash = hash_weights(model)
            with Target(model, images, device_config).freeze_model() as target:
                labels = target.compute_fp32_logits(images).argmax(1)
                examples = build_attack_runner(self.name, self.options, norm)(target, images, labels, threat)
        assert hash_weights(model) == initial_hash, "The attack modified the model's state dict."
        assert examples.dtype == torch.float32, f"The examples must be float32; got {examples.dtype}."
        assert examples.device == images.device, f"The examples must be on {images.device}; got {examples.device}."
        assert ((examples >= 0) & (examples <= 1)).all(), "The examples have values outside [0, 1]."
        return images, examples

    def compute_output(self, shape: Shape = _DEFAULT_SHAPE, device_config: DeviceConfig = _CPU) -> Tensor:
        """Run the plugin, and return an attack's examples or the logits of the trained model."""
        if isinstance(self.instance, Attack):
            return self.run_attack(shape, device_config=device_config)[1]
        precision = "bf16" if device_config.bf16 else "fp32"
        training_result = self.train_model(shape, device=str(device_config.device), precision=precision)
        with device_config.autocast():
            logits = compute_logits(training_result.model, shape, device_config.device)
        assert logits.isfinite().all(), "The trained model returns non-finite logits."
        return logits


def compute_logits(model: nn.Module, shape: Shape = _DEFAULT_SHAPE, device: torch.device | None = None) -> Tensor:
    """Return the output of `model` for four fixed images of `shape` on `device`, under a fixed seed."""
    with Seeds(0, device).seed_global_rng(), torch.no_grad():
        return model(toy_images(4, shape)[0].to(device or "cpu"))  # type: ignore[no-any-return]


def check_shapes(plugin: PluginUnderTest) -> None:
    """Require the plugin to run on greyscale and on non-square images."""
    for shape in _OTHER_SHAPES:
        plugin.compute_output(shape)


def check_devices(plugin: PluginUnderTest) -> None:
    """Require the plugin to keep tensors on the model's device: an accelerator, or else a simulated one."""
    device = DeviceConfig.from_settings().device
    with FakeDeviceMode() if device.type == "cpu" else nullcontext():
        plugin.compute_output(device_config=DeviceConfig(FAKE_DEVICE if device.type == "cpu" else device))


def check_precision(plugin: PluginUnderTest) -> None:
    """Require the plugin to run with the model in bf16."""
    plugin.compute_output(device_config=DeviceConfig(torch.device("cpu"), bf16=True))


def check_seeding(plugin: PluginUnderTest) -> None:
    """Require the plugin to repeat the result under the same seed, and preserve the global random state."""
    initial_state = torch.get_rng_state()
    assert_close(plugin.compute_output(), plugin.compute_output(), rtol=0, atol=0)
    assert torch.equal(initial_state, torch.get_rng_state()), "The plugin drew random numbers outside its hooks."


def check_save_and_load(plugin: PluginUnderTest) -> None:
    """Require the plugin to reproduce the trained model's logits after loading the run."""
    training_result = plugin.train_model()
    assert_close(compute_logits(plugin.load_model(training_result)), compute_logits(training_result.model))


def check_resume(plugin: PluginUnderTest) -> None:
    """Require the plugin to reach the same weights if the run is interrupted within an epoch and resumed."""
    overrides: dict[str, Any] = {
        "epochs": 2,
        "extra_plugin": Interruption(),
        "checkpoint_seconds": 0,
        "out": plugin.create_output_directory(),
    }
    try:
        plugin.train_model(**overrides)
    except InterruptedError:
        resumed_result = plugin.train_model(resume=True, trust_code=True, **overrides)
    runs = resumed_result, plugin.train_model(epochs=2)
    hashes = {hash_weights(plugin.load_model(run, checkpoint="last")) for run in runs}
    assert len(hashes) == 1, "The weights differ. `state_dict` must return all state that changes during training."


def check_learning(plugin: PluginUnderTest) -> None:
    """Require the plugin to train every module of the plugin that has trainable parameters."""
    settings = {key: value for key, value in SHORT_RUN_SETTINGS.items() if key != "quiet"}
    settings |= {"attack.steps": 1, "weight_decay": 0, **plugin.settings}
    phase = create_phase(toy_images(30), plugins=[plugin.copy_reference()], **settings)
    modules = {**dict(phase.model.front.items()), **dict(phase.model.features.items())}
    modules |= phase.learned_modules.items()
    initial_values = {
        name: [(parameter, parameter.detach().clone()) for parameter in module.parameters() if parameter.requires_grad]
        for name, module in modules.items()
    }
    if any(initial_values.values()):
        list(phase.train_epoch(0))
    constant_names = [name for name, pairs in initial_values.items() if pairs and all(starmap(torch.equal, pairs))]
    assert not constant_names, (
        f"The parameters of {', '.join(constant_names)} never change. Pass a gradient to them from a loss, or freeze "
        "them with `requires_grad_(False)`."
    )


def check_capture(plugin: PluginUnderTest) -> None:
    """Require the plugin to reach the weights of eager training with replayed graphs, as `capturable` declares."""
    device = DeviceConfig.from_settings().device
    device = device if device.type == "cuda" else torch.device("cpu")
    with warnings.catch_warnings(action="error", category=CaptureWarning), simulate_graphs(), ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        torch.backends.cudnn.deterministic = True
        runs = []
        for switch_value in ("1", "0"):
            with patch.dict(os.environ, {GRAPHS_ENVIRONMENT_VARIABLE: switch_value}):
                runs.append(plugin.train_model(device=str(device), eps_warmup=1))
    assert_close(*(load_file(Run(run.run).get_weights_path("last")) for run in runs), atol=1e-4, rtol=1e-3)


def check_budget(plugin: PluginUnderTest) -> None:
    """Require the plugin to stay within ε in every norm of `norms`, unless `own_norm` is set."""
    assert isinstance(plugin.instance, Attack)
    for norm in cast(tuple[Norm, ...], plugin.instance.norms) if plugin.instance.is_bounded else ():
        images, examples = plugin.run_attack(norm=norm)
        max_norm, eps = Threat(norm, 0).compute_norm(examples - images).max(), _EPS_BY_NORM[norm]
        assert max_norm <= eps * (1 + 1e-4), f"A perturbation has {norm} norm {max_norm:.4g}, which exceeds eps={eps}."


def select_checks(plugin: Plugin) -> list[Callable[[PluginUnderTest], None]]:
    """Return the checks that apply to `plugin`."""
    return [
        check_shapes,
        check_devices,
        check_precision,
        check_seeding,
        *([check_budget] if isinstance(plugin, Attack) else [check_save_and_load, check_resume, check_learning]),
        *([check_capture] if plugin.capturable else []),
    ]
