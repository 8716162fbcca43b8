"""The diffusion sampler and the DiffPure and GDMP purifiers."""

import copy

import pytest
import torch
from diffusers import DDPMScheduler

import robustkit
from robustkit.evaluation import duration
from robustkit.runtime.seeding import Seeds
from robustkit_purify import diffusion as purifiers
from robustkit_purify.sampler import load_diffusion_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_sampler_matches_diffusers_scheduler(diffusion, prediction_type):
    diffusion_model, images = load_diffusion_model(str(diffusion), CPU), torch.rand(2, 3, 8, 8)
    scheduler = DDPMScheduler(clip_sample=False, prediction_type=prediction_type)
    with Seeds(0).seed_global_rng():
        expected = scheduler.add_noise(images, torch.randn_like(images), torch.tensor(3))
        for timestep in range(3, -1, -1):
            prediction = diffusion_model.network(expected, timestep).sample
            expected = scheduler.step(prediction, timestep, expected).prev_sample
    sampler = type(diffusion_model)(diffusion_model.network, diffusion_model.alpha_bars, prediction_type)
    with Seeds(0).seed_global_rng():
        actual = sampler.noise_and_denoise(images, 4, 4)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options_class", [purifiers.DiffPureOptions, purifiers.GdmpOptions])
def test_gradient_matches_finite_differences(diffusion, monkeypatch, options_class):
    fp64_model = copy.deepcopy(load_diffusion_model(str(diffusion), CPU))
    fp64_model.network.double()
    monkeypatch.setattr(purifiers, "load_diffusion_model", lambda *_: fp64_model)
    purifier = purifiers.Purifier(options_class(depth=20, steps=3, gradient_steps=3, rounds=2)).eval()

    def purify_with_fixed_seed(images):
        with Seeds(0).seed_global_rng():
            return purifier(images)

    images = (0.4 + 0.2 * torch.rand(1, 3, 8, 8, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.grad(purify_with_fixed_seed(images).sum(), images)[0].abs().mean() > 0.1
    assert torch.autograd.gradcheck(purify_with_fixed_seed, images, fast_mode=True)


def test_saved_activations_grow_by_one_image_per_step(diffusion):
    def count_saved_elements(step_count):
        element_counts, options = [], purifiers.DiffPureOptions(model=str(diffusion), gradient_steps=step_count)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: element_counts.append(tensor.numel()) or tensor, lambda inputs: inputs
        ):
            purifiers.Purifier(options).eval()(torch.rand(1, 3, 8, 8, requires_grad=True))
        return sum(element_counts)

    assert count_saved_elements(12) - count_saved_elements(2) <= 10 * (3 * 8 * 8)  # One image per additional step.


def test_guidance_reduces_distance_to_input(diffusion):
    images = torch.rand(4, 3, 8, 8)

    def measure_distance(scale):
        purifier = purifiers.Purifier(purifiers.GdmpOptions(model=str(diffusion), scale=scale, steps=12)).eval()
        return (purifier(images) - images).norm()

    unguided_distance, guided_distance = measure_distance(0), measure_distance(1000)
    assert guided_distance < 0.8 * unguided_distance


def test_evaluation_runs_white_box_and_transfer_attacks_and_estimates_duration(
    run, get_required_options, monkeypatch, capsys
):
    monkeypatch.setattr(duration, "SLOW_SECONDS", 0)
    settings = {
        "attacks": "eotpgd",
        "eotpgd": {"steps": 2, "draws": 2},
        "draws": 2,
        "limit": 4,
        **get_required_options("diffpure"),
    }
    result = robustkit.evaluate(run, plugins="diffpure", source="undefended", **settings)
    assert [row["access"] for row in result.attacks] == ["white-box", "transfer"]
    assert result.randomized
    assert "without its input transforms" in result.protocols[0]["description"]
    assert "Expect roughly 0:0" in capsys.readouterr().err
