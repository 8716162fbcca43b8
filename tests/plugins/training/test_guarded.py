"""Test the detection of catastrophic overfitting and the rollback."""

import copy

import pytest
import torch
from torch import nn

from robustkit.testing import create_phase, toy_images
from robustkit_training import guarded


def test_detection_triggers_rollback_and_pgd_updates(monkeypatch):
    data, detections = toy_images(16), iter([False, True, False])
    monkeypatch.setattr(guarded, "_detect_catastrophic_overfitting", lambda _: next(detections))
    phase = create_phase(
        data, "lenet", plugins="guarded", attack="n-fgsm", guarded={"every": 2, "recovery": 2}, lr=1e-3
    )
    initial_bias, radii_in_eps, bias_changes = copy.deepcopy(phase.model.backbone.head.bias), [], []
    for index in range(5):
        if index == 2:
            phase.model.backbone.head.bias.detach().add_(0.5)
        update = phase.create_update([data], index)
        phase.apply_update(update)
        radii_in_eps.append(round(((update.steps[0].adversarial - update.steps[0].clean).abs().max() * 255 / 8).item()))
        bias_changes.append((phase.model.backbone.head.bias - initial_bias).abs().max())
    assert radii_in_eps == [3, 3, 1, 1, 3]
    assert max(bias_changes) < 0.1


@pytest.mark.parametrize("is_overfitted", [False, True])
def test_detector_fires_only_for_overfitted_model(is_overfitted):
    class RadialClassifier(nn.Module):
        """Correct at distances 0 and ε from the image. With `is_overfitted`, incorrect near distance ε / 2."""

        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.zeros(1))

        def forward(self, images):
            distance = (images - 0.5).abs().mean((1, 2, 3)) / 0.1
            incorrect_logit = (1.2 - 20 * (distance - 0.5) ** 2) if is_overfitted else distance / 2
            return torch.stack(
                [torch.ones_like(incorrect_logit) * 0.8, incorrect_logit + 1e-3 * images.mean((1, 2, 3))], 1
            )

    images = 0.5 + 1e-3 * torch.randn(20, 1, 4, 4)
    phase = create_phase(
        (images, torch.arange(20) % 2), RadialClassifier(), plugins="guarded", attack="fgsm", eps=0.1, augment="none"
    )
    update = phase.create_update([(images, torch.zeros(20).long())])
    assert guarded._detect_catastrophic_overfitting(update) == is_overfitted
