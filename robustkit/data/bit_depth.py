"""Detects images whose values occupy a small part of their file format's range."""

from contextlib import suppress

from robustkit.data.decoding import DecodeError, read_peak_intensity
from robustkit.data.image_set import DatasetSplits, sample_indices_evenly
from robustkit.data.stores import EncodedImageStore
from robustkit.runtime.errors import UserError

_SAMPLE_COUNT = 64
_MIN_PEAK_INTENSITY = 0.25
"""14-bit values in a 16-bit file stay below this fraction of the range."""


def check_bit_depth(dataset: DatasetSplits) -> None:
    """Reject 16-bit or 32-bit files that hold 14 bits or fewer, which would decode to almost black.

    One dark image is valid, so the decision rests on a sample of each split.

    Args:
        dataset: The data set. Only its splits in an `EncodedImageStore` are checked.

    Raises:
        UserError: No sampled image of more than 8 bits reaches a quarter of the 16-bit range.
    """
    for images in dataset.splits.values():
        if not isinstance(store := images.store, EncodedImageStore):
            continue
        peak, peak_row = 0.0, 0
        for row in images.rows[sample_indices_evenly(len(images), _SAMPLE_COUNT)].tolist():
            with suppress(DecodeError):  # Reading the image reports the error.
                peak, peak_row = max((peak, peak_row), (read_peak_intensity(store.locate(row)) or 0.0, row))
            if peak >= _MIN_PEAK_INTENSITY:
                break
        if 0 < peak < _MIN_PEAK_INTENSITY:
            max_value = round(peak * 65535)
            raise UserError(
                f"The images of {dataset.name} are decoded with the 16-bit range [0, 65535], but their values reach "
                f"only {max_value} (image {store.describe(peak_row)}), like {max_value.bit_length()}-bit data. They "
                "would be almost black. Rescale them to the full 8-bit or 16-bit range, or pass them from Python as "
                "float tensors in [0, 1], which keeps their precision."
            )
