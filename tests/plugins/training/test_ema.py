"""Test the exponential moving average of the weights."""

import torch

from robustkit.testing import create_phase
from tests.plugins.comparisons import DATA, SETTINGS, X, Y


def test_ema_averages_unperturbed_weights():
    phase = create_phase(DATA, plugins="at,ema,awp", ema={"decay": 0.3, "warmup": 0.25}, epochs=2, **SETTINGS)
    head, average = phase.model.backbone.head.weight, 0
    assert phase.updates == 8
    for index in range(8):
        phase.apply_update(phase.create_update([(X, Y)], index))
        decay = 0 if index < 2 else min(0.3, (index - 1) / (index + 8))
        average = decay * average + (1 - decay) * head.detach().double()
    average_model = phase.get_inference_model()
    torch.testing.assert_close(average_model.backbone.head.weight.double(), average, atol=1e-6, rtol=0)
    assert not torch.allclose(average_model.backbone.head.weight, head, atol=1e-5)
    torch.testing.assert_close(list(average_model.buffers()), list(phase.model.buffers()))
