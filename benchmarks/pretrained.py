"""Compares robustkit's inputs and predictions for pretrained models with those of each model's own library."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import typer
from PIL import Image
from torch import Tensor

from benchmarks.harness import DEVICE, print_table
from robustkit.data.imagenet import get_imagenet_ids
from robustkit.evaluation.inputs import load_model_and_samples
from robustkit.evaluation.request import resolve_eval_config

MODELS = ("microsoft/resnet-50", "google/vit-base-patch16-224", "hf-hub:timm/resnet50.a1_in1k")
_BATCH_SIZE = 16


def load_reference(name: str) -> tuple[Callable[[Image.Image], Tensor], Callable[[Tensor], Tensor]]:
    """Return the library's preprocessing of one image, and its network."""
    if name.startswith("hf-hub:"):
        network = timm.create_model(name, pretrained=True).eval().to(DEVICE)
        return timm.data.create_transform(**timm.data.resolve_model_data_config(network)), network
    import transformers

    pipeline = transformers.pipeline("image-classification", name, device=DEVICE)
    return lambda image: pipeline.preprocess(image)["pixel_values"][0], lambda inputs: pipeline.model(inputs).logits


@torch.no_grad()
def compare_with_library(
    name: str, data: Path, limit: int | None = None, prediction_limit: int | None = None
) -> dict[str, Any]:
    """Open the model by `name` alone, on a directory with one subdirectory per WordNet id.

    Returns:
        The image counts, the largest pixel difference out of 255, and the fractions of equal labels and predictions.
    """
    config = resolve_eval_config({"model": name, "data": data, "limit": limit}, None)
    model, samples = load_model_and_samples(config, None, None, None, trust_code=False)
    model.eval().to(DEVICE)
    preprocess, network = load_reference(name)
    pixel_errors, is_label_equal, is_prediction_equal, is_correct = [], [], [], []
    for start, (images, labels) in samples.iterate_chunks(_BATCH_SIZE, DEVICE):
        paths = [data / image_id for image_id in samples.ids[start : start + len(images)]]
        inputs = torch.stack([preprocess(Image.open(path).convert("RGB")) for path in paths]).to(DEVICE)
        pixel_errors.append(((model.normalize(images) - inputs) * model.normalize.std).abs().max().item())
        if prediction_limit is None or start < prediction_limit:
            predictions = model(images).argmax(1)
            is_prediction_equal += (predictions == network(inputs).argmax(1)).tolist()
            is_correct += (predictions == labels).tolist()
        is_label_equal += [
            get_imagenet_ids()[label] == path.parent.name for label, path in zip(labels, paths, strict=True)
        ]
    return {
        "image_count": len(is_label_equal),
        "prediction_count": len(is_correct),
        "pixel_error": round(255 * max(pixel_errors)),
        "label_agreement": np.mean(is_label_equal),
        "prediction_agreement": np.mean(is_prediction_equal),
        "accuracy": np.mean(is_correct),
    }


def measure_rows(data: Path, prediction_limit: int | None, only: str) -> Iterator[list[str]]:
    for name in (name for name in MODELS if only in name):
        result = compare_with_library(name, data, prediction_limit=prediction_limit)
        image_count, prediction_count, pixel_error, *fractions = result.values()
        counts = f"{image_count} ({prediction_count})"
        yield [f"`{name}`", counts, f"{pixel_error}/255", *(f"{fraction:.2%}" for fraction in fractions)]


def main(data: Path, predictions: int | None = None, only: str = "") -> None:
    """Compare on the ImageNet images in DATA. ONLY selects models; PREDICTIONS limits the images that they run on."""
    header = ("Model", "Images (predicted)", "Largest pixel difference", "Equal labels", "Equal predictions", "Clean")
    print_table(header, measure_rows(data, predictions, only))


if __name__ == "__main__":
    typer.run(main)
