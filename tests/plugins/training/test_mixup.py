"""The `mixup` plugin."""

import pytest
import torch
import torch.nn.functional as F

from robustkit.runtime.seeding import Seeds
from robustkit.testing import create_phase, toy_images
from robustkit_training.mixup import MixupOptions, mix_batch


@pytest.mark.parametrize("image_count", [4, 5])
@pytest.mark.parametrize("seed", range(6))
def test_mixing_weights_match_soft_labels(image_count, seed):
    images = torch.eye(image_count).view(image_count, image_count, 1, 1).expand(-1, -1, 16, 16).contiguous()
    with Seeds(seed).seed_global_rng():
        mixed_images, targets = mix_batch(images, torch.arange(image_count), image_count, MixupOptions(smoothing=0))
    torch.testing.assert_close(mixed_images.mean((2, 3)), targets)
    assert (targets.diagonal() >= 0.5).all()


def test_attack_and_loss_use_soft_labels():
    data = toy_images(12)
    phase = create_phase(data, "lenet", plugins="at,mixup", attack="fgsm", precision="fp32")
    (step,) = phase.create_update([data]).steps
    clean = step.clean.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(phase.model(clean), step.targets), clean)
    assert step.targets.max() < 0.94
    assert ((step.clean + 8 / 255 * gradient.sign()).clamp(0, 1) - step.adversarial).abs().mean() < 1e-4
    torch.testing.assert_close(
        step.backward()["adversarial"], F.cross_entropy(phase.model(step.adversarial), step.targets)
    )
