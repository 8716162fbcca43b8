"""Runs an evaluation from its `EvalConfig`: loads the inputs, manages the output directory and calls the evaluator."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from torch import nn

from robustkit.attacks.threat import Threat
from robustkit.builders.config import validate_resume_config
from robustkit.builders.split_records import find_weights_run
from robustkit.builders.summary import describe_model_spec, describe_weights, format_shape, format_summary
from robustkit.config import layers
from robustkit.config.defaults import get_default_batch_size, get_default_eps
from robustkit.config.runs import Run
from robustkit.config.schema import EvalConfig
from robustkit.config.serialization import format_toml, is_stored_config
from robustkit.evaluation.chunks import ChunkStore, is_chunk_file, is_digest_file
from robustkit.evaluation.digests import hash_format_1_inputs, hash_inputs
from robustkit.evaluation.evaluator import Evaluator
from robustkit.evaluation.examples_file import create_examples_output, is_recorded_examples_file, record_examples_file
from robustkit.evaluation.gates import apply_gates
from robustkit.evaluation.inputs import load_model_and_samples
from robustkit.evaluation.model_digest import write_model_digest
from robustkit.evaluation.protocols import (
    EvaluationProtocol,
    build_named_protocol,
    build_transfer_protocol,
    build_white_box_runners,
)
from robustkit.evaluation.result import EVALUATION_FILE, Check, Evaluation
from robustkit.evaluation.samples import InMemoryInput, Samples
from robustkit.evaluation.subsets import resolve_class_groups
from robustkit.hooks.protocol_spec import load_protocol_spec
from robustkit.models.classifier import Classifier
from robustkit.models.modes import enable_autograd
from robustkit.runtime import files, outputs
from robustkit.runtime.console import Reporter
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.errors import UserError, report_out_of_memory
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds


def run_evaluation(
    config: EvalConfig,
    run: Run | None,
    *,
    module: nn.Module | None = None,
    in_memory_data: InMemoryInput | None = None,
    output_directory: PathLike | None = None,
    examples_path: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    is_distributed: bool = False,
    trust_code: bool = False,
    quiet: bool = False,
) -> Evaluation:
    """Measure clean and robust accuracy.

    The caller must hold the `user_code` consent context in which `config` was resolved.

    Args:
        config: The validated settings.
        run: The run to evaluate, if any.
        module: The model, if it is in memory.
        in_memory_data: The images and labels, if `config.data` is `IN_MEMORY`.
        output_directory: The directory for progress and results. With None, neither is saved.
        examples_path: The file for the adversarial examples.
        force: Let `examples_path` replace a file that robustkit did not write.
        resume: Continue the evaluation in `output_directory`.
        is_distributed: Shard the images over the ranks of a `torchrun` launch.
        trust_code: Import code that only a stored run names.
        quiet: Suppress progress output.

    Returns:
        The evaluation.

    Raises:
        UserError: The data, the model, a plugin's options or an output path is invalid, or memory runs out.
    """
    if resume and not output_directory:
        raise UserError("--resume needs --out, the directory of the evaluation to resume.")
    runners = build_white_box_runners(config.attacks, config.options, config.norm)
    device_config = DeviceConfig.from_settings(config.device, config.precision)
    seeds = Seeds(config.seed, device_config.device)

    with device_config.activate_device(), enable_autograd(), seeds.seed_global_rng("subject"):
        model, samples = load_model_and_samples(config, run, module, in_memory_data, trust_code, bool(output_directory))
    if samples.is_predicted and "clean" in (config.fail_under or ()):
        raise UserError(
            "--fail-under clean=... requires labelled images: with --labels predicted there is no clean accuracy. "
            "Gate the stability with robust=... or worst_class=..."
        )
    image_side = max(samples.shape[1:])
    budgets = config.eps or (get_default_eps(config.data, image_side, config.norm, config.pretrained),)
    threats = [Threat(config.norm, eps) for eps in budgets]
    protocols = _build_protocols(config, run, model, threats[0], trust_code)
    groups = resolve_class_groups(samples.classes, config.groups)
    batch_size = config.batch_size or get_default_batch_size(image_side)
    stored_config = config.model_copy(update={"eps": budgets, "model": str(run.path) if run else config.model})
    directory, examples_file = (Path(path).expanduser() if path else None for path in (output_directory, examples_path))

    with ExitStack() as stack, report_out_of_memory(f"Lower --batch-size, which is {batch_size}, or --size."):
        stack.enter_context(device_config.activate_device())
        distributed = (
            stack.enter_context(DistributedContext.join_process_group(device_config.device))
            if is_distributed
            else DistributedContext()
        )
        examples_output = None
        if examples_file and not distributed.run_on_rank_zero(
            lambda: resume and directory and _has_finished_examples(directory, examples_file)
        ):
            input_files = _list_model_files(config, run) + _list_source_files(protocols)
            examples_output = distributed.run_on_rank_zero(
                lambda: create_examples_output(examples_file, force, input_files)
            )
        chunk_store = None
        if directory:
            with enable_autograd(), seeds.seed_global_rng("digest"):
                input_digest = hash_inputs(model, samples, module is not None, _list_source_files(protocols))
            chunk_store = ChunkStore(directory / "progress", input_digest, hash_format_1_inputs(model, samples))
            lock = _lock_evaluation_directory(chunk_store, stored_config, resume)
            finished_evaluation = distributed.run_on_rank_zero(lambda: stack.enter_context(lock))
            # A finished evaluation keeps no examples, so it runs again to write a file that lacks them.
            if finished_evaluation and not examples_output:
                return finished_evaluation
        reporter = Reporter(quiet or not distributed.is_rank_zero)
        attack_names = ", ".join(runner.name for runner in runners)
        reporter.log_message(
            f"Evaluating {stored_config.model} on {config.data}: {attack_names}, {threats[0]}, {device_config}"
        )
        reporter.log_message(_format_inputs_summary(config, run, module, model, samples, threats))
        if directory:
            reporter.log_message(f"If it is stopped, repeat the command with --resume --out {directory}")
        evaluator = Evaluator(
            runners, threats, device_config, batch_size, config.seed, reporter, protocols, config.draws, distributed
        )
        if examples_file and distributed.is_rank_zero:  # A killed evaluation leaves a large temporary file.
            outputs.remove_owned_files(files.find_temporaries(examples_file), files.is_temporary)
        with (
            examples_output.write_atomically()
            if examples_output and distributed.is_rank_zero
            else nullcontext(examples_file) as temporary_path
        ):
            evaluation = evaluator.evaluate_model(model, samples, groups, temporary_path, chunk_store)
        if (source_run := run or find_weights_run(config.weights)) and (
            message := source_run.describe_unfinished_training()
        ):
            check = Check(name="training_finished", passed=False, message=message)
            evaluation = replace(evaluation, checks=[*evaluation.checks, check])
        evaluation = apply_gates(evaluation, config.fail_under)
        if chunk_store and distributed.is_rank_zero:
            assert evaluation.provenance
            if examples_file:
                record_examples_file(examples_file, chunk_store.directory.parent)
            write_model_digest(evaluation.provenance["model_fingerprint"], chunk_store.directory.parent)
            evaluation.save(chunk_store.directory.parent)
            outputs.remove_owned_directory(chunk_store.directory, is_chunk_file)
    return evaluation


def _build_protocols(
    config: EvalConfig, run: Run | None, model: Classifier, threat: Threat, trust_code: bool
) -> list[EvaluationProtocol]:
    attack_options = {name: config.options.get(name, {}) for name in config.attacks}
    protocols = []
    is_transfer_protocol = bool(config.protocol and load_protocol_spec(config.protocol).is_transfer)
    if config.source and not is_transfer_protocol:
        protocols.append(build_transfer_protocol(config.source, model, threat, trust_code, attack_options))
    if config.protocol:
        source = config.source or (_find_default_source(run) if run and is_transfer_protocol else None)
        protocols.append(build_named_protocol(config, source, model, trust_code))
    return protocols


def _find_default_source(run: Run) -> str | None:
    """Return the run's transfer source, or else the model from which its training started."""
    stored_settings = run.read_config()
    return (
        stored_settings.get("source")
        or stored_settings.get("init")
        or (stored_settings["model"] if stored_settings["pretrained"] else None)
    )


def _list_model_files(config: EvalConfig, run: Run | None) -> list[Path]:
    return [Path(config.weights).expanduser()] if config.weights else run.get_weight_paths() if run else []


def _list_source_files(protocols: Sequence[EvaluationProtocol]) -> list[Path]:
    """List the weight files of the runs that supply transfer examples."""
    source_runs = (Run(Path(protocol.source_name).expanduser()) for protocol in protocols if protocol.source_name)
    return [path for source_run in source_runs for path in source_run.get_weight_paths()]


def _has_finished_examples(directory: Path, examples_file: Path) -> bool:
    return (directory / EVALUATION_FILE).exists() and is_recorded_examples_file(examples_file, directory)


def _format_inputs_summary(
    config: EvalConfig,
    run: Run | None,
    module: nn.Module | None,
    model: Classifier,
    samples: Samples,
    threats: Sequence[Threat],
) -> str:
    weights = str(run.get_weights_path(config.checkpoint)) if run else describe_weights(config)
    lines = [
        ("test", f"{f'{samples.count:,}' if samples.count else 'all'} images ({samples.origin})"),
        *describe_model_spec(model.spec),
        ("weights", weights if module is None or config.weights else "those of the module in memory"),
        ("threat", f"{'; '.join(map(str, threats))} on {format_shape(model.spec)} images"),
        *(("note", note) for note in (*samples.notes, *model.notes)),
    ]
    return format_summary(lines)


@contextmanager
def _lock_evaluation_directory(
    chunk_store: ChunkStore, config: EvalConfig, resume: bool
) -> Iterator[Evaluation | None]:
    """Lock and initialise the output directory. If the block fails before saving a chunk, undo the initialisation.

    Yields:
        The stored evaluation if a finished one is resumed, otherwise None. Other gates in `config` replace its own.
    """
    directory = chunk_store.directory.parent
    config_path = directory / "config.toml"
    is_finished = (directory / EVALUATION_FILE).exists()
    initial_files = {config_path.name: is_stored_config, chunk_store.digest_file.name: is_digest_file}
    if resume and (is_finished or chunk_store.directory.exists()):
        with outputs.lock_output_directory(directory, lambda _: is_digest_file(chunk_store.digest_file)):
            # The digest identifies the data, which may have moved. Gates may be added or changed, but not dropped.
            stored_settings = layers.read_toml(config_path)
            mutable_keys = ("data", "fail_under") if config.fail_under else ("data",)
            stored_values = {key: stored_settings.get(key) for key in mutable_keys}
            validate_resume_config(config_path, config.model_copy(update=stored_values))
            chunk_store.validate_input_digest()
            evaluation = Evaluation.open(directory, gallery=True) if is_finished else None
            if config.fail_under != stored_settings.get("fail_under"):
                if evaluation:
                    (evaluation := apply_gates(evaluation, config.fail_under)).save(directory)
                files.write_text(config_path, format_toml(config))
            yield evaluation
        return
    with outputs.lock_output_directory(directory, lambda _: outputs.is_unused_directory(directory, initial_files)):
        files.write_text(chunk_store.digest_file, chunk_store.input_digest)
        files.write_text(config_path, format_toml(config))
        try:
            yield None
        except BaseException:
            if not (chunk_store.directory.exists() or (directory / EVALUATION_FILE).exists()):
                for name, is_owned in initial_files.items():
                    outputs.remove_owned_files([directory / name], is_owned)
            raise
