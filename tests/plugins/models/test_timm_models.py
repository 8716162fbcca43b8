"""The timm model source."""

import timm
import torch

from robustkit.builders.models import load_frozen_model
from robustkit.models.classifier import ModelSpec


def test_pretrained_model_accepts_grayscale_images(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, _pretrained, **options: create_model(name, **options))
    model = load_frozen_model("test_resnet", ModelSpec("lenet", tuple(map(str, range(1000))), (1, 32, 32)))
    assert model(torch.rand(2, 1, 32, 32)).shape == (2, 1000)
