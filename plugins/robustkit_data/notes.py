"""Describes the files that a data source skipped."""

from collections import Counter
from collections.abc import Sequence


def format_skipped(description: str, groups: Sequence[str]) -> list[str]:
    """Return a note that counts skipped items by group, or no note if there are none.

    Args:
        description: A plural noun phrase for the items.
        groups: The group of each item, such as its directory.
    """
    if not groups:
        return []
    counts = Counter(groups)
    listed = [f"{image_count:,} in {group}" for group, image_count in counts.most_common(5)]
    if len(counts) > len(listed):
        listed.append(f"{len(groups):,} in total")
    return [f"Skipped {description}: {', '.join(listed)}."]
