"""MeanSparse: its equation, calibration and straight-through gradient."""

import torch

import robustkit
from robustkit.testing import create_phase, toy_images
from robustkit_features.meansparse import MeanSparseOptions, MeanSparseUnit
from tests.helpers import QUICK_SETTINGS, read_run_weights


def test_unit_replaces_features_near_mean_and_has_identity_gradient():
    unit, features = MeanSparseUnit(2, MeanSparseOptions(alpha=0.5)).eval(), torch.randn(9, 2, 4, 4, requires_grad=True)
    mean, std = torch.tensor([0.3, -1.0]), torch.tensor([1.0, 2.0])
    unit.moments.running_mean, unit.moments.running_var = mean, std**2
    expected = features.detach().clone()
    for channel in range(2):
        expected[:, channel][(expected[:, channel] - mean[channel]).abs() < 0.5 * std[channel]] = mean[channel]
    assert torch.equal(unit(features), expected)
    assert torch.autograd.grad(unit(features).sum(), features)[0].eq(1).all()


def test_calibration_sets_statistics_and_preserves_weights(run):
    training_result = robustkit.train(init=run, plugins="meansparse", **QUICK_SETTINGS | {"epochs": 0})
    initial_weights, calibrated_weights = read_run_weights(run, "best"), read_run_weights(training_result, "best")
    assert all(torch.equal(calibrated_weights[key], value) for key, value in initial_weights.items())

    phase = create_phase(toy_images(), plugins="meansparse", augment="none", batch_size=10)
    first_block = phase.model.backbone.layer1.eval()
    all_images = torch.cat([images for images, _ in phase.batches()])
    features = first_block[1].forward(first_block[0](phase.model.normalize(all_images)))
    expected = features.mean((0, 2, 3)), features.var((0, 2, 3), correction=0)
    torch.testing.assert_close(phase.model.get_plugin_modules("meansparse")[0].mean_and_variance, expected)


def test_verdict_is_at_least_as_strong_as_pgd_with_either_gradient(run):
    training_result = robustkit.train(
        init=run, plugins="meansparse", meansparse={"alpha": 0.8}, **QUICK_SETTINGS | {"epochs": 0}
    )
    settings = {"data": toy_images(60, seed=7), "eps": 0.05, "quiet": True}
    true_gradient = robustkit.evaluate(
        training_result, attacks="pgd", meansparse={"straight_through": False}, **settings
    )
    pgd_result = robustkit.evaluate(training_result, attacks="pgd", **settings)
    verdict = robustkit.evaluate(training_result, verdict={"queries": 1}, **settings)
    assert true_gradient.per_image != pgd_result.per_image
    assert verdict.robust_accuracy <= min(true_gradient.robust_accuracy, pgd_result.robust_accuracy)
