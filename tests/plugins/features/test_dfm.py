"""Test DFM's block and its insertion into backbones."""

import copy

import pytest
import torch
from scipy import ndimage
from torch import nn

import robustkit
from robustkit.testing import create_phase, toy_images
from robustkit_features.dfm import DfmBlock, DfmOptions
from robustkit_features.masks import draw_masks
from tests.helpers import QUICK_SETTINGS, read_run_weights
from tests.references import ReferenceDfm


def create_dfm_model(model, image_size=32, **options):
    return create_phase(
        toy_images(20, (3, image_size, image_size), 10), model, plugins="dfm", dfm=options, device="cpu"
    ).model.eval()


def create_custom_model():
    def create_stage(in_channels, out_channels):
        return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.GELU())

    return nn.Sequential(
        create_stage(3, 5),
        create_stage(5, 7),
        create_stage(7, 9),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(9, 10),
    )


def peek_masks(block, features):
    """Return the masks that the next forward pass of `block` will draw."""
    torch.manual_seed(1)
    masks = draw_masks(features, block.options.r1, block.options.r2)
    torch.manual_seed(1)
    return masks


def test_block_matches_equations_1_to_3():
    block, reference = DfmBlock(5, DfmOptions(r1=0.2, r2=0.4)).double(), ReferenceDfm(5).double()
    reference.load_state_dict(block.state_dict())
    features, grad_output = torch.randn(2, 3, 5, 6, 7, dtype=torch.float64)
    features.requires_grad_()
    outputs = reference(features, peek_masks(block, features)), block(features)
    torch.testing.assert_close(*outputs)
    pairs = zip(outputs, (reference, block), strict=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, [features, *module.parameters()], grad_output) for output, module in pairs)
    )


@pytest.mark.parametrize("options", [{"strategy": "s1"}, {"strategy": "s2"}, {"branches": "visual"}])
def test_block_variant_matches_its_equation(options):
    block, features = (
        DfmBlock(4, DfmOptions(r1=0.2, r2=0.4, **options)).double(),
        torch.randn(2, 4, 3, 9, dtype=torch.float64),
    )
    blurred_features = torch.from_numpy(
        ndimage.gaussian_filter(features.numpy(), 1, mode="nearest", radius=2, axes=(2, 3))
    )
    if "branches" in options:
        torch.manual_seed(1)
        expected = block.phi(features) * draw_masks(features, 0.2, 1)[0]
        torch.manual_seed(1)
    else:
        m1, m2 = peek_masks(block, features)
        expected = (
            features * m1 if options["strategy"] == "s1" else blurred_features * m1 + (features - blurred_features) * m2
        )
    torch.testing.assert_close(block(features), expected, atol=1e-6, rtol=0)


def test_mean_masks_are_deterministic_only_in_eval_mode():
    block, features = DfmBlock(4, DfmOptions(test_masks="mean")).eval(), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(block(features), 0.9 * features + 0.09 * block.phi(features))
    assert not torch.equal(block.train()(features), block(features))


def test_resnet18_parameter_count_matches_paper():
    model = create_dfm_model("cifar_resnet18", stages="1,2,4")
    added_parameter_count = sum(parameter.numel() for parameter in model.parameters()) - sum(
        parameter.numel() for parameter in model.backbone.parameters()
    )
    assert added_parameter_count == 922_368


@pytest.mark.parametrize(
    ("model", "stages", "expected_channels"),
    [
        ("cifar_resnet18", None, [64, 128, 512]),
        ("preact_resnet18", "layer3.0,input", [256, 3]),
        ("lenet", None, [6, 16]),
        ("resnet10t", None, [64, 128, 512]),
        ("convnext_atto", None, [40, 80, 320]),
        ("swin_tiny_patch4_window7_224", None, [96, 192, 768]),
        ("vit_tiny_patch16_224", None, [192, 192, 192]),
        (create_custom_model, "1,3", [5, 9]),
    ],
)
@pytest.mark.slow
def test_blocks_attach_to_backbone_stages(model, stages, expected_channels):
    def build_model(**options):
        torch.manual_seed(0)
        return create_dfm_model(model if isinstance(model, str) else model(), 64, stages=stages, **options)

    images, unmasked_model, masked_model = torch.rand(2, 3, 64, 64), build_model(r1=0, r2=0), build_model()
    blocks = masked_model.get_plugin_modules("dfm")
    assert [block.phi[0].in_channels for block in blocks] == expected_channels
    with torch.no_grad():
        assert not torch.equal(masked_model(images), masked_model(images))
        hooked_logits = unmasked_model(images)
        for hook in unmasked_model.features["dfm"]:
            hook.module = nn.Identity()
        torch.testing.assert_close(hooked_logits, unmasked_model(images), atol=1e-5, rtol=0)

    model_copy = copy.deepcopy(masked_model)
    model_copy(images).square().sum().backward()
    assert all(block.phi[0].weight.grad.any() for block in model_copy.get_plugin_modules("dfm"))
    assert all(block.phi[0].weight.grad is None for block in blocks)


def test_transformer_with_blocks_reloads_and_compiles():
    settings = QUICK_SETTINGS | {"epochs": 0, "model": "test_vit", "plugins": "dfm", "dfm.test_masks": "mean"}
    training_result = robustkit.train(data=toy_images(20, (3, 32, 32)), **settings)
    images = torch.rand(2, 3, 32, 32)
    compiled_model = torch.compile(robustkit.load(training_result), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled_model(images), training_result.model(images))


def test_unknown_stage_error_lists_valid_stages():
    with pytest.raises(robustkit.UserError, match=r"no stage 4.*2 \(layer2\)"):
        create_dfm_model("lenet", stages="1,4")


def test_second_phase_starts_from_first_phase_best_weights(npz):
    first_phase = robustkit.train(data=npz, plugins="at", **QUICK_SETTINGS)
    phases = [{"epochs": 1}, {"plugins": ["dfm"], "epochs": 0}]
    settings = {key: value for key, value in QUICK_SETTINGS.items() if key != "epochs"}
    two_phase = robustkit.train(data=npz, plugins="at", phases=phases, **settings)
    continued_result = robustkit.train(init=first_phase, plugins="at,dfm", epochs=0, **settings)
    for training_result in (two_phase, continued_result):
        weights = read_run_weights(training_result)
        assert any(key.startswith("features.dfm") for key in weights)
        assert all(torch.equal(weights[key], value) for key, value in read_run_weights(first_phase).items())
