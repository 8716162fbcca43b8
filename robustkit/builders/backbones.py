"""Probes a network on synthetic images, and adapts the kinds of network that cannot be attacked as they are."""

import copy
from contextlib import suppress

import torch
from torch import nn

from robustkit.data.decoding import Shape
from robustkit.models.binary_logits import SigmoidRecorder, SingleOutput
from robustkit.models.modes import run_in_eval_mode
from robustkit.models.outputs import has_single_output, select_logits
from robustkit.runtime.errors import UserError

_PROBE_AMPLITUDES = (0, 1, -1, 10, -10, 100, -100, 1e4)


def run_on_blank_images(model: nn.Module, shape: Shape, image_count: int = 2) -> object:
    """Return the output of `model` in eval mode for `image_count` black images of `shape`.

    Raises:
        UserError: `model` fails on them.
    """
    try:
        return run_in_eval_mode(model, torch.zeros(image_count, *shape))
    except UserError:
        raise
    except TypeError as error:
        raise UserError(
            f"The model fails when a batch of images is its only argument: {error}\n"
            "Wrap it in a module whose forward(images) supplies any other arguments."
        ) from error
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise UserError(
            f"The model fails on images of shape {shape} (channels, height, width): {error}\n"
            "Specify its input shape with --size and --set channels=1 or 3."
        ) from error


def count_logits(output: object, class_count: int | None) -> int:
    """Count the logits per image in a network's `output` for two images. A single output counts as two.

    Args:
        output: The return value of the network.
        class_count: The number of classes of the data, if it is known.

    Raises:
        UserError: `output` holds no logits of a valid shape.
    """
    is_single = has_single_output(output, class_count)
    logits = select_logits(output, 1 if is_single else max(class_count or 2, 2))
    if logits.shape[:1] != (2,) or not (is_single or logits.ndim == 2):
        raise UserError(
            f"For 2 images the model must return logits of shape (2, classes); got the shape {tuple(logits.shape)}."
        )
    return 2 if is_single else logits.shape[1]


def probe_single_output(network: nn.Module, shape: Shape, *, is_trained: bool) -> SingleOutput:
    """Determine whether the only output of `network` is a logit or a probability.

    Args:
        network: A network with one output per image.
        shape: The shape of one image: (channels, height, width).
        is_trained: Also infer a probability from the range of the outputs, which an untrained logit may share.
    """
    with SigmoidRecorder() as recorder:
        output = select_logits(run_on_blank_images(network, shape), 1)
    if recorder.result is not None and torch.equal(recorder.result.flatten(), output.flatten()):
        return "sigmoid"
    if is_trained:
        noise = torch.rand(len(_PROBE_AMPLITUDES), *shape, generator=torch.Generator().manual_seed(0))
        images = noise * torch.tensor(_PROBE_AMPLITUDES).view(-1, 1, 1, 1)
        with suppress(AssertionError, ValueError):  # The network may validate the range of its input.
            output = select_logits(run_in_eval_mode(network, images), 1)
            if not ((output < 0) | (output > 1)).any():
                return "probability"
    return "logit"


def adapt_backbone(backbone: nn.Module, shape: Shape, notes: list[str]) -> nn.Module:
    """Return `backbone`, or an adapted copy if it comes from `torch.export` or rejects float32 images.

    Args:
        backbone: The network, which is not modified.
        shape: The shape of one image: (channels, height, width).
        notes: Receives a sentence about a conversion of the weights.

    Raises:
        UserError: An exported module has a fixed batch size or another image shape.
    """
    if is_exported := bool(list_exported_modules(backbone)):
        backbone = copy.deepcopy(backbone)
        for module in list_exported_modules(backbone):
            del vars(module)["train"], vars(module)["eval"]
    dtypes = {str(weight.dtype) for weight in backbone.parameters() if weight.is_floating_point()} - {"torch.float32"}
    if dtypes and _find_failure(backbone, shape):
        backbone = copy.deepcopy(backbone).float()
        notes.append(f"The model's {' and '.join(sorted(dtypes))} weights are converted to float32.")
    if is_exported and (error := _find_failure(backbone, shape, 1) or _find_failure(backbone, shape, 3)):
        raise UserError(
            f"The module from torch.export must accept any number of images of shape {shape}: {error.__cause__}\n"
            "Export it with dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), and specify its image size with --size."
        ) from error
    return backbone


def list_exported_modules(model: nn.Module) -> list[nn.Module]:
    """List the results of `ExportedProgram.module()` in `model`, whose `train` and `eval` raise."""
    return [
        module
        for module in model.modules()
        if isinstance(module, torch.fx.GraphModule) and vars(module).keys() >= {"train", "eval"}
    ]


def _find_failure(model: nn.Module, shape: Shape, image_count: int = 2) -> UserError | None:
    try:
        run_on_blank_images(model, shape, image_count)
    except UserError as error:
        return error
    return None
