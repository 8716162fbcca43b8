"""The parts that the sources of exported models have in common."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from robustkit import ModelDefinition, UserError
from robustkit.data import Shape

_PROBE_AMPLITUDES = (1.0, 4.0, 255.0)
"""The network may expect images in [0, 1], normalised images or bytes."""
InputShape = Sequence[int | None]
"""The size of each axis of a model's input, or None where it is dynamic."""


class FixedBatch(nn.Module):
    """Runs a network that accepts exactly `batch_size` images on any number of images."""

    def __init__(self, network: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.network, self.batch_size = network, batch_size
        for module in network.modules():
            if batch_size == 1 and isinstance(module, nn.BatchNorm2d):
                module.register_forward_hook(_make_gradient_contiguous)

    def forward(self, images: Tensor) -> Any:
        padding = images[:1].detach().expand(-len(images) % self.batch_size, -1, -1, -1)
        outputs = [self.network(batch) for batch in torch.cat([images, padding]).split(self.batch_size)]
        return tree_map(
            lambda *parts: torch.stack(parts).reshape(len(images) + len(padding), -1)[: len(images)], *outputs
        )


def _make_gradient_contiguous(_module: nn.Module, _inputs: object, output: Tensor) -> None:
    """For one image, torch 2.16's CPU BatchNorm misreads a gradient that is a slice of a channels-last tensor."""
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)


def resolve_file(model: str) -> Path:
    """Return the absolute path of a model file. A link keeps its name, whose suffix selects the source."""
    path = Path(model).expanduser()
    if not path.is_file():
        raise UserError(f"The model file {model} does not exist.")
    return path.parent.resolve() / path.name


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@torch.no_grad()
def verify_outputs(network: nn.Module, reference: nn.Module, shape: Shape, tolerance: float = 1e-3) -> None:
    """Compare two networks on random images, in batches of several sizes.

    Args:
        network: The network under test.
        reference: The network that defines the expected outputs.
        shape: The shape of one image: (channels, height, width).
        tolerance: The permitted error, as a fraction of the largest output of the image.

    Raises:
        ValueError: An output differs. The errors of `network` propagate.
    """
    images = torch.rand(len(_PROBE_AMPLITUDES), *shape, generator=torch.Generator().manual_seed(0))
    images = images * torch.tensor(_PROBE_AMPLITUDES).view(-1, 1, 1, 1)
    expected_outputs = tree_leaves(reference(images))
    for batch in (images, images[:1]):
        for actual, expected in zip(tree_leaves(network(batch)), expected_outputs, strict=True):
            expected = expected.reshape(len(images), -1)[: len(batch)].float()
            if actual.shape[:1] != (len(batch),) or actual.numel() != expected.numel():
                raise ValueError(f"an output has the shape {tuple(actual.shape)} for {len(batch)} images")
            error = (actual.reshape_as(expected) - expected).abs().where(expected.isfinite(), 0)
            if not (error <= tolerance * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True) + 1e-6).all():
                raise ValueError(f"the outputs differ by up to {error.max():.2g}")


def create_exported_definition(
    path: Path,
    create_network: Callable[[Shape], tuple[nn.Module, list[str]]],
    input_shape: InputShape,
    fingerprint: str,
    metadata: Mapping[str, str],
) -> ModelDefinition:
    """Describe a model file that holds a trained network without a training mode.

    Args:
        path: The absolute path of the file.
        create_network: Returns the network for an image shape, with notes on how it runs.
        input_shape: The input of the network: (batch, channels, height, width).
        fingerprint: A hash of the file.
        metadata: The metadata of the file.

    Raises:
        UserError: `input_shape` does not have four axes.
    """
    if len(input_shape) != 4:
        raise UserError(
            f"The input of {path} must be a batch of images with 4 axes; got the shape {tuple(input_shape)}. "
            "Export the model with the input (batch, channels, height, width)."
        )
    _, channel_count, height, width = input_shape
    preprocessing_note = (
        f"{path.name} does not record its preprocessing or classes, so they come only from the data, --classes and "
        "--set normalize=imagenet (or mean and std)."
    )

    def create(shape: Shape, _output_count: int) -> nn.Module:
        if any(expected not in (None, actual) for expected, actual in zip(input_shape[1:], shape, strict=True)):
            expected_shape = "×".join(str(size or "any") for size in input_shape[1:])
            raise UserError(
                f"{path} takes images of shape {expected_shape}; got {'×'.join(map(str, shape))}. "
                "Correct or remove --size and --set channels."
            )
        network, notes = create_network(shape)
        vars(network)["notes"] = notes if "image_shape" in metadata else [*notes, preprocessing_note]
        return network

    return ModelDefinition(
        str(path),
        create,
        is_trained=True,
        is_trainable=False,
        image_shape=(channel_count, height, width) if channel_count and height and width else None,
        fingerprint=fingerprint,
        metadata=metadata,
        list_notes=lambda network: vars(network)["notes"],
    )


def describe_fixed_batch(path: Path, batch_size: int) -> str:
    return (
        f"{path.name} accepts only batches of {batch_size}, so it runs on that many images at a time. "
        "An export with a dynamic batch size is evaluated faster."
    )
