"""Compare the training objectives, in value and gradient, with float64 transcriptions of their equations."""

import pytest
import torch

import robustkit
from robustkit.testing import create_phase, toy_images
from robustkit_training.consistency import apply_strong_augmentation, jensen_shannon
from robustkit_training.divergence import kl
from robustkit_training.mart import boosted_cross_entropy
from tests.helpers import QUICK_SETTINGS
from tests.plugins.comparisons import SETTINGS, UpdateComparison, Y
from tests.references import compute_cross_entropy, compute_kl


@pytest.mark.parametrize(("objective", "view"), [("natural", "clean"), ("at", "adversarial")])
def test_single_stream_loss_matches_cross_entropy(objective, view):
    comparison = UpdateComparison(objective)
    comparison.assert_loss_and_gradients(
        compute_cross_entropy(comparison.reference_model(*comparison.get_views(view)), Y)
    )


def test_trades_loss_matches_equation():
    comparison = UpdateComparison("trades")
    clean_logits, z_adv = map(comparison.reference_model, comparison.get_views("clean", "adversarial"))
    comparison.assert_loss_and_gradients(
        compute_cross_entropy(clean_logits, Y) + 6 * compute_kl(clean_logits.softmax(1), z_adv.softmax(1)).mean(),
        trades=6,
    )


def test_mart_loss_matches_equation():
    comparison = UpdateComparison("mart")
    clean_logits, z_adv = map(comparison.reference_model, comparison.get_views("clean", "adversarial"))
    clean_probabilities, p_adv = clean_logits.softmax(1), z_adv.softmax(1)
    max_incorrect_probability = torch.stack(
        [
            max(row[class_index] for class_index in range(3) if class_index != label)
            for row, label in zip(p_adv, Y, strict=True)
        ]
    )
    comparison.assert_loss_and_gradients(
        compute_cross_entropy(z_adv, Y)
        - (1.0001 - max_incorrect_probability).log().mean()
        + 5 * ((1 - clean_probabilities[range(8), Y]) * compute_kl(clean_probabilities, p_adv)).mean(),
        mart=5,
    )


def test_consistency_loss_matches_equation():
    comparison = UpdateComparison("consistency")
    first_view, second_view = comparison.get_views("adversarial", "second_adversarial")
    assert (first_view - second_view).abs().max() > 0.2, "the two views must come from independent augmentations"
    first_logits, second_logits = comparison.reference_model(first_view), comparison.reference_model(second_view)
    first_probabilities, second_probabilities = (first_logits / 0.5).softmax(1), (second_logits / 0.5).softmax(1)
    js_divergence = (
        compute_kl(first_probabilities, (first_probabilities + second_probabilities) / 2) / 2
        + compute_kl(second_probabilities, (first_probabilities + second_probabilities) / 2) / 2
    )
    comparison.assert_loss_and_gradients(
        (compute_cross_entropy(first_logits, Y) + compute_cross_entropy(second_logits, Y)) / 2 + js_divergence.mean(),
        adversarial=0.5,
        second_adversarial=0.5,
    )


@pytest.mark.parametrize("mean_over_classes", [False, True])
def test_adaad_loss_matches_equation(run, mean_over_classes):
    comparison = UpdateComparison("adaad", adaad={"teacher": run, "alpha": 0.7, "mean_over_classes": mean_over_classes})
    teacher = robustkit.load(run).double().requires_grad_(False)
    adversarial, clean = (
        compute_kl(teacher(x).softmax(1), comparison.reference_model(x).softmax(1)).mean()
        for x in comparison.get_views("adversarial", "clean")
    )
    comparison.assert_loss_and_gradients(
        (0.7 * adversarial + 0.3 * clean) / (3 if mean_over_classes else 1), adaad_adversarial=0.7, adaad_clean=0.3
    )


@pytest.mark.parametrize("objective", ["trades", "adaad"])
def test_attack_maximizes_objective_divergence(npz, objective):
    # A low-confidence teacher: with a confident one, maximising the divergence is like maximising cross-entropy.
    settings = QUICK_SETTINGS | {"epochs": 4, "lr": 0.01, "batch_size": 8, "augment": "shift,flip"}
    run = robustkit.train(data=npz, plugins="at", **settings).run
    teacher = robustkit.load(run)
    options = {"adaad.teacher": run} if objective == "adaad" else {}

    student = robustkit.load(run)
    student.backbone.head.weight.data.normal_(0, 0.5)

    def compute_divergence(plugins, **settings):
        comparison = UpdateComparison(plugins, model=student.backbone, augment="none", **settings)
        clean, adversarial = (view.float() for view in comparison.get_views("clean", "adversarial"))
        model = comparison.phase.model.eval()
        reference_logits = teacher(adversarial) if options else model(clean)
        return compute_kl(reference_logits.softmax(1), model(adversarial).softmax(1)).mean()

    assert compute_divergence(objective, **options) > 1.05 * compute_divergence("at")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_trades_attack_perturbs_every_image(run, precision):
    data = toy_images(128)
    phase = create_phase(data, robustkit.load(run), plugins="trades", **SETTINGS | {"precision": precision})
    (step,) = phase.create_update([data]).steps
    assert (step.adversarial - step.clean).abs().mean((1, 2, 3)).min() > 0.02


@pytest.mark.parametrize("loss", [kl, jensen_shannon, lambda _, z: boosted_cross_entropy(z, torch.tensor([0]))])
def test_losses_are_finite_for_extreme_logits(loss):
    logits = torch.tensor([[200.0, -200, 0]], requires_grad=True)
    value = loss(logits, -logits).sum()
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("channel_count", [1, 3])
def test_strong_augmentation_applies_cutout(channel_count):
    augmented_images = apply_strong_augmentation(torch.rand(6, channel_count, 16, 16) / 2 + 0.3)
    assert augmented_images.shape == (6, channel_count, 16, 16)
    assert ((augmented_images == 0).all(1).sum((1, 2)) >= 16).all()
