"""Selects the logits from the output of a network that returns a dict, a tuple or an output object."""

from collections.abc import Mapping

from torch import Tensor

from robustkit.runtime.errors import UserError


def select_logits(output: object, class_count: int, *, training: bool = False) -> Tensor:
    """Select the entry named `logits`, or else the narrowest matrix with at least `class_count` columns.

    Args:
        output: The return value of a network. A tensor is returned unchanged.
        class_count: The minimum number of logits per image. A vector counts as a matrix with one column.
        training: Among matrices of equal width, select the first, since the others are auxiliary heads.

    Returns:
        The logits.

    Raises:
        UserError: No entry qualifies, or several do outside training.
    """
    if (named_logits := _get_named_logits(output)) is not None:
        return named_logits
    if matrices := [matrix for matrix in _list_matrices(output) if _get_width(matrix) >= class_count]:
        width = min(map(_get_width, matrices))
        logits, *others = [matrix for matrix in matrices if _get_width(matrix) == width]
        if training or all(other_output is logits for other_output in others):
            return logits
    raise UserError(
        f"The model returns a {type(output).__name__} in which {'several entries' if matrices else 'no entry'} could "
        "be the logits of shape (images, classes). Return them alone, or in a dict under the key 'logits'."
    )


def has_single_output(output: object, class_count: int | None) -> bool:
    """Return True if `output`, for two or more images, is that of a binary classifier with one value per image.

    Beside wider matrices, such as features, that value is the prediction only if `class_count` is at most 2.
    """
    named_logits = _get_named_logits(output)
    widths = set(map(_get_width, _list_matrices(output if named_logits is None else [named_logits])))
    return widths == {1} or (class_count in (1, 2) and 1 in widths and 2 not in widths)


def _get_named_logits(output: object) -> Tensor | None:
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) else None


def _list_matrices(output: object) -> list[Tensor]:
    entries = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    return [
        entry for entry in entries if isinstance(entry, Tensor) and entry.is_floating_point() and 0 < entry.ndim < 3
    ]


def _get_width(matrix: Tensor) -> int:
    return matrix.shape[1] if matrix.ndim == 2 else 1
