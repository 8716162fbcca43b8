"""`Target`, the model wrapper that attacks receive."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from robustkit.attacks import batchnorm_folding
from robustkit.attacks.batch_dependence import check_batch_independence
from robustkit.attacks.counters import AttackDiagnostics, PassCounts
from robustkit.attacks.finite_gradients import repair_singular_nodes, zero_nonfinite_gradient
from robustkit.attacks.gradient_repair import (
    BpdaMode,
    attach_surrogate_gradient,
    bypass_modules,
    inline_reentrant_checkpoints,
    track_declared_surrogates,
)
from robustkit.attacks.inner_network import InnerNetwork, fit_inner_networks
from robustkit.attacks.logit_recovery import recover_logits
from robustkit.attacks.masked_logits import clamp_masked_logits, find_masked_logits
from robustkit.attacks.pass_graphs import PassGraphs
from robustkit.attacks.probing import (
    ModelProperties,
    are_proportional,
    measure_response,
    probe_model,
    probe_singular_nodes,
    suppress_model_errors,
)
from robustkit.attacks.smoothing import SmoothingMode
from robustkit.models import buffers
from robustkit.models.compilation import CompiledModel
from robustkit.models.graphs.cache import supports_graphs
from robustkit.models.modes import (
    disable_weight_gradients,
    enable_autograd,
    freeze_batchnorm_statistics,
    switch_mode,
)
from robustkit.models.weights import hash_weights
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds

AttackLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps candidate images and their logits to one loss per image, which the attack maximises."""

_FIT_IMAGE_COUNT = 8
_FIT_NOISE = 16 / 255


@dataclass(frozen=True)
class _GradientSettings:
    """Selects the function that the optimised forward pass differentiates."""

    is_repaired: bool = True
    is_smoothed: bool = False
    inner_network: InnerNetwork | None = None


class Target(nn.Module):
    """Wraps a model for attacks: returns fp32 logits, computes input gradients only, and counts passes.

    Call it inside `with target.freeze_model():`. Calls take the *optimised forward pass*, which uses bf16, folded
    BatchNorm, CUDA graphs and gradient repair where they apply. `compute_fp32_logits` bypasses all of these.

    Args:
        model: Maps NCHW images in [0, 1] to logits or probabilities.
        probe_images: A few real images on the model's device, from which `traits` is measured.
        device_config: The device and precision. Defaults to fp32 on the device of `probe_images`. bf16 is disabled
            if the model fails in it.
        batch_size: The maximum number of images that attacks should pass to the model at once.
        train_mode: Attack the model in training mode. BatchNorm's running statistics stay unchanged.
        source: The name of a transfer source, whose weights must never change. Makes its examples cacheable.
        requires_gradient: Raise a `UserError` if an attack requests a gradient that the model does not have, instead
            of returning zeros. A transfer source always does.
        allow_batch_dependence: Accept a model whose output for one image depends on the other images of the batch.
            It is always accepted as a transfer source, and with a `batch_size` of 1.
        detect_rare_randomness: Search for randomness that seldom changes the output. Only reported figures need it.

    Raises:
        UserError: The model's outputs depend on the batch.

    Attributes:
        traits: The model's `ModelProperties`, such as `classes` and `randomized`.
        passes: The `PassCounts` so far.
        diagnostics: The `AttackDiagnostics`, which attacks increment.
        identity: `source` and a hash of the weights, or None without `source`.
    """

    def __init__(
        self,
        model: nn.Module,
        probe_images: Tensor,
        device_config: DeviceConfig | None = None,
        *,
        batch_size: int = 128,
        train_mode: bool = False,
        source: str | None = None,
        requires_gradient: bool = False,
        allow_batch_dependence: bool = False,
        detect_rare_randomness: bool = True,
    ) -> None:
        super().__init__()
        device = probe_images.device
        self.model, self.batch_size, self.passes = model, batch_size, PassCounts()
        self.device_config = device_config or DeviceConfig(device)
        self.traits, self.diagnostics = ModelProperties(), AttackDiagnostics()
        self.source_identity = source and (source, hash_weights(model))
        self._gradient_settings, self._is_padding_enabled = _GradientSettings(), False
        self._temperature = torch.zeros((), device=device)
        self._compiled_model: CompiledModel | None = None
        self._is_train_mode = False  # Probing requires eval mode.
        self._folded_pairs = batchnorm_folding.FoldedPairs([], self.traits.layout)
        self._active_overrides: batchnorm_folding.ForwardOverrides = {}
        self._graphs: PassGraphs | None = None
        self._freeze_depth = 0
        self._requires_gradient = False  # Probing requests gradients from every model.
        observer_flags = buffers.list_observer_flags(model)
        self._observer_flags = list(filter(buffers.is_calibrated, observer_flags))
        self._mutable_buffers: list[buffers.BufferKey] = []
        self._buffer_snapshot = buffers.BufferSnapshot()
        with self.freeze_model(), Seeds(0, device).seed_global_rng(), buffers.preserve_buffers(model) as snapshot:
            self.compute_fp32_logits(probe_images[:2])
            self._mutable_buffers = snapshot.find_changed_buffers()
        with self.freeze_model(), self.device_config.use_full_precision(), Seeds(0, device).seed_global_rng():
            probe_images = probe_images.clone()
            self.traits = probe_model(model, probe_images, self._run_and_count, detect_rare_randomness)
            if self.traits.differentiable:
                singular_nodes = probe_singular_nodes(self._compute_repaired_logits, probe_images)
                self.traits = replace(self.traits, singular_nodes=singular_nodes)
            if batch_size > 1 and not (allow_batch_dependence or source):
                is_quantized = bool(observer_flags or self.traits.has_surrogates or not self.traits.differentiable)
                rounding = check_batch_independence(self._compute_repaired_logits, probe_images, is_quantized)
                self.traits = replace(self.traits, batch_rounding=rounding)
            if self.device_config.bf16 and not self._can_run_in_bf16(probe_images[:2]):
                self.device_config = replace(self.device_config, bf16=False)
            if not train_mode:
                pairs = batchnorm_folding.find_foldable_pairs(
                    model, lambda: self._compute_repaired_logits(probe_images[:2].clone().requires_grad_())
                )
                self._folded_pairs = batchnorm_folding.FoldedPairs(pairs, self.traits.layout)
        self._is_train_mode, self._requires_gradient = train_mode, requires_gradient or bool(source)
        if supports_graphs(device):
            self._graphs = PassGraphs(model, device, self.traits.classes, self.traits.randomized or train_mode)

    def _can_run_in_bf16(self, images: Tensor) -> bool:
        """Try a bf16 pass, which fails if the model converts features to NumPy or takes their FFT, for example."""
        with suppress_model_errors():
            self.compute_mean_logits(images)
            return True
        return False

    def use_compiled_model(self, compiled_model: CompiledModel) -> None:
        """Use a compiled model with the optimised forward pass, unless the model needs gradient repair.

        BatchNorm folding is then skipped, because the compiler fuses BatchNorm.

        Args:
            compiled_model: The compiled version of `model`.
        """
        if not (self.traits.needs_repair or self.traits.singular_nodes):
            self._compiled_model = compiled_model

    def train(self, mode: bool = True) -> Self:
        """Ignore the mode changes that attack libraries request; `freeze_model` sets the model's mode.

        Args:
            mode: Ignored.

        Returns:
            This target.
        """
        return self

    @contextmanager
    def freeze_model(self) -> Iterator[Self]:
        """Prepare the model for an attack, and restore its state on exit. The context is reentrant.

        It enables autograd, sets eval mode (training mode with `train_mode`), disables weight gradients, freezes
        BatchNorm's running statistics, and folds BatchNorm using the current weights. Calibrated quantisation observers
        are disabled, and any other buffer that the model writes in eval mode is reset before each pass.

        Yields:
            This target.
        """
        with ExitStack() as stack:
            stack.enter_context(enable_autograd())
            stack.enter_context(switch_mode(self.model, training=self._is_train_mode))
            if not self._freeze_depth:
                stack.enter_context(inline_reentrant_checkpoints())
                stack.enter_context(buffers.disable_observers(self._observer_flags))
                stack.callback(setattr, self, "_buffer_snapshot", self._buffer_snapshot)
                self._buffer_snapshot = buffers.BufferSnapshot(self._mutable_buffers)
                stack.callback(self._buffer_snapshot.restore_buffers)
            stack.enter_context(freeze_batchnorm_statistics(self.model))
            stack.enter_context(disable_weight_gradients(self.model))
            stack.enter_context(batchnorm_folding.suspend_overrides(self._active_overrides))
            stack.callback(setattr, self, "_active_overrides", self._active_overrides)
            if self._graphs and not self._freeze_depth:
                self._graphs.discard_stale_graphs()
            is_compiled = self._compiled_model and not self._compiled_model.has_failed
            self._active_overrides = {} if is_compiled else self._folded_pairs.overrides
            if self._active_overrides:
                self._folded_pairs.refresh_weights()
            stack.enter_context(batchnorm_folding.override_forwards(self._active_overrides))
            stack.callback(setattr, self, "_freeze_depth", self._freeze_depth)
            self._freeze_depth += 1
            yield self

    @contextmanager
    def disable_features(self, *, bf16: bool = False, gradient_repair: bool = False) -> Iterator[Self]:
        """Freeze the model with some optimisations or repairs disabled. A nested context cannot re-enable them.

        Args:
            bf16: True disables bf16, so that passes run in fp32.
            gradient_repair: True disables surrogate gradients, including those declared with `straight_through`, and
                the recovery of logits from softmax outputs.

        Yields:
            This target.
        """
        device_config = replace(self.device_config, bf16=self.device_config.bf16 and not bf16)
        settings = self._gradient_settings
        settings = replace(settings, is_repaired=False, inner_network=None) if gradient_repair else settings
        with self._freeze_with_settings(device_config, settings):
            yield self

    @contextmanager
    def smooth_gradients(self, temperature: float) -> Iterator[Self]:
        """Smooth the derivatives of the model's activation functions. The logits do not change.

        Args:
            temperature: The width of a ReLU's transition, as a fraction of the standard deviation of its inputs.

        Yields:
            This target.
        """
        previous_settings = self._gradient_settings
        self._gradient_settings = replace(previous_settings, is_smoothed=True)
        self._temperature.fill_(temperature)
        try:
            yield self
        finally:
            self._gradient_settings = previous_settings

    def find_inner_networks(self, images: Tensor) -> list[InnerNetwork]:
        """Find the network inside the model's preprocessing and postprocessing, if those change its gradient or logits.

        Args:
            images: A few images or examples, at which the model is compared with its inner network.

        Returns:
            Values for `use_inner_network`: none for an ordinary model, and two if the network is called several times.
        """
        networks, seeds = [], Seeds(0, images.device)
        with self.disable_features(bf16=True), seeds.seed_global_rng(), suppress_model_errors():
            image_count = self._get_padded_size(min(_FIT_IMAGE_COUNT, self.batch_size))
            images = images[torch.arange(image_count) % len(images)]
            noisy_images = (images + _FIT_NOISE * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
            with batchnorm_folding.suspend_overrides(self._active_overrides):
                candidates = fit_inner_networks(self.model, self.traits.classes, noisy_images, self._run_and_count)
            points = torch.cat([images[: len(images) // 2], noisy_images[len(images) // 2 :]])
            response = measure_response(self, points, seeds) if self.traits.differentiable else None
            for network in candidates:
                with self.use_inner_network(network):
                    inner_response = measure_response(self, points, seeds)
                if inner_response and not (response and are_proportional(response, inner_response)):
                    networks.append(network)
        return networks

    @contextmanager
    def use_inner_network(self, network: InnerNetwork) -> Iterator[Self]:
        """Make the optimised forward pass return the logits of an inner network, in fp32.

        Args:
            network: A result of `find_inner_networks`.

        Yields:
            This target.
        """
        settings = replace(self._gradient_settings, inner_network=network)
        with self._freeze_with_settings(replace(self.device_config, bf16=False), settings):
            yield self

    @contextmanager
    def _freeze_with_settings(self, device_config: DeviceConfig, settings: _GradientSettings) -> Iterator[None]:
        previous_settings = self.device_config, self._gradient_settings
        self.device_config, self._gradient_settings = device_config, settings
        try:
            with self.freeze_model():
                yield
        finally:
            self.device_config, self._gradient_settings = previous_settings

    @contextmanager
    def fixed_shapes(self) -> Iterator[Self]:
        """Pad every batch to `batch_size`, or to a quarter or a sixteenth of it. Use it if an attack's batches shrink.

        An accelerator selects kernels again for each new shape, which padding avoids. Padding images count in `passes`.
        The context has no effect on the CPU or with `train_mode`.

        Yields:
            This target.
        """
        was_enabled = self._is_padding_enabled
        self._is_padding_enabled = self.device_config.device != torch.device("cpu") and not self._is_train_mode
        try:
            yield self
        finally:
            self._is_padding_enabled = was_enabled

    def forward(self, images: Tensor) -> Tensor:
        """Run one batch with the optimised forward pass.

        Args:
            images: Shape (N, C, H, W), in [0, 1].

        Returns:
            fp32 logits of shape (N, classes), differentiable with respect to `images`. The gradient is zero if the
            model has none, and it is always finite.

        Raises:
            UserError: With `requires_gradient`, `images` requires a gradient and the model has none.
        """
        if (
            self._requires_gradient
            and not self.traits.differentiable
            and images.requires_grad
            and torch.is_grad_enabled()
        ):
            raise UserError(
                "The attack needs the gradient of the model's output with respect to its input, and the model has "
                "none. Remove detach(), inference_mode or the conversion to NumPy from its forward pass, declare a "
                "surrogate with robustkit.straight_through, or choose an attack that only queries the model."
            )
        if images.requires_grad and images.is_contiguous():
            # Return the gradient in the caller's memory format, so that `view` works on it.
            images = images.view_as(images)
            images.register_hook(Tensor.contiguous)
        return self._run_padded_batch(self._compute_search_logits, images)

    @torch.no_grad()
    def compute_mean_logits(self, images: Tensor, draw_count: int = 1) -> Tensor:
        """Compute logits with the optimised forward pass, without gradients, in batches of `batch_size`.

        Args:
            images: Shape (N, C, H, W), for any N.
            draw_count: The number of passes to average, for a randomized model.

        Returns:
            The mean logits, of shape (N, classes).
        """
        batches = images.split(self.batch_size)
        return torch.cat([torch.stack([self(batch) for _ in range(draw_count)]).mean(0) for batch in batches])

    def gradient(self, images: Tensor, loss: AttackLoss, draws: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the gradient of `loss` with respect to one batch of images, with the optimised forward pass.

        Args:
            images: Shape (N, C, H, W). They need not require gradients.
            loss: Maps the images and their logits to one loss per image.
            draws: The number of passes to average, for a randomized model.

        Returns:
            The losses (N,), the gradient (N, C, H, W) and the logits (N, classes), each detached and averaged over
            the passes.
        """
        images = images.detach().to(memory_format=self.traits.layout).requires_grad_()
        totals: list[Tensor] = []
        for _ in range(draws):
            logits = self(images)
            losses = loss(images, logits)
            (gradient,) = torch.autograd.grad(losses.sum(), images)
            terms = [losses.detach(), gradient, logits.detach()]
            totals = [total + term for total, term in zip(totals, terms, strict=True)] if totals else terms
        losses, gradient, logits = totals if draws == 1 else (total / draws for total in totals)
        return losses, gradient, logits

    def has_nonzero_gradient(self, images: Tensor, loss: AttackLoss) -> bool:
        """Test whether `gradient` succeeds and is nonzero. torch has no derivative for some operations, such as `//`.

        Args:
            images: One batch, of shape (N, C, H, W).
            loss: Maps the images and their logits to one loss per image.

        Returns:
            True if the gradient is nonzero for any image.
        """
        with suppress_model_errors():
            return bool(self.gradient(images, loss)[1].any())
        return False

    def find_masked_logits(self, logits: Tensor) -> Tensor:
        """Find the classes that the model excludes with -inf or a huge negative logit, which no attack can reach.

        Args:
            logits: Shape (N, classes).

        Returns:
            A boolean tensor of the same shape.
        """
        return find_masked_logits(logits)

    @torch.no_grad()
    def compute_fp32_logits(self, images: Tensor) -> Tensor:
        """Run the unmodified model in fp32, without gradients. Every reported accuracy is computed from this.

        Args:
            images: Shape (N, C, H, W), for any N. They are processed in batches of `batch_size`.

        Returns:
            The model's outputs, of shape (N, classes). They are probabilities if the model ends in a softmax.
        """
        with batchnorm_folding.suspend_overrides(self._active_overrides), self.device_config.use_full_precision():
            batches = images.split(self.batch_size)
            return torch.cat([self._run_padded_batch(self._run_and_count, batch).float() for batch in batches])

    def _get_padded_size(self, image_count: int) -> int:
        sizes = (math.ceil(self.batch_size / divisor) for divisor in (16, 4, 1) if self._is_padding_enabled)
        return next((size for size in sizes if size >= image_count > 0), image_count)

    def _run_padded_batch(self, forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        image_count = len(images)
        if not (padding_count := self._get_padded_size(image_count) - image_count):
            return forward(images.to(memory_format=self.traits.layout))
        padding = images[:1].detach().expand(padding_count, -1, -1, -1)
        return forward(torch.cat([images, padding]).to(memory_format=self.traits.layout))[:image_count]

    def _compute_search_logits(self, images: Tensor) -> Tensor:
        """Replay a captured graph if one is available, and otherwise run eagerly."""
        if self._graphs and self._freeze_depth and not self._gradient_settings.inner_network:
            settings = self.device_config, self._gradient_settings
            freeze = partial(self._freeze_with_settings, *settings)
            if replay := self._graphs.get_forward(settings, self._compute_uncounted_logits, images, freeze):
                return self._run_and_count(images, replay)
        return self._compute_eager_logits(images)

    def _compute_uncounted_logits(self, images: Tensor) -> Tensor:
        saved_pass_counts, self.passes = self.passes, PassCounts()
        try:
            return self._compute_eager_logits(images)
        finally:
            self.passes = saved_pass_counts

    def _compute_eager_logits(self, images: Tensor) -> Tensor:
        # With TF32, examples on the decision boundary could be classified differently by `compute_fp32_logits`.
        with (
            self.device_config.autocast() if self.device_config.bf16 else self.device_config.use_full_precision(),
            SmoothingMode(self._temperature) if self._gradient_settings.is_smoothed else nullcontext(),
        ):
            logits = self._compute_repaired_logits(zero_nonfinite_gradient(images))
        if self.traits.singular_nodes:
            repair_singular_nodes(logits, self.traits.singular_nodes)
        return clamp_masked_logits(logits) if self.traits.masked else logits

    def _compute_repaired_logits(self, images: Tensor) -> Tensor:
        """Run the model with the gradient repair that `traits` calls for, if repair is enabled."""
        properties, settings = self.traits, self._gradient_settings
        if settings.inner_network:  # It recognises learned layers by their parameters, which folding replaces.
            with batchnorm_folding.suspend_overrides(self._active_overrides), BpdaMode(repair_casts=False):
                return self._run_and_count(images, settings.inner_network)
        if not settings.is_repaired:
            with track_declared_surrogates(is_enabled=False):
                output = self._run_and_count(images).float()
            return output if output.requires_grad else _attach_zero_gradient(output, images)
        if not properties.needs_repair:
            return self._run_and_count(images, None if settings.is_smoothed else self._compiled_model).float()
        opaque_modules = {name: self.model.get_submodule(name) for name in properties.opaque_modules}
        with torch.set_grad_enabled(torch.is_grad_enabled() and properties.differentiable):
            with bypass_modules(opaque_modules), properties.create_bpda_mode() as mode:
                output = self._run_and_count(images)
            has_probabilities = properties.probabilities or properties.log_probabilities
            logits = recover_logits(output, mode) if has_probabilities else output.float()
        return logits if properties.differentiable else _attach_zero_gradient(logits, images)

    def _run_and_count(self, images: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        image_count, pass_counts = len(images), self.passes
        pass_counts.forward += image_count
        self._buffer_snapshot.restore_buffers()
        images = images.clone()  # Some models normalise their input in place.
        if images.requires_grad:
            images.register_hook(lambda _: setattr(pass_counts, "backward", pass_counts.backward + image_count))
        return (forward or self.model)(images)


def _attach_zero_gradient(output: Tensor, images: Tensor) -> Tensor:
    """Connect `output` to `images` in the autograd graph, so that gradient attacks run on any model."""
    return attach_surrogate_gradient(output, 0 * images.sum((1, 2, 3))[:, None])
