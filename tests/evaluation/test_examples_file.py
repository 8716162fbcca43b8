import pytest
import torch
from safetensors.torch import load_file

from robustkit import UserError
from tests.evaluation.helpers import run_quiet_evaluation


def test_zero_eps_saves_unchanged_images(toy_problem):
    run_quiet_evaluation(*toy_problem, eps=0, save_adversarial="same.safetensors")
    assert torch.equal(load_file("same.safetensors")["images"], toy_problem[1])


def test_save_adversarial_does_not_overwrite_weights(run, tmp_path):
    weights_path = tmp_path / "best.safetensors"
    weights_path.write_bytes((run / "best.safetensors").read_bytes())
    with pytest.raises(UserError, match="never overwritten without --force"):
        run_quiet_evaluation(run, save_adversarial=weights_path, out="report")
    assert weights_path.read_bytes() == (run / "best.safetensors").read_bytes()
    assert run_quiet_evaluation(run, out="report").samples, "the failed attempt must not occupy the output directory"
