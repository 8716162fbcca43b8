"""A frozen `Target` computes the same logits and input gradients as its model."""

import pytest
import torch
from torch import nn

from robustkit import Target
from robustkit.builders.model_definitions import create_backbone


class BranchingModel(nn.Module):
    """A convolution whose output also bypasses its BatchNorm, so the two must not be folded."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        features = self.conv(images)
        return (features + self.norm(features)).mean((2, 3))


@pytest.mark.parametrize("name", ["cifar_resnet18", "preact_resnet18", "resnet10t", "mobilenetv3_small_050", None])
def test_frozen_target_uses_current_batchnorm_state(name):
    model = create_backbone(name, (3, 32, 32), 4) if name else BranchingModel()
    images = torch.rand(4, 3, 32, 32)
    target = Target(model, images)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 2)
            module.weight.data.uniform_(0.5, 1.5)
    with target.freeze_model():
        _, gradient, logits = target.gradient(images, lambda _, outputs: outputs[:, 0])
    expected_logits = model.eval()(images.requires_grad_())
    (expected_gradient,) = torch.autograd.grad(expected_logits[:, 0].sum(), images)
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-4)
    assert torch.cosine_similarity(gradient.flatten(), expected_gradient.flatten(), 0) > 0.999
