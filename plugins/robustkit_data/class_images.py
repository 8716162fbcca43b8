"""Collects the images of a class directory, without the files derived from them."""

import re
from pathlib import Path

from robustkit import UserError
from robustkit_data.directory_tree import Directory
from robustkit_data.split_names import split_words

_DERIVED_WORD = (
    "(?:mask|thumb|thumbnail|preview|label|annotation|segmentation|overlay|heatmap|trimap)s?"
    "|seg|gt|groundtruth|truth|depth|resized|augmented|cache"
)
_DERIVED_STEM = re.compile(rf"(.+?)[-_. ](?:{_DERIVED_WORD})(?:[-_ ]?\d+)?", re.IGNORECASE)


def has_derived_name(directory: Directory) -> bool:
    """Return True for a name such as `masks` or `thumbnails_64`, but not for a condition such as `with_mask`."""
    words = split_words(directory.name)
    return any(re.fullmatch(_DERIVED_WORD, word) for word in words) and not {"with", "without", "no"} & set(words)


def collect_class_images(directory: Directory) -> list[Path]:
    """List the images in and below a class directory.

    Args:
        directory: The class directory.

    Returns:
        The images, except masks, thumbnails and the like that lie beside their originals.

    Raises:
        UserError: A subdirectory repeats the file names of the originals, and its name does not explain why.
    """
    stems = [path.stem for path in directory.images]
    stem_set = set(stems)
    paths = [
        path
        for path, stem in zip(directory.images, stems, strict=True)
        if not ((match := _DERIVED_STEM.fullmatch(stem)) and match[1] in stem_set)
    ]
    children = [child for child in directory.children if not has_derived_name(child)]
    originals = next((child for child in children if child.name.lower() == "images"), directory)
    original_stems = {path.stem for path in originals.images} if children else set()
    for child in children if paths or children else directory.children:
        if child is not originals and child.images and all(path.stem in original_stems for path in child.images):
            raise UserError(
                f"{child.path} repeats the file names of {originals.path}, as thumbnails or masks do. If it holds "
                "derived files, move it out of the class directory. If it holds other images, rename them."
            )
        paths += collect_class_images(child)
    return paths
