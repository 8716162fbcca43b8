"""Runs the attacks on one chunk, and computes the worst case of each image."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustkit.attacks.counters import AttackDiagnostics, PassCounts
from robustkit.attacks.losses import compute_margin
from robustkit.attacks.target import Target
from robustkit.attacks.threat import Threat
from robustkit.evaluation.attack_run import AttackRun
from robustkit.evaluation.chunks import AttackChunkResult, ChunkResult
from robustkit.evaluation.gallery import GallerySelector
from robustkit.evaluation.probes import PROBE_IMAGE_COUNT, ProbeResults, run_probes
from robustkit.evaluation.scoring import PredictionScorer, WorstCase
from robustkit.runtime.seeding import Seeds


def format_success_key(run_index: int) -> str:
    """Return the key in `ChunkResult.counts` of an attack run's successful examples within the primary budget."""
    return f"feasible_successes:{run_index}"


@dataclass
class ChunkEvaluator:
    attack_runs: Sequence[AttackRun]
    threats: Sequence[Threat]
    """The first is the primary threat."""
    scorer: PredictionScorer
    source_targets: Mapping[str, Target]
    """The source models of transfer attacks, by protocol name."""
    seeds: Seeds
    probe_results: ProbeResults = field(default_factory=ProbeResults)
    gallery_selector: GallerySelector = field(default_factory=GallerySelector)

    def evaluate_chunk(
        self, images: Tensor, labels: Tensor, start_index: int, advance_progress: Callable[[float], None]
    ) -> ChunkResult:
        """Attack and score one chunk. `start_index` is the index of its first image among all samples."""
        scorer, chunk_seeds, start_time = self.scorer, self.seeds.derive_seed("chunk", start_index), time.perf_counter()
        # A randomized model scores the clean images and all examples on the same draws, which no attack has seen.
        scoring_seeds = chunk_seeds.derive_seed("clean")
        clean_scores = scorer.score_clean_images(images, labels, scoring_seeds)
        clean_seconds = (time.perf_counter() - start_time) / scorer.effective_draw_count
        worst_cases = {
            threat: WorstCase(images, clean_scores.accuracy, clean_scores.predictions) for threat in self.threats
        }
        primary_threat = self.threats[0]
        primary_case, accuracy_without_transfer = worst_cases[primary_threat], clean_scores.accuracy
        attack_results: list[AttackChunkResult] = []
        success_counts: dict[str, float] = {}
        for index, run in enumerate(self.attack_runs):
            # The same seed for every chunk, so that an attack's result for an image need not depend on its chunk.
            with self.seeds.seed_global_rng("attack", run.runner.name):
                examples, cost = run.run_attack(self._get_target(run), images, labels)
            scores, perturbations = scorer.score_images(examples, labels, scoring_seeds), examples - images
            attack_results.append(run.create_chunk_result(perturbations, labels, clean_scores, scores, cost))
            is_feasible = {threat: run.compute_feasible_mask(perturbations, threat) for threat in worst_cases}
            for threat, worst_case in worst_cases.items():
                worst_case.update_examples(examples, scores, is_feasible[threat])
            feasible_accuracy = scores.accuracy.where(is_feasible[primary_threat], clean_scores.accuracy)
            success_counts[format_success_key(index)] = int((feasible_accuracy < clean_scores.accuracy).sum())
            if not run.is_transfer:
                accuracy_without_transfer = accuracy_without_transfer.minimum(feasible_accuracy)
            advance_progress(len(images) / len(self.attack_runs))
        self._probe_robust_images(images, labels, primary_case.accuracy > 0.5)
        margins = self._compute_label_margins(clean_scores.outputs, labels)
        gallery_columns = {
            "indices": torch.arange(start_index, start_index + len(images)),
            "images": images,
            "examples": primary_case.examples,
            "labels": labels,
            "predictions": primary_case.predictions,
            "is_correct": clean_scores.predictions == labels,
            "robust_scores": primary_case.accuracy,
            "margins": margins,
        }
        columns: dict[str | float, Tensor] = {
            "label": labels,
            "prediction": clean_scores.predictions,
            "clean": clean_scores.accuracy,
            "margin": margins,
            "worst_prediction": primary_case.predictions,
            "transfer_gain": (accuracy_without_transfer - primary_case.accuracy).round(),
        }
        columns.update((threat.eps, worst_case.accuracy) for threat, worst_case in worst_cases.items())
        return ChunkResult(
            columns={name: values.cpu() for name, values in columns.items()},
            rows=attack_results,
            counts={
                **self._pop_counters(),
                **success_counts,
                "seconds": time.perf_counter() - start_time,
                "clean_seconds": clean_seconds,
            },
            probes=vars(self.probe_results),
            traits={name: value for name, value in vars(scorer.target.traits).items() if name != "layout"},
            gallery=self.gallery_selector.select_candidates(
                {name: rows.cpu() for name, rows in gallery_columns.items()}
            ),
            examples=primary_case.examples,
        )

    def _compute_label_margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Subtract the highest other logit from the label's logit. The result is negative for a misclassified image."""
        if self.scorer.target.traits.probabilities:
            outputs = outputs.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        return -compute_margin(outputs, labels)

    def _get_target(self, run: AttackRun) -> Target:
        return self.source_targets[run.protocol.name] if run.protocol and run.is_transfer else self.scorer.target

    def _probe_robust_images(self, images: Tensor, labels: Tensor, is_robust: Tensor) -> None:
        """Run the probes once, on the first chunk that has robust images."""
        threat = self.threats[0]
        if threat.eps > 0 and not self.probe_results.images and is_robust.any():
            indices = is_robust.nonzero()[: min(PROBE_IMAGE_COUNT, self.scorer.target.batch_size), 0]
            runners = [
                run.runner
                for run in self.attack_runs
                if run.threat == threat and not run.protocol and run.runner.plugin.is_bounded
            ]
            self.probe_results = run_probes(
                self.scorer, runners, images[indices], labels[indices], threat.norm, self.seeds.derive_seed("probes")
            )

    def _pop_counters(self) -> dict[str, float]:
        """Return the pass and diagnostic counters for this chunk, then reset them."""
        model_target, targets = self.scorer.target, [self.scorer.target, *self.source_targets.values()]
        pass_counts = {name: sum(vars(target.passes)[name] for target in targets) for name in vars(PassCounts())}
        diagnostics, model_target.diagnostics = model_target.diagnostics, AttackDiagnostics()
        for target in targets:
            target.passes = PassCounts()
        return pass_counts | vars(diagnostics)
