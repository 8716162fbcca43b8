"""The built-in architectures for small images, and their model source."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit.data import Shape

ARCHITECTURE_NAMES = (
    "small_cnn",
    "lenet",
    "cifar_resnet18",
    "cifar_resnet34",
    "preact_resnet18",
    "preact_resnet34",
    "wrn-28-10",
)
_SILU_SUFFIX = "_silu"
_SILU_MARKER = "uses_silu"
"""A state dict key that prevents SiLU weights from loading into the ReLU network, which would compute wrong logits."""
_RESNET_DEPTHS = {"18": (2, 2, 2, 2), "34": (3, 4, 6, 3)}
_RESNET_WIDTHS = (64, 128, 256, 512)


class Network(nn.Module):
    """A stem, stages named `layer1`, `layer2` and so on, a neck that outputs feature vectors, and a linear head."""

    def __init__(self, stem: nn.Module, stages: list[nn.Module], neck: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.stem = stem
        self.feature_info = [{"module": f"layer{index}"} for index in range(1, len(stages) + 1)]
        for entry, stage in zip(self.feature_info, stages, strict=True):
            self.add_module(entry["module"], stage)
        self.neck = neck
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        for module in self.children():
            x = module(x)
        return x


def _create_convolution(in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


def _create_batchnorm_relu(channel_count: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channel_count), nn.ReLU(inplace=True)]


def _create_pooling_neck(*leading_layers: nn.Module) -> nn.Module:
    return nn.Sequential(*leading_layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class BasicBlock(nn.Module):
    """The residual block of He et al., 2016, in which the activation follows the addition."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _create_convolution(in_channels, out_channels, stride),
            *_create_batchnorm_relu(out_channels),
            _create_convolution(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or in_channels != out_channels:
            self.shortcut = nn.Sequential(
                _create_convolution(in_channels, out_channels, stride, kernel_size=1), nn.BatchNorm2d(out_channels)
            )
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.activation(self.branch(x).add_(self.shortcut(x)))
        return output


class PreActBlock(nn.Module):
    """The block of He et al., 2016, "Identity Mappings", in which an activation precedes each convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(*_create_batchnorm_relu(in_channels))
        self.branch = nn.Sequential(
            _create_convolution(in_channels, out_channels, stride),
            *_create_batchnorm_relu(out_channels),
            _create_convolution(out_channels, out_channels),
        )
        self.shortcut = (
            _create_convolution(in_channels, out_channels, stride, kernel_size=1)
            if stride != 1 or in_channels != out_channels
            else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activations = self.activate(x)
        output: Tensor = self.branch(activations).add_(self.shortcut(activations) if self.shortcut else x)
        return output


def _create_resnet(
    block_class: type[nn.Module],
    stem_width: int,
    widths: tuple[int, ...],
    depths: tuple[int, ...],
    shape: Shape,
    class_count: int,
) -> Network:
    stages: list[nn.Module] = []
    for in_channels, width, depth in zip((stem_width, *widths), widths, depths, strict=False):
        remaining_blocks = (block_class(width, width, 1) for _ in range(depth - 1))
        stages.append(nn.Sequential(block_class(in_channels, width, 2 if stages else 1), *remaining_blocks))
    is_preactivated = block_class is PreActBlock
    stem = nn.Sequential(
        _create_convolution(shape[0], stem_width), *([] if is_preactivated else _create_batchnorm_relu(stem_width))
    )
    neck = _create_pooling_neck(*(_create_batchnorm_relu(widths[-1]) if is_preactivated else []))
    return Network(stem, stages, neck, nn.Linear(widths[-1], class_count))


def _create_small_cnn(shape: Shape, class_count: int) -> Network:
    """Create four convolutions, pooled to at most 4×4 positions, and a linear head."""
    stages: list[nn.Module] = [
        nn.Sequential(_create_convolution(in_channels, out_channels, stride), *_create_batchnorm_relu(out_channels))
        for in_channels, out_channels, stride in ((shape[0], 32, 2), (32, 64, 2), (64, 64, 1), (64, 96, 2))
    ]
    feature_height, feature_width = (math.ceil(side_length / 8) for side_length in shape[1:])
    pool_size = math.ceil(feature_height / 4), math.ceil(feature_width / 4)
    position_count = math.ceil(feature_height / pool_size[0]) * math.ceil(feature_width / pool_size[1])
    pool = nn.AvgPool2d(pool_size, ceil_mode=True) if math.prod(pool_size) > 1 else nn.Identity()
    return Network(
        nn.Identity(), stages, nn.Sequential(pool, nn.Flatten()), nn.Linear(96 * position_count, class_count)
    )


def _create_lenet(shape: Shape, class_count: int) -> Network:
    """Create LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""
    stages: list[nn.Module] = [
        nn.Sequential(nn.Conv2d(in_channels, out_channels, 5, padding=padding), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        for in_channels, out_channels, padding in ((shape[0], 6, 2), (6, 16, 0))
    ]
    if min(shape[1:]) < 12:
        raise UserError(f"lenet requires images of at least 12 px; got {shape[1]}×{shape[2]}. Increase --size.")
    position_count = math.prod((side_length // 2 - 4) // 2 for side_length in shape[1:])
    neck = nn.Sequential(nn.Flatten(), nn.Linear(16 * position_count, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU())
    return Network(nn.Identity(), stages, neck, nn.Linear(84, class_count))


def _create_with_silu(factory: Callable[[Shape, int], Network], shape: Shape, class_count: int) -> Network:
    """Replace each ReLU with SiLU, whose smoothness improves the training attack's gradients (Xie et al., 2020)."""
    network = factory(shape, class_count)
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.ReLU):
            network.set_submodule(name, nn.SiLU())
    network.register_buffer(_SILU_MARKER, torch.ones(()))
    return network


def find_architecture(name: str) -> Callable[[Shape, int], Network] | None:
    """Look up a built-in architecture.

    Args:
        name: One of `ARCHITECTURE_NAMES` or `wrn-DEPTH-WIDTH`, optionally with the suffix `_silu`.

    Returns:
        A function that creates the network from an image shape and a class count, or None if `name` is unknown.

    Raises:
        UserError: The depth of a wide ResNet is not 6n + 4.
    """
    if name.endswith(_SILU_SUFFIX) and (factory := find_architecture(name.removesuffix(_SILU_SUFFIX))):
        return partial(_create_with_silu, factory)
    if match := re.fullmatch(r"(cifar|preact)_resnet(18|34)", name):
        block_class = BasicBlock if match[1] == "cifar" else PreActBlock
        return partial(_create_resnet, block_class, 64, _RESNET_WIDTHS, _RESNET_DEPTHS[match[2]])
    if match := re.fullmatch(r"wrn-(\d{1,3})-([1-9]\d?)", name):  # Zagoruyko and Komodakis, 2016
        block_count, remainder = divmod(int(match[1]) - 4, 6)
        if remainder or block_count < 1:
            raise UserError(f"The depth of {name} must be 6n + 4 (10, 16, 22, 28, ...); got {match[1]}.")
        widths = tuple(base_width * int(match[2]) for base_width in (16, 32, 64))
        return partial(_create_resnet, PreActBlock, 16, widths, (block_count,) * 3)
    return {"small_cnn": _create_small_cnn, "lenet": _create_lenet}.get(name)


class BuiltInSource(ModelSource):
    """The built-in architectures for small images."""

    syntax = ", ".join(ARCHITECTURE_NAMES)

    def recognizes(self, value: str) -> bool:
        return find_architecture(value) is not None

    def list_names(self) -> Iterable[str]:
        return ARCHITECTURE_NAMES

    @hookimpl
    def model_source(self, model: str, weights: Mapping[str, Tensor], activation: str | None) -> ModelDefinition:
        uses_silu = any(key.endswith(_SILU_MARKER) for key in weights) if weights else activation == "silu"
        name = model.removesuffix(_SILU_SUFFIX) + _SILU_SUFFIX if uses_silu else model
        factory = find_architecture(name)
        assert factory is not None
        return ModelDefinition(name, factory, size=64, mean=(0.5,), std=(0.25,), head="head")
