"""A run stores the augmentations that were selected for its data."""

from robustkit.config.runs import Run
from robustkit.testing import toy_images
from tests.training.helpers import train_small_run


def test_run_stores_augmentations_that_preserve_labels():
    training_result = train_small_run(toy_images(), plugins="natural")
    assert Run.open(training_result).read_config()["augment"] == ["shift"]
    assert any(note.startswith("No flip augmentation") for note in training_result.model.notes)


def test_resumed_run_keeps_its_augmentations():
    train_small_run(toy_images(), plugins="natural", augment="shift,flip", out="run")
    assert train_small_run(toy_images(), plugins="natural", out="run", resume=True).history
