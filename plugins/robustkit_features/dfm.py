from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustkit import Classifier, CommaSeparated, Options, Plugin, Stage, Stages, UserError, hookimpl
from robustkit_features.layers import create_convolution_block
from robustkit_features.masks import draw_masks

Ratio = Annotated[float, Field(ge=0, le=1)]


class DfmOptions(Options):
    stages: (
        Annotated[CommaSeparated[Annotated[int | str, Field(union_mode="left_to_right")]], Field(min_length=1)] | None
    ) = None
    """Stages by one-based index or module name; `input` is the image. By default 1, 2 and the last (4 in a ResNet)."""
    r1: Ratio = 0.01
    """The fraction of the visual features φ(f) that is dropped."""
    r2: Ratio = 0.1
    """The fraction of the residual f − φ(f) that is dropped."""
    strategy: Literal["s1", "s2", "s3"] = "s3"
    """The form of φ: the identity (s1), a Gaussian blur (s2) or a learned network (s3)."""
    branches: Literal["both", "visual"] = "both"
    """`visual` discards the residual."""
    test_masks: Literal["random", "mean"] = "random"
    """`mean` replaces the masks with their expectations at test time, which makes the model deterministic."""
    hidden: PositiveInt = 64
    """The width of the learned φ."""
    sigma: PositiveFloat = 1.0
    """The blur's σ under s2, in cells of the feature map."""


class DfmBlock(nn.Module):
    """Computes φ(f)·M₁ + (f − φ(f))·M₂, with new masks on every forward pass and no rescaling.

    Args:
        channel_count: The channel count of the NCHW features f.
        options: The block's options, or None for the defaults. `stages` is ignored.
    """

    def __init__(self, channel_count: int, options: DfmOptions | None = None) -> None:
        super().__init__()
        self.options = options = options or DfmOptions()
        self.phi: nn.Module = nn.Identity()
        if options.strategy == "s2":
            from kornia.filters import GaussianBlur2d

            self.phi = GaussianBlur2d(2 * round(2 * options.sigma) + 1, (options.sigma,) * 2, "replicate")
        elif options.strategy == "s3":
            self.phi = create_convolution_block(channel_count, options.hidden)

    def _create_masks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        r1, r2 = self.options.r1, self.options.r2 if self.options.branches == "both" else 1.0
        if self.training or self.options.test_masks == "random":
            return draw_masks(features, r1, r2)
        return torch.tensor(1 - r1), torch.tensor(1 - r2)

    def forward(self, features: Tensor) -> Tensor:
        m1, m2 = self._create_masks(features)
        # Rearranged as f·M₂ + φ(f)·(M₁ − M₂): less memory traffic, and exactly f where both masks are 1.
        return torch.addcmul(features * m2, self.phi(features), m1.sub_(m2))


class Dfm(Plugin):
    """Decoupled visual feature masking: randomly masks the visual and the residual component of the features."""

    options: DfmOptions
    capturable = True

    @hookimpl
    def feature_hook(self, stages: Stages) -> dict[Stage, nn.Module]:
        stage_keys = self.options.stages or (1, min(2, len(stages)), -1)
        return {
            stage: DfmBlock(stage.channels, self.options) for stage in dict.fromkeys(stages[key] for key in stage_keys)
        }

    @hookimpl
    def illustrate(self, image: Tensor, model: Classifier | None, brief: bool) -> dict[str, Tensor]:
        """Render the first block's components and output. Feature maps are averaged over channels."""
        block = next((module for module in (model.modules() if model else ()) if isinstance(module, DfmBlock)), None)
        if model is None or block is None:
            raise UserError("Illustrating 'dfm' requires its learned weights. Pass a run trained with dfm: --run RUN.")
        activations: list[Tensor] = []
        with block.register_forward_hook(lambda _, inputs, output: activations.extend([inputs[0], output])):
            model(image[None])
        features, masked_features = activations
        visual_component = block.phi(features)
        panels = (
            {} if brief else {"Visual component": visual_component[0], "Residual": (features - visual_component)[0]}
        )
        panels[f"DFM, r2 = {block.options.r2:g}"] = masked_features[0]
        if features.shape[1:] != image.shape:
            return {caption: panel.mean(0) for caption, panel in panels.items()}
        return {
            caption: (panel - panel.min()) / (panel.max() - panel.min() + 1e-12) for caption, panel in panels.items()
        }
