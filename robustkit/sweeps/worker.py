"""Runs one task of a sweep, with its unfinished dependencies. Any number of processes may share one store."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from robustkit.attacks import example_cache
from robustkit.config.runs import Run
from robustkit.evaluation.pipeline import run_evaluation
from robustkit.evaluation.request import inherit_from_run
from robustkit.runtime import files, outputs, user_code
from robustkit.runtime.errors import UserError
from robustkit.sweeps.result import get_failure_path
from robustkit.sweeps.tasks import EvaluationTask, TrainingTask
from robustkit.training.pipeline import run_training
from robustkit.training.request import find_resumed_run, inherit_from_runs


@dataclass(frozen=True)
class Worker:
    """Runs tasks on one device."""

    device: str
    cache_directory: Path | None
    """The cache of transfer examples that tasks share. None disables it."""
    consent: user_code.Consent
    quiet: bool

    def run_task(self, task: EvaluationTask) -> None:
        """Train what `task` needs and evaluate it. An exception is written to the task's failure report, not raised."""
        outputs.remove_owned_files([get_failure_path(task.directory)], _is_failure_report)
        try:
            with example_cache.enable_example_cache(self.cache_directory) if self.cache_directory else nullcontext():
                for training in (task.training, *task.dependencies):
                    self._run_training_task(training)
                self._run_evaluation_task(task)
        except Exception as error:
            report_failure(task, error)

    def _run_training_task(self, task: TrainingTask) -> None:
        if task.is_finished():
            return
        for dependency in (*task.dependencies, *filter(None, [task.earlier_phases])):
            self._run_training_task(dependency)
        with _lock_task(task.directory), user_code.use_consent(self.consent):
            if task.is_finished():
                return
            resumed_run = find_resumed_run(task.directory, resume=True)
            earlier_run = Run(task.earlier_phases.directory) if task.earlier_phases else None
            run_training(
                inherit_from_runs(task.config.model_copy(update={"device": self.device}), resumed_run),
                output_directory=task.directory,
                resumed_run=resumed_run,
                # The user may delete the checkpoint of a finished run. All phases are then trained again.
                earlier_phases=earlier_run if earlier_run and earlier_run.checkpoint_path.exists() else None,
                trust_code=self.consent.trust_code,
                quiet=self.quiet,
            )
            files.write_text(task.completion_marker, "")

    def _run_evaluation_task(self, task: EvaluationTask) -> None:
        with _lock_task(task.directory), user_code.use_consent(self.consent):
            if task.is_finished():
                return
            run = Run.open(task.training.directory)
            run_evaluation(
                inherit_from_run(task.config.model_copy(update={"device": self.device}), run),
                run,
                output_directory=task.directory,
                resume=True,
                trust_code=self.consent.trust_code,
                quiet=self.quiet,
            )


@contextmanager
def _lock_task(directory: Path) -> Iterator[None]:
    """Acquire the task's file lock, blocking while another process holds it."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        yield


def report_failure(task: EvaluationTask, error: BaseException) -> None:
    """Write the task's failure report: a one-line summary of `error`, an empty line and the traceback."""
    summary = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    details = "".join(traceback.format_exception(error))
    outputs.require_writable(path := get_failure_path(task.directory), _is_failure_report)
    files.write_text(path, f"{' '.join(summary.split())}\n\n{details}")


def _is_failure_report(path: Path) -> bool:
    return re.match(r".*\n\n.*(Traceback|Error|Exception|BrokenProcessPool)", path.read_text("utf-8")) is not None
