"""Individual attacks match independent implementations and closed-form results."""

import pyautoattack
import pytest
import torch
import torch.nn.functional as F
import torchattacks
from torch import nn

from robustkit import Threat
from robustkit_attacks.spatial import warp_images
from tests.helpers import EPS, FunctionModule
from tests.plugins.attacks.helpers import run_attack


@pytest.mark.parametrize(
    ("name", "options", "create_reference"),
    [
        ("fgsm", {}, lambda model: torchattacks.FGSM(model, EPS)),
        (
            "pgd",
            {"steps": 10, "random_start": False, "keep": "last"},
            lambda model: torchattacks.PGD(model, EPS, EPS / 4, 10, False),
        ),
        ("fast-fgsm", {}, lambda model: torchattacks.PGD(model, EPS, 1.25 * EPS, 1)),
        ("eotpgd", {"steps": 10, "keep": "last"}, lambda model: torchattacks.EOTPGD(model, EPS, EPS / 4, 10)),
    ],
)
def test_gradient_attacks_match_torchattacks(toy_problem, name, options, create_reference):
    model, images, labels = toy_problem
    torch.manual_seed(3)
    examples = run_attack(name, model, images, labels, Threat("linf", EPS), **options)
    torch.manual_seed(3)
    assert ((examples - create_reference(model)(images, labels)).abs() > 1e-6).float().mean() < 0.005


def test_two_step_apgd_matches_pyautoattack():
    torch.manual_seed(0)
    nonlinear_model = nn.Sequential(
        nn.Flatten(), nn.Linear(48, 20), FunctionModule(lambda inputs: (9 * inputs).sin()), nn.Linear(20, 4)
    )
    images, labels = torch.rand(64, 3, 4, 4), torch.arange(64) % 4
    apgd = pyautoattack.autopgd_base.APGDAttack(nonlinear_model, n_iter=2, eps=0.1, device="cpu")
    apgd.init_hyperparam(images)
    expected = apgd.attack_single_run(images, labels, x_init=images)[0]
    torch.testing.assert_close(
        run_attack("apgd2", nonlinear_model, images, labels, Threat("linf", 0.1)), expected.detach()
    )


@pytest.mark.parametrize(("options", "step_size"), [({}, 1), ({"step": 1.5}, 1.5)])
def test_n_fgsm_is_not_projected(toy_problem, options, step_size):
    model, images, labels = toy_problem
    torch.manual_seed(3)
    examples = run_attack("n-fgsm", model, images, labels, Threat("linf", EPS), **options)
    torch.manual_seed(3)
    noisy_images = (images + (2 * torch.rand_like(images) - 1) * 2 * EPS).clamp(0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(noisy_images), labels), noisy_images)
    assert (
        (examples - (noisy_images + step_size * EPS * gradient.sign()).clamp(0, 1)).abs() > 1e-6
    ).float().mean() < 0.005
    assert (examples - images).abs().max() > 2.9 * EPS


def test_ddn_finds_boundary_distance_of_linear_model():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), torch.rand(8, 3, 8, 8) / 5 + 0.4
    logits, weight = model(images).detach(), model[1].weight.detach()
    boundary_distances = logits.diff().abs()[:, 0] / weight.diff(dim=0).norm()
    examples = run_attack("ddn", model, images, logits.argmax(1), Threat("linf", EPS), levels=2**16, steps=200)
    assert (model(examples).argmax(1) != logits.argmax(1)).all()
    torch.testing.assert_close((examples - images).flatten(1).norm(dim=1), boundary_distances, rtol=0.06, atol=1e-3)


def test_unit_flow_shifts_image_by_one_pixel():
    images = torch.rand(1, 3, 5, 8)
    torch.testing.assert_close(
        warp_images(images, torch.tensor([1.0, 0]).expand(1, 5, 8, 2))[..., :-1], images[..., 1:]
    )


def test_targeted_pgd_reaches_every_incorrect_class(toy_problem):
    model, images, labels = toy_problem
    repeated_images, repeated_labels = images[:1].expand(40, -1, -1, -1), labels[:1].expand(40)
    predictions = model(
        run_attack("pgd", model, repeated_images, repeated_labels, Threat("linf", 0.5), targeted=True)
    ).argmax(1)
    assert set(predictions.tolist()) == {1, 2, 3, 4}
