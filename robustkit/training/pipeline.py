"""Runs a training from its `TrainConfig`: prepares it, creates the run directory, trains and tests."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from robustkit.attacks.runner import AttackRunner
from robustkit.builders.attacks import build_attack_runner
from robustkit.builders.config import validate_resume_config
from robustkit.builders.summary import describe_model_spec, describe_weights, format_shape, format_summary
from robustkit.config import layers, runs
from robustkit.config.runs import Run
from robustkit.config.schema import IN_MEMORY, TrainConfig
from robustkit.config.serialization import format_toml
from robustkit.evaluation.evaluator import Evaluator
from robustkit.evaluation.protocols import build_transfer_protocol, build_white_box_runners
from robustkit.evaluation.result import Evaluation
from robustkit.evaluation.samples import Samples
from robustkit.models.classifier import Classifier
from robustkit.models.modes import enable_autograd
from robustkit.runtime import files, outputs
from robustkit.runtime.console import Reporter
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.errors import UserError, report_out_of_memory
from robustkit.runtime.files import PathLike
from robustkit.training.in_memory import TrainingData
from robustkit.training.memory_layout import preserve_memory_layout
from robustkit.training.preparation import TrainingSetup, prepare_training
from robustkit.training.trainer import Trainer
from robustkit.training.validation import Validator

_OUT_OF_MEMORY_ADVICE = "Lower --batch-size or --size, or use microbatches with --set accumulate=2 or more."


@dataclass(frozen=True)
class Trained:
    """The result of `train`. Functions that take a run directory also accept this object."""

    run: Path
    """The run directory."""
    model: Classifier
    """The model with the best weights, in eval mode."""
    history: list[dict[str, Any]]
    """One entry per epoch, as in `metrics.jsonl`."""
    evaluation: Evaluation | None
    """The evaluation on the test split. None if `test_images` is 0."""
    is_rank_zero: bool = True

    def __fspath__(self) -> str:
        return str(self.run)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `train --json` prints."""
        return {
            "run": str(self.run),
            **(self.evaluation.to_json() if self.evaluation else {}),
            "history": self.history,
        }


def run_training(
    config: TrainConfig,
    *,
    module: nn.Module | None = None,
    in_memory_data: TrainingData | None = None,
    output_directory: PathLike | None = None,
    resumed_run: Run | None = None,
    earlier_phases: Run | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> Trained:
    """Train a classifier, store the run and evaluate it on the test split.

    The caller must hold the `user_code` consent context in which `config` was resolved.

    Args:
        config: The validated settings.
        module: The model, if `config.model` is `IN_MEMORY`. It is trained in place.
        in_memory_data: The images and labels, if `config.data` is `IN_MEMORY`.
        output_directory: The directory of a new run. Defaults to a new one under `runs/`.
        resumed_run: The run to resume instead of creating one.
        earlier_phases: A finished run of `config` without its last phase. Training continues from its checkpoint.
        trust_code: Import code that only a stored run names.
        quiet: Suppress progress output.

    Returns:
        The run directory, the model, the history and the test evaluation.

    Raises:
        UserError: The data, the model, a plugin's options or the output directory is invalid, or memory runs out.
    """
    if config.model == IN_MEMORY and module is None:
        raise UserError("The run was trained on a module in memory. Pass a module of that architecture as `model`.")
    validation_runner = build_attack_runner(config.validation_attack, {}, config.norm, training=True)
    test_runners = build_white_box_runners(config.test_attacks, {}, config.norm)
    device_config = DeviceConfig.from_settings(config.device, config.precision)

    with (
        device_config.activate_device(),
        DistributedContext.join_process_group(device_config.device) as distributed,
        enable_autograd(),
        preserve_memory_layout(module),
        report_out_of_memory(_OUT_OF_MEMORY_ADVICE),
        ExitStack() as exit_stack,
    ):
        reporter = Reporter(quiet or not distributed.is_rank_zero)
        if resumed_run:
            lock = outputs.lock_output_directory(resumed_run.path, runs.is_run_directory)
            distributed.run_on_rank_zero(lambda: exit_stack.enter_context(lock))
        elif output_directory:
            distributed.run_on_rank_zero(
                lambda: outputs.require_writable(Path(output_directory).expanduser(), runs.is_unstarted_run_directory)
            )
        setup = prepare_training(
            config, module, in_memory_data, device_config, distributed, trust_code, resumed_run or earlier_phases
        )
        context = setup.context
        if resumed_run:
            _validate_resumed_inputs(resumed_run, setup)
        checkpoint = distributed.run_on_rank_zero(
            lambda: _read_checkpoint(resumed_run) or _read_checkpoint(earlier_phases)
        )
        validator = Validator(context, setup.validation_loader, validation_runner)
        trainer = Trainer(context, setup.phase_specs, validator, reporter, checkpoint)
        run = resumed_run or distributed.run_on_rank_zero(lambda: _create_run(output_directory, setup, exit_stack))
        if resumed_run:
            distributed.run_on_rank_zero(lambda: _update_data_location(run, context.config))
        if distributed.is_rank_zero and run.read_format_version() > 1:
            context.extra_data_filter.record_to(run.record_path)
        reporter.log_message(_format_setup_summary(setup, run, trainer))
        trainer.train_to_end(run)

        evaluation, history = None, trainer.state.history
        context.model.zero_grad()
        context.model.run = run.path
        if context.config.test_images:
            evaluation = _evaluate_test_split(setup, test_runners, reporter)
            if distributed.is_rank_zero:
                run.write_metrics([*history, event := {"event": "test", **evaluation.to_json()}])
                trainer.emit_event(event)
    return Trained(run.path, context.model.eval(), history, evaluation, distributed.is_rank_zero)


def _validate_resumed_inputs(run: Run, setup: TrainingSetup) -> None:
    """Raise a UserError unless the settings, the data and the model's code are those that `run` started with."""
    config, model, run_metadata = setup.context.config, setup.context.model, run.read_json("run")
    stored_data = layers.read_toml(run.config_path).get("data")  # The digest identifies the data, which may have moved.
    validate_resume_config(run.config_path, config.model_copy(update={"data": stored_data}))
    is_changed = {
        "its classes": tuple(run_metadata["model"]["classes"]) != tuple(model.spec.classes),
        "its images or labels": run_metadata.get("data_digest", setup.splits.digest) != setup.splits.digest,
        # Attaching the modules of a plugin file, which happens later, appends to the fingerprint.
        "the model's code": not run_metadata.get("model_fingerprint", model.fingerprint).startswith(model.fingerprint),
    }
    if changed_input := next(filter(is_changed.get, is_changed), None):
        raise UserError(
            f"Cannot resume {run.path}: {changed_input} changed since it started. Undo the change, or start a new run "
            "from its weights with --init."
        )


def _update_data_location(run: Run, config: TrainConfig) -> None:
    if layers.read_toml(run.config_path)["data"] != config.data != IN_MEMORY:
        files.write_text(run.config_path, format_toml(config))


def _evaluate_test_split(setup: TrainingSetup, runners: list[AttackRunner], reporter: Reporter) -> Evaluation:
    context, config = setup.context, setup.context.config
    samples = Samples.from_image_set(setup.test_images.limit_size(config.test_images), context.model.spec)
    protocols = []
    if config.source:
        protocols.append(build_transfer_protocol(config.source, context.model, context.threat, context.trust_code))
    evaluator = Evaluator(
        runners,
        [context.threat],
        context.device_config,
        context.microbatch_size,
        config.seed,
        reporter,
        protocols,
        distributed=context.distributed,
    )
    return evaluator.evaluate_model(context.model, samples)


def _read_checkpoint(run: Run | None) -> dict[str, Any] | None:
    if run and run.checkpoint_path.exists():
        return files.read_state(run.checkpoint_path)  # type: ignore[no-any-return]
    if run and run.metrics_path.exists():
        raise UserError(f"{run.path} has no resume.pt, so it cannot be resumed. Start from its weights with --init.")
    return None


def _create_run(output_directory: PathLike | None, setup: TrainingSetup, exit_stack: ExitStack) -> Run:
    """Create the run directory, and keep it locked until `exit_stack` closes."""
    config, model_spec = setup.context.config, setup.context.model.spec
    path = (
        Path(output_directory).expanduser()
        if output_directory
        else outputs.generate_output_directory_path(*config.plugins)
    )
    run = Run(path.resolve())
    exit_stack.enter_context(outputs.lock_output_directory(run.path, runs.is_unstarted_run_directory))
    files.write_text(run.config_path, format_toml(config))
    run.write_json("split", setup.splits.held_out)
    setup.splits.record.write(run.record_path)
    versions = runs.collect_versions(model_spec.plugins | config.options)
    digests = {"data_digest": setup.splits.digest, "model_fingerprint": setup.context.model.fingerprint}
    run.write_json(
        "run", {"format": runs.FORMAT_VERSION, "versions": versions, "model": model_spec.to_json(), **digests}
    )
    return run


def _format_setup_summary(setup: TrainingSetup, run: Run, trainer: Trainer) -> str:
    context, config, model_spec = setup.context, setup.context.config, setup.context.model.spec
    parameter_count = sum(parameter.numel() for parameter in context.model.parameters())
    access = f"transfer from {config.source}" if config.source else "white-box"
    attack = f"training attack {context.attack_runner.name} ({access})"
    if len(setup.phase_specs) == 1 and trainer.phase.has_only_clean_views:
        attack = "the losses use clean images only"
    validation_count, origins = min(len(setup.splits.validation), config.limit or sys.maxsize), setup.splits.origins
    lines = [
        (
            "data",
            f"{config.data}: {len(context.train_loader):,} training and {len(setup.test_images):,} test images, "
            f"augmented by {', '.join(config.augment or ['none'])}"
            f"{', class-balanced sampling' if context.balances_classes else ''}",
        ),
        ("splits", f"test: {origins['test']}; validation ({validation_count:,} images): {origins['validation']}"),
        *describe_model_spec(model_spec),
        ("model", f"{config.model}: {parameter_count:,} parameters, on {context.device_config}"),
        ("weights", f"the best of {config.init}" if config.init else describe_weights(config)),
        ("threat", f"{context.threat} on {format_shape(model_spec)} images, {attack}"),
    ]
    for phase in setup.phase_specs:
        description = (
            f"{', '.join(phase.plugins) or 'no plugins'}: {phase.epochs} epochs, batch size {context.batch_size}, "
            f"{config.optimizer}, lr {phase.lr:g}, {config.schedule} schedule"
        )
        lines.append((f"phase {phase.index + 1}" if len(setup.phase_specs) > 1 else "training", description))
    return format_summary([*lines, *(("note", note) for note in setup.notes), ("run", str(run.path))])
