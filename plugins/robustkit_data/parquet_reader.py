"""Hugging Face parquet files: a column of encoded images and a column of labels."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robustkit import UserError
from robustkit.data import (
    MAX_CLASSES,
    DatasetSplits,
    EncodedImageStore,
    ImageSet,
    check_bit_depth,
    check_expansion_ratio,
    remove_unused_classes,
)
from robustkit_data.class_names import index_classes
from robustkit_data.notes import format_skipped
from robustkit_data.parquet_splits import group_files_by_split
from robustkit_data.row_group_cache import RowGroupCache, report_parquet_errors

_LABEL_COLUMNS = ("label", "labels", "fine_label")
_BYTES_PER_ROW = 100
"""The approximate size in memory of a row's label and id."""
_WITHHELD_LABELS = frozenset({-1, None})
"""The hub marks a test split whose labels are withheld with -1."""


class _Columns(NamedTuple):
    image_column: str
    label_column: str
    class_names: list[str] | None


def has_class_names(file: Path) -> bool:
    """Return True if the metadata of `file` lists the class names."""
    return bool(_find_columns(file).class_names)


def has_labels(file: Path) -> bool:
    """Return True if any row of `file` has a label that is not withheld."""
    return not _WITHHELD_LABELS.issuperset(_read_labels(file, _find_columns(file).label_column))


def _read_labels(file: Path, column: str) -> list[Any]:
    """Return one scalar label per row. A list of one label counts as that label, and blank text as None."""
    with report_parquet_errors(file), pq.ParquetFile(file) as parquet:
        metadata = parquet.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        unpacked_size = sum(group.total_byte_size for group in groups) + _BYTES_PER_ROW * metadata.num_rows
        check_expansion_ratio(file, file.stat().st_size, unpacked_size)
        if column not in parquet.schema_arrow.names:
            raise UserError(f"{file} has no '{column}' column; it has {parquet.schema_arrow.names}.")
        labels: list[Any] = parquet.read([column]).column(0).to_pylist()
    if len(labels) != sum(group.num_rows for group in groups):
        raise UserError(f"Cannot read the parquet file {file}: its '{column}' column has the wrong row count.")
    for row, label in enumerate(labels):
        if isinstance(label, list) and len(label) == 1:
            label = labels[row] = label[0]
        if isinstance(label, list | tuple | dict):
            raise UserError(f"The '{column}' column of {file} must contain one class per image; row {row} has {label}.")
        if isinstance(label, str) and not label.strip():
            labels[row] = None
    return labels


def _read_features(file: Path, schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return the hub's description of each column. For a column of lists, return that of its elements."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        elements = {name: feature[0] if isinstance(feature, list) else feature for name, feature in features.items()}
        return {name: feature.get("feature", feature) for name, feature in elements.items()}
    except (ValueError, AttributeError, IndexError) as error:
        raise UserError(f"Cannot read the parquet file {file}: invalid 'huggingface' metadata ({error}).") from None


def _read_schema(file: Path) -> pa.Schema:
    with report_parquet_errors(file):
        return pq.read_schema(file)


def _list_image_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _find_columns(file: Path) -> _Columns:
    schema = _read_schema(file)
    features, image_columns = _read_features(file, schema), _list_image_columns(schema)
    label_columns = [name for name in _LABEL_COLUMNS if name in schema.names]
    label_columns = label_columns or [name for name, feature in features.items() if "names" in feature]
    if len(image_columns) != 1 or len(label_columns) != 1:
        raise UserError(f"{file} must have one image column and one column named 'label'; got {schema.names}.")
    return _Columns(image_columns[0], label_columns[0], features.get(label_columns[0], {}).get("names"))


def _index_declared_classes(
    labels_by_file: Mapping[Path, list[Any]], columns: Mapping[Path, _Columns]
) -> tuple[tuple[str, ...], dict[Path, dict[Any, int]]]:
    """Return the classes and each file's label table, for integer labels. Files may list their classes differently."""
    declared_names = [names for file in labels_by_file if (names := columns[file].class_names)]
    classes = list(declared_names[0]) if declared_names else []
    label_tables = {}
    for file, labels in labels_by_file.items():
        names = columns[file].class_names or next(iter(declared_names), None)
        label_limit = len(names) if names else MAX_CLASSES
        # Without class names, -1 beside other labels may be a class.
        used_labels = set(labels) - (_WITHHELD_LABELS if names or _WITHHELD_LABELS.issuperset(labels) else {None})
        for label in used_labels:
            if not (isinstance(label, int) and 0 <= label < label_limit):
                raise UserError(
                    f"The '{columns[file].label_column}' column of {file} must contain either a class index in "
                    f"[0, {label_limit:,}) for every image, or a class name for every image; got {label!r}."
                )
        label_tables[file] = {label: int(label) for label in used_labels}
        if not names:
            classes += map(str, range(len(classes), max(used_labels, default=-1) + 1))
        elif names != declared_names[0]:
            if len(set(names)) < len(names) or len(set(classes)) < len(classes):
                raise UserError(f"{file} lists other classes than the other files, and a class name is repeated.")
            index_by_name = {name: index for index, name in enumerate(dict.fromkeys([*classes, *names]))}
            classes = list(index_by_name)
            label_tables[file] = {label: index_by_name[names[label]] for label in used_labels}
    return tuple(classes), label_tables


def open_parquet_files(root: Path, files: Sequence[Path], name: str) -> DatasetSplits:
    """Read the labels of a parquet data set, and check the bit depth of a sample of its images.

    Args:
        root: The directory that contains `files`. The path of a file relative to `root` determines its split.
        files: The parquet files.
        name: The value of `--data` that reopens the data set.

    Returns:
        The splits that have labels.

    Raises:
        UserError: A file is corrupt, the columns or labels are invalid, or the splits are unclear.
    """
    image_files = [file for file in files if _list_image_columns(_read_schema(file))] or files
    files_by_split = group_files_by_split(root, image_files, name)
    columns = {file: _find_columns(file) for file in chain.from_iterable(files_by_split.values())}
    image_column, label_column, _ = next(iter(columns.values()))
    for file in columns:
        if columns[file].image_column != image_column:
            raise UserError(f"{file} has no image column '{image_column}', which the other files of {name} have.")
    labels_by_file = {file: _read_labels(file, label_column) for file in columns}
    distinct_labels = {
        split: set().union(*(labels_by_file[file] for file in split_files)) - _WITHHELD_LABELS
        for split, split_files in files_by_split.items()
    }
    if not any(distinct_labels.values()):
        raise UserError(f"The '{label_column}' column of {name} has no labels: every value is empty or -1.")
    has_text_labels = all(isinstance(label, str) for labels in distinct_labels.values() for label in labels)
    if has_text_labels:
        classes, label_by_name = index_classes(distinct_labels, name)
        label_tables = dict.fromkeys(columns, label_by_name)
    else:
        classes, label_tables = _index_declared_classes(labels_by_file, columns)

    splits, unlabelled_rows = {}, []
    for split, split_files in files_by_split.items():
        cache = RowGroupCache(split_files, image_column)
        stored_labels = chain.from_iterable(labels_by_file[file] for file in split_files)
        images = ImageSet.from_store(
            EncodedImageStore(cache.locate_row, cache.describe_row),
            np.array([label_tables[file].get(label, -1) for file in split_files for label in labels_by_file[file]]),
            [f"{split}:{row}:{label}" for row, label in enumerate(stored_labels)],
        )
        is_labelled = images.labels >= 0
        unlabelled_rows += [split] * int((~is_labelled).sum())
        if is_labelled.any():
            splits[split] = images.select_subset(is_labelled)
    unused_files = [file.relative_to(root).as_posix() for file in files if file not in columns]
    notes = [
        *format_skipped("parquet files of other splits or without images", unused_files),
        *format_skipped("rows without a label", unlabelled_rows),
    ]
    dataset = DatasetSplits(
        name,
        classes,
        splits,
        has_class_indices=not has_text_labels,
        notes=tuple(notes),
        has_unlabelled_split=len(splits) < len(files_by_split),
    )
    check_bit_depth(dataset)
    has_named_classes = has_text_labels or any(file_columns.class_names for file_columns in columns.values())
    return dataset if has_named_classes else remove_unused_classes(dataset)
