"""Formats the decisions that `train` and `eval` print at the start."""

from collections.abc import Iterable
from pathlib import Path

from robustkit.config.schema import Config
from robustkit.models.classifier import ModelSpec

SummaryLine = tuple[str, str]
"""A label and its text."""
_MAX_LISTED_CLASSES = 12


def describe_model_spec(spec: ModelSpec) -> list[SummaryLine]:
    """Describe the preprocessing and the class order."""
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (spec.mean, spec.std))
    normalization = f"normalised by mean {mean} and std {std}" if spec.mean else "passed to the model in [0, 1]"
    crop = f", centre crop {spec.crop:g}" if spec.crop != 1 else ""
    names = [*spec.classes[:_MAX_LISTED_CLASSES], *(["…"] if spec.classes[_MAX_LISTED_CLASSES:] else [])]
    classes = ("; " if any("," in name for name in names) else ", ").join(names)
    return [
        ("images", f"{format_shape(spec)}{crop}, {normalization}"),
        ("classes", f"{len(spec.classes):,} in output order: {classes}"),
    ]


def describe_single_output(spec: ModelSpec) -> str:
    """State how the only output of a binary classifier is read."""
    kind, threshold = ("logit", 0) if spec.single_output == "logit" else ("probability", 0.5)
    return f"The model's only output is read as a {kind}: above {threshold} it predicts the second class."


def format_shape(spec: ModelSpec) -> str:
    return "×".join(map(str, spec.image_shape))


def describe_weights(config: Config) -> str:
    """Name the origin of the weights of a model that is not loaded from a run."""
    if not config.weights and Path(config.model).expanduser().is_file():
        return "those in the model's file"
    return config.weights or ("pretrained" if config.pretrained else "as the model was created")


def format_summary(lines: Iterable[SummaryLine]) -> str:
    return "\n".join(f"{label:9} {text}" for label, text in lines)
