"""Evaluates a stream of images chunk by chunk, on one or several ranks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor, nn

from robustkit.attacks.runner import AttackRunner
from robustkit.attacks.target import Target
from robustkit.attacks.threat import Threat
from robustkit.config.schema import DEFAULT_DRAW_COUNT
from robustkit.evaluation import subsets
from robustkit.evaluation.aggregation import aggregate_chunks
from robustkit.evaluation.attack_run import AttackRun
from robustkit.evaluation.chunk_evaluator import ChunkEvaluator
from robustkit.evaluation.chunks import ChunkResult, ChunkStore
from robustkit.evaluation.duration import estimate_duration
from robustkit.evaluation.examples_file import open_examples_writer
from robustkit.evaluation.protocols import EvaluationProtocol
from robustkit.evaluation.provenance import create_provenance, hash_chunk_images
from robustkit.evaluation.result import Evaluation
from robustkit.evaluation.samples import Samples
from robustkit.evaluation.scoring import PredictionScorer
from robustkit.models.classifier import Classifier
from robustkit.models.modes import enable_autograd, move_model_temporarily
from robustkit.runtime.console import Reporter
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.seeding import Seeds

_MODEL_PROBE_IMAGE_COUNT = 16


@dataclass(frozen=True)
class Evaluator:
    """Runs the white-box attacks of `runners` at every threat, and the attacks of `protocols` at the primary one."""

    runners: Sequence[AttackRunner]
    threats: Sequence[Threat]
    """The first is the primary threat, at which `Evaluation.robust_accuracy` is measured."""
    device_config: DeviceConfig
    batch_size: int
    seed: int
    reporter: Reporter
    protocols: Sequence[EvaluationProtocol] = ()
    draw_count: int = DEFAULT_DRAW_COUNT
    distributed: DistributedContext = field(default_factory=DistributedContext)

    def evaluate_model(
        self,
        model: Classifier,
        samples: Samples,
        groups: subsets.ClassGroups | None = None,
        examples_path: Path | None = None,
        chunk_store: ChunkStore | None = None,
    ) -> Evaluation:
        """Evaluate `model` on `samples`. Every rank must call this; only rank zero writes files.

        Args:
            model: A classifier for images in [0, 1].
            samples: The test images.
            groups: The class groups to report. By default, those known for the model's classes.
            examples_path: A safetensors file to write each image's worst-case example to.
            chunk_store: Supplies the chunks that are already finished, and receives new ones.

        Returns:
            The result over all ranks.
        """
        distributed, chunks, attack_runs = self.distributed, list[ChunkResult](), self._create_attack_runs()
        seeds = Seeds(self.seed, self.device_config.device)
        with ExitStack() as stack, enable_autograd(), seeds.seed_global_rng("data"):
            write_examples = (
                stack.enter_context(open_examples_writer(examples_path, samples.shape))
                if examples_path and distributed.is_rank_zero
                else None
            )

            def append_chunk(chunk: ChunkResult) -> None:
                if write_examples and chunk["examples"] is not None:
                    write_examples(chunk["examples"], chunk["columns"]["label"])
                chunks.append({**chunk, "examples": None})

            def restore_chunks() -> list[ChunkResult]:
                for chunk in chunk_store.load_chunks(bool(examples_path)) if chunk_store else ():
                    append_chunk(chunk)
                return chunks

            chunks[:] = distributed.run_on_rank_zero(restore_chunks)
            completed_count = sum(len(chunk["columns"]["label"]) for chunk in chunks)
            restored_seconds, start_time = sum(chunk["counts"]["seconds"] for chunk in chunks), time.perf_counter()
            advance_progress = stack.enter_context(
                self.reporter.track_progress("evaluating", samples.count and samples.count - completed_count)
            )
            local_chunks = self._evaluate_local_chunks(
                model, samples, attack_runs, completed_count, stack, advance_progress, keep_examples=bool(examples_path)
            )
            while gathered_chunks := list(filter(None, distributed.all_gather_object(next(local_chunks, None)))):
                for chunk in gathered_chunks:
                    if chunk_store and distributed.is_rank_zero:
                        chunk_store.save_chunk(completed_count, chunk)
                    append_chunk(chunk)
                    completed_count += len(chunk["columns"]["label"])
        seconds = restored_seconds + time.perf_counter() - start_time
        result = aggregate_chunks(
            chunks, attack_runs, self.threats, samples, groups, self.draw_count, seconds, str(self.device_config)
        )
        return replace(result, provenance=create_provenance(result, model))

    def _create_attack_runs(self) -> list[AttackRun]:
        primary_threat = self.threats[0]
        white_box_runs = (
            AttackRun(runner, threat)
            for threat in dict.fromkeys(self.threats)
            for runner in self.runners
            if runner.plugin.is_bounded or threat == primary_threat
        )
        protocol_runs = (
            AttackRun(runner, primary_threat, protocol, label)
            for protocol in self.protocols
            for label, runner in protocol.runners.items()
        )
        return [*white_box_runs, *protocol_runs]

    def _evaluate_local_chunks(
        self,
        model: nn.Module,
        samples: Samples,
        attack_runs: Sequence[AttackRun],
        completed_count: int,
        stack: ExitStack,
        advance_progress: Callable[[float], None],
        keep_examples: bool,
    ) -> Iterator[ChunkResult]:
        """Yield the results of this rank's chunks. Models stay frozen and on the device until `stack` closes."""
        device, world_size = self.device_config.device, self.distributed.world_size

        def create_target(module: nn.Module, images: Tensor, source_name: str | None = None) -> Target:
            stack.enter_context(move_model_temporarily(module, device))
            probe_images = images[: min(_MODEL_PROBE_IMAGE_COUNT, self.batch_size)]
            target = Target(module, probe_images, self.device_config, batch_size=self.batch_size, source=source_name)
            return stack.enter_context(target.freeze_model())

        def create_chunk_evaluator(images: Tensor) -> ChunkEvaluator:
            source_targets = {
                protocol.name: create_target(protocol.source_model, images, protocol.source_name)
                for protocol in self.protocols
                if protocol.source_model
            }
            scorer = PredictionScorer(create_target(model, images), self.draw_count)
            if samples.count:
                local_count = (samples.count - completed_count) / world_size
                if message := estimate_duration(scorer, attack_runs, images, local_count):
                    self.reporter.log_message(message)
            return ChunkEvaluator(attack_runs, self.threats, scorer, source_targets, Seeds(self.seed, device))

        chunk_evaluator = None
        for start_index, (images, labels) in samples.iterate_chunks(
            self.batch_size, device, completed_count, self.distributed
        ):
            chunk_evaluator = chunk_evaluator or create_chunk_evaluator(images)
            chunk = chunk_evaluator.evaluate_chunk(
                images, labels, start_index, lambda image_count: advance_progress(image_count * world_size)
            )
            chunk["columns"]["hash"] = hash_chunk_images(samples, start_index, images)
            chunk["counts"]["seconds"] /= world_size
            chunk["examples"] = chunk["examples"].cpu() if keep_examples and chunk["examples"] is not None else None
            yield chunk
