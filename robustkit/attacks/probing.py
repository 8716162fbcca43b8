"""Measures, with a few passes, the properties of a model that determine how it must be attacked."""

import pickle
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from robustkit.attacks.finite_gradients import find_singular_nodes
from robustkit.attacks.gradient_repair import NO_GRAD, BpdaMode, bypass_modules, track_declared_surrogates
from robustkit.attacks.masked_logits import find_masked_logits
from robustkit.runtime.seeding import Seeds, get_default_generator

_RANDOMNESS_TOLERANCE = 1e-5
"""Outputs of a deterministic model differ between passes by at most this fraction of their magnitude."""
_PROBE_PASS_COUNT = 3
_RARE_RANDOMNESS_PASS_COUNT = 300
"""Detects, with a probability of 95%, a transform that is applied to 1% of the batches."""
_LOGIT_TOLERANCE = 1e-2
_GRADIENT_TOLERANCE = 0.1
_GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ModelProperties:
    """The result of `probe_model`. The field names are stored in an evaluation's progress files."""

    classes: int = 0
    """The number of outputs."""
    layout: torch.memory_format = torch.contiguous_format
    """The fastest memory format that the model accepts."""
    randomized: bool = False
    """True if outputs differ between passes in eval mode."""
    probabilities: bool = False
    """True if the outputs are probabilities, or a sum of softmaxes, and not logits."""
    steps: tuple[str, ...] = ()
    """The names of the step functions between the input and the output."""
    casts: bool = False
    """True if replacing integer casts with float casts preserves the model output."""
    opaque_modules: tuple[str, ...] = ()
    """The names of the modules that keep their input's shape but drop its gradient."""
    differentiable: bool = True
    """True if a gradient reaches the input once `steps` and `opaque_modules` have surrogate gradients."""
    declared: bool = False
    """True if the model calls `straight_through`."""
    seconds: float = 0.0
    """The duration of a forward pass without gradients, per image."""
    log_probabilities: bool = False
    """True if the outputs are the `log` of probabilities, which underflows unlike `log_softmax`."""
    masked: bool = False
    """True if the model excludes classes with -inf or a huge negative logit."""
    singular_nodes: tuple[str, ...] = ()
    """The names of the autograd nodes whose gradient can be NaN or infinite, such as `SqrtBackward0`."""
    batch_rounding: float = 0.0
    """The measured change of a logit between batches, for a model that quantises with scales of the whole batch."""

    @property
    def needs_repair(self) -> bool:
        """True if attacks need surrogate gradients or logits recovered from probabilities."""
        has_probabilities = self.probabilities or self.log_probabilities
        return bool(self.steps or self.opaque_modules or has_probabilities or not self.differentiable)

    @property
    def has_surrogates(self) -> bool:
        """True if the gradient of the optimised forward pass passes through a surrogate."""
        return bool(self.steps or self.opaque_modules or self.declared)

    def create_bpda_mode(self) -> BpdaMode:
        """Create the mode that repairs `steps`."""
        return BpdaMode(repair_steps=bool(self.steps), repair_casts=self.casts, repair_no_grad=NO_GRAD in self.steps)


@contextmanager
def suppress_model_errors() -> Iterator[None]:
    """Suppress the errors of a trial pass that the model does not support. Running out of memory is not one of them."""
    try:
        yield
    except (RuntimeError, IndexError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            raise


def probe_model(model: nn.Module, images: Tensor, forward: Forward, detect_rare_randomness: bool) -> ModelProperties:
    """Measure the properties of a model, except `singular_nodes` and `batch_rounding`. Autograd must be enabled.

    Args:
        model: The model, in eval mode and with weight gradients disabled.
        images: A few real images.
        forward: Calls `model` on a batch.
        detect_rare_randomness: Spend up to 300 more passes on a model that draws random numbers with no visible effect.

    Returns:
        The measured properties.
    """
    images = images.contiguous()
    generator_states, start_time = _serialize_generator_states(images.device), time.perf_counter()
    with torch.no_grad(), track_declared_surrogates() as tracker:
        outputs = torch.stack([forward(images).float() for _ in range(_PROBE_PASS_COUNT)])
    is_randomized = not _are_close(outputs, outputs[0], _RANDOMNESS_TOLERANCE)
    seconds = (time.perf_counter() - start_time) / (_PROBE_PASS_COUNT * len(images))
    has_drawn = generator_states != _serialize_generator_states(images.device)
    if detect_rare_randomness and not is_randomized and (has_drawn or _has_generator(model)):
        is_randomized = _is_rarely_random(forward, images[:2])
    properties = ModelProperties(
        classes=outputs.shape[-1],
        randomized=is_randomized,
        probabilities=_has_constant_sum(outputs, 1.0),
        declared=tracker.has_declaration,
        seconds=seconds,
        masked=bool(find_masked_logits(outputs).any()),
    )
    return _probe_gradient(model, images[:2], forward, properties, outputs[0])


def probe_singular_nodes(forward: Forward, images: Tensor) -> tuple[str, ...]:
    """Name the autograd nodes whose gradient is not finite on `images` with a black and a white region."""
    images, (height, width) = images[:2].clone(), images.shape[2:]
    images[0, :, : height // 2, : width // 2], images[0, :, height // 2 :, width // 2 :] = 0, 1
    with suppress_model_errors():
        return find_singular_nodes(forward(images.requires_grad_()), images)
    return ()


class Response(NamedTuple):
    """The behaviour of a function at a few points. Adding a constant to a class or to an image does not change it."""

    logits: Tensor
    gradient: Tensor
    """The input gradient of an arbitrary, fixed combination of the logits."""


def measure_response(forward: Forward, points: Tensor, seeds: Seeds) -> Response | None:
    """Run one pass with the random draws of `seeds`. Return None if the gradient is zero."""
    points = points.detach().requires_grad_()
    with seeds.seed_global_rng():
        logits = forward(points)
    is_unmasked = ~find_masked_logits(logits.detach())
    logits = logits.where(is_unmasked, 0)
    logits = (logits - logits.sum(1, keepdim=True) / is_unmasked.sum(1, keepdim=True)).where(is_unmasked, 0)
    weights = torch.arange(logits.numel(), device=logits.device).view_as(logits).sin()
    (gradient,) = torch.autograd.grad((logits * weights).sum(), points)  # `grad_outputs` would import SymPy.
    return Response((logits - logits.mean(0)).detach(), gradient) if gradient.any() else None


def are_proportional(first: Response, second: Response) -> bool:
    """Return True if the logits, and each image's gradients, are equal up to a positive factor."""

    def compute_distance(*matrices: Tensor) -> float:
        rows = (matrix / matrix.abs().amax(1, keepdim=True) for matrix in matrices)  # Tiny values underflow in a norm.
        first_rows, second_rows = (nn.functional.normalize(matrix.nan_to_num()) for matrix in rows)
        return float((first_rows - second_rows).norm(dim=1).amax())

    return (
        compute_distance(first.logits.reshape(1, -1), second.logits.reshape(1, -1)) < _LOGIT_TOLERANCE
        and compute_distance(first.gradient.flatten(1), second.gradient.flatten(1)) < _GRADIENT_TOLERANCE
    )


def _probe_gradient(
    model: nn.Module, images: Tensor, forward: Forward, properties: ModelProperties, expected_outputs: Tensor
) -> ModelProperties:
    """Add the repairs with which a gradient reaches the input to `properties`."""
    hookable_modules = {
        name: module for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)
    }
    # Floats in place of integers can raise (as indices) or change the output (no overflow); then retry without them.
    # `no_grad` is ignored only as a last resort, because models also use it for masks and statistics.
    for repair_no_grad, repair_casts in ((False, True), (False, False), (True, True), (True, False)):
        inputs = images.clone().requires_grad_()
        mode = BpdaMode(repair_casts=repair_casts, repair_no_grad=repair_no_grad)
        with suppress_model_errors():
            with bypass_modules(hookable_modules) as bypassed_names, mode:
                output = forward(inputs)
            properties = _probe_softmax_outputs(properties, output, mode, expected_outputs)
            torch.autograd.grad(output[:, 0].sum(), inputs)  # Raises if no gradient reaches `inputs`.
            if not repair_casts or properties.randomized or _are_close(output.float(), expected_outputs[:2], 1e-2):
                return replace(
                    properties,
                    layout=_select_memory_format(forward, images),
                    steps=tuple(sorted(mode.repaired_operations)),
                    casts=repair_casts,
                    opaque_modules=tuple(sorted(bypassed_names)),
                )
    return replace(properties, differentiable=False)


def _probe_softmax_outputs(
    properties: ModelProperties, output: Tensor, mode: BpdaMode, outputs: Tensor
) -> ModelProperties:
    """Mark `outputs` as a sum of softmaxes, or as its logarithm, if `mode` recorded a softmax over the classes."""
    if not any(logits.shape[-1:] == output.shape[-1:] for logits in mode.softmax_inputs):
        return properties
    is_logarithm = mode.get_operand("log", output) is not None
    probabilities = outputs.exp() if is_logarithm else outputs
    if not _has_constant_sum(probabilities, probabilities[0].sum().item()):
        return properties
    return replace(properties, probabilities=not is_logarithm, log_probabilities=is_logarithm)


def _has_constant_sum(outputs: Tensor, total: float) -> bool:
    """Return True if `outputs` are non-negative and add up to `total` for every image."""
    return bool((outputs >= 0).all() and (outputs.sum(-1) - total).abs().amax() < 1e-3 * total)


def _are_close(outputs: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare relative to each image's two highest outputs, so that a masked class does not widen the tolerance."""
    highest_outputs = expected.topk(min(2, expected.shape[-1])).values
    scale = highest_outputs.nan_to_num(0.0, 0.0, 0.0).abs().amax().item()
    return torch.allclose(outputs, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _serialize_generator_states(device: torch.device) -> bytes:
    torch_states = [get_default_generator(item).get_state().numpy() for item in (torch.device("cpu"), device)]
    return pickle.dumps((torch_states, np.random.get_state(), random.getstate()))


def _has_generator(model: nn.Module) -> bool:
    return any(isinstance(value, _GENERATOR_TYPES) for module in model.modules() for value in vars(module).values())


@torch.no_grad()
def _is_rarely_random(forward: Forward, images: Tensor) -> bool:
    """Repeat a model that draws random numbers until its output changes. It may also discard what it draws."""
    expected = forward(images).float()
    outputs = (forward(images).float() for _ in range(_RARE_RANDOMNESS_PASS_COUNT))
    return not all(_are_close(output, expected, _RANDOMNESS_TOLERANCE) for output in outputs)


def _select_memory_format(forward: Forward, images: Tensor) -> torch.memory_format:
    """Return channels-last unless the model fails on it, as it does with `features.view(n, -1)`."""
    with suppress_model_errors():
        images = images.clone(memory_format=torch.channels_last).requires_grad_()
        if (logits := forward(images)).requires_grad:
            torch.autograd.grad(logits.sum(), images, allow_unused=True)
        return torch.channels_last
    return torch.contiguous_format
