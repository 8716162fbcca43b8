"""Compares `verdict` with AutoAttack on published models, on models trained here to be difficult, and on disguises."""

import io
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyautoattack
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from benchmarks import evaluation
from benchmarks.evaluation import AttackInputs, load_attack_inputs
from benchmarks.harness import DEVICE, print_table, run_in_subprocess
from robustkit.builders.model_definitions import create_backbone
from tests.references import run_eot_attack

CIFAR_EPS = 8 / 255
TEST_COUNT = 500
"""The models that are trained here use the other 9,500 images of MNIST's test set."""


@dataclass(frozen=True)
class Case:
    name: str
    load_inputs: Callable[[int], AttackInputs]
    """Takes the number of images."""
    eps: float
    image_count: int
    autoattack_image_count: int
    """AutoAttack needs about 10,000 passes per robust image, so it runs only on this many."""
    norm: str = "linf"


def load_mnist_model(directory: Path, factory: str, weights: str, image_count: int) -> AttackInputs:
    model, weights = f"{directory}/mnist/nets.py:{factory}", f"{directory}/mnist/{weights}.safetensors"
    return load_attack_inputs(model, weights=weights, data=f"{directory}/mnist/test.npz", limit=image_count)


def load_cifar_model(directory: Path, factory: str, image_count: int) -> AttackInputs:
    model, weights = f"{directory}/models/nets.py:{factory}", f"{directory}/models/small-at.safetensors"
    return load_attack_inputs(model, weights=weights, data=f"{directory}/data/cifar10-jpeg", limit=image_count)


def load_autoattack_example(directory: Path, image_count: int) -> AttackInputs:
    """Load the ResNet-18 in pyautoattack's wheel. Its file predates torch 1.6, so it needs the full unpickler."""
    examples = Path(pyautoattack.__file__).parent / "examples"
    model = runpy.run_path(str(examples / "resnet.py"))["ResNet18"]()
    model.load_state_dict(torch.load(examples / "model_test.pt", "cpu", weights_only=False))
    return model.to(DEVICE).eval().requires_grad_(False), *load_cifar_model(directory, "small", image_count)[1:]


def take_gradient_step(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Tensor:
    """Take one step of size `eps`, with no random start. Under L∞ that is FGSM."""
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
    direction = gradient.sign() if norm == "linf" else F.normalize(gradient, dim=(1, 2, 3))
    return (images.detach() + eps * direction).clamp(0, 1)


def train_with_one_step(images: Tensor, labels: Tensor, norm: str, eps: float, epoch_count: int) -> nn.Module:
    """Train LeNet on the examples of `take_gradient_step`. The first epoch uses half of `eps`."""
    torch.manual_seed(1)
    model = create_backbone("lenet", tuple(images.shape[1:]), 10).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(epoch_count):
        for indices in torch.randperm(len(images)).split(64):
            examples = take_gradient_step(model, images[indices], labels[indices], norm, eps if epoch else eps / 2)
            optimizer.zero_grad()
            F.cross_entropy(model(examples), labels[indices]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def select_images(serialized_model: bytes, directory: Path, image_count: int) -> AttackInputs:
    _, images, labels = load_mnist_model(directory, "two_conv", "wk17a", image_count)
    return torch.load(io.BytesIO(serialized_model), weights_only=False), images, labels


def create_trained_case(
    directory: Path, name: str, norm: str, training_eps: float, epoch_count: int, eps: float
) -> Case:
    """Train a model. The case's name states its accuracy on its training attack, and under `verdict` at that budget."""
    _, images, labels = load_mnist_model(directory, "two_conv", "wk17a", 10_000)
    model = train_with_one_step(images[TEST_COUNT:], labels[TEST_COUNT:], norm, training_eps, epoch_count)
    images, labels = images[:TEST_COUNT], labels[:TEST_COUNT]
    examples = take_gradient_step(model, images, labels, norm, training_eps)
    one_step_accuracy = evaluation.score_examples(model, examples, labels, 1).mean()
    accuracy = evaluation.evaluate_and_rescore(model, images, labels, training_eps, norm)[1].mean()
    name += f" (at {training_eps}: one step {one_step_accuracy:.1%}, verdict {accuracy:.1%})"
    torch.save(model, buffer := io.BytesIO())
    return Case(name, partial(select_images, buffer.getvalue(), directory), eps, TEST_COUNT, TEST_COUNT, norm)


def iterate_cases(directory: Path, only: str) -> Iterator[Case]:
    cases = (
        Case("small", partial(load_cifar_model, directory, "small"), CIFAR_EPS, 1000, 1000),
        Case("trades", partial(load_mnist_model, directory, "four_conv", "trades"), 0.3, 10_000, 0),
        Case("wk17a", partial(load_mnist_model, directory, "two_conv", "wk17a"), 0.1, 10_000, 0),
        Case("wk17a, flat", partial(load_mnist_model, directory, "two_conv", "wk17a"), 1.0, 100, 100, "l2"),
        Case("resnet18", partial(load_autoattack_example, directory), 0.5 / 255, 16, 16),
    )
    yield from (case for case in cases if only in case.name)
    for name, *settings in (("fgsm", "linf", 0.3, 16, 0.1), ("l2", "l2", 1.5, 5, 1.5)):
        if only in name:
            yield create_trained_case(directory, name, *settings)


def measure_case(case: Case, autoattack_image_count: int | None) -> Iterator[list[Any]]:
    """Yield a row for `verdict` on all images of `case`, and one for the comparison with AutoAttack."""
    cells, image_count = [case.name, f"{case.norm} {case.eps:.3g}"], autoattack_image_count
    image_count = case.autoattack_image_count if image_count is None else image_count
    if image_count < case.image_count:
        load_inputs = partial(case.load_inputs, case.image_count)
        result = run_in_subprocess(evaluation.measure_verdict, load_inputs, case.eps, case.norm)
        accuracy = f"{len(result.robust_indices) / case.image_count:.2%}"
        yield [
            *cells,
            case.image_count,
            "",
            "",
            accuracy,
            "",
            "",
            f"{result.seconds:.0f}",
            f"{result.pass_count:,}",
            "",
            "",
        ]
    if image_count:
        yield [*cells, *evaluation.compare_attacks(partial(case.load_inputs, image_count), case.eps, case.norm)]


def measure_disguises(directory: Path) -> Iterator[list[Any]]:
    """Yield a row for each wrapper of `small` in disguises.py, and for its random variant."""
    sys.path.append(str(directory / "models"))
    import disguises

    def measure_row(name: str, model: nn.Module, images: Tensor, labels: Tensor, reference: float) -> list[Any]:
        result, scores = evaluation.evaluate_and_rescore(model, images, labels, CIFAR_EPS)
        failed_checks = ", ".join(check["name"] for check in result.checks if not check["passed"])
        pass_count = result.forward_passes + result.backward_passes
        return [name, len(images), f"{reference:.1%}", f"{scores.mean():.1%}", f"{pass_count:,}", failed_checks]

    network, images, labels = load_cifar_model(directory, "small", 100)
    examples = disguises.strongest_examples(network.backbone, images, labels, CIFAR_EPS)
    for form in (disguises.Nested, disguises.Flat):
        for disguise in disguises.DISGUISES:
            model = form(network.backbone, disguise).eval()
            reference = disguises.reference(model, images, labels, examples)
            yield measure_row(f"{disguise.__name__}, {form.__name__.lower()}", model, images, labels, reference)
    model, images, labels = load_cifar_model(directory, "small_random", 500)
    examples = run_eot_attack(model, images, labels, CIFAR_EPS)
    yield measure_row("small_random", model, images, labels, evaluation.score_examples(model, examples, labels).mean())


def main(directory: Path, only: str = "", autoattack_images: int | None = None) -> None:
    """Run the cases whose names contain ONLY: small, trades, wk17a, flat, resnet18, fgsm, l2 and disguises.

    DIRECTORY holds `models`, `mnist` and `data/cifar10-jpeg`. AUTOATTACK_IMAGES overrides the number of images on which
    AutoAttack runs.
    """
    if only != "disguises":
        rows = (row for case in iterate_cases(directory, only) for row in measure_case(case, autoattack_images))
        print_table(("Model", "Threat", *evaluation.HEADER), rows)
    if only in "disguises":
        header = ("Disguise", "Images", "Reference", "verdict", "Passes", "Failed checks")
        print_table(header, measure_disguises(directory))


if __name__ == "__main__":
    typer.run(main)
