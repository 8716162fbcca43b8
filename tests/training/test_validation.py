"""Validation, and the selection of the best epoch."""

import pytest
import torch
from torch import nn

import robustkit
from robustkit.training.validation import ValidationResult, Validator
from tests.helpers import QUICK_SETTINGS, FunctionModule, read_run_weights
from tests.training.helpers import create_skewed_data, train_small_run


def test_best_epoch_is_selected_by_validation_accuracy(npz, monkeypatch):
    def train_with_scores(scores, **settings):
        remaining_scores = iter(scores)
        monkeypatch.setattr(Validator, "validate_model", lambda *_: ValidationResult(*next(remaining_scores), False))
        return train_small_run(npz, schedule="constant", epochs=len(scores), **settings)

    scores = [(0.5, 0.2), (0.6, 0.4), (0.9, 0.3)]
    torch.testing.assert_close(
        read_run_weights(train_with_scores(scores), "best"), read_run_weights(train_with_scores(scores[:2]))
    )
    assert [epoch["best"] for epoch in train_with_scores(scores, plugins="natural").history] == [True] * 3


@pytest.mark.parametrize(("balance", "accuracy"), [("auto", 0.5), ("none", 14 / 16)])
def test_validation_detects_constant_predictor(monkeypatch, balance, accuracy):
    results, validate_model = [], Validator.validate_model
    monkeypatch.setattr(
        Validator, "validate_model", lambda *arguments: results.append(validate_model(*arguments)) or results[-1]
    )
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(768, 2), FunctionModule(lambda logits: logits + torch.tensor([1e3, 0]))
    )
    robustkit.train(data=create_skewed_data(), model=model, balance=balance, **QUICK_SETTINGS | {"epochs": 0})
    robustkit.train(data=create_skewed_data(), plugins="natural", **QUICK_SETTINGS | {"epochs": 4, "lr": 0.01})
    assert (results[0].clean_accuracy, results[0].robust_accuracy, results[0].is_collapsed) == (
        accuracy,
        accuracy,
        True,
    )
    assert results[0].tolerance == pytest.approx({"auto": 7, "none": 16}[balance] ** -0.5 - 1000**-0.5)
    assert not results[-1].is_collapsed


def test_collapsed_epoch_ranks_below_non_collapsed_epoch(npz, monkeypatch):
    collapsed_result, non_collapsed = ValidationResult(0.8, 0.8, True), ValidationResult(0.7, 0.0, False)
    results = iter([collapsed_result, non_collapsed, collapsed_result])
    monkeypatch.setattr(Validator, "validate_model", lambda *_: next(results))
    history = robustkit.train(data=npz, attack="fgsm", **QUICK_SETTINGS | {"epochs": 3}).history
    assert [epoch["best"] for epoch in history] == [True, True, False]


def test_later_epoch_within_tolerance_becomes_best(npz, monkeypatch):
    results = (ValidationResult(0.9, robust, False, tolerance=0.1) for robust in (0.5, 0.45, 0.38, 0.42))
    monkeypatch.setattr(Validator, "validate_model", lambda *_: next(results))
    history = robustkit.train(data=npz, attack="fgsm", **QUICK_SETTINGS | {"epochs": 4}).history
    assert [epoch["best"] for epoch in history] == [True, True, False, True]


def test_validate_every_skips_validation_without_changing_weights(npz):
    settings = QUICK_SETTINGS | {"data": npz, "plugins": "natural", "epochs": 5}
    sparse_result, dense_result = (robustkit.train(validate_every=interval, **settings) for interval in (2, 1))
    assert [epoch["epoch"] for epoch in sparse_result.history] == [2, 4, 5]
    assert [epoch["losses"] for epoch in sparse_result.history] == [
        dense_result.history[index]["losses"] for index in (1, 3, 4)
    ]
    torch.testing.assert_close(read_run_weights(sparse_result), read_run_weights(dense_result), atol=0, rtol=0)
