"""ConvNeXt and ViT with a stem of 3×3 convolutions instead of the patch embedding (Singh et al., 2023)."""

from typing import Any

from torch import nn

from robustkit import UserError

PREFIX = "convstem_"


def _create_stem(in_channels: int, layer_specs: list[tuple[int, int]]) -> nn.Sequential:
    """Create a 3×3 convolution, a channel LayerNorm and a GELU for each (width, stride) in `layer_specs`."""
    from timm.layers.norm import LayerNorm2d

    stem = nn.Sequential()
    for width, stride in layer_specs:
        stem.extend([nn.Conv2d(in_channels, width, 3, stride, 1), LayerNorm2d(width), nn.GELU()])
        in_channels = width
    return stem


def replace_stem(model: Any) -> nn.Module:
    """Replace the patch embedding of a timm model with a newly initialised ConvStem.

    Args:
        model: A ConvNeXt with 4 px patches, or a ViT with 16 px patches. It is modified in place.

    Returns:
        `model`.

    Raises:
        UserError: `model` is another architecture, or a ViT whose image sides are not multiples of 16.
    """
    from timm.models.convnext import ConvNeXt
    from timm.models.vision_transformer import VisionTransformer

    if isinstance(model, ConvNeXt) and (patch_conv := model.stem[0]).stride == (4, 4):
        width = patch_conv.out_channels
        assert isinstance(width, int) and isinstance(patch_conv.in_channels, int)  # noqa: PT018
        later_specs = [(width * 3 // 4, 2), (width, 1)] if width > 96 else [(width, 2)]
        model.stem = _create_stem(patch_conv.in_channels, [(width // 2, 2), *later_specs])
    elif isinstance(model, VisionTransformer) and (embedding := model.patch_embed).proj.stride == (16, 16):
        if any(side_length % 16 for side_length in embedding.img_size):
            raise UserError(
                f"A ConvStem ViT requires image sides that are multiples of 16; got {embedding.img_size}. Set --size."
            )
        width = embedding.proj.out_channels
        stem = _create_stem(embedding.proj.in_channels, [(width // divisor, 2) for divisor in (8, 4, 2, 1)])
        embedding.proj = stem.append(nn.Conv2d(width, width, 1))
    else:
        raise UserError(
            f"The prefix {PREFIX} requires a timm ConvNeXt, or a ViT with 16 px patches; got {type(model).__name__}."
        )
    return model  # type: ignore[no-any-return]
