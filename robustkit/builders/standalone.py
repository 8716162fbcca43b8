"""Attacks and plugin modules for use in a custom training loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustkit.attacks.runner import generate_examples
from robustkit.attacks.target import AttackLoss, Target
from robustkit.attacks.threat import Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.builders.backbones import adapt_backbone, count_logits, probe_single_output, run_on_blank_images
from robustkit.builders.config import build_config, resolve_plugin_reference
from robustkit.builders.plugin_modules import attach_plugins
from robustkit.config import layers
from robustkit.config.schema import IN_MEMORY, Config, Norm
from robustkit.config.shipped import DEFAULT_ATTACK
from robustkit.data.stores import Shape, convert_to_float, validate_images, validate_labels
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.registry import PluginManager
from robustkit.models.buffers import preserve_buffers
from robustkit.models.classifier import Classifier, ModelSpec
from robustkit.models.modes import enable_autograd, run_in_eval_mode
from robustkit.models.outputs import has_single_output, select_logits
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds


class Adversary:
    """Generates adversarial examples against the current weights of a model.

    A call leaves the model's modes, buffers and gradients, and the global random state, unchanged.

    Args:
        model: A module that takes images in [0, 1] and returns logits, alone or in a dict or a tuple. A single logit
            z, or its sigmoid, predicts class 1 where z > 0. Weights that are not float32 are attacked through a float32
            copy, which each call updates.
        attack: An attack's name, `.py` file or instance.
        eps: The perturbation budget, as a number or a fraction such as `"8/255"`.
        norm: The norm of the budget.
        precision: The floating-point format inside the model: `auto`, `bf16` or `fp32`.
        seed: The seed from which the random draws of each call are derived.
        **options: The attack's options.

    Raises:
        UserError: An argument is invalid.
    """

    def __init__(
        self,
        model: nn.Module,
        attack: str | Plugin = DEFAULT_ATTACK,
        *,
        eps: float | str,
        norm: Norm = "linf",
        precision: str = "auto",
        seed: int = 0,
        **options: Any,
    ) -> None:
        config = Config.parse({"eps": eps, "norm": norm, "precision": precision})
        name, plugin_tables = resolve_plugin_reference(attack)
        assert config.eps is not None
        self.threat = Threat(config.norm, config.eps)
        self._runner = build_attack_runner(name, plugin_tables.get(name, {}) | options, config.norm)
        self._model, self._precision, self._seed, self._call_count = model, config.precision, seed, 0
        self._target: Target | None = None
        self._backbone = model
        self._adapt_loss: Callable[[AttackLoss], AttackLoss] = lambda loss: loss

    def __call__(
        self, images: Tensor, labels: Tensor, loss: AttackLoss | None = None, start: Tensor | None = None
    ) -> Tensor:
        """Generate one adversarial example per image.

        Args:
            images: A batch of NCHW images in [0, 1].
            labels: The class index of each image.
            loss: The per-image objective to maximise, called as `loss(candidates, logits)`.
            start: The images from which the attack starts, if it accepts a starting point.

        Returns:
            The examples, within the budget and in [0, 1]. They are float32, or have the dtype of `images` if the
            model is not float32.

        Raises:
            UserError: `images` or `labels` is invalid, the attack does not accept `loss`, or it needs a gradient that
                the model does not have.
        """
        if loss and not self._runner.accepts_loss:
            raise UserError(f"The attack '{self._runner.name}' does not accept a custom loss.")
        self._call_count += 1
        with enable_autograd(), Seeds(self._seed, images.device).seed_global_rng(self._call_count):
            float_images = convert_to_float(validate_images(images)).clone()
            labels = validate_labels(labels, len(images)).clone()
            if self._target is None or self._target.device_config.device != images.device:
                self._target = self._create_target(float_images, max(int(labels.max()) + 1, 2))
            elif self._backbone is not self._model:
                self._backbone.load_state_dict(self._model.state_dict())
            loss = loss and self._adapt_loss(loss)
            self._target.batch_size = len(images)
            with preserve_buffers(self._backbone), self._target.freeze_model() as target:
                examples = generate_examples(self._runner, target, float_images, labels, self.threat, loss, start)
        if self._backbone is not self._model and images.is_floating_point():
            return _round_toward_images(examples, images.detach())
        return examples

    def _create_target(self, images: Tensor, class_count: int) -> Target:
        shape = (images.shape[1], images.shape[2], images.shape[3])
        model = self._backbone = adapt_backbone(self._model, shape, [])
        output = run_in_eval_mode(model, images[[0, -1]])
        if not isinstance(output, Tensor) or has_single_output(output, class_count):
            model = _wrap_backbone(model, shape, output, class_count)
            if single_output := model.spec.single_output:
                output_shape = select_logits(output, 1).shape[1:]
                self._adapt_loss = partial(_adapt_binary_loss, output_shape, single_output == "sigmoid")
        device_config = DeviceConfig(
            images.device, DeviceConfig.from_settings(str(images.device), self._precision).bf16
        )
        return Target(model, images[:8], device_config, requires_gradient=True, allow_batch_dependence=True)


def _wrap_backbone(backbone: nn.Module, shape: Shape, output: object, class_count: int | None) -> Classifier:
    """Wrap `backbone`, whose `output` for two images determines how its logits are read."""
    spec = ModelSpec(IN_MEMORY, tuple(map(str, range(count_logits(output, class_count)))), shape)
    if has_single_output(output, class_count):
        spec.single_output = probe_single_output(backbone, shape, is_trained=False)
    classifier = Classifier(backbone, spec)
    classifier.training = getattr(backbone, "training", False)
    return classifier


def _adapt_binary_loss(output_shape: torch.Size, ends_in_sigmoid: bool, loss: AttackLoss) -> AttackLoss:
    """Return a loss of the two logits (0, z) that passes the model's single output to `loss`."""

    def compute_loss(images: Tensor, logits: Tensor) -> Tensor:
        output = logits[:, 1].reshape(-1, *output_shape)
        return loss(images, output.sigmoid() if ends_in_sigmoid else output).reshape(-1)

    return compute_loss


def _round_toward_images(examples: Tensor, images: Tensor) -> Tensor:
    """Convert `examples` to the dtype of `images` without enlarging the perturbation of any pixel."""
    rounded = examples.to(images.dtype)
    is_enlarged = (rounded.float() - images.float()).abs() > (examples - images.float()).abs()
    return torch.where(is_enlarged, rounded.nextafter(images), rounded)


def with_plugins(
    model: nn.Module, plugins: str | Sequence[str | Plugin], image_shape: Shape, *, seed: int = 0, **options: Any
) -> Classifier:
    """Wrap `model` with the input transforms and feature hooks of `plugins`.

    Args:
        model: The backbone. Feature hooks are registered on this module itself.
        plugins: Plugin names, `.py` files or plugin instances.
        image_shape: `(channels, height, width)`.
        seed: The seed that initialises the plugins' parameters.
        **options: The options of each plugin, as `PLUGIN={"OPTION": value}`.

    Returns:
        The wrapper, which holds the new parameters. Train and save it instead of `model`.

    Raises:
        UserError: A plugin is unknown, has invalid options or supplies no module.
    """
    config = build_config(Config, {}, layers.expand_dotted_keys({"plugins": plugins, **options}))
    classifier = _wrap_backbone(model, image_shape, run_on_blank_images(model, image_shape), None)
    attach_plugins(classifier, PluginManager.from_names(config.plugins, config.options), Seeds(seed))
    if unattached_names := set(config.plugins) - classifier.spec.plugins.keys():
        raise UserError(f"The plugin '{min(unattached_names)}' supplies no input transform or feature hook.")
    return classifier
