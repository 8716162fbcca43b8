"""The accelerator code path: on a real accelerator if there is one, and otherwise on a fake device."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import robustkit
from robustkit import Target, Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.data import loader
from robustkit.runtime.device import DeviceConfig
from robustkit.testing import FAKE_DEVICE, FakeDeviceMode
from robustkit.testing.simulated_graphs import is_synchronizing
from robustkit_attacks.verdict.cascade import ROUNDS, Cascade
from robustkit_attacks.verdict.search_state import SearchState
from tests.helpers import EPS, QUICK_SETTINGS, assert_same_weights


@pytest.fixture
def device():
    real_device = DeviceConfig.from_settings().device
    with FakeDeviceMode() if real_device.type == "cpu" else nullcontext():
        yield str(FAKE_DEVICE if real_device.type == "cpu" else real_device)


def test_fake_device_rejects_mixed_device_operations():
    with FakeDeviceMode():
        cpu_tensor, device_tensor = torch.ones(2), torch.ones(2).to(FAKE_DEVICE)
        for invalid_operation in (
            lambda: cpu_tensor + device_tensor,
            lambda: cpu_tensor[device_tensor.long()],
            device_tensor.numpy,
            lambda: (2 * device_tensor).lerp(cpu_tensor, 0.5),
        ):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                invalid_operation()
        assert (
            device_tensor[cpu_tensor.long()] * cpu_tensor[0] + torch.ones(2, device=device_tensor.device)
        ).cpu().numpy().tolist() == [2, 2]


@pytest.mark.parametrize(("is_resident", "optimizer"), [(True, "adamw"), (False, "muon")])
def test_training_and_evaluation_keep_tensors_on_device(device, npz, run, monkeypatch, is_resident, optimizer):
    monkeypatch.setattr(loader, "RESIDENT_PIXELS", loader.RESIDENT_PIXELS * is_resident)
    settings = {"plugins": "trades,awp,ema,sdf,gad,dfm", "augment": "resized_crop,shift,flip", "pgd.steps": 1}
    training_result = robustkit.train(
        data=npz, **QUICK_SETTINGS | settings | {"device": device, "optimizer": optimizer}
    )
    eval_settings = {
        "eps": "0.01,0.07",
        "source": run,
        "plugins": "jitter",
        "draws": 2,
        "verdict": {"draws": 1, "queries": 9},
    }
    result = robustkit.evaluate(
        training_result, device=device, limit=4, out="out", save_adversarial="x.safetensors", **eval_settings
    )
    assert result.samples == 4
    on_device, on_cpu = (robustkit.evaluate(run, device=name, eps=0.07).per_image for name in (device, "cpu"))
    assert on_device == on_cpu


def test_background_shape_encoding_matches_synchronous_encoding(npz):
    with FakeDeviceMode():
        overlapped_result = robustkit.train(data=npz, plugins="sdf", **QUICK_SETTINGS | {"device": str(FAKE_DEVICE)})
    assert_same_weights(overlapped_result, robustkit.train(data=npz, plugins="sdf", **QUICK_SETTINGS), 1e-5)


class SynchronizationCounter(TorchDispatchMode):
    synchronization_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.synchronization_count += is_synchronizing(func, args)
        return func(*args, **(kwargs or {}))


def test_verdict_synchronization_count_does_not_grow_with_effort(device, toy_problem, monkeypatch):
    monkeypatch.setenv("ROBUSTKIT_CUDA_GRAPHS", "0")
    model, images, labels = (copy.deepcopy(item).to(device) for item in toy_problem)
    counts, backward_pass_counts = [], []
    for effort in (1, 4):
        with Target(model, images[:2], batch_size=16).freeze_model() as target, SynchronizationCounter() as counter:
            Cascade(SearchState(target, images, labels, 1), Threat("linf", EPS), effort).run_rounds(4, 0)
        counts.append(counter.synchronization_count)
        backward_pass_counts.append(target.passes.backward)
    assert backward_pass_counts[1] > 2 * backward_pass_counts[0]
    assert 0 < counts[1] <= counts[0] <= 4 * (len(ROUNDS) + 4)


def test_verdict_on_device_pads_batches_and_matches_cpu(device, toy_problem):
    model, images, labels = toy_problem
    model, batch_sizes = copy.deepcopy(model), set()
    model.register_forward_pre_hook(lambda _, inputs: batch_sizes.add(len(inputs[0])))
    robust_masks = []
    for target_device in map(torch.device, ("cpu", device)):
        target = Target(
            model.to(target_device), images[:2].to(target_device), DeviceConfig(target_device), batch_size=24
        )
        batch_sizes.clear()
        with target.freeze_model():
            examples = build_attack_runner("verdict", {}, "linf")(
                target, images.to(target_device), labels.to(target_device), Threat("linf", EPS)
            )
            assert (batch_sizes <= {2, 6, 24}) == (target_device != torch.device("cpu"))
            robust_masks.append((target.compute_fp32_logits(examples).argmax(1).cpu() == labels).tolist())
    assert robust_masks[0] == robust_masks[1]
    assert 0 < sum(robust_masks[0]) < len(labels)
