import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from robustkit import (
    BestCandidates,
    Options,
    Phase,
    Step,
    Update,
    View,
    create_untargeted_loss,
    hookimpl,
    run_projected_ascent,
)
from robustkit_training.basic import AdversarialTraining

_DETECTION_STEP_COUNT = 5
_MIN_ACCURACY_RATIO = 0.5
"""Without catastrophic overfitting, PGD accuracy is far above this fraction of the one-step accuracy."""
_MIN_ACCURACY_DROP = 0.15


class GuardedOptions(Options):
    every: PositiveInt = 50
    """The number of updates between checks for catastrophic overfitting."""
    recovery: PositiveInt = 200
    """The number of PGD updates after the first rollback. It doubles with every further rollback."""
    steps: PositiveInt = 3
    """The number of steps of the PGD attack used for training."""
    strong_from: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The fraction of the phase after which every update uses PGD; 1 disables this."""


def _run_pgd(step: Step, step_count: int, best: BestCandidates | None = None) -> Tensor:
    with step.attacked_model() as model:
        start, step_sizes = step.threat.random_start(step.clean), [min(2.5 / step_count, 1.25)] * step_count
        return run_projected_ascent(
            model, step.clean, step.threat, create_untargeted_loss(step.labels), start, step_sizes, best=best
        )


class Guarded(AdversarialTraining):
    """`at` for one-step attacks: on catastrophic overfitting, rolls back and temporarily trains with PGD."""

    options: GuardedOptions
    capturable = True

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        # The keys are stored in checkpoints. "sound": the weights at the last passed check; "collapses": the
        # rollback count; "pgd_left": the number of remaining PGD updates.
        self._state: dict[str, Any] = {"sound": copy.deepcopy(phase.model.state_dict()), "collapses": 0, "pgd_left": 0}

    @hookimpl
    def input_transform(self) -> list[View]:
        def select_examples(step: Step) -> Tensor:
            uses_pgd = self._state["pgd_left"] > 0 or step.progress >= self.options.strong_from
            return step.view("guarded_pgd" if uses_pgd else "guarded_cheap")

        return [
            View("adversarial", select_examples, at_inference=True, capturable=False),
            View("guarded_cheap", lambda step: step.attack(step.clean)),
            View("guarded_pgd", lambda step: _run_pgd(step, self.options.steps)),
        ]

    @hookimpl
    @contextmanager
    def around_update(self, update: Update) -> Iterator[None]:
        state = self._state
        if update.index % self.options.every == 0 and not state["pgd_left"]:
            if _detect_catastrophic_overfitting(update):
                update.model.load_state_dict(state["sound"])
                state["pgd_left"] = self.options.recovery * 2 ** state["collapses"]
                state["collapses"] += 1
            else:
                state["sound"] = copy.deepcopy(update.model.state_dict())
        yield
        state["pgd_left"] = max(state["pgd_left"] - 1, 0)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


def _detect_catastrophic_overfitting(update: Update) -> bool:
    """Return True if accuracy under PGD is far below accuracy under the training attack (Wong et al., 2020)."""

    def count_correct(step: Step) -> Tensor:
        best = BestCandidates(step.clean, step.labels)
        _run_pgd(step, _DETECTION_STEP_COUNT, best)
        is_correct = step.compute_attacked_logits(step.adversarial).argmax(1) == step.labels
        return torch.stack([is_correct, ~best.is_misclassified]).sum(1)

    correct_counts = update.all_reduce_sum(torch.stack([count_correct(step) for step in update.steps]).sum(0))
    one_step_accuracy, pgd_accuracy = (correct_counts / update.batch_size).tolist()
    accuracy_drop = one_step_accuracy - pgd_accuracy
    return bool(pgd_accuracy < _MIN_ACCURACY_RATIO * one_step_accuracy and accuracy_drop > _MIN_ACCURACY_DROP)
