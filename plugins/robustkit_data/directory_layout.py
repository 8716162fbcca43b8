"""Decides which directories of a tree are splits and which are classes."""

from collections import Counter
from pathlib import Path

from robustkit import UserError
from robustkit.data import SPLIT_NAMES, create_file_store
from robustkit_data.class_images import has_derived_name
from robustkit_data.directory_tree import Directory
from robustkit_data.split_names import SplitName, parse_split_name, select_variant, split_words

_PARTITION_WORDS = frozenset({"fold", "part", "split", "batch", "set", "shard", "subset"})
_UNLABELLED_WORDS = frozenset(
    {"unlabeled", "unlabelled", "pred", "predict", "prediction", "predictions", "inference"}
    | {"sample", "samples", "examples", "docs", "figures", "plots"}
)
_NON_CLASS_NAMES = ("thumbnails", "unlabeled", "unlabelled")
_UNSUPPORTED_IMAGE_SUFFIXES = (".dcm", ".nii", ".nii.gz", ".exr", ".svg", ".eps", ".dng", ".cr2", ".nef", ".arw")


def skip_wrappers(directory: Directory) -> Directory:
    """Descend through single subdirectories, as in `train/train/CLASS`, to the first directory that has several."""
    inner = directory
    while len(inner.children) == 1:
        inner = inner.children[0]
    return inner if inner.children else directory


def find_split_directories(root: Directory) -> dict[str, Directory]:
    """Find the subdirectories of `root` that are splits.

    Args:
        root: A directory of splits or of classes. A class may have a name such as `train` or `test tube`.

    Returns:
        The directory of each split, or nothing if the subdirectories are classes.

    Raises:
        UserError: The names and the nesting do not determine the splits.
    """
    names = {child: name for child in root.children if (name := parse_split_name(child.name))}
    split_counts = Counter(variant for variant, _ in {(name.variant, name.split) for name in names.values()})
    has_related_splits = any(occurrence_count > 1 for occurrence_count in split_counts.values())
    other_children = [
        child
        for child in root.children
        if child not in names and not _UNLABELLED_WORDS.intersection(split_words(child.name))
    ]

    def is_split(directory: Directory, name: SplitName) -> bool:
        is_nested = len(skip_wrappers(directory).children) > 1
        if name.variant:
            return is_nested and not other_children
        return is_nested or name.split != "train" or len(names) + len(other_children) == 1

    if not (has_related_splits or any(is_split(*item) for item in names.items())):
        return {}
    variant = select_variant(names.values(), root.path)
    directories = _select_directories({child: name for child, name in names.items() if name.variant == variant})
    if len(directories) == 1 and other_children:
        (directory,) = directories.values()
        raise UserError(
            f"Cannot tell whether {directory.path} and {other_children[0].path} are splits or classes. For splits, "
            "use the layout SPLIT/CLASS/image.jpg with train, val and test, or pass one as --data. "
            f"If {directory.name} is a class, rename it, for example to {directory.name}_class."
        )
    return directories


def _select_directories(names: dict[Directory, SplitName]) -> dict[str, Directory]:
    """Choose one directory per split. An exact name, such as `test`, takes precedence over `test_images`."""
    directories = {}
    for split in dict.fromkeys(name.split for name in names.values()):
        candidates = [directory for directory, name in names.items() if name.split == split]
        first_directory, *others = [
            directory for directory in candidates if directory.name.lower() in SPLIT_NAMES
        ] or candidates
        if others:
            raise UserError(f"Both {first_directory.path} and {others[0].path} name the {split} split. Rename one.")
        directories[split] = first_directory
    return directories


def find_splits_within_classes(root: Directory) -> dict[str, dict[str, Directory]]:
    """Return the directory of each split and class in the layout `CLASS/SPLIT/image.jpg`, or nothing for another."""
    directories: dict[str, dict[str, Directory]] = {}
    for class_directory in root.children:
        parsed_names = {child: parse_split_name(child.name) for child in class_directory.children}
        names = {child: name for child, name in parsed_names.items() if name and not name.variant}
        if not names:
            return {}
        for split, directory in _select_directories(names).items():
            directories.setdefault(split, {})[class_directory.name] = directory
    return directories if len(directories) > 1 else {}


def find_class_directories(parent: Directory) -> dict[str, Directory]:
    """Find the subdirectories of `parent` that are classes.

    Args:
        parent: A split, or the root of an unsplit data set.

    Returns:
        The directory of each class.

    Raises:
        UserError: The subdirectories group something other than classes, or one has only unusable images.
    """
    for child in parent.imageless_children:
        _check_unusable_images(child)
    directories = {child.name: child for child in parent.children if child.name.lower() not in _NON_CLASS_NAMES}
    if "images" in map(str.lower, directories) and any(map(has_derived_name, directories.values())):
        raise UserError(
            f"{parent.path} contains images and their annotations, not classes: {', '.join(list(directories)[:5])}. "
            "Pass a directory with the layout CLASS/image.jpg as --data."
        )
    _check_repeated_subdirectories(list(directories.values()))
    return directories


def _check_unusable_images(directory: Directory) -> None:
    """Reject a directory that would be a class if its files had an image suffix."""
    for path in directory.other_files[:3]:
        if path.name.lower().endswith(_UNSUPPORTED_IMAGE_SUFFIXES) or _is_decodable(path):
            raise UserError(
                f"{directory.path} contains only images without a supported suffix, such as {path.name}. "
                "Convert them to .png or .jpg files, or move the directory if it is not a class."
            )


def _is_decodable(path: Path) -> bool:
    try:
        return path.is_file() and bool(create_file_store([path]).get_shape(0))
    except UserError:
        return False


def _check_repeated_subdirectories(directories: list[Directory]) -> None:
    """Reject `fold1/CLASS` and `color/CLASS`, where the repeated subdirectories are the classes."""
    if len(directories) < 2 or any(directory.images for directory in directories):
        return
    shared_names = set.intersection(
        *({child.name for child in directory.children if not has_derived_name(child)} for directory in directories)
    )
    are_partitions = all(_PARTITION_WORDS.intersection(split_words(directory.name)) for directory in directories)
    # Numbered subdirectories, such as sessions or patients, are common within classes.
    unnumbered_count = sum(not any(map(str.isdecimal, name)) for name in shared_names)
    if len(shared_names) > 1 and (are_partitions or unnumbered_count > 1):
        first_directory, second_directory = directories[:2]
        raise UserError(
            f"Cannot tell which directories are the classes: {first_directory.path} and "
            f"{second_directory.path} both contain "
            f"{', '.join(sorted(shared_names)[:3])}. Pass one as --data, or name them train, val and test. If they "
            "are the classes, move their images out of the subdirectories."
        )
