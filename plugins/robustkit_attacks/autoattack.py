"""AutoAttack and its component attacks (Croce and Hein, 2020), through pyautoattack."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pyautoattack
import torch
from pydantic import PositiveInt
from torch import Tensor

from robustkit import Attack, Options, Target, Threat, hookimpl
from robustkit_attacks.model_adapter import ModelAdapter


def create_autoattack_suite(
    adapter: ModelAdapter, threat: Threat, device: torch.device, version: str = "standard"
) -> Any:
    """Create a `pyautoattack.AutoAttack`, seeded from torch's global generator and limited to the model's classes."""
    seed = int(torch.randint(2**31, ()))
    suite = pyautoattack.AutoAttack(
        adapter, device=device, eps=threat.eps, norm=threat.norm.capitalize(), seed=seed, version=version
    )
    for component in (suite.apgd_targeted, suite.fab):
        component.n_target_classes = min(component.n_target_classes, adapter.model.traits.classes - 1)
    return suite


class AutoAttackOptions(Options):
    version: Literal["standard", "plus", "rand"] = "standard"
    """The set of component attacks. Use `rand` for randomized models."""


class AutoAttack(Attack):
    """The standard benchmark ensemble, on the unmodified model: in fp32 and without gradient repair."""

    options: AutoAttackOptions
    own_batching = True

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        adapter = ModelAdapter(model, images, pad_to_square=threat.norm != "linf")
        suite = create_autoattack_suite(adapter, threat, images.device, self.options.version)
        with model.disable_features(bf16=True, gradient_repair=True):
            examples, _ = suite.run_standard_evaluation(adapter.pad_images(images), labels, batch_size=model.batch_size)
        return adapter.crop_images(examples)


class ComponentAttack(Attack, ABC):
    """Base class for one component of AutoAttack. It returns the clean image where the attack fails."""

    @abstractmethod
    def run_component(self, suite: Any, images: Tensor, labels: Tensor) -> Any:
        """Configure this component of `suite`, run it, and return its examples."""

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        adapter = ModelAdapter(model, images, pad_to_square=threat.norm != "linf")
        # These attacks stop on the decision boundary, where bf16 and fp32 predictions can differ.
        with model.disable_features(bf16=True):
            suite = create_autoattack_suite(adapter, threat, images.device)
            return adapter.crop_images(self.run_component(suite, adapter.pad_images(images), labels))


class IterationOptions(Options):
    steps: PositiveInt = 100
    """Number of iterations in each run."""
    restarts: PositiveInt = 1
    """Number of runs, each on the images that are still classified correctly."""


class ApgdOptions(IterationOptions):
    draws: PositiveInt = 1
    """Number of passes over which each gradient is averaged, for a randomized model."""
    keep: Literal["success", "loss"] = "success"
    """`success` returns a misclassified point or the clean image; `loss` the highest-loss point, as in training."""


def _rebuild_apgd(component: Any, options: IterationOptions, **extra_arguments: Any) -> Any:
    """Reconstruct `component` with `options`, because APGD's constructor derives its checkpoints from `n_iter`."""
    arguments = {
        name: getattr(component, name) for name in ("norm", "eps", "seed", "device", "use_largereps", "logger")
    }
    arguments["use_largereps"] &= options.steps >= 10  # Each of its three decreasing budgets needs several steps.
    return type(component)(
        component.model, n_iter=options.steps, n_restarts=options.restarts, **arguments, **extra_arguments
    )


class Apgd(ComponentAttack):
    """Auto-PGD on the cross-entropy."""

    options: ApgdOptions
    training_options: ClassVar[Mapping[str, Any]] = {"steps": 10, "keep": "loss"}
    loss: ClassVar[str] = "ce"

    def run_component(self, suite: Any, images: Tensor, labels: Tensor) -> Any:
        apgd = _rebuild_apgd(suite.apgd, self.options, loss=self.loss, eot_iter=self.options.draws)
        return apgd.perturb(images, labels, best_loss=self.options.keep == "loss")


class ApgdDlr(Apgd):
    """Auto-PGD on the difference-of-logits ratio, which is invariant to the scale of the logits."""

    loss = "dlr"


class TargetedOptions(IterationOptions):
    targets: PositiveInt = 9
    """Number of target classes, chosen by the highest clean logits."""


class ApgdTargeted(ComponentAttack):
    """Auto-PGD on the targeted difference-of-logits ratio, towards each of the top incorrect classes."""

    options: TargetedOptions

    def run_component(self, suite: Any, images: Tensor, labels: Tensor) -> Any:
        target_count = min(self.options.targets, suite.model.model.traits.classes - 1)
        return _rebuild_apgd(suite.apgd_targeted, self.options, n_target_classes=target_count).perturb(images, labels)


class FabOptions(TargetedOptions):
    per_target: bool = True
    """Run once per target class (FAB-T). Otherwise a single run computes every class's gradient at each step."""


class Fab(ComponentAttack):
    """Fast Adaptive Boundary: finds the nearest misclassified point, which counts if it is within the budget."""

    options: FabOptions

    def run_component(self, suite: Any, images: Tensor, labels: Tensor) -> Any:
        fab, options = suite.fab, self.options
        fab.n_iter, fab.n_restarts, fab.targeted = options.steps, options.restarts, options.per_target
        fab.n_target_classes = min(options.targets, suite.model.model.traits.classes - 1)
        return fab.perturb(images, labels)


class SquareOptions(Options):
    queries: PositiveInt = 5000
    """Number of forward passes per image."""


class Square(ComponentAttack):
    """Random search over squares, without gradients (Andriushchenko et al., 2020)."""

    options: SquareOptions

    def run_component(self, suite: Any, images: Tensor, labels: Tensor) -> Any:
        suite.square.n_queries = self.options.queries
        return suite.square.perturb(images, labels)
