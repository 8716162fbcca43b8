import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from robustkit import Options, Phase, Plugin, Update, hookimpl


class EmaOptions(Options):
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.995
    """The maximum decay d of the update average ← d·average + (1 − d)·weights."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.025
    """The fraction of the phase during which the average equals the training weights."""


class Ema(Plugin):
    """Validates and saves an exponential moving average of the weights (as in Wang et al., 2023).

    Training attacks use the training weights, not the average.
    """

    options: EmaOptions
    priority = -10  # The outermost `around_update`, so it reads the weights after any perturbation is removed.
    capturable = True

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        self._training_model = phase.model
        self._warmup_update_count = round(self.options.warmup * phase.updates)
        self._average_model = copy.deepcopy(phase.model).requires_grad_(False)

    @hookimpl
    @contextmanager
    def around_update(self, update: Update) -> Iterator[None]:
        yield
        n = update.index - self._warmup_update_count
        decay = min(self.options.decay, (1 + n) / (10 + n)) if n >= 0 else 0.0
        get_ema_multi_avg_fn(decay)(list(self._average_model.parameters()), list(self._training_model.parameters()), 0)

    @hookimpl
    def inference_model(self) -> nn.Module:
        buffer_pairs = zip(self._average_model.buffers(), self._training_model.buffers(), strict=True)
        for average_buffer, training_buffer in buffer_pairs:
            average_buffer.copy_(training_buffer)
        return self._average_model

    def state_dict(self) -> dict[str, Any]:
        return self._average_model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average_model.load_state_dict(state)
