"""Explains the budget ε and the access of an attack to a reader who is not a specialist."""

import math
from collections.abc import Sequence

ACCESS_DESCRIPTIONS = {
    "white-box": "White-box means that the attacker has a copy of the model.",
    "queries": "The attacker saw only the model's outputs. One who can use its internals may do better.",
    "transfer": "The attacker used another model. One who has this model may do better.",
}


def compute_pixel_change(norm: str, eps: float, image_shape: Sequence[int]) -> float:
    """Return the change of each value, on the scale from 0 to 255, of a perturbation that spreads `eps` evenly."""
    value_count = math.prod(image_shape)
    return min(255 * eps / {"linf": 1, "l2": math.sqrt(value_count), "l1": value_count}[norm], 255)


def describe_budget(norm: str, eps: float, image_shape: Sequence[int] | None) -> str:
    """State how much an attack may change an image. `image_shape` is None if the evaluation did not record it."""
    images = f"these {image_shape[2]}×{image_shape[1]} pixel images" if image_shape else "an image"
    if not eps:
        return "With ε = 0 the attack may change nothing, so this report does not measure robustness."
    if norm == "linf":
        return (
            f"The attack may raise or lower each value of every pixel of {images} by up to {255 * eps:.3g}, "
            f"on the usual scale from 0 to 255. That is {100 * eps:.2g}% of the range from black to white."
        )
    measure = "square root of the sum of its squared changes" if norm == "l2" else "sum of its changes"
    text = (
        f"The attack may change any pixels of {images}, if the {measure} is at most {eps:g}, where 1 is black to white."
    )
    if not image_shape:
        return text
    return (
        f"{text} Spread evenly, that changes each value by {compute_pixel_change(norm, eps, image_shape):.3g} on the "
        "usual scale from 0 to 255. It may instead change fewer pixels by more."
    )
