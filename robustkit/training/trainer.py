"""The training loop: runs the phases and epochs, selects the best weights, writes checkpoints and resumes from them."""

import copy
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from robustkit.builders.plugin_modules import attach_plugins
from robustkit.config.runs import Run
from robustkit.data.training_sample import create_sample_metadata
from robustkit.models.weights import Weights, copy_weights, write_weights
from robustkit.runtime.console import Reporter
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import write_state
from robustkit.runtime.seeding import Seeds
from robustkit.training.context import PhaseSpec, TrainingContext
from robustkit.training.objective import Objective
from robustkit.training.phase import TrainingPhase
from robustkit.training.signals import DeferredSignals
from robustkit.training.validation import Validator

_FINITE_CHECK_INTERVAL = 50
"""The number of updates between checks for non-finite values. Each check synchronises the host with the device."""


@dataclass
class TrainerState:
    """The progress of a run, stored in resume.pt. With the seed, it determines the data order and random draws."""

    phase: int = 0
    epoch: int = 0
    update: int = 0
    """The number of completed updates in the current epoch."""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """The sum of each stream's loss over those updates."""
    seconds: float = 0.0
    """The training time since the last validation."""
    best_score: tuple[float, ...] = ()
    best_weights: Weights = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    best_learned_weights: Weights = field(default_factory=dict)
    """The weights of the plugins' learned modules in the best epoch."""


def validate_phases(context: TrainingContext, phase_specs: Sequence[PhaseSpec]) -> None:
    """Build the modules and the objective of every phase on a copy of the model, to detect errors before training.

    Args:
        context: The objects that are common to all phases. Its model is not modified.
        phase_specs: The phases, in order.

    Raises:
        UserError: If the plugins of a phase cannot be attached to the model or combined into an objective.
    """
    model_copy = copy.deepcopy(context.model)
    for spec in phase_specs:
        attach_plugins(model_copy, spec.plugins, Seeds(0))
        Objective.from_plugins(
            spec.plugins, model_copy, Seeds(0), context.attack_runner.accepts_loss, context.attack_runner.name
        )


class Trainer:
    """Runs the phases of one training run.

    Args:
        context: The objects that are common to all phases.
        phase_specs: The phases, in order.
        validator: Measures the model after an epoch.
        reporter: Receives the progress and the epoch summaries.
        checkpoint: The contents of resume.pt, or None to start at the first phase.

    Raises:
        UserError: If any phase is invalid, including a later one.
    """

    def __init__(
        self,
        context: TrainingContext,
        phase_specs: Sequence[PhaseSpec],
        validator: Validator,
        reporter: Reporter,
        checkpoint: dict[str, Any] | None,
    ) -> None:
        self.context, self.phase_specs, self.validator, self.reporter = context, phase_specs, validator, reporter
        self.state = TrainerState(**checkpoint["position"]) if checkpoint else TrainerState()
        self.state.losses = {name: loss.to(context.device_config.device) for name, loss in self.state.losses.items()}
        if len(phase_specs) > 1:
            validate_phases(context, phase_specs)
        for spec in phase_specs[: self.state.phase]:
            attach_plugins(context.model, spec.plugins, Seeds(0))
        self.phase = TrainingPhase(context, phase_specs[self.state.phase])
        if checkpoint:
            self.phase.load_state_dict(checkpoint["phase"])
        self._signals = DeferredSignals()

    def train_to_end(self, run: Run) -> None:
        """Run all remaining epochs, and load the best weights of the last phase into the model.

        Args:
            run: The run directory, which receives the weights, checkpoints and metrics.

        Raises:
            UserError: If a loss or a weight becomes non-finite, or the disk is full.
        """
        self.run, self._last_checkpoint_time = run, time.monotonic()
        if self.context.distributed.is_rank_zero and self.state.best_weights:
            # If the process was killed between two writes, these files may not match the checkpoint.
            self._save_weights(best=self.state.best_weights)
            run.write_metrics(self.state.history)
        with self._signals:
            while True:
                self._run_phase()
                self.context.model.load_state_dict(self.state.best_weights)
                learned_weights = self.state.best_learned_weights
                self.phase.learned_modules.load_shared_weights(learned_weights)
                if self.state.phase + 1 == len(self.phase_specs):
                    return
                self.state = TrainerState(self.state.phase + 1, history=self.state.history)
                self.phase = TrainingPhase(self.context, self.phase_specs[self.state.phase])
                self.phase.learned_modules.load_shared_weights(learned_weights)

    def _run_phase(self) -> None:
        context, state, phase = self.context, self.state, self.phase
        self._last_clock_time = time.perf_counter()
        if not phase.epochs and not state.best_score:
            self._validate_and_save()
        remaining_update_count = (phase.epochs - state.epoch) * context.updates_per_epoch - state.update
        with self.reporter.track_progress("training", remaining_update_count * context.batch_size) as advance_progress:
            while state.epoch < phase.epochs:
                self._train_epoch(advance_progress)
                state.epoch += 1
                if state.epoch % (context.config.validate_every or 1) and state.epoch < phase.epochs:
                    state.update, state.losses = 0, {}
                else:
                    self._validate_and_save()

    def _train_epoch(self, advance_progress: Callable[[float], None]) -> None:
        context, state = self.context, self.state
        for losses in self.phase.train_epoch(state.epoch, state.update):
            state.losses = {name: state.losses.get(name, 0) + loss for name, loss in losses.items()}
            state.update += 1
            advance_progress(context.batch_size)
            if state.update % _FINITE_CHECK_INTERVAL == 0:
                self._check_finite_state()
            is_checkpoint_due = time.monotonic() - self._last_checkpoint_time >= context.config.checkpoint_seconds
            signal_number, should_save = context.distributed.all_reduce_max(
                [self._signals.pending_signal, is_checkpoint_due]
            )
            if signal_number or should_save:
                self._check_finite_state()
                self._save_checkpoint()
            if signal_number:
                self.reporter.log_message(
                    f"Saved a checkpoint on {signal.Signals(signal_number).name}. "
                    f"Continue with --resume --out {self.run.path}"
                )
                context.distributed.wait_for_ranks()
                self._signals.raise_signal(signal_number)
        self._check_finite_state()

    def _check_finite_state(self) -> None:
        checked_values = {f"The loss '{name}'": loss for name, loss in self.state.losses.items()}
        checked_values["A weight"] = torch.nn.utils.get_total_norm(self.context.model.parameters(), torch.inf)
        for description, value in checked_values.items():
            if not value.isfinite():
                raise UserError(
                    f"{description} is not finite in epoch {self.state.epoch + 1}. Try a lower --lr. "
                    f"{self.run.path} keeps its last finite checkpoint and the weights of earlier epochs."
                )

    def _validate_and_save(self) -> None:
        context, state, phase = self.context, self.state, self.phase
        model = phase.get_inference_model()
        result = self.validator.validate_model(model)
        clean, robust = result.clean_accuracy, result.robust_accuracy
        # Without adversarial training, robust accuracy is noise near zero and must not select the best epoch.
        score = (robust, clean) if phase.has_attacked_live_model else (clean, robust)
        if result.is_collapsed:  # A constant predictor's robust accuracy is the frequency of its class.
            score = (-2.0, 0.0)
        weights, is_best = copy_weights(model), (score[0] + result.tolerance, score[1]) >= state.best_score
        if is_best:
            state.best_score, state.best_weights = max(score, state.best_score), weights
            state.best_learned_weights = copy_weights(phase.learned_modules)
        event = {
            "event": "epoch",
            "phase": state.phase + 1,
            "epoch": state.epoch,
            "lr": phase.compute_learning_rate(max(state.epoch * context.updates_per_epoch - 1, 0)),
            "losses": {name: total.item() / context.updates_per_epoch for name, total in state.losses.items()},
            "validation_clean_accuracy": clean,
            "validation_robust_accuracy": robust,
            "best": is_best,
            "seconds": self._update_elapsed_time(),
        }
        state.history.append(event)
        state.update, state.losses, state.seconds = 0, {}, 0.0
        if context.distributed.is_rank_zero:
            self._save_weights(last=weights, **({"best": weights} if is_best else {}))
        self._save_checkpoint()
        if context.distributed.is_rank_zero:
            self.run.write_metrics(state.history)
            self.reporter.log_message(_format_epoch_event(event, phase.epochs, len(self.phase_specs)))
            self.emit_event(event)

    def _update_elapsed_time(self) -> float:
        """Add the time since the previous call to `state.seconds`, and return the sum."""
        previous_time, self._last_clock_time = self._last_clock_time, time.perf_counter()
        self.state.seconds += self._last_clock_time - previous_time
        return self.state.seconds

    @cached_property
    def _weights_metadata(self) -> dict[str, str]:
        return create_sample_metadata(self.run.record_path)

    def _save_weights(self, **weights_by_name: Weights) -> None:
        """Write the weights files, and update the model spec in run.json to match."""
        for name, weights in weights_by_name.items():
            write_weights(weights, self.run.get_weights_path(name), self._weights_metadata)
        self.run.write_json("run", self.run.read_json("run") | {"model": self.context.model.spec.to_json()})

    def _save_checkpoint(self) -> None:
        self._update_elapsed_time()
        if self.context.distributed.is_rank_zero:
            write_state(self.run.checkpoint_path, {"position": vars(self.state), "phase": self.phase.state_dict()})
        self._last_checkpoint_time = time.monotonic()

    def emit_event(self, event: dict[str, Any]) -> None:
        """Pass `event`, an entry of metrics.jsonl, to the `on_event` hook of each plugin of the current phase."""
        plugins = self.phase_specs[self.state.phase].plugins
        for name in plugins:
            with Seeds(self.context.config.seed).seed_global_rng("event", name, len(self.state.history)):
                plugins.call_hook(name, "on_event", event=event, run=self.run.path)


def _format_epoch_event(event: dict[str, Any], epoch_count: int, phase_count: int) -> str:
    prefix = f"phase {event['phase']} " if phase_count > 1 else ""
    losses = ", ".join(f"{name} {loss:.3f}" for name, loss in event["losses"].items())
    return (
        f"{prefix}epoch {event['epoch']:>{len(str(epoch_count))}}/{epoch_count}  "
        f"validation: clean {event['validation_clean_accuracy']:6.1%}, "
        f"robust {event['validation_robust_accuracy']:6.1%}{'*' if event['best'] else ' '} "
        f"losses: {losses or 'none'}  {event['seconds']:.1f} s"
    )
