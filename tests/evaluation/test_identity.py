"""Evaluations score only unseen images, and resume only with the same inputs."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.evaluation.helpers import get_failed_checks, run_quiet_evaluation
from tests.helpers import QUICK_SETTINGS, ROOT, FunctionModule, assert_same_weights, save_image_directory

SHAPE = (1, 12, 12)
IMAGES, LABELS = toy_images(40, SHAPE, 2)
TRAINING = QUICK_SETTINGS | {"model": "lenet", "plugins": "natural", "validation_attack": "fgsm"}
EVALUATION = {"attacks": "fgsm", "eps": 0.1}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return save_image_directory(tmp_path_factory.mktemp("photos"), IMAGES, LABELS)


@pytest.fixture(scope="module")
def photo_run(photos, tmp_path_factory):
    return robustkit.train(data=photos, out=tmp_path_factory.mktemp("run"), **TRAINING).run


def read_test_ids(run):
    return json.loads((Path(run) / "split.json").read_text())["test"]


def list_image_indices(ids):
    return sorted(int(Path(name).stem) for name in ids)


@settings(max_examples=3)
@given(order=st.permutations(range(40)))
def test_renaming_and_moving_change_no_result(photo_run, order):
    expected = run_quiet_evaluation(photo_run, **EVALUATION).per_image
    with tempfile.TemporaryDirectory() as directory:
        data = save_image_directory(Path(directory), IMAGES[order], LABELS[order])
        actual = run_quiet_evaluation(photo_run, data, **EVALUATION).per_image
        assert_same_weights(robustkit.train(data=data, **TRAINING), photo_run)
    for column in ("id", "name"):
        assert [order[int(Path(name).stem)] for name in actual.pop(column)] == [
            int(Path(name).stem) for name in expected.pop(column)
        ]
    assert actual == expected


def test_new_images_with_equal_names_are_all_scored(photo_run, tmp_path):
    data = save_image_directory(tmp_path / "new", *toy_images(40, SHAPE, 2, seed=7))
    assert run_quiet_evaluation(photo_run, data, **EVALUATION).samples == 40


@pytest.mark.parametrize("wrap", [tuple, lambda data: TensorDataset(*data), lambda data: iter([data])])
def test_training_images_in_memory_are_not_scored(photo_run, wrap):
    result = run_quiet_evaluation(photo_run, wrap((IMAGES, LABELS)), **EVALUATION)
    assert result.per_image["id"] == list_image_indices(read_test_ids(photo_run))


def test_weights_of_a_run_keep_its_test_images(photos, photo_run):
    weights = photo_run / "best.safetensors"
    assert run_quiet_evaluation("lenet", photos, weights=weights, **EVALUATION).per_image["id"] == read_test_ids(
        photo_run
    )
    assert read_test_ids(robustkit.train(data=photos, weights=weights, split_seed=3, **TRAINING)) == read_test_ids(
        photo_run
    )


def test_run_resumes_from_moved_data(photo_run, tmp_path):
    run, moved = (
        shutil.copytree(photo_run, "run"),
        save_image_directory(tmp_path / "moved", IMAGES.flip(0), LABELS.flip(0)),
    )
    assert_same_weights(robustkit.train(out=run, data=moved, resume=True, quiet=True), photo_run)
    assert list_image_indices(run_quiet_evaluation(run, **EVALUATION).per_image["id"]) == sorted(
        39 - index for index in list_image_indices(read_test_ids(photo_run))
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: (data / "a").rename(data / "z"), "its classes"),
        (lambda data: save_image_directory(data, IMAGES[:1].flip(2), LABELS[1:2]), "its images or labels"),
    ],
)
def test_changed_data_is_refused_without_modifying_the_run(photos, photo_run, edit, message):
    run, data = (Path(shutil.copytree(path, name)) for path, name in ((photo_run, "run"), (photos, "data")))
    edit(data)
    with pytest.raises(UserError, match=message):
        robustkit.train(out=run, data=data, resume=True, quiet=True)
    assert all((run / path.name).read_bytes() == path.read_bytes() for path in photo_run.iterdir())


def test_any_changed_pixel_label_or_weight_is_refused_on_resume():
    def create_inputs():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(144, 2)), IMAGES[:6].clone(), LABELS[:6].clone()

    run_quiet_evaluation(*create_inputs(), out="out", **EVALUATION)

    @given(st.sampled_from(["pixel", "label", "weight", "code"]), st.integers(0, 10_000))
    def check_change(target, index):
        model, images, labels = create_inputs()
        values = {"pixel": images, "label": labels, "weight": model[1].weight.data}.get(target)
        if values is None:
            model.append(FunctionModule(torch.neg))
        else:
            values.view(-1)[index % values.numel()] = 1 - values.view(-1)[index % values.numel()]
        with pytest.raises(UserError, match="have changed"):
            run_quiet_evaluation(model, images, labels, out="out", resume=True, **EVALUATION)

    check_change()
    assert run_quiet_evaluation(*create_inputs(), out="out", resume=True, **EVALUATION).samples == 6


def test_finished_evaluation_rewrites_other_examples(photo_run):
    run_quiet_evaluation(photo_run, out="out", save_adversarial="examples.safetensors", **EVALUATION)
    expected = load_file("examples.safetensors")["images"].clone()
    run_quiet_evaluation(photo_run, attacks="fgsm", eps=0, save_adversarial="examples.safetensors")
    run_quiet_evaluation(photo_run, out="out", resume=True, save_adversarial="examples.safetensors", **EVALUATION)
    assert torch.equal(load_file("examples.safetensors")["images"], expected)


@pytest.mark.parametrize("wrap", [tuple, lambda data: DataLoader(TensorDataset(*data), 50)])
def test_limit_covers_all_classes_of_sorted_data_in_memory(wrap):
    data = wrap((torch.rand(1200, 1, 2, 2), torch.arange(1200) // 300))
    result = run_quiet_evaluation(nn.Sequential(nn.Flatten(), nn.Linear(4, 4)), data, limit=8, **EVALUATION)
    assert np.bincount(result.per_image["label"]).tolist() == [2] * 4


def test_classes_of_sorted_tensors_are_counted_on_all(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef create(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(4, num_classes))"
    )
    result = run_quiet_evaluation("net.py:create", torch.rand(210, 1, 2, 2), torch.arange(210) // 70, **EVALUATION)
    assert len(result.per_class) == 3


def test_sampler_that_drops_images_is_refused(photo_run):
    with pytest.raises(UserError, match="Subset"):
        run_quiet_evaluation(photo_run, DataLoader(TensorDataset(IMAGES, LABELS), 8, sampler=range(20)))


@pytest.mark.parametrize("setting", [{"checkpoint": "last"}, {"dfm": {"r1": 0.5}}])
def test_load_settings_are_refused_for_a_loaded_model(setting):
    (run,) = ROOT.glob("tests/stored/format-1/trainings/*")
    with pytest.raises(UserError, match="already loaded"):
        run_quiet_evaluation(robustkit.load(run), **setting)


def test_truncated_test_image_is_found_before_training(photos, tmp_path):
    shutil.copytree(photos, "data/train")
    path = save_image_directory(tmp_path / "data/test", *toy_images(4, SHAPE, 2, seed=7)) / "a" / "0.png"
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UserError, match=r"0\.png"):
        robustkit.train(data="data", out="run", **TRAINING)
    assert not Path("run").exists()


def test_unfinished_run_fails_a_check(photo_run):
    assert "training_finished" not in get_failed_checks(run_quiet_evaluation(photo_run, **EVALUATION))
    config_path = Path(shutil.copytree(photo_run, "run")) / "config.toml"
    config_path.write_text(config_path.read_text().replace("epochs = 1", "epochs = 30"))
    checks = {check["name"]: check for check in run_quiet_evaluation(config_path.parent, **EVALUATION).checks}
    assert "epoch 1 of 30" in checks["training_finished"]["message"]


def test_commands_print_their_decisions(photos, capsys):
    training_result = robustkit.train(data=photos, **TRAINING | {"quiet": False})
    training_output = capsys.readouterr().err
    robustkit.evaluate(training_result.run, **EVALUATION)
    evaluation_output = capsys.readouterr().err
    for text in ("on 1×12×12 images", "normalised by mean", "in output order: a, b", "weights "):
        assert text in training_output
        assert text in evaluation_output
    assert "clean images only" in training_output
    assert "32 of 40 images are left out" in evaluation_output


def test_format_1_run_keeps_its_split(photo_run, tmp_path):
    run = Path(shutil.copytree(photo_run, "run"))
    (run / "split.safetensors").unlink()
    run_metadata = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(
        json.dumps({"format": 1, "versions": run_metadata["versions"], "model": run_metadata["model"]})
    )
    test_ids = ["a/0.png", "a/2.png", "b/1.png"]
    (run / "split.json").write_text(json.dumps({"test": test_ids, "validation": ["a/4.png", "b/3.png"]}))
    resumed_result = robustkit.train(out=run, resume=True, quiet=True)
    assert run_quiet_evaluation(resumed_result, **EVALUATION).per_image["id"] == test_ids
    assert run_quiet_evaluation(run, IMAGES, LABELS, **EVALUATION).per_image["id"] == [0, 1, 2]
    assert sorted(read_test_ids(robustkit.train(init=run, **QUICK_SETTINGS))) == test_ids
    new_data = save_image_directory(tmp_path / "new", *toy_images(40, SHAPE, 2, seed=7))
    assert run_quiet_evaluation(run, new_data, **EVALUATION).samples == 40
