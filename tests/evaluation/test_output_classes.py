"""Evaluation and training with the setting `classes`."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.evaluation.helpers import get_failed_checks, run_quiet_evaluation
from tests.evaluation.test_input_checks import FACTORY_SOURCE, SETTINGS, SHAPE, create_centroid_model
from tests.helpers import QUICK_SETTINGS, FunctionModule, save_image_directory

GROUPS = {"a": [0, 3, 4], "b": [1, 5]}  # Output 2 is unmapped.


def is_robust_by_linear_programming(linear, image, outputs, eps):
    """Return True if no other output can exceed all of `outputs` within the L∞ ball."""
    weight, bias = linear.weight.detach().numpy(), linear.bias.detach().numpy()
    bounds = [(max(value - eps, 0), min(value + eps, 1)) for value in image.flatten().tolist()]
    return not any(
        linprog(
            np.zeros(len(bounds)), weight[outputs] - weight[other], bias[other] - bias[outputs], bounds=bounds
        ).success
        for other in set(range(len(bias))) - set(outputs)
    )


@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_merged_robust_accuracy_equals_exact_solution(ends_in_softmax):
    linear, images, eps = nn.Linear(16, 6), torch.rand(40, 1, 4, 4), 0.04
    linear.bias.data = -linear.weight.detach().sum(1) / 2
    model = nn.Sequential(nn.Flatten(), linear)
    labels = model(images).argmax(1).where(model(images).argmax(1) != 2, 0)
    outputs = [GROUPS["a" if label in GROUPS["a"] else "b"] for label in labels.tolist()]
    expected_clean = [top in group for top, group in zip(model(images).argmax(1).tolist(), outputs, strict=True)]
    expected = [is_robust_by_linear_programming(linear, *pair, eps) for pair in zip(images, outputs, strict=True)]
    if ends_in_softmax:
        model.append(FunctionModule(lambda logits: (1000 * logits).softmax(1)))
    result = run_quiet_evaluation(model, images, labels, eps=eps, classes=GROUPS)
    assert 0 < sum(expected) < sum(expected_clean) < len(images)
    assert (result.per_image["clean"], result.per_image["robust"]) == (expected_clean, expected)
    assert list(result.per_class) == ["a", "b"]
    assert ("softmax_outputs" in get_failed_checks(result)) == ends_in_softmax


def test_class_order_error_gives_working_flag(run_cli):
    names = list(map(str, range(12)))
    images, labels = toy_images(48, SHAPE, len(names))
    save_image_directory(Path("images"), images, labels, names)
    Path("network.py").write_text(FACTORY_SOURCE)
    torch.save(
        create_centroid_model(images, labels, [sorted(names).index(name) for name in names]).state_dict(), "w.pt"
    )
    command = ["eval", "--model=network.py:create", "--weights=w.pt", "--data=images", "--attacks=fgsm", "--json"]
    error_message = run_cli(*command).err
    flags = shlex.split(error_message[error_message.index("--classes") :])
    assert run_cli(*command, *flags).json["clean_accuracy"] == 1


def test_changed_classes_file_prevents_resume():
    images, labels = toy_images(12, SHAPE, 3)
    model = create_centroid_model(images, labels, [0, 1, 2])
    settings = SETTINGS | {"data": save_image_directory(Path("images"), images, labels), "out": "out"}
    Path("classes.csv").write_text("output,class\n0,a\n1,b\n2,c\n")
    for resume in (False, True):
        assert robustkit.evaluate(model, classes=Path("classes.csv"), resume=resume, **settings).clean_accuracy == 1
    Path("classes.csv").write_text("output,class\n0,b\n1,a\n2,c\n")
    with pytest.raises(UserError, match="classes was"):
        robustkit.evaluate(model, classes="classes.csv", resume=True, **settings)


def test_merging_leaves_loaded_model_unchanged(run):
    model = robustkit.load(run)
    merged, plain = (robustkit.evaluate(model, classes=classes, **SETTINGS) for classes in ("x,y,y", None))
    assert merged.per_image["prediction"] == [min(output, 1) for output in plain.per_image["prediction"]]
    assert merged.per_image["label"] == [min(label, 1) for label in plain.per_image["label"]]
    assert list(plain.per_class) == ["0", "1", "2"]


def test_training_keeps_class_order_of_initial_weights():
    images, labels = toy_images(45, SHAPE, 3)
    Path("network.py").write_text(FACTORY_SOURCE)
    torch.save(create_centroid_model(images, labels, [2, 0, 1]).state_dict(), "w.pt")
    settings = QUICK_SETTINGS | {"model": "network.py:create", "weights": "w.pt", "plugins": "natural", "lr": 1e-6}
    settings["data"] = save_image_directory(Path("images"), images, labels)
    trained = robustkit.train(classes="b,c,a", **settings)
    assert trained.model.spec.classes == ("b", "c", "a")
    assert robustkit.evaluate(trained, trust_code=True, **SETTINGS).clean_accuracy == 1
    with pytest.raises(UserError, match="Only `eval` merges"):
        robustkit.train(classes="a,a,b", **settings)
