"""Compare the batched RandAugment and AutoAugment with timm and torchvision."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import auto_augment
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from robustkit.testing import FAKE_DEVICE, FakeDeviceMode
from robustkit_training import augmentation_policies
from robustkit_training.augmentation_policies import apply_auto_augment, apply_rand_augment, get_rand_augment_ranges
from robustkit_training.consistency import apply_strong_augmentation
from robustkit_training.image_operations import Operation, apply_operations

HEIGHT, WIDTH = 40, 56
TIMM_OPERATIONS = auto_augment.rand_augment_transform("rand-m9-inc1").ops


def create_smooth_images(image_count, channel_count=3):
    images = F.interpolate(torch.rand(image_count, channel_count, 5, 7), (HEIGHT, WIDTH), mode="bilinear")
    return (images * 230 + 10).byte()


def convert_timm_name(name):
    return Operation[name.removesuffix("Increasing").removesuffix("Rel")]


def apply_operation(images, operation, magnitude, mode, fill):
    operations, magnitudes = torch.full((len(images),), operation), torch.full((len(images),), float(magnitude))
    return apply_operations(images, operations, magnitudes, {mode: True}, fill)


def record_draws(monkeypatch, policy, image_count):
    """Return the (operations, magnitudes, interpolations, fill) per layer of `policy`."""
    layers = []
    monkeypatch.setattr(
        augmentation_policies,
        "apply_operations",
        lambda images, *operation_arguments: layers.append(operation_arguments) or images,
    )
    policy(torch.zeros(image_count, 1, HEIGHT, WIDTH))
    return layers


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", [operation.name for operation in TIMM_OPERATIONS])
def test_rand_augment_operation_matches_timm(monkeypatch, name, channel_count):
    images, operation = create_smooth_images(2, channel_count), convert_timm_name(name)
    start, end = get_rand_augment_ranges(HEIGHT, WIDTH)[operation]
    for level, sign, mode in ((3.3, 1, "bilinear"), (9.1, -1, "bicubic"), (10, -1, "bilinear")):
        monkeypatch.setattr(random, "random", lambda sign=sign: float(sign < 0))
        parameters = {"img_mean": (128,) * channel_count, "interpolation": Image.Resampling[mode.upper()]}
        reference = auto_augment.AugmentOp(name, 1, level, parameters)
        expected = torch.stack([pil_to_tensor(reference(to_pil_image(image))) for image in images])
        magnitude = (start + (end - start) * level / 10) * (sign if operation >= Operation.Color else 1)
        # Pillow truncates where we round, and its cubic kernel has a = -1 where torch's has -0.75.
        is_cubic = operation >= Operation.Rotate and mode == "bicubic"
        tolerance = 3 if is_cubic else int(operation >= Operation.Color or name == "AutoContrast")
        actual = apply_operation(images, operation, magnitude, mode, 128)
        torch.testing.assert_close(actual.int(), expected.int(), atol=tolerance, rtol=0)


def test_rand_augment_distribution_matches_timm(monkeypatch):
    layers = record_draws(monkeypatch, lambda images: apply_rand_augment(images, 9), 3000)
    assert len(layers) == auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1").num_layers
    operations, magnitudes = (torch.cat([layer[index] for layer in layers]) for index in (0, 1))
    expected = {
        convert_timm_name(timm_operation.name): timm_operation.prob / len(TIMM_OPERATIONS)
        for timm_operation in TIMM_OPERATIONS
    }
    actual = {
        operation: occurrence_count / len(operations)
        for operation, occurrence_count in Counter(operations.tolist()).items()
    }
    assert actual.pop(Operation.Identity) == pytest.approx(0.5, abs=0.03)
    assert actual == pytest.approx(expected, abs=0.01)
    levels = magnitudes[operations == Operation.Rotate] / 3
    assert (levels.abs().mean(), levels.abs().std(), (levels < 0).float().mean()) == pytest.approx(
        (9, 0.5, 0.5), abs=0.12
    )
    assert levels.abs().max() <= 10
    assert (magnitudes[operations < Operation.Color] >= 0).all()
    assert layers[0][2]["bicubic"].float().mean() == pytest.approx(0.5, abs=0.04)


def test_auto_augment_sub_policies_match_torchvision(monkeypatch):
    images, reference = create_smooth_images(2), v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)
    steps = [step for sub_policy in reference._policies for step in sub_policy]
    table = augmentation_policies.get_auto_augment_table(HEIGHT, WIDTH)
    for (name, probability, level), row in zip(steps, table, strict=True):
        assert row[:2] == (Operation[name], probability)
        reference._policies = [[(name, 1, level)]]
        for draw in (0.0, 0.9):  # torchvision negates the magnitude if its draw is at most 0.5.
            monkeypatch.setattr(torch, "rand", lambda _, draw=draw: torch.tensor(draw))
            expected = reference(images).int()
            differences = [
                (apply_operation(images, Operation[name], sign * row[2], "nearest", 0) - expected).abs()
                for sign in ((1, -1) if Operation[name] >= Operation.Color else (1,))
            ]
            # A coordinate midway between two pixels may round to either pixel.
            assert min((difference > 1).float().mean() for difference in differences) <= 0.002 * ("Shear" in name), name


def test_auto_augment_distribution_matches_policy(monkeypatch):
    sub_policies = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)._policies
    layers = record_draws(monkeypatch, apply_auto_augment, 4000)
    for steps, (operations, *_) in zip(zip(*sub_policies, strict=True), layers, strict=True):
        expected = np.zeros(len(Operation))
        for name, probability, _ in steps:
            expected[[Operation[name], Operation.Identity]] += probability, 1 - probability
        actual = operations.bincount(minlength=len(Operation)) / len(operations)
        np.testing.assert_allclose(actual, expected / len(steps), atol=0.025)


@pytest.mark.parametrize("policy", [apply_strong_augmentation, lambda images: apply_rand_augment(images, 9)])
def test_accelerator_path_matches_cpu_without_host_synchronization(policy):
    images = create_smooth_images(96) / 255
    torch.manual_seed(1)
    expected = policy(images)
    with FakeDeviceMode():
        torch.manual_seed(1)
        actual = policy(images.to(FAKE_DEVICE))
        assert actual.device == FAKE_DEVICE
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert not torch.equal(policy(images), expected)
    # Meta tensors have no values, so a copy to the host or a data-dependent shape raises.
    assert policy(images.to("meta")).shape == images.shape
