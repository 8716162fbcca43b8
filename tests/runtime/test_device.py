"""Tests device selection, the TF32 flags and cuDNN autotuning."""

import pytest
import torch
from torch import nn

from robustkit import Target, UserError
from robustkit.runtime.device import DeviceConfig, autotune_convolutions
from tests.helpers import FunctionModule, run_python

CPU = torch.device("cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def test_auto_device_skips_gpu_with_outdated_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert DeviceConfig.from_settings().device.type != "cuda"


def test_gpu_without_kernels_raises_user_error_with_cause(monkeypatch):
    def launch_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nfurther advice")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    with pytest.raises(UserError, match=r"no kernel image is available\. .*--device cpu"):
        DeviceConfig.from_settings("cuda:0")


PRECISION_PROGRAM = """
import torch
from robustkit.runtime.device import DeviceConfig
backends = torch.backends
operators = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul

def read_flags():
    flags = [operator.fp32_precision for operator in operators]
    for read_flag in (lambda: backends.cudnn.allow_tf32, lambda: backends.cuda.matmul.allow_tf32):
        try:
            flags.append(read_flag())
        except RuntimeError:
            flags.append("raises")
    return flags

for statement in (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(statement)
    initial_flags = read_flags()
    with DeviceConfig(torch.device("cpu")).use_full_precision():
        assert read_flags() == ["ieee"] * 4 + [False] * 2, (statement, read_flags())
    assert read_flags() == initial_flags, (statement, initial_flags, read_flags())
"""


def test_full_precision_overrides_and_restores_all_tf32_flags():
    run_python("-c", PRECISION_PROGRAM)


def test_fp32_attack_passes_disable_tf32():
    precisions = []

    def record_precision(images):
        precisions.append(torch.backends.cudnn.conv.fp32_precision)
        return images.flatten(1)

    images = torch.rand(2, 1, 2, 2)
    target = Target(FunctionModule(record_precision), images, DeviceConfig(CPU, bf16=True))
    with target.disable_features(bf16=True):
        precisions.clear()
        target(images)
    assert precisions == ["ieee"]


@requires_cuda
def test_fp32_logits_on_gpu_match_float64(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    layers = nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 14 * 14, 64)
    model, images = nn.Sequential(*layers).cuda(), torch.rand(64, 64, 16, 16).cuda()
    with Target(model, images).freeze_model() as target:
        outputs = model(images), target(images), target.compute_fp32_logits(images)
    expected = model.double()(images.double())
    tf32_error, *errors = ((output - expected).norm() / expected.norm() for output in outputs)
    assert max(errors) < 1e-5 < tf32_error


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_autotuning_is_temporary_and_respects_determinism(monkeypatch, is_deterministic):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    with autotune_convolutions():
        assert torch.backends.cudnn.benchmark != is_deterministic
    assert not torch.backends.cudnn.benchmark
