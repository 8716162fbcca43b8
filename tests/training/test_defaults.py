"""Training defaults that depend on the dataset."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustkit.config.defaults import apply_training_defaults
from robustkit.config.schema import TrainConfig


@given(st.integers(2, 10**6), st.sampled_from([1, 8]))
def test_defaults_give_minimum_update_count_at_any_dataset_size(image_count, microbatch_count):
    config = apply_training_defaults(TrainConfig(data="photos"), 32, image_count, microbatch_count)
    assert config.epochs * max(image_count // config.batch_size, 1) >= 480
    assert config.batch_size >= 2 * microbatch_count


@pytest.mark.parametrize(
    ("image_count", "settings", "expected"),
    [
        (49_000, {}, (128, 30, 0.1, 5e-4)),
        (250, {}, (32, 69, 0.025, 0.06)),
        (250, {"batch_size": 50, "epochs": 3, "lr": 0.2}, (50, 3, 0.2, 5e-4)),
    ],
)
def test_defaults_depend_on_dataset_size_unless_overridden(image_count, settings, expected):
    config = apply_training_defaults(TrainConfig(data="photos", **settings), 32, image_count)
    assert (config.batch_size, config.epochs, config.lr, config.weight_decay) == pytest.approx(expected)


@pytest.mark.parametrize(("data", "augment"), [("digits", "none"), ("photos", "flip")])
def test_light_augmentation_does_not_flip_handwriting(data, augment):
    assert apply_training_defaults(TrainConfig(data=data, augment="light"), 32).augment == (augment,)
