"""The result of an evaluation, and its stored format."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args

from robustkit.config.runs import check_format_version
from robustkit.config.schema import GateName
from robustkit.config.shipped import EVALUATION_ATTACKS
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import read_json, read_json_object, read_state, write_json, write_state, write_text

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
EVALUATION_FILE = "evaluation.json"
_Z_95 = 1.959964

Interval = tuple[float, float]
Access = Literal["white-box", "queries", "transfer"]
_ACCESS_LEVELS: tuple[Access, ...] = get_args(Access)
"""In descending order of access to the evaluated model."""
_DERIVED_FIELDS = ("headline_attacks", "is_worst_case", "stability", "passed")


def compute_wilson_interval(accuracy: float, sample_count: int) -> Interval:
    """Return the 95% Wilson score interval of `accuracy`.

    Unlike SciPy's, it accepts the fractional per-image scores of a randomized model, for which it is conservative.
    """
    weight = _Z_95**2 / sample_count
    centre = accuracy + weight / 2
    half_width = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return max((centre - half_width) / (1 + weight), 0.0), min((centre + half_width) / (1 + weight), 1.0)


def infer_access(backward_count: int, eps: float | None, is_differentiable: bool = True) -> Access:
    """Return the access of an attack on the evaluated model, from its backward passes. At eps 0 it makes no passes."""
    return "white-box" if is_differentiable and (backward_count or eps == 0) else "queries"


def combine_access(rows: Iterable[AttackRow]) -> Access:
    """Return the highest access among `rows`."""
    return min((row["access"] for row in rows), key=_ACCESS_LEVELS.index)


def get_class_name(classes: Sequence[str], index: int) -> str:
    """Return the name of a label or a prediction. The prediction of a model that returns NaN is -1."""
    return classes[index] if index >= 0 else "no class"


def format_attack_name(row: AttackRow) -> str:
    """Format the attack's name, with its protocol and whether it is targeted."""
    prefix = f"{row['protocol']}: " if row["protocol"] else ""
    return prefix + row["name"] + " (targeted)" * bool(row["options"].get("targeted"))


def reword_as_stability(text: str) -> str:
    """Replace each term for an accuracy in `text`, which must not contain user input, with "stability"."""
    return re.sub(
        r"\b([Rr]obust a|[Aa])ccurac(?=y|ies)", lambda match: "Stabilit" if match[0][0].isupper() else "stabilit", text
    )


class ThreatModel(TypedDict):
    norm: str
    eps: float
    access: Access


class AttackRow(TypedDict):
    """The result of one attack at one budget."""

    name: str
    options: dict[str, Any]
    access: Access
    protocol: str | None
    """`transfer` or a protocol name; None for an attack of `--attacks`."""
    norm: str
    eps: float | None
    """None for an unbounded attack."""
    in_headline: bool
    """True if the attack is bounded by the primary budget, or found a successful example within it."""
    robust_accuracy: float
    robust_interval: Interval
    accuracy: float
    """The adversarial accuracy: on the attack's examples, in one draw, regardless of the clean prediction."""
    median_size: float | None
    """The median norm of the perturbations that changed a correct prediction to an incorrect one."""
    forward_passes: int
    backward_passes: int
    seconds: float


class ProtocolResult(TypedDict):
    """The accuracy under a protocol. It is reported separately, and is not the model's robust accuracy."""

    name: str
    description: str
    threat: ThreatModel
    source: str | None
    accuracy: float
    """The lowest adversarial accuracy of its bounded attacks, or of all its attacks if none is bounded."""
    by_attack: dict[str, float]


class Check(TypedDict):
    name: str
    passed: bool
    message: str


class CurvePoint(TypedDict):
    eps: float
    robust_accuracy: float
    robust_interval: Interval


class SubsetAccuracy(TypedDict):
    samples: int
    clean_accuracy: float
    robust_accuracy: float
    robust_interval: Interval


class Gate(TypedDict):
    """The comparison of one figure with its threshold in `fail_under`."""

    name: GateName
    threshold: float
    value: float
    interval: Interval
    samples: int
    class_name: str | None
    """For `worst_class`, the class with the lowest robust accuracy, to which the three fields above refer."""
    passed: bool
    """True if `value` is at least `threshold` and `invalidated_by` is empty."""
    is_conclusive: bool
    """False if there are too few images to tell on which side of `threshold` the true figure lies."""
    invalidated_by: list[str]
    """The names of the failed checks that make `value` invalid."""


class Provenance(TypedDict):
    date: str
    """When the evaluation finished, in ISO 8601."""
    versions: dict[str, str]
    model_fingerprint: str
    """A SHA-256 digest of the weights, the code, the preprocessing and the class names."""
    data_fingerprint: str | None
    """A SHA-256 digest of the evaluated images and their given classes. Their names and order do not affect it."""
    image_shape: list[int]
    """The channels, height and width of the images that were attacked."""


@dataclass(frozen=True)
class Gallery:
    """A few test images with their worst-case examples, their labels, and the predictions on the examples."""

    images: Tensor
    examples: Tensor
    labels: list[str]
    predictions: list[str]
    names: list[str] = field(default_factory=list)
    """The name of each image. Empty if the gallery predates it; the images are then not the weakest."""

    @classmethod
    def from_columns(cls, columns: Mapping[str, Tensor], classes: Sequence[str], names: Sequence[str]) -> Gallery:
        labels, predictions = (
            [get_class_name(classes, index) for index in columns[key].tolist()] for key in ("labels", "predictions")
        )
        gallery_names = [names[index] for index in columns["indices"].tolist()] if "indices" in columns else []
        return cls(columns["images"], columns["examples"], labels, predictions, gallery_names)


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Accuracies are fractions, and intervals are 95% Wilson intervals. An image is robust if it is classified correctly
    when clean and on every attack's example that is within the budget. If `labels` is "predicted", every
    field that is named as an accuracy is a stability: the fraction of images that keep their clean prediction.
    """

    clean_accuracy: float
    clean_interval: Interval
    robust_accuracy: float
    robust_interval: Interval
    samples: int
    threat: ThreatModel
    randomized: bool
    attacks: list[AttackRow]
    protocols: list[ProtocolResult]
    checks: list[Check]
    curve: list[CurvePoint]
    per_class: dict[str, SubsetAccuracy]
    groups: dict[str, SubsetAccuracy]
    forward_passes: int
    backward_passes: int
    seconds: float
    inference_seconds: float
    """The time of one fp32 pass, per image."""
    hardware: str
    per_image: dict[str, list[Any]] = field(repr=False, default_factory=dict)
    """Columns with one entry per image. Like `gallery`, they are saved in a separate file and not in `to_json`."""
    gallery: Gallery | None = field(repr=False, default=None, compare=False)
    labels: Literal["given", "predicted"] = "given"
    """`predicted` if each image is labelled with the model's prediction on the clean image."""
    classes: list[str] = field(repr=False, default_factory=list)
    """The class name of each model output, which the class indices in `per_image` refer to."""
    gates: list[Gate] = field(default_factory=list)
    provenance: Provenance | None = field(repr=False, default=None)
    """None if the stored evaluation predates it."""

    @property
    def passed(self) -> bool | None:
        """True if every gate passed, or None if `fail_under` was not set."""
        return all(gate["passed"] for gate in self.gates) if self.gates else None

    @property
    def stability(self) -> float | None:
        """The fraction of images whose prediction no attack changed, or None if the labels are given."""
        return self.robust_accuracy if self.labels == "predicted" else None

    @property
    def robust_term(self) -> str:
        """The term for `robust_accuracy` in output."""
        return "stability" if self.labels == "predicted" else "robust accuracy"

    def get_gate_term(self, name: GateName) -> str:
        """Return the term for the figure that the gate `name` compares."""
        terms = {"clean": "clean accuracy", "worst_class": f"worst-class {self.robust_term}"}
        return terms.get(name, self.robust_term)

    @property
    def headline_attacks(self) -> list[str]:
        """The names of the attacks whose examples count towards `robust_accuracy`."""
        return list(dict.fromkeys(format_attack_name(row) for row in self.attacks if row["in_headline"]))

    @property
    def is_worst_case(self) -> bool:
        """True if the access is white-box and `headline_attacks` includes the norm's default attacks."""
        default_names = set(EVALUATION_ATTACKS[self.threat["norm"]])
        return self.threat["access"] == "white-box" and default_names <= set(self.headline_attacks)

    def to_json(self) -> dict[str, Any]:
        """Return every field and property except `per_image` and `gallery`."""
        return {
            key: getattr(self, key) for key in (*vars(self), *_DERIVED_FIELDS) if key not in ("per_image", "gallery")
        }

    def save(self, directory: Path) -> None:
        """Write `images.jsonl`, `gallery.pt` and, last, `evaluation.json` to `directory`."""
        write_text(directory / "images.jsonl", "".join(f"{json.dumps(row)}\n" for row in self._iterate_image_rows()))
        if self.gallery:
            write_state(directory / "gallery.pt", vars(self.gallery))
        write_json(directory / EVALUATION_FILE, {"format": FORMAT, **self.to_json()})

    def _iterate_image_rows(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.per_image, row, strict=True)) for row in zip(*self.per_image.values(), strict=True))

    @classmethod
    def from_json(cls, stored_result: Mapping[str, Any]) -> Evaluation:
        """Create an evaluation from `to_json` output, `evaluation.json`, or the `test` event of a run."""
        fields = {key: stored_result[key] for key in stored_result.keys() - {"format", "event", *_DERIVED_FIELDS}}
        if "is_worst_case" not in stored_result:  # These files label every attack on the evaluated model as white-box.
            fields["attacks"] = [
                row
                if row["access"] == "transfer"
                else row | {"access": infer_access(row["backward_passes"], row["eps"])}
                for row in stored_result["attacks"]
            ]
            access = combine_access(row for row in fields["attacks"] if row["in_headline"])
            fields["threat"] = stored_result["threat"] | {"access": access}
        return cls(**fields)

    @classmethod
    def open(cls, directory: Path, *, gallery: bool = False) -> Evaluation:
        """Load a saved evaluation.

        Args:
            directory: The directory that `save` wrote to.
            gallery: Also load `gallery.pt`, if it exists.

        Returns:
            The evaluation, with `per_image`.

        Raises:
            UserError: A file is missing or corrupt, or has an unsupported format version.
        """
        stored_result, image_rows = read_json_object(directory / EVALUATION_FILE), read_json(directory / "images.jsonl")
        check_format_version(directory, stored_result.get("format"), FORMAT)
        if not image_rows or len(image_rows) != stored_result.get("samples"):
            raise UserError(
                f"{directory} is corrupt: images.jsonl has {len(image_rows)} of {stored_result.get('samples')} lines."
            )
        gallery_path = directory / "gallery.pt"
        stored_result["gallery"] = Gallery(**read_state(gallery_path)) if gallery and gallery_path.exists() else None
        return cls.from_json(
            stored_result | {"per_image": {key: [row[key] for row in image_rows] for key in image_rows[0]}}
        )
