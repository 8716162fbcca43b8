"""The handwritten digits that scikit-learn ships."""

import torch

from robustkit import DataSource, hookimpl
from robustkit.data import DatasetSplits, ImageSet, ResizeCrop, TensorImageStore, resize_and_crop

_IMAGE_SIDE = 24


class DigitsSource(DataSource):
    """The 1,797 handwritten digits of scikit-learn (Alpaydin and Kaynak), upscaled from 8 px to 24 px."""

    syntax = "digits"

    def recognizes(self, value: str) -> bool:
        return value == "digits"

    @hookimpl
    def data_source(self) -> DatasetSplits:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.from_numpy(digits.images).float()[:, None] / 16
        store = TensorImageStore(resize_and_crop(images, ResizeCrop((1, _IMAGE_SIDE, _IMAGE_SIDE))))
        image_set = ImageSet.from_store(store, digits.target, [f"digit:{row}" for row in range(len(images))])
        return DatasetSplits("digits", tuple("0123456789"), {"train": image_set}, is_immutable=True)
