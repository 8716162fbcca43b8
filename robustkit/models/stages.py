"""The stages of a backbone: submodules to whose feature maps a plugin can apply a module."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor, nn

from robustkit.data.decoding import Shape
from robustkit.models.modes import get_model_device, set_training_mode
from robustkit.runtime.errors import UserError, format_suggestion

STAGE_VERSION = 2
_STAGE_COUNT = 4
_MAX_MODULE_DEPTH = 4
_NHWC_LOG_RATIO_MARGIN = 0.2


@dataclass(frozen=True)
class Stage:
    """A submodule of the backbone that outputs a feature map."""

    name: str
    """The qualified name of the submodule. The empty name denotes the input image."""
    shape: Shape
    """The shape of the feature map: (channels, height, width)."""
    layout: Literal["nchw", "nhwc", "tokens"] = "nchw"
    """The dimension order of the output. "tokens" is a transformer's (batch, token, channel)."""

    @property
    def channels(self) -> int:
        return self.shape[0]

    def apply_module(self, module: nn.Module, features: Tensor) -> Tensor:
        """Apply an NCHW module to this stage's output, converting the layout in both directions.

        Args:
            module: Maps NCHW features to features of the same shape.
            features: The output of this stage, in its `layout`.

        Returns:
            The transformed features in `layout`. Class and register tokens are unchanged.
        """
        if self.layout == "nchw":
            return module(features)  # type: ignore[no-any-return]
        if self.layout == "nhwc":
            return module(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)  # type: ignore[no-any-return]
        _, row_count, column_count = self.shape
        prefix_tokens, patch_tokens = features.tensor_split([features.shape[1] - row_count * column_count], dim=1)
        grid = module(patch_tokens.unflatten(1, (row_count, column_count)).permute(0, 3, 1, 2))
        return torch.cat([prefix_tokens, grid.permute(0, 2, 3, 1).flatten(1, 2)], dim=1)


class Stages:
    """The stages of a backbone. `len` and iteration cover the main stages, of which there are at most four.

    `stages[1]` is the first main stage, `stages[-1]` the last, `stages[0]` the input image, and `stages["name"]` a
    submodule. An unknown key raises `UserError`.

    Args:
        backbone: The network, which is run once on blank images to record its feature shapes.
        image_shape: The shape of its input: (channels, height, width).
    """

    def __init__(self, backbone: nn.Module, image_shape: Shape, version: int = STAGE_VERSION) -> None:
        self._backbone, self._image_shape = backbone, image_shape
        self.version = version
        """The version of the stage selection rules: 1 for runs of format 1, which preserves their module placement."""

    def __len__(self) -> int:
        return len(self._main_stage_names)

    def __iter__(self) -> Iterator[Stage]:
        return (self._stages_by_name[name] for name in self._main_stage_names)

    def __getitem__(self, key: int | str) -> Stage:
        if key in (0, "0", "input"):
            return Stage("", self._image_shape)
        if isinstance(key, str) and not key.removeprefix("-").isdecimal():
            if key not in self._stages_by_name:
                suggestion = format_suggestion(key, self._stages_by_name)
                raise UserError(f"The model has no module '{key}' that outputs a feature map. {suggestion}")
            return self._stages_by_name[key]
        stage_index = int(key)
        if abs(stage_index) > len(self):
            choices = ", ".join(f"{index} ({name})" for index, name in enumerate(self._main_stage_names, 1))
            raise UserError(f"The model has no stage {key}. Specify a module name or one of its stages: {choices}.")
        return self._stages_by_name[self._main_stage_names[stage_index - (stage_index > 0)]]

    def find_by_type(self, module_types: type | tuple[type, ...]) -> list[Stage]:
        """Find the submodules of certain classes that run once and output a feature map.

        Args:
            module_types: A class or a tuple of classes, as for `isinstance`.

        Returns:
            Their stages, in execution order.
        """
        return [
            stage
            for name, stage in self._stages_by_name.items()
            if isinstance(self._backbone.get_submodule(name), module_types)
        ]

    @cached_property
    def _stages_by_name(self) -> dict[str, Stage]:
        """Stages of all submodules that run once and output a feature map, in the order that they return."""
        output_shapes: dict[str, list[torch.Size]] = {}
        declared_names = {
            name for name, occurrence_count in Counter(self._declared_names).items() if occurrence_count == 1
        }

        def record_shape(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
            if self.version > 1 and name in declared_names and isinstance(output, tuple | list) and output:
                # The other elements are skip connections or sizes. TNT's first has a row per patch, not per image.
                output = output[0] if isinstance(output[0], Tensor) and len(output[0]) == 2 else None
            output_shapes.setdefault(name, []).append(output.shape if isinstance(output, Tensor) else torch.Size())

        with ExitStack() as stack, set_training_mode(self._backbone, training=False), torch.no_grad():
            for name, module in self._backbone.named_modules():
                stack.enter_context(module.register_forward_hook(partial(record_shape, name)))
            self._backbone(torch.zeros(2, *self._image_shape, device=get_model_device(self._backbone)))
        stages = (
            self._infer_stage(name, shapes[0]) for name, shapes in output_shapes.items() if name and len(shapes) == 1
        )
        return {stage.name: stage for stage in stages if stage}

    def _infer_stage(self, name: str, shape: torch.Size) -> Stage | None:
        """Infer the layout from the output `shape` of a submodule. Return None if it is not a feature map."""
        _, height, width = self._image_shape
        if len(shape) == 4:
            # The spatial dimensions are the pair whose aspect ratio is nearest to the image's.
            nchw_error = abs(math.log(shape[2] * width / shape[3] / height))
            nhwc_error = abs(math.log(shape[1] * width / shape[2] / height))
            if getattr(self._backbone, "output_fmt", "NCHW") == "NHWC":
                is_nhwc = nhwc_error <= nchw_error
            else:
                is_nhwc = nhwc_error + _NHWC_LOG_RATIO_MARGIN < nchw_error and shape[1] * shape[2] > 1
            if is_nhwc:
                return Stage(name, (shape[3], shape[1], shape[2]), "nhwc")
            return Stage(name, (shape[1], shape[2], shape[3]))
        if len(shape) == 3:
            _, token_count, channel_count = shape
            if row_count := int(math.sqrt(token_count * height / width)):
                column_count = min(row_count * width // height, token_count // row_count)
                return Stage(name, (channel_count, row_count, column_count), "tokens")
        return None

    @cached_property
    def _declared_names(self) -> list[str]:
        """The stage modules in timm's `feature_info`, or the backbone's `stages` if those names do not exist."""
        feature_info = getattr(self._backbone, "feature_info", None) or []
        names = [entry["module"] for entry in getattr(feature_info, "info", feature_info)]
        if self.version == 1:
            return names
        existing_names = dict(self._backbone.named_modules()).keys()
        stage_names = [f"stages.{index}" for index in range(len(names))]
        return stage_names if existing_names.isdisjoint(names) and existing_names >= set(stage_names) else names

    @cached_property
    def _main_stage_names(self) -> list[str]:
        names = [name for name in self._declared_names if name in self._stages_by_name]
        if self.version > 1 and not set(self._declared_names[-_STAGE_COUNT:]) <= set(names):
            raise UserError(
                "The model's stages have parallel branches or are not modules, so they have no indices. "
                "Specify modules by name in the plugin's stage option, as in --set PLUGIN.stages=NAME. "
                f"{format_suggestion('', self._stages_by_name)}"
            )
        names = names or self._find_last_module_per_shape()
        if names and len({self._stages_by_name[name].shape for name in names}) == 1 and len(names) > _STAGE_COUNT:
            # A non-hierarchical transformer. The last block is excluded: its patch tokens never reach the class token.
            block_counts = (len(names) * index // _STAGE_COUNT for index in range(1, _STAGE_COUNT + 1))
            return [names[min(block_count, len(names) - 1) - 1] for block_count in block_counts]
        return names[-_STAGE_COUNT:]

    def _find_last_module_per_shape(self) -> list[str]:
        """Find the last outermost module that outputs each feature shape, for a backbone without `feature_info`."""
        names: list[str] = []
        for depth in range(_MAX_MODULE_DEPTH):
            name_by_shape = {
                stage.shape: name
                for name, stage in self._stages_by_name.items()
                if name.count(".") <= depth and stage.shape[1:] != (1, 1) and stage.shape != self._image_shape
            }
            if len(names) < min(len(name_by_shape), _STAGE_COUNT):
                names = [name for name in self._stages_by_name if name in name_by_shape.values()]
        return names
