from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from robustkit import NameOrPath, Options, Phase, Plugin, UserError, hookimpl


class ExtraOptions(Options):
    data: NameOrPath
    """Additional labelled images of the same classes, in any format that `--data` accepts."""
    ratio: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The fraction of a batch that is sampled from `data`."""


class Extra(Plugin):
    """Replaces a fraction of every batch with additional or synthetic data (as in Gowal et al., 2021)."""

    options: ExtraOptions
    capturable = True

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        self._loader = phase.open_data(self.options.data)
        if not len(self._loader):
            raise UserError(f"extra.data = {self.options.data} contains only this run's validation and test images.")

    @hookimpl
    def training_batch(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # Stochastic rounding makes `ratio` hold in expectation for any batch size.
        if not (extra_count := int(self.options.ratio * len(images) + np.random.random())):
            return images, labels
        extra_images, extra_labels = self._loader.read_batch(np.random.randint(len(self._loader), size=extra_count))
        return torch.cat([images[extra_count:], extra_images]), torch.cat([labels[extra_count:], extra_labels])
