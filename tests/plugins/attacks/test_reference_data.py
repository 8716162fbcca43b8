"""Attack strength on models of known robustness, from the directory `ROBUSTKIT_SHARED`."""

import runpy

import pytest
from safetensors.torch import load_file

import robustkit
from tests.plugins.attacks.helpers import evaluate_reference_model


@pytest.mark.parametrize("factory", ["small", "small_saturated"])
def test_verdict_matches_autoattack_with_30x_fewer_passes(shared, factory):
    result = evaluate_reference_model(shared, factory, 1000)
    assert result.clean_accuracy == pytest.approx(0.640)
    assert 0.28 < result.robust_accuracy <= 0.2901
    assert result.forward_passes + result.backward_passes < (2_315_301 + 593_299) / 30
    assert all(check["passed"] for check in result.checks)


@pytest.mark.slow
def test_pgd_matches_reference_accuracy(shared):
    assert evaluate_reference_model(shared, "small", 1000, attacks="pgd").robust_accuracy == pytest.approx(
        0.34, abs=0.01
    )


@pytest.mark.slow
def test_randomization_does_not_increase_robust_accuracy(shared):
    result = evaluate_reference_model(shared, "small_random", 500)
    assert result.randomized
    assert 0.26 < result.robust_accuracy <= 0.284 + 0.01
    assert result.forward_passes + result.backward_passes < 400 * result.samples


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "weights", "eps", "limit", "max_accuracy"),
    [("two_conv", "wk17a", 0.1, 10_000, 0.9565), ("four_conv", "trades", 0.3, 1000, 0.911)],
)
def test_verdict_reaches_known_accuracy_of_published_model(shared, factory, weights, eps, limit, max_accuracy):
    directory = shared / "mnist"
    settings = {"weights": directory / f"{weights}.safetensors", "eps": eps, "limit": limit, "quiet": True}
    result = robustkit.evaluate(f"{directory}/nets.py:{factory}", directory / "test.npz", **settings)
    assert max_accuracy - 0.02 < result.robust_accuracy <= max_accuracy
    assert result.forward_passes + result.backward_passes < 200 * limit


@pytest.mark.slow
def test_no_disguise_exceeds_its_reference_accuracy(shared):
    disguises, network = (
        runpy.run_path(shared / "models/disguises.py"),
        runpy.run_path(shared / "models/nets.py")["small"](),
    )
    network.eval().load_state_dict(load_file(shared / "models/small-at.safetensors"))
    evaluate_reference_model(shared, "small", 40, eps=0, save_adversarial="clean.safetensors")
    images, labels = map(load_file("clean.safetensors").get, ("images", "labels"))
    examples = disguises["strongest_examples"](network, images, labels, 8 / 255)
    for disguise in disguises["DISGUISES"]:
        model = disguises["Flat"](network, disguise).eval()
        accuracy = robustkit.evaluate(model, (images, labels), eps=8 / 255, quiet=True).robust_accuracy
        assert accuracy <= disguises["reference"](model, images, labels, examples) + 1e-6, disguise.__name__
