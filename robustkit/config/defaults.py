"""Defaults that depend on the data and the model."""

import math
from collections.abc import Callable
from typing import Any

from robustkit.config.schema import Norm, TrainConfig
from robustkit.config.shipped import HANDWRITING_BATCH_SIZES, HANDWRITING_EPS

_MAX_SMALL_IMAGE_SIDE = 96
"""The largest image side, in pixels, that gets the CIFAR defaults rather than the ImageNet defaults."""

_DEFAULT_EPS: dict[str, dict[str, float]] = {
    **HANDWRITING_EPS,
    "small": {"linf": 8 / 255, "l2": 0.5, "l1": 12.0},
    "large": {"linf": 4 / 255, "l2": 3.0, "l1": 60.0},
}
_OPTIMIZER_DEFAULTS = {
    "sgd": {"lr": 0.1, "weight_decay": 5e-4},
    "adamw": {"lr": 1e-3, "weight_decay": 0.05},
    "muon": {"lr": 0.01, "weight_decay": 0.05},
}
_MIN_UPDATES_PER_BASE_EPOCH = 16
"""A small data set gets more epochs, so that a run of 30 has at least 480 updates and a run of 10 at least 160."""
_DECAY_TIMES_IMAGE_COUNT, _MAX_DECAY = 15, 0.07
"""Below 30,000 images, SGD's weight decay is inversely proportional to the image count, as for a fixed prior."""


def _select_profile(data: str, side: int, pretrained: bool) -> str:
    """Return the key of the defaults: a handwriting data set's name, `small` or `large`."""
    return data if data in HANDWRITING_EPS else "large" if pretrained or side > _MAX_SMALL_IMAGE_SIDE else "small"


def get_default_eps(data: str, side: int, norm: Norm, pretrained: bool) -> float:
    """Return the default budget under `norm` for the data set `data`, whose longer image side is `side` pixels."""
    return _DEFAULT_EPS[_select_profile(data, side, pretrained)][norm]


def get_default_batch_size(side: int) -> int:
    """Return the default batch size for images whose longer side is `side` pixels."""
    return 128 if side <= _MAX_SMALL_IMAGE_SIDE else 32 if side <= 256 else 8


def _compute_max_batch_size(image_count: int, microbatch_count: int) -> int:
    """Return the largest power of two that gives six updates per epoch, but at least 8, and 2 per microbatch."""
    return max(1 << max(image_count // 6, 8).bit_length() - 1, 2 * microbatch_count)


def _select_augmentations(
    requested_names: tuple[str, ...] | None, profile: str, preserves_labels: Callable[[str], bool]
) -> tuple[str, ...]:
    """Return `requested_names` with "light" resolved, or if None the label-preserving defaults of `profile`."""
    is_handwriting = profile in HANDWRITING_EPS
    if requested_names is not None:
        allows_flip = "light" in requested_names and not is_handwriting and preserves_labels("flip")
        return tuple(("flip" if allows_flip else "none") if name == "light" else name for name in requested_names)
    if is_handwriting:
        return ("shift",)
    return tuple(filter(preserves_labels, ("shift" if profile == "small" else "resized_crop", "flip"))) or ("none",)


def apply_training_defaults(
    config: TrainConfig,
    side: int,
    image_count: int = 50_000,
    microbatch_count: int = 1,
    has_new_head: bool = False,
    preserves_labels: Callable[[str], bool] = lambda _name: True,
) -> TrainConfig:
    """Fill in every setting that is None.

    Args:
        config: The validated settings.
        side: The longer side of the images, in pixels.
        image_count: The number of training images.
        microbatch_count: The number of microbatches per batch, over all ranks.
        has_new_head: True if a pretrained model has a randomly initialised head.
        preserves_labels: Tests an augmentation on the data. It is called only for those that `config` does not name.

    Returns:
        A copy of `config` with the defaults applied.
    """
    profile = _select_profile(config.data, side, config.pretrained)
    is_fine_tuning = bool(config.pretrained or config.weights or config.init)
    optimizer = config.optimizer or ("adamw" if is_fine_tuning else "sgd")
    schedule = config.schedule or ("cosine" if is_fine_tuning else "onecycle")
    base_batch_size = HANDWRITING_BATCH_SIZES.get(profile) or get_default_batch_size(side)
    batch_size = config.batch_size or min(base_batch_size, _compute_max_batch_size(image_count, microbatch_count))
    base_epochs = 10 if is_fine_tuning or profile in HANDWRITING_EPS else 30
    updates_per_epoch = max(image_count // batch_size, 1)
    epochs = math.ceil(base_epochs * max(_MIN_UPDATES_PER_BASE_EPOCH / updates_per_epoch, 1))
    defaults: dict[str, Any] = {
        "eps": _DEFAULT_EPS[profile][config.norm],
        "batch_size": batch_size,
        "epochs": epochs,
        "head_warmup": 0.2 if has_new_head else 0.0,
        "optimizer": optimizer,
        **_OPTIMIZER_DEFAULTS[optimizer],
        "schedule": schedule,
        "lr_warmup": 0.3 if schedule == "onecycle" else 0.0,
        "eps_warmup": 0.3 if (is_fine_tuning or profile in HANDWRITING_EPS) and not config.init else 0.0,
    }
    if is_fine_tuning:
        defaults["lr"] /= 10
    if optimizer == "sgd" and not config.batch_size:
        defaults["lr"] *= batch_size / base_batch_size
    if optimizer == "sgd" and not (config.batch_size or is_fine_tuning or profile in HANDWRITING_EPS):
        defaults["weight_decay"] = max(
            defaults["weight_decay"], min(_DECAY_TIMES_IMAGE_COUNT / image_count, _MAX_DECAY)
        )
    updates = {key: value for key, value in defaults.items() if getattr(config, key) is None}
    updates["augment"] = _select_augmentations(config.augment, profile, preserves_labels)
    return config.model_copy(update=updates)
