"""The default attack. Each stage runs on the images that are still classified correctly:

1. `cascade`: targeted gradient ascent, in rounds of increasing length.
2. `escalation`: smoothed gradients and restarts, as long as they gain.
3. Both again with each other gradient that the model has: without surrogates, and that of its inner network.
4. `queries`: a random search on the scores, which verifies the gradients and replaces them where they fail.
5. `label_search`: a random search on the labels, where the scores may be misleading too.

The stages record their results in a `SearchState`.
"""

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from robustkit import Attack, Options, Target, Threat, create_untargeted_loss, hookimpl
from robustkit_attacks.verdict.cascade import Cascade
from robustkit_attacks.verdict.escalation import Escalation
from robustkit_attacks.verdict.label_search import LabelSearch
from robustkit_attacks.verdict.queries import run_score_search
from robustkit_attacks.verdict.randomized_cascade import RandomizedCascade
from robustkit_attacks.verdict.search_state import SearchState


class VerdictOptions(Options):
    targets: PositiveInt = 9
    """Number of target classes, chosen by the highest clean logits."""
    rising_targets: NonNegativeInt = 6
    """Number of additional target classes, chosen by the increase of their logits in the first round."""
    effort: PositiveInt = 1
    """Multiplier for the step count of every round. Increase it if the convergence check fails."""
    draws: PositiveInt = 8
    """Maximum number of passes over which a randomized model's gradient is averaged."""
    queries: PositiveInt = 5000
    """Maximum number of queries per image on the scores, and again on the labels."""


class Verdict(Attack):
    """AutoAttack's strength at a fraction of its cost. Adapts to randomized models and masked gradients."""

    options: VerdictOptions
    norms = ("linf", "l2")
    own_batching = True
    adaptive = True

    @hookimpl
    def attack(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        with model.fixed_shapes():
            state = self._create_state(model, images, labels)
            is_stalled = state.is_active.clone()
            if model.traits.differentiable:
                is_stalled &= self._run_gradient_search(state, threat)
            if model.traits.has_surrogates:
                self._attack_true_gradient(state, threat, is_stalled)
            is_disguised = self._attack_inner_networks(state, threat, is_stalled)
            with model.disable_features(bf16=True):
                is_disguised |= run_score_search(state, threat, self.options.queries, is_stalled)
                is_disguised |= not model.traits.differentiable
                if not model.traits.randomized:
                    LabelSearch(state, threat, is_stalled).run_rounds(is_stalled | is_disguised, self.options.queries)
            return state.examples

    def expected_passes(self, randomized: bool) -> tuple[float, float]:
        return (100, 120 * self.options.effort) if randomized else (20, 30 * self.options.effort)

    def _create_state(self, model: Target, images: Tensor, labels: Tensor) -> SearchState:
        return SearchState(model, images, labels, self.options.draws if model.traits.randomized else 1)

    def _run_gradient_search(self, state: SearchState, threat: Threat) -> Tensor:
        """Run stages 1 and 2. Return True for each *stalled* image: its gradient is unreliable or gained nothing."""
        options = self.options
        cascade = (RandomizedCascade if state.model.traits.randomized else Cascade)(state, threat, options.effort)
        cascade.run_rounds(options.targets, options.rising_targets)
        escalation = Escalation(state, threat, options.effort, cascade.compute_median_curvature())
        escalation.run_rounds(options.targets + options.rising_targets)
        return (state.best_margins <= state.clean_margins) | (not cascade.is_gradient_reliable())

    def _search_active_images(self, state: SearchState, threat: Threat, is_stalled: Tensor) -> tuple[Tensor, Tensor]:
        """Repeat the gradient search with the target's current logits, and clear `is_stalled` where it gains.

        Returns:
            The indices of the searched images, and their examples.
        """
        indices = state.is_active.nonzero()[:, 0]
        new_state = self._create_state(state.model, state.images[indices], state.labels[indices])
        is_stalled[indices] &= self._run_gradient_search(new_state, threat)
        state.copy_confirmed_examples(indices, new_state)
        return indices[new_state.is_active], new_state.examples[new_state.is_active]

    def _attack_true_gradient(self, state: SearchState, threat: Threat, is_stalled: Tensor) -> None:
        """Attack without gradient repair, because a surrogate gradient can be misleading."""
        model, indices = state.model, state.is_active.nonzero()[: state.model.batch_size, 0]
        with model.disable_features(gradient_repair=True):
            loss = create_untargeted_loss(state.labels[indices])
            if not (len(indices) and model.has_nonzero_gradient(state.images[indices], loss)):
                return
            result = self._search_active_images(state, threat, is_stalled)
        state.score_points(*result)

    def _attack_inner_networks(self, state: SearchState, threat: Threat, is_stalled: Tensor) -> bool:
        """Attack the network inside the model, and return True if it differs from the model."""
        model, gaps = state.model, state.compute_gaps(state.best_margins[:, None])
        if not (active_count := int(state.is_active.sum())):
            return False
        initial_error_count = state.count_misclassified_images()
        networks = model.find_inner_networks(state.examples[gaps.argsort()[:active_count]])
        for network in networks:
            if state.is_active.any():
                with model.use_inner_network(network):
                    result = self._search_active_images(state, threat, is_stalled)
                state.score_points(*result)
        model.diagnostics.inner_network_images += active_count if networks else 0
        model.diagnostics.inner_network_successes += round(state.count_misclassified_images() - initial_error_count)
        return bool(networks)
