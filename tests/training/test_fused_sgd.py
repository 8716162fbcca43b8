"""Tests fused SGD against the unfused implementation, on the accelerator if there is one."""

import torch
from torch import nn

from robustkit.runtime.device import DeviceConfig
from robustkit.training.optimization import create_sgd


def test_fused_sgd_handles_parameter_unused_in_first_step():
    device, results = DeviceConfig.from_settings().device, []
    for is_fused in (True, False):
        parameters = [nn.Parameter(torch.ones(3, device=device)) for _ in range(2)]
        optimizer = create_sgd(parameters, 0.9, 0.1, is_fused)
        for used_parameters in (parameters[:1], parameters, parameters):
            optimizer.zero_grad()
            sum(parameter.square().sum() for parameter in used_parameters).backward()
            optimizer.step()
        results.append(parameters)
    torch.testing.assert_close(*results)
