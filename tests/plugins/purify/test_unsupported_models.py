"""Diffusion models that the DDPM sampler cannot run."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch

from robustkit import UserError
from robustkit_purify.sampler import load_diffusion_model


@pytest.mark.parametrize("scheduler", ["ScoreSdeVeScheduler", "CMStochasticIterativeScheduler"])
def test_model_without_ddpm_schedule_is_rejected(diffusion, tmp_path, scheduler):
    shutil.copytree(diffusion, directory := tmp_path / "model")
    getattr(diffusers, scheduler)().save_pretrained(directory / "scheduler")
    with pytest.raises(UserError, match=f"{scheduler} has no discrete DDPM"):
        load_diffusion_model(str(directory), torch.device("cpu"))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latent"),
        ("unet/config.json", {"num_class_embeds": 10}, "is conditional"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow_prediction"}, "flow_prediction"),
    ],
)
def test_latent_conditional_or_flow_model_is_rejected(diffusion, tmp_path, file, changes, message):
    path = Path(shutil.copytree(diffusion, tmp_path / "model"), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=f"diffusion model: .*{message}"):
        load_diffusion_model(str(tmp_path / "model"), torch.device("cpu"))
