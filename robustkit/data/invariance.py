"""Tests on a sample of the training images whether an augmentation preserves their labels."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtr
from torch import Tensor

from robustkit.data.augment import Augmentation
from robustkit.data.decoding import ResizeCrop
from robustkit.data.image_set import ImageSet, Indices
from robustkit.data.stores import convert_to_float
from robustkit.runtime.seeding import Seeds

_SAMPLE_COUNT, _MAX_SAMPLE_COUNT, _MIN_SAMPLES_PER_CLASS = 1024, 4096, 32
_BATCH_SIZE = 64
_MAX_SIDE, _THUMBNAIL_SIDE = 64, 16
_FILTER_COUNT, _FILTER_SIDE, _SCALE_COUNT = 16, 5, 3
_MAX_ORIENTATION_ACCURACY = 0.6
"""The accuracy of telling images from their mirror images is 0.5 under symmetry. Photographs score up to 0.52."""
_ASYMMETRIC_ACCURACY = 0.75
"""The sample must be large enough to exclude this accuracy, and no single class may significantly reach it."""
_SIGNIFICANCE_LEVEL = 0.01
_MIN_NEIGHBOR_ACCURACY = 0.8
"""Below this accuracy, pixel distances do not indicate the class of an augmented image."""
_MAX_DISTANCE_RATIO = 1.1
"""An augmented image resembles its nearest neighbour if it is at most this much farther than the original's."""
_MAX_RELABELED_FRACTION = 0.05


class InvarianceProbe:
    """Decides which default augmentations apply. The result does not depend on the run's seed or device.

    Args:
        images: The training images. A sample is read on first use.
        resize_crop: The preprocessing of the model.
    """

    def __init__(self, images: ImageSet, resize_crop: ResizeCrop) -> None:
        self._images, self._resize_crop = images, resize_crop
        self.notes: list[str] = []
        """One sentence for each decision on `flip`, and for each other augmentation that was rejected."""

    def preserves_labels(self, name: str) -> bool:
        """Test one augmentation, and add the reason for the result to `notes`.

        Args:
            name: "flip", "shift" or "resized_crop".

        Returns:
            For "flip", True if the sample shows that mirror images are distributed like their class. For the others,
            True unless it shows that augmented images resemble another class.
        """
        images, labels = self._sample
        with Seeds(0).seed_global_rng("invariance", name), torch.autocast("cpu", enabled=False):
            reason = find_asymmetry(images, labels) if name == "flip" else find_relabeling(images, labels, name)
            if name == "resized_crop":  # It also shifts, but its distortion hides the resemblance to another class.
                reason = reason or find_relabeling(images, labels, "shift")
        if reason:
            self.notes.append(f"No {name} augmentation: {reason}. List it in --set augment=... to apply it anyway.")
        elif name == "flip":
            self.notes.append(
                f"Flip augmentation: {len(labels):,} sampled images are distributed like their mirror images."
            )
        return reason is None

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        indices = _sample_indices(self._images)
        batches = np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
        pixels = (convert_to_float(self._images.read_images(batch, self._resize_crop)).cpu() for batch in batches)
        images = torch.cat([_downscale(batch.detach().float(), _MAX_SIDE) for batch in pixels])
        return images, torch.from_numpy(self._images.labels[indices])


def _sample_indices(images: ImageSet) -> Indices:
    """Return shuffled indices, equally many per class. Beyond `_MAX_SAMPLE_COUNT`, whole classes are omitted."""
    generator = np.random.default_rng(0)
    order = generator.permutation(np.argsort(images.ids, kind="stable"))
    order = order[np.argsort(images.labels[order], kind="stable")]
    classes = np.split(order, np.flatnonzero(np.diff(images.labels[order])) + 1)
    samples_per_class = max(_SAMPLE_COUNT // len(classes), _MIN_SAMPLES_PER_CLASS)
    indices = np.concatenate([classes[index][:samples_per_class] for index in generator.permutation(len(classes))])
    return generator.permutation(indices[:_MAX_SAMPLE_COUNT])


def _downscale(images: Tensor, max_side: int) -> Tensor:
    return F.adaptive_avg_pool2d(images, (min(images.shape[2], max_side), min(images.shape[3], max_side)))


def find_asymmetry(images: Tensor, labels: Tensor) -> str | None:
    """Test whether mirror images are distributed like the images of their class.

    Each image is distinguished from its mirror image using only the preceding images of its class, or all preceding
    images if it is the first of its class. Under symmetry, the outcomes are independent fair coin flips.

    Args:
        images: NCHW images in random order.
        labels: Their class indices.

    Returns:
        The reason not to flip, or None if the sample shows symmetry.
    """
    is_preceding = torch.ones(len(labels), len(labels), dtype=torch.bool).tril(-1)
    is_reference = is_preceding & (labels[:, None] == labels)
    is_reference = torch.where(is_reference.any(1, keepdim=True), is_reference, is_preceding)[1:]
    class_indices = labels[1:].unique(return_inverse=True)[1]
    class_sizes, trial_count = class_indices.bincount().numpy(), len(class_indices)
    is_conclusive = True
    for predict_orientation in (_predict_by_neighbor, _predict_by_texture):
        correct_counts = class_indices.bincount(predict_orientation(images, is_reference).double()).long().numpy()
        class_accuracies, accuracy = correct_counts / class_sizes, correct_counts.sum() / trial_count
        error_count = trial_count - correct_counts.sum()
        # The level is divided by 10 so that one of several symmetric classes rarely reaches it by chance.
        is_significant = bdtr(class_sizes - correct_counts, class_sizes, 0.5) < _SIGNIFICANCE_LEVEL / 10 / len(
            class_sizes
        )
        if (is_asymmetric := is_significant & (class_accuracies >= _ASYMMETRIC_ACCURACY)).any():
            class_accuracy = class_accuracies[is_asymmetric].max()
            return f"in one class, {class_accuracy:.0%} of the images are distinguishable from their mirror images"
        if accuracy > _MAX_ORIENTATION_ACCURACY and bdtr(error_count, trial_count, 0.5) < _SIGNIFICANCE_LEVEL:
            return f"{accuracy:.0%} of the images are distinguishable from their mirror images"
        is_conclusive &= bool(bdtr(correct_counts.sum(), trial_count, _ASYMMETRIC_ACCURACY) < _SIGNIFICANCE_LEVEL)
    return None if is_conclusive else f"{len(labels)} images are too few to show that mirroring preserves labels"


def _predict_by_neighbor(images: Tensor, is_reference: Tensor) -> Tensor:
    """Return, for each image but the first, whether its nearest reference in either orientation is unmirrored."""
    thumbnails = _downscale(images, _THUMBNAIL_SIDE).double()
    thumbnails = thumbnails - thumbnails.mean((2, 3), keepdim=True)
    distances, mirrored_distances = (
        torch.cdist(thumbnails[1:].flatten(1), references.flatten(1)).masked_fill_(~is_reference, torch.inf).amin(1)
        for references in (thumbnails, thumbnails.flip(3))
    )
    return distances < mirrored_distances


def _predict_by_texture(images: Tensor, is_reference: Tensor) -> Tensor:
    """Like `_predict_by_neighbor`, by a linear discriminant of features that do not depend on an object's position."""
    filters = torch.randn(_FILTER_COUNT, images.shape[1], _FILTER_SIDE, _FILTER_SIDE)
    filters -= filters.mean((2, 3), keepdim=True)

    def compute_features(batch: Tensor) -> Tensor:
        energies = []
        for _ in range(_SCALE_COUNT):
            responses = F.conv2d(F.pad(batch, (_FILTER_SIDE // 2,) * 4, mode="replicate"), filters)
            energies.append(responses.relu_().square_().mean((2, 3)).sqrt())
            batch = F.avg_pool2d(batch, 2, ceil_mode=True)
        return torch.cat(energies, 1)

    batches = images.split(_BATCH_SIZE)
    differences = torch.cat([compute_features(batch) - compute_features(batch.flip(3)) for batch in batches])
    differences = F.normalize(differences.double())
    # Mirroring an image negates its row, which leaves the second moment unchanged. The ridge is its mean eigenvalue.
    feature_count = differences.shape[1]
    second_moment = differences.T @ differences / len(images) + torch.eye(feature_count) / feature_count
    whitened: Tensor = torch.linalg.solve(second_moment, differences.T).T
    return (whitened[1:] * (is_reference.double() @ differences)).sum(1) > 0


def find_relabeling(images: Tensor, labels: Tensor, name: str) -> str | None:
    """Test whether an augmentation turns images into typical members of another class, as if position is the label.

    Args:
        images: NCHW images.
        labels: Their class indices.
        name: "shift" or "resized_crop".

    Returns:
        The reason not to apply the augmentation, or None if the sample shows none.
    """
    augment = Augmentation((name,), ResizeCrop((images.shape[1], images.shape[2], images.shape[3])))
    if name == "shift":  # Zero padding then continues the background, and does not dominate the distances.
        images = images - images.flatten(2).median(2).values[..., None, None]
    references = _downscale(images, _THUMBNAIL_SIDE).flatten(1)

    def find_neighbors(queries: Tensor) -> tuple[Tensor, Tensor]:
        distances, indices = torch.cdist(queries, references).fill_diagonal_(torch.inf).min(1)
        return distances, labels[indices] == labels

    distances, is_correct = find_neighbors(references)
    if is_correct.float().mean() < _MIN_NEIGHBOR_ACCURACY:
        return None
    augmented_distances, is_still_correct = find_neighbors(_downscale(augment(images), _THUMBNAIL_SIDE).flatten(1))
    is_typical = augmented_distances <= _MAX_DISTANCE_RATIO * distances
    # Errors that the augmentation corrects estimate how many of the new errors are noise.
    fraction = float(((is_correct.float() - is_still_correct.float()) * is_typical).mean())
    return (
        f"it makes {fraction:.0%} of the images resemble another class" if fraction > _MAX_RELABELED_FRACTION else None
    )
