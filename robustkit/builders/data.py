"""Opens a value of `--data` through the data source that recognises it."""

from collections.abc import Sequence
from pathlib import Path

from robustkit.config.schema import IN_MEMORY
from robustkit.data.image_set import DatasetSplits
from robustkit.hooks.sources import DataSource, SourceRegistry
from robustkit.runtime.errors import UserError


def open_dataset(data: str, preferred_splits: Sequence[str] = (), *, needs_labels: bool = True) -> DatasetSplits:
    """Open a data set without decoding its images.

    Args:
        data: A value of `--data`.
        preferred_splits: Split names in order of preference, for a caller that needs one split. A source that
            downloads may fetch only the first that has labels. If empty, the result has every split.
        needs_labels: False to include images without labels. The labels and classes of the result are then arbitrary.

    Returns:
        The classes and the labelled images of each split.

    Raises:
        UserError: No source or several recognise `data`, or the data is malformed.
    """
    if data == IN_MEMORY:
        raise UserError("This run was trained on tensors or a Dataset in memory. Pass them again, or specify --data.")
    registry = SourceRegistry(DataSource)
    if (source_name := registry.find_source(data)) is None:
        reason = "No data source recognises" if Path(data).expanduser().exists() else "Found no data at"
        raise UserError(f"{reason} '{data}'. --data accepts: {registry.format_syntax()}.")
    dataset = registry.call_hook(source_name, data=data, preferred_splits=preferred_splits, needs_labels=needs_labels)
    if not isinstance(dataset, DatasetSplits):
        raise UserError(f"The data source '{source_name}' must return a DatasetSplits; got {type(dataset).__name__}.")
    return dataset
