import json

import pytest

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import QUICK_SETTINGS, save_image_directory


def test_run_is_evaluated_only_on_held_out_test_images(run):
    held_out_ids = json.loads((run / "split.json").read_text())
    for model in (run, str(run), robustkit.load(run)):
        assert sorted(run_quiet_evaluation(model).per_image["id"]) == sorted(held_out_ids["test"])
    assert not set(held_out_ids["test"]) & set(held_out_ids["validation"])


def test_missing_test_images_raise_user_error(tmp_path):
    directory = save_image_directory(tmp_path / "photos", *toy_images(40))
    training_result = robustkit.train(data=directory, plugins="natural", **QUICK_SETTINGS)
    for name in json.loads((training_result.run / "split.json").read_text())["test"]:
        (directory / name).unlink()
    with pytest.raises(UserError, match="the remaining images were used in training"):
        run_quiet_evaluation(training_result)


@pytest.mark.parametrize(
    ("plugin", "advice"), [("dfm", "applies only to `train`"), ("sdf", "applies only to `train`"), ("pgd", "--attacks")]
)
def test_plugins_other_than_input_transforms_are_rejected(toy_problem, plugin, advice):
    with pytest.raises(UserError, match=advice):
        run_quiet_evaluation(*toy_problem, plugins=plugin)
