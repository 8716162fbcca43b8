"""Image directories in the layout `CLASS/image.jpg`, `SPLIT/CLASS/image.jpg` or `CLASS/SPLIT/image.jpg`."""

from collections.abc import Mapping
from pathlib import Path

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import DatasetSplits, ImageSet, check_bit_depth, create_file_store, normalize_unicode
from robustkit_data.class_images import collect_class_images
from robustkit_data.class_names import index_classes
from robustkit_data.directory_layout import (
    find_class_directories,
    find_split_directories,
    find_splits_within_classes,
    skip_wrappers,
)
from robustkit_data.directory_tree import Directory, scan_directory
from robustkit_data.notes import format_skipped

_ANNOTATIONS_NAME = "val_annotations.txt"
_LABEL_ADVICE = "If a CSV file has the labels, pass it as --data. Without labels, evaluate with --labels predicted."

PathsByClass = dict[str, list[Path]]


def _read_tiny_imagenet_annotations(annotations_path: Path) -> PathsByClass:
    paths_by_class: PathsByClass = {}
    for fields in filter(None, map(str.split, annotations_path.read_text("utf-8-sig").splitlines())):
        if len(fields) < 2:
            raise UserError(f"{annotations_path} has no class for the image {fields[0]}.")
        paths_by_class.setdefault(fields[1], []).append(annotations_path.parent / "images" / Path(fields[0]).name)
    return paths_by_class


def _collect_images(class_directories: Mapping[str, Directory]) -> PathsByClass:
    return {name: collect_class_images(directory) for name, directory in class_directories.items()}


def _list_images_by_class(directory: Directory) -> PathsByClass:
    annotations_path = directory.path / _ANNOTATIONS_NAME
    if annotations_path.is_file() and (directory.path / "images").is_dir():
        return _read_tiny_imagenet_annotations(annotations_path)
    return _collect_images(find_class_directories(directory))


def _list_images_by_split(root: Directory, split_directories: Mapping[str, Directory]) -> dict[str, PathsByClass]:
    if not split_directories:
        if directories_by_split := find_splits_within_classes(root):
            return {split: _collect_images(directories) for split, directories in directories_by_split.items()}
        return {"train": _list_images_by_class(root)}
    class_parents = {split: skip_wrappers(directory) for split, directory in split_directories.items()}
    class_names = {child.name for child in class_parents["train"].children} if "train" in class_parents else set()
    for split, directory in split_directories.items():
        if split != "train" and directory.children and directory.children[0].name in class_names:
            class_parents[split] = directory  # Its only subdirectory is a class, not a wrapper.
    paths_by_split = {split: _list_images_by_class(directory) for split, directory in class_parents.items()}
    for split, paths_by_class in paths_by_split.items():
        if [name.lower() for name in paths_by_class] in (["images"], [split_directories[split].name.lower()]):
            paths_by_class.clear()  # `test/images/` and `test/test/` are wrappers around unlabelled images.
    return paths_by_split


def _create_image_set(root: Path, label_by_name: Mapping[str, int], paths_by_class: PathsByClass) -> ImageSet:
    names = sorted(paths_by_class, key=label_by_name.__getitem__)
    paths = [path for name in names for path in paths_by_class[name]]
    labels = [label_by_name[name] for name in names for _ in paths_by_class[name]]
    root_depth = len(root.parts)
    ids = [normalize_unicode("/".join(path.parts[root_depth:])) for path in paths]
    return ImageSet.from_store(create_file_store(paths), labels, ids)


def _check_labelled_splits(directories: Mapping[str, Directory], paths_by_split: Mapping[str, PathsByClass]) -> None:
    """Reject a required split without classes. Competitions withhold the test labels, so that split is optional."""
    for split in ("train", "validation"):
        is_required = split == "train" or not paths_by_split.get("test")
        if is_required and split in directories and not paths_by_split.get(split):
            path = directories[split].path
            alternative = ", or pass the training directory alone as --data" if paths_by_split.get("train") else ""
            raise UserError(
                f"The {split} split {path} has no class directories. Move each image to {path}/CLASS/{alternative}. "
                f"{_LABEL_ADVICE}"
            )


def _describe_skipped_files(tree: Directory, paths_by_split: Mapping[str, PathsByClass]) -> list[str]:
    used_paths = {path for by_class in paths_by_split.values() for paths in by_class.values() for path in paths}
    skipped_images: list[str] = []
    other_files: list[str] = []
    empty_directories: list[str] = []
    for directory in tree.walk():
        name = f"{directory.path.relative_to(tree.path).as_posix()}/"
        skipped_images += [name for path in directory.images if path not in used_paths]
        other_files += [f"*{path.suffix.lower()}" for path in directory.other_files if path.name != _ANNOTATIONS_NAME]
        empty_directories += [name for _ in directory.imageless_children]
    return [
        *format_skipped("images that are unlabelled, derived or outside the splits", skipped_images),
        *format_skipped("files without an image suffix", other_files),
        *format_skipped("directories without images", empty_directories),
    ]


def open_image_directory(root: Path) -> DatasetSplits:
    """List the images of a directory. Only a sample of those with more than 8 bits is decoded.

    Args:
        root: The absolute path of a directory of class directories, or of split directories that contain them.

    Returns:
        The data set. Its classes are sorted by name, or numerically if all names are decimal.

    Raises:
        UserError: The layout does not determine the splits and classes, a link is dangling, or the images use a
            small part of their bit depth.
    """
    tree = scan_directory(root)
    top = skip_wrappers(tree)
    split_directories = find_split_directories(top)
    paths_by_split = _list_images_by_split(top, split_directories)
    _check_labelled_splits(split_directories, paths_by_split)
    classes, label_by_name = index_classes(paths_by_split, root)
    if not classes:
        raise UserError(
            f"{root} contains no class directories with images. Use the layout {root}/CLASS/image.jpg. {_LABEL_ADVICE}"
        )
    paths_by_split = {
        split: labelled_paths
        for split, paths_by_class in paths_by_split.items()
        if (labelled_paths := {name: paths for name, paths in paths_by_class.items() if name in label_by_name})
    }
    _check_labelled_splits(split_directories, paths_by_split)
    notes = [
        f"The {split} split is {directory.path.relative_to(root).as_posix()}/."
        for split, directory in split_directories.items()
        if split in paths_by_split and directory.path != root / split
    ]
    if top is not tree and not split_directories:
        notes.append(f"The classes are the directories in {top.path.relative_to(root).as_posix()}/.")
    notes += _describe_skipped_files(tree, paths_by_split)
    splits = {split: _create_image_set(root, label_by_name, paths) for split, paths in paths_by_split.items()}
    dataset = DatasetSplits(
        str(root),
        classes,
        splits,
        has_class_indices=False,
        notes=tuple(notes),
        has_unlabelled_split=len(splits) < len(split_directories),
    )
    check_bit_depth(dataset)
    return dataset


def open_unlabelled_directory(root: Path) -> DatasetSplits:
    """List the images at any depth of the directory `root` as one class. Splits are kept.

    Raises:
        UserError: There is no image, the splits are unclear, or the images use a small part of their bit depth.
    """
    tree = scan_directory(root)
    top = skip_wrappers(tree)
    directories_by_split = {split: [directory] for split, directory in find_split_directories(top).items()} or {
        split: list(directories.values()) for split, directories in find_splits_within_classes(top).items()
    }
    paths_by_split = {
        split: {"unlabelled": paths}
        for split, directories in (directories_by_split or {"train": [tree]}).items()
        if (paths := [path for directory in directories for path in collect_class_images(directory)])
    }
    if not paths_by_split:
        raise UserError(f"{root} contains no images.")
    splits = {split: _create_image_set(root, {"unlabelled": 0}, paths) for split, paths in paths_by_split.items()}
    dataset = DatasetSplits(str(root), ("unlabelled",), splits, notes=(*_describe_skipped_files(tree, paths_by_split),))
    check_bit_depth(dataset)
    return dataset


class DirectorySource(DataSource):
    """Image files in one directory per class."""

    syntax = "a directory of class directories"
    is_fallback = True

    def recognizes(self, value: str) -> bool:
        return Path(value).expanduser().is_dir()

    @hookimpl
    def data_source(self, data: str, needs_labels: bool) -> DatasetSplits:
        root = Path(data).expanduser().resolve()
        return open_image_directory(root) if needs_labels else open_unlabelled_directory(root)
