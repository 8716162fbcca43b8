"""Opens a linear classifier that is stored as JSON.

The keys are `classes` (names), `image_shape` (channels, height, width), `weight` (a row per class) and `bias`.
"""

import hashlib
import json
import math
from pathlib import Path

import torch
from torch import nn

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit.data import Shape

SUFFIX = ".example"


class Example(ModelSource):
    """A linear classifier in a JSON file."""

    syntax = f"a {SUFFIX} file"

    def recognizes(self, value: str) -> bool:
        return value.endswith(SUFFIX) and Path(value).expanduser().is_file()

    @hookimpl
    def model_source(self, model: str) -> ModelDefinition:
        path = Path(model).expanduser().absolute()
        try:
            content = path.read_bytes()
            fields = json.loads(content)
            classes = tuple(map(str, fields["classes"]))
            channels, height, width = map(int, fields["image_shape"])
            weight = torch.tensor(fields["weight"]).view(len(classes), channels * height * width)
            bias = torch.tensor(fields["bias"]).view(len(classes))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"Cannot read the model {path}: {error!r}") from error

        def create_network(_image_shape: Shape, _output_count: int) -> nn.Module:
            """Build the stored network. The file fixes its input shape and its output count."""
            linear = nn.Linear(weight.shape[1], len(classes))
            linear.load_state_dict({"weight": weight, "bias": bias})
            return nn.Sequential(nn.Flatten(), linear)

        return ModelDefinition(
            str(path),
            create_network,
            is_trained=True,
            image_shape=(channels, height, width),
            classes=classes,
            fingerprint=hashlib.sha256(content).hexdigest(),
        )

    def create_example(self, directory: Path) -> str:
        classes, image_shape = list("0123456789"), (1, 8, 8)
        weight = torch.randn(len(classes), math.prod(image_shape), generator=torch.Generator().manual_seed(0)) / 8
        fields = {"classes": classes, "image_shape": image_shape, "weight": weight.tolist(), "bias": [0.0] * 10}
        path = directory / f"sample{SUFFIX}"
        path.write_text(json.dumps(fields), encoding="utf-8")
        return str(path)
