"""Limits on the memory and disk space that a data file can cause to be allocated."""

from robustkit.runtime.errors import UserError

MAX_PIXELS = 2**28
"""The maximum width × height of an image file."""
MAX_CLASSES = 100_000
"""The maximum class count of a data set."""
MAX_EXPANSION_RATIO = 200
_MAX_UNCHECKED_BYTES = 2**30


def check_expansion_ratio(name: object, packed_size: int, unpacked_size: int) -> None:
    """Reject a decompression bomb. Call this before decompressing, or after each block.

    Args:
        name: Identifies the file in the error message.
        packed_size: The compressed size in bytes.
        unpacked_size: The decompressed size in bytes.

    Raises:
        UserError: `unpacked_size` exceeds both 1 GiB and 200 times `packed_size`.
    """
    if unpacked_size > max(_MAX_UNCHECKED_BYTES, MAX_EXPANSION_RATIO * packed_size):
        raise UserError(
            f"{name} would decompress from {packed_size:,} to {unpacked_size:,} bytes. "
            "Above 1 GiB the maximum ratio is "
            f"{MAX_EXPANSION_RATIO}, which real images do not reach. If the file is valid, save it without compression."
        )
