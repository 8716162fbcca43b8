"""Checks for an unreliable robust accuracy, after Carlini et al. (2019) and Pintor et al. (2022)."""

from dataclasses import dataclass

from torch import Tensor

from robustkit.attacks.counters import AttackDiagnostics
from robustkit.attacks.probing import ModelProperties
from robustkit.evaluation.probes import ProbeResults
from robustkit.evaluation.result import Check, compute_wilson_interval

_NEGLIGIBLE_IMAGE_FRACTION = 0.001
_MAX_TRANSFER_GAIN = 0.005
_CONSTANT_PREDICTION_FRACTION = 0.95

_Outcome = tuple[bool, str]
"""A check's `passed` and `message`. A check that does not apply returns None."""


@dataclass(frozen=True)
class CheckInputs:
    model_properties: ModelProperties
    diagnostics: AttackDiagnostics
    probes: ProbeResults
    labels: Tensor
    predictions: Tensor
    """The predictions on the clean images."""
    clean_accuracy: float
    draw_count: int
    has_adaptive_attack: bool
    """True if any attack averages over the draws of a randomized model."""
    transfer_gain: float | None
    """The fraction of images on which only a transfer attack succeeded; None if no transfer attack ran."""
    has_predicted_labels: bool


def run_checks(inputs: CheckInputs) -> list[Check]:
    """Run every check that applies to `inputs`."""
    outcomes = {name: check(inputs) for name, check in _CHECKS.items()}
    return [
        Check(name=name, passed=check_result[0], message=check_result[1])
        for name, check_result in outcomes.items()
        if check_result
    ]


def _is_negligible(image_count: int, inputs: CheckInputs) -> bool:
    return image_count <= max(_NEGLIGIBLE_IMAGE_FRACTION * len(inputs.labels), 1)


def _check_masked_gradients(inputs: CheckInputs) -> _Outcome:
    properties, diagnostics, probes, failure_messages = inputs.model_properties, inputs.diagnostics, inputs.probes, []
    if operations := [*properties.steps, *(f"the module '{name}'" for name in properties.opaque_modules)]:
        failure_messages.append(
            f"The gradient stops at {', '.join(operations)}, so attacks used a straight-through gradient."
        )
    if not properties.differentiable:
        failure_messages.append("No gradient reaches the input.")
    elif 2 * probes.without_gradient > probes.images:
        failure_messages.append(
            f"The input gradient is zero on {probes.without_gradient} of {probes.images} robust images."
        )
    if not _is_negligible(diagnostics.inner_network_successes, inputs):
        failure_messages.append(
            f"The model's preprocessing or postprocessing hides its gradient: attacking the network inside "
            f"misclassified {diagnostics.inner_network_successes} of {diagnostics.inner_network_images} images."
        )
    if diagnostics.queries_won and (properties.differentiable or diagnostics.inner_network_images):
        failure_messages.append(
            f"The query attack outperformed the gradient attack on {diagnostics.queries_won} of "
            f"{diagnostics.queried} images."
        )
    if failure_messages:
        return False, " ".join(
            [*failure_messages, "An adaptive attack designed for this model may find a lower accuracy."]
        )
    message = "Gradients reach the input"
    message += ", through the model's declared straight-through gradient." if properties.declared else "."
    if diagnostics.queried:
        message += f" The query attack did not outperform them on {diagnostics.queried} robust images."
    return True, message


def _check_randomness(inputs: CheckInputs) -> _Outcome:
    if not inputs.model_properties.randomized:
        return True, "The model is deterministic."
    message = f"The model is randomized, so accuracies are means over {inputs.draw_count} independent draws."
    if inputs.has_adaptive_attack:
        return False, f"{message} The attack also averaged over draws."
    return False, (
        f"{message} No selected attack averages over draws, so the robust accuracy is likely too high. "
        "Omit --attacks to use the default attack."
    )


def _check_softmax_outputs(inputs: CheckInputs) -> _Outcome:
    if inputs.model_properties.probabilities:
        return False, "The model returns probabilities, whose gradients vanish. Attacks used its logits where possible."
    return True, "The model returns logits."


def _check_convergence(inputs: CheckInputs) -> _Outcome:
    late_count, sample_count = inputs.diagnostics.broken_late, len(inputs.labels)
    detail = f"{late_count} of {sample_count} images were first misclassified in the final steps."
    if not _is_negligible(late_count, inputs):
        return False, f"Attacks did not converge: {detail} Increase the attack's steps or effort."
    return True, f"Attacks converged: {detail}"


def _check_unbounded_attack(inputs: CheckInputs) -> _Outcome | None:
    probes = inputs.probes
    if not probes.images:
        return None
    if probes.survived_unbounded:
        return False, (
            f"With an unbounded perturbation, {probes.survived_unbounded} of {probes.images} robust images were still "
            "classified correctly; expected 0. The attack is ineffective, or the model ignores its input."
        )
    return True, f"With an unbounded perturbation, {probes.images} of {probes.images} robust images were misclassified."


def _check_transfer(inputs: CheckInputs) -> _Outcome | None:
    if inputs.transfer_gain is None:
        return None
    if inputs.transfer_gain > _MAX_TRANSFER_GAIN:
        return False, (
            f"On {inputs.transfer_gain:.1%} of the images, a transfer attack succeeded and the attacks on the model "
            "itself failed, so those are too weak for this model. The robust accuracy includes both."
        )
    return True, "Transfer attacks did not outperform the attacks on the model itself."


def _check_constant_predictor(inputs: CheckInputs) -> _Outcome:
    modal_class = inputs.predictions.mode().values
    prediction_fraction, label_fraction = (
        (classes == modal_class).double().mean().item() for classes in (inputs.predictions, inputs.labels)
    )
    if inputs.has_predicted_labels:  # They equal the predictions, so they cannot justify a constant one.
        label_fraction = 0.5
    if prediction_fraction >= _CONSTANT_PREDICTION_FRACTION and 1 - prediction_fraction < (1 - label_fraction) / 2:
        return False, (
            f"The model predicts one class for {prediction_fraction:.0%} of the images, "
            "so its accuracy under attack does not indicate robustness."
        )
    return True, "Predictions depend on the input."


def _check_chance_accuracy(inputs: CheckInputs) -> _Outcome | None:
    if inputs.has_predicted_labels:
        return None
    class_counts = inputs.labels.unique(return_counts=True)[1].tolist()
    # The accuracy of always predicting the largest class. On one class that is 100%, which no model could exceed.
    chance_accuracy = max(class_counts) / sum(class_counts) if len(class_counts) > 1 else 0.5
    if compute_wilson_interval(inputs.clean_accuracy, len(inputs.labels))[0] <= chance_accuracy:
        return False, (
            f"On these {len(inputs.labels)} images, clean accuracy ({inputs.clean_accuracy:.1%}) is not clearly "
            f"above chance ({chance_accuracy:.1%}). "
            "Evaluate more images, or check the weights, the class order and the normalisation."
        )
    return True, "Clean accuracy is above chance."


_CHECKS = {
    "masked_gradients": _check_masked_gradients,
    "randomness": _check_randomness,
    "softmax_outputs": _check_softmax_outputs,
    "convergence": _check_convergence,
    "unbounded_attack": _check_unbounded_attack,
    "transfer": _check_transfer,
    "constant_predictor": _check_constant_predictor,
    "chance_accuracy": _check_chance_accuracy,
}
