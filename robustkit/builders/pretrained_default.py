"""Chooses the default of `pretrained` for a model's name."""

from robustkit.config.schema import IN_MEMORY, Config, TrainConfig
from robustkit.hooks.sources import ModelSource, SourceRegistry
from robustkit.runtime import user_code


def apply_pretrained_default[C: Config](config: C) -> C:
    """Set `pretrained` if it is unset, `config` names no other weights, and the source of its model implies them."""
    is_decided = "pretrained" in config.model_fields_set or config.weights or getattr(config, "init", None)
    is_named = "model" in config.model_fields_set and config.model != IN_MEMORY
    if is_decided or not is_named or user_code.is_python_file(config.model):
        return config
    registry = SourceRegistry(ModelSource)
    source = registry.sources.get(registry.find_source(config.model) or "")
    if isinstance(source, ModelSource) and source.implies_pretrained(config.model, isinstance(config, TrainConfig)):
        return config.model_copy(update={"pretrained": True})
    return config
