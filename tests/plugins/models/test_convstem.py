"""The ConvStem architectures (Singh et al., 2023)."""

import pytest
import torch
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.builders.model_definitions import create_backbone
from tests.helpers import QUICK_SETTINGS


@pytest.mark.parametrize(
    ("name", "expected_layers"),
    [
        ("convnext_tiny", [(48, 2), (96, 2)]),
        ("convnext_base", [(64, 2), (96, 2), (128, 1)]),
        ("vit_small_patch16_224", [(48, 2), (96, 2), (192, 2), (384, 2), (384, 1)]),
    ],
)
def test_stem_widths_and_strides_match_paper(name, expected_layers):
    with torch.device("meta"):
        model = create_backbone(f"convstem_{name}", (3, 64, 64), 5)
        assert model(torch.empty(2, 3, 64, 64)).shape == (2, 5)
    stem = model.stem if "convnext" in name else model.patch_embed.proj
    assert [(layer.out_channels, layer.stride[0]) for layer in stem if isinstance(layer, nn.Conv2d)] == expected_layers


def test_convstem_trains_reloads_and_rejects_unsupported_backbone(npz):
    training_result = robustkit.train(
        recipe="singh", data=npz, model="convstem_test_vit", pretrained=False, size=32, **QUICK_SETTINGS
    )
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(robustkit.load(training_result)(images), training_result.model(images))
    with pytest.raises(UserError, match="ConvNeXt"):
        robustkit.train(data=npz, model="convstem_resnet18")
