"""Resolves a value of `--model` through the model source that recognises it, or as a factory."""

import inspect
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from robustkit.data.decoding import Shape
from robustkit.hooks.sources import ModelSource, SourceRegistry
from robustkit.models.definition import ModelDefinition
from robustkit.runtime import user_code
from robustkit.runtime.errors import UserError, format_suggestion


def resolve_model(
    model: str, pretrained: bool = False, weights: Mapping[str, Tensor] | None = None, activation: str | None = None
) -> ModelDefinition:
    """Return the definition of a model, without building it.

    Args:
        model: A value of `--model`. One that no source recognises may be a factory: `file.py:name` or `module:name`.
        pretrained: Request the source's pretrained weights, if it has any.
        weights: The state dict that will be loaded, from which a source may choose a variant.
        activation: The setting `built_in_activation`.

    Returns:
        The constructor and preprocessing of the model.

    Raises:
        UserError: No source or several recognise `model`, or its source rejects it.
    """
    registry = SourceRegistry(ModelSource)
    if source_name := registry.find_source(model):
        arguments = {"model": model, "pretrained": pretrained, "weights": weights or {}, "activation": activation}
        definition = registry.call_hook(source_name, **arguments, trust_code=user_code.get_consent().trust_code)
        if not isinstance(definition, ModelDefinition):
            raise UserError(
                f"The model source '{source_name}' must return a ModelDefinition; got {type(definition).__name__}."
            )
        return definition
    if user_code.is_factory(model):
        spec = user_code.resolve_code_spec(model)
        return ModelDefinition(
            spec,
            lambda _, output_count: _call_factory(model, output_count),
            is_trained=True,
            fingerprint=user_code.hash_code(spec),
        )
    advice = (
        "If this file is a checkpoint, pass it to --weights, and its architecture to --model."
        if Path(model).expanduser().is_file()
        else format_suggestion(model, registry.list_names())
    )
    raise UserError(f"Unknown model '{model}'. --model accepts: {registry.format_syntax()}; file.py:factory. {advice}")


def create_backbone(model: str, image_shape: Shape, output_count: int) -> nn.Module:
    """Build a network without requesting pretrained weights.

    Args:
        model: A value of `--model`.
        image_shape: The shape of the input: (channels, height, width).
        output_count: The number of logits per image.

    Returns:
        The network, without the normalisation that a `Classifier` adds.

    Raises:
        UserError: `model` is unknown, or does not support `image_shape`.
    """
    return resolve_model(model).create(image_shape, output_count)


def _call_factory(spec: str, class_count: int) -> nn.Module:
    factory = user_code.import_factory(spec)
    signature = inspect.signature(factory)
    arguments = {"num_classes": class_count} if "num_classes" in signature.parameters else {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"{spec} must take no argument, or only num_classes: {error}.") from None
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise UserError(f"{spec} must return a torch.nn.Module; got {type(model).__name__}.")
    return model
