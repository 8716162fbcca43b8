"""The conformance checks of model sources."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.testing import assert_close

from robustkit.builders.models import load
from robustkit.data.stores import Shape
from robustkit.models.definition import ModelDefinition
from robustkit.models.weights import hash_weights
from robustkit.runtime.seeding import Seeds
from robustkit.runtime.user_code import get_consent
from robustkit.testing.fixtures import toy_images
from robustkit.testing.plugin_checks import SHORT_RUN_SETTINGS, compute_logits
from robustkit.testing.source_checks import SourceUnderTest, check_exclusivity, check_recognition
from robustkit.training.api import train

_DEFAULT_OUTPUT_COUNT = 3


def _resolve_definition(source_under_test: SourceUnderTest, value: str | None = None) -> ModelDefinition:
    definition = source_under_test.call_hook(
        model=value or source_under_test.example,
        pretrained=False,
        weights={},
        activation=None,
        trust_code=get_consent().trust_code,
    )
    assert isinstance(definition, ModelDefinition), (
        f"The hook must return a ModelDefinition; got {type(definition).__name__}."
    )
    return definition


def _get_image_shape(definition: ModelDefinition) -> Shape:
    return definition.image_shape or (3, definition.size, definition.size)


def _get_output_count(definition: ModelDefinition) -> int:
    stored_count = definition.output_count if definition.is_trained else None
    return len(definition.classes) or stored_count or _DEFAULT_OUTPUT_COUNT


def _create_network(definition: ModelDefinition) -> nn.Module:
    with Seeds(0).seed_global_rng():
        network = definition.create(_get_image_shape(definition), _get_output_count(definition))
    assert isinstance(network, nn.Module), f"`create` must return an nn.Module; got {type(network).__name__}."
    return network.eval()


def _assert_same_definition(actual: ModelDefinition, expected: ModelDefinition) -> None:
    for field, expected_value in vars(expected).items():
        actual_value = getattr(actual, field)
        assert callable(expected_value) or actual_value == expected_value, (
            f"`{field}` changed from {expected_value!r} to {actual_value!r}."
        )


def check_logits(source_under_test: SourceUnderTest) -> None:
    """Require the source to build a network that returns one finite logit per image and class."""
    definition = _resolve_definition(source_under_test)
    assert len(set(definition.classes)) == len(definition.classes), "`classes` contains duplicates."
    assert len(definition.mean) == len(definition.std), "`mean` and `std` must have the same length."
    output = compute_logits(_create_network(definition), _get_image_shape(definition))
    logits = output.get("logits") if isinstance(output, Mapping) else output
    assert isinstance(logits, Tensor), f"The network must return a tensor; got {type(output).__name__}."
    assert logits.ndim == 2, f"The logits must have the shape (images, classes); got {tuple(logits.shape)}."
    # Stored weights without class names or `output_count` may have any number of outputs.
    is_count_unknown = definition.is_trained and not (definition.classes or definition.output_count)
    expected_shape = (4, logits.shape[1] if is_count_unknown else _get_output_count(definition))
    assert logits.shape == expected_shape, f"Expected logits of shape {expected_shape}; got {tuple(logits.shape)}."
    assert logits.isfinite().all(), "The network returns non-finite logits."


def check_seeding(source_under_test: SourceUnderTest) -> None:
    """Require the source to repeat its definition, and to create a new network with equal weights for a seed."""
    definition = _resolve_definition(source_under_test)
    _assert_same_definition(_resolve_definition(source_under_test), definition)
    first_network, second_network = _create_network(definition), _create_network(definition)
    assert first_network is not second_network, (
        "`create` returned the same module twice, so training one model would modify another."
    )
    assert hash_weights(first_network) == hash_weights(second_network), (
        "The weights differ. Draw from the global generators only."
    )


def check_reopening(source_under_test: SourceUnderTest) -> None:
    """Require the source to return a `name` that opens the same model from another working directory."""
    expected = _resolve_definition(source_under_test)
    with source_under_test.enter_empty_directory():
        source_under_test.assert_source_selected(expected.name)
        actual = _resolve_definition(source_under_test, expected.name)
        _assert_same_definition(actual, expected)
        _create_network(actual)


def check_save_and_load(source_under_test: SourceUnderTest) -> None:
    """Require the source to train, and reproduce the trained model's logits after loading the run."""
    definition = _resolve_definition(source_under_test)
    if not definition.is_trainable:
        return
    class_count = min(_get_output_count(definition), _DEFAULT_OUTPUT_COUNT)
    if definition.is_trained and not definition.classes:  # The data must not have more classes than outputs.
        class_count = min(
            class_count, compute_logits(_create_network(definition), _get_image_shape(definition)).size(1)
        )
    data = toy_images(12, _get_image_shape(definition), class_count)
    settings: dict[str, Any] = SHORT_RUN_SETTINGS | {"attack.steps": 1, "out": source_under_test.create_directory()}
    training_result = train(model=source_under_test.example, data=data, **settings)
    shape = training_result.model.spec.image_shape
    assert_close(compute_logits(load(training_result), shape), compute_logits(training_result.model, shape))


CHECKS = (check_recognition, check_exclusivity, check_logits, check_seeding, check_reopening, check_save_and_load)
