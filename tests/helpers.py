import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from robustkit.hooks import catalog
from robustkit.testing import toy_images

ROOT = Path(__file__).parent.parent
QUICK_SETTINGS = {"epochs": 1, "batch_size": 16, "test_images": 0, "quiet": True, "device": "cpu", "precision": "fp32"}
EPS = 0.08

ATTACKS = [entry["name"] for entry in catalog.describe_installed_plugins() if entry["kind"] == "attack"]
METHODS = [entry["name"] for entry in catalog.describe_installed_plugins() if entry["kind"] != "attack"]


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@cache
def train_toy_model(shape, class_count):
    images, labels = toy_images(200, shape, class_count)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(shape[0], 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(6 * shape[1] * shape[2], class_count))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(30):
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    images, labels = toy_images(40, shape, class_count, seed=1)
    # Blends of two classes, so that the images lie at all distances from the boundary.
    return model.eval(), torch.lerp(images, images.roll(1, 0), torch.linspace(0, 0.55, 40).view(-1, 1, 1, 1)), labels


def convert_to_uint8(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def save_npz(path, images, labels):
    np.savez(path, images=convert_to_uint8(images), labels=labels.numpy())
    return path


def save_image_directory(root, images, labels, names="abcdefghij"):
    for index, (image, label) in enumerate(zip(convert_to_uint8(images), labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{index}.png")
    return root


def read_run_weights(run, checkpoint="last"):
    return load_file(Path(run) / f"{checkpoint}.safetensors")


def assert_same_weights(first_run, second_run, tolerance=0.0):
    torch.testing.assert_close(
        read_run_weights(first_run), read_run_weights(second_run), atol=tolerance, rtol=tolerance
    )


def run_python(*arguments, executable=sys.executable, **options):
    process = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:] + process.stdout[-3000:]
    return process.stdout


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
