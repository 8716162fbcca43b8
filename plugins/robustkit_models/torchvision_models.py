"""The classification models of torchvision, which is imported only when one is named."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from robustkit import ModelDefinition, ModelSource, UserError, format_suggestion, hookimpl
from robustkit.data import Shape
from robustkit_models.cropping import compute_crop_fraction

_PREFIX = "torchvision:"
_HEADS_BY_PREFIX = {
    ("alexnet", "vgg"): "classifier.6",
    ("convnext",): "classifier.2",
    ("densenet",): "classifier",
    ("efficientnet", "mnasnet", "mobilenet_v2", "squeezenet"): "classifier.1",
    ("maxvit",): "classifier.5",
    ("mobilenet_v3",): "classifier.3",
    ("swin",): "head",
    ("vit",): "heads.head",
}
_PRETRAINED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}
"""The arguments that torchvision sets only with pretrained weights. A run is loaded without those weights."""


class TorchvisionSource(ModelSource):
    """A torchvision model by name, optionally with the name of its weights: `torchvision:resnet50.IMAGENET1K_V1`."""

    syntax = "torchvision:NAME"

    def recognizes(self, value: str) -> bool:
        return value.startswith(_PREFIX)

    def implies_pretrained(self, value: str, for_training: bool) -> bool:
        return not for_training or "." in value

    @hookimpl
    def model_source(self, model: str, pretrained: bool, weights: Mapping[str, Tensor]) -> ModelDefinition:
        from torchvision import models

        name, _, tag = model.removeprefix(_PREFIX).partition(".")
        if name not in (names := models.list_models(models)):
            raise UserError(f"torchvision has no classification model '{name}'. {format_suggestion(name, names)}")
        variants = models.get_model_weights(name).__members__
        if (variant := variants.get(tag.upper() or "DEFAULT")) is None:
            raise UserError(f"torchvision has no weights '{tag}' for {name}. {format_suggestion(tag, variants)}")
        transform, categories = variant.transforms(), tuple(variant.meta["categories"])
        head = next((head for prefixes, head in _HEADS_BY_PREFIX.items() if name.startswith(prefixes)), "fc")

        def create_network(shape: Shape, output_count: int) -> nn.Module:
            arguments = {"image_size": shape[1]} if name.startswith("vit") else _PRETRAINED_ARGUMENTS.get(name, {})
            try:
                pretrained_network = models.get_model(name, weights=variant, **arguments) if pretrained else None
                if pretrained_network is not None and output_count == len(categories):
                    return pretrained_network  # type: ignore[no-any-return]
                network: nn.Module = models.get_model(name, num_classes=output_count, **arguments)
            except Exception as error:
                action = "download and build" if pretrained else "build"
                raise UserError(f"torchvision cannot {action} '{name}' for images of shape {shape}: {error}") from error
            if pretrained_network is not None:  # Only the heads differ in shape.
                shapes = {key: value.shape for key, value in network.state_dict().items()}
                state = pretrained_network.state_dict()
                for key in [key for key, value in state.items() if value.shape != shapes[key]]:
                    del state[key]
                network.load_state_dict(state, strict=False)
            return network

        definition = ModelDefinition(
            model,
            create_network,
            is_trained=pretrained,
            has_pretrained_weights=True,
            size=transform.crop_size[0],
            crop=compute_crop_fraction(transform.crop_size[0], transform.resize_size[0]),
            mean=tuple(transform.mean),
            std=tuple(transform.std),
            output_count=len(categories),
            head=head,
        )
        if pretrained:
            note = f"The weights are torchvision's {variant}."
            definition = replace(definition, classes=categories, list_notes=lambda _: [note])
        if pretrained or weights:
            definition = replace(definition, interpolation=transform.interpolation.value, always_crop=True)
        return definition
