"""Data sets of tensors."""

import hashlib

from torch import Tensor

from robustkit.config.schema import IN_MEMORY
from robustkit.data.image_set import DatasetSplits, ImageSet
from robustkit.data.limits import MAX_CLASSES
from robustkit.data.stores import TensorImageStore, convert_to_tensor, validate_images, validate_labels
from robustkit.runtime.errors import UserError


def compute_image_ids(images: Tensor) -> list[str]:
    """Return the id of each validated image. Runs of format 1 store their splits by these ids."""
    return [hashlib.sha256(image.tobytes()).hexdigest()[:16] for image in images.cpu().numpy()]


def create_tensor_dataset(images: Tensor, labels: Tensor, name: str = IN_MEMORY) -> DatasetSplits:
    """Create an unsplit data set from images in memory.

    Args:
        images: NCHW images, as uint8 or as floats in [0, 1]. A NumPy array is accepted too.
        labels: The class index of each image, with the shape (N,) or (N, 1).
        name: The value of `--data` that reopens the data set, if there is one.

    Returns:
        A data set with every image in the split "train", and classes named "0", "1" and so on.

    Raises:
        UserError: `images` or `labels` has an invalid shape or range, or there are more than `MAX_CLASSES` classes.
    """
    images = validate_images(convert_to_tensor(images)).cpu()
    labels = validate_labels(convert_to_tensor(labels), len(images)).cpu()
    if (class_count := int(labels.max()) + 1) > MAX_CLASSES:
        raise UserError(f"labels must be class indices below {MAX_CLASSES:,}; got {class_count - 1}.")
    image_set = ImageSet.from_store(TensorImageStore(images), labels.numpy(), compute_image_ids(images))
    return DatasetSplits(name, tuple(map(str, range(class_count))), {"train": image_set})
