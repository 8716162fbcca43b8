"""Architectures and pretrained weights of timm, which is imported only when no other source recognises a name."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from robustkit import ModelDefinition, ModelSource, UserError, format_suggestion, hookimpl
from robustkit.data import Shape
from robustkit_models import convstem

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_ORGANIZATION_PREFIX = "timm/"


def _load_pretrained_config(name: str) -> Any:
    """Return the `PretrainedCfg` of a registered model, or download that of a model on the hub."""
    import timm

    if name.startswith(_HUB_PREFIXES):
        try:
            values, *_ = timm.models.load_model_config_from_hf(name.partition(":")[2])
        except Exception as error:
            raise UserError(f"Cannot load the timm config.json of '{name}' from the hub: {error!r}") from error
        keys = values.keys() & {field.name for field in fields(timm.models.PretrainedCfg)}
        return timm.models.PretrainedCfg(**{key: values[key] for key in keys})
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged_names = timm.list_pretrained(name.partition(".")[0])
        raise UserError(
            f"timm has no pretrained weights named '{name}'. {format_suggestion(name, tagged_names)}"
        ) from None


class TimmSource(ModelSource):
    """A timm model by name. The prefix `convstem_` replaces its patch embedding with a ConvStem."""

    syntax = "a timm model, or hf-hub:ORG/NAME"
    is_fallback = True

    def recognizes(self, value: str) -> bool:
        if ":" in value or "/" in value:
            return value.startswith((*_HUB_PREFIXES, _ORGANIZATION_PREFIX)) and not Path(value).exists()
        if Path(value).is_file():
            return False
        import timm

        return timm.is_model(value.removeprefix(convstem.PREFIX))

    def list_names(self) -> Iterable[str]:
        import timm

        return timm.list_models()

    def implies_pretrained(self, value: str, for_training: bool) -> bool:
        return "/" in value or not (for_training or value.startswith(convstem.PREFIX))

    @hookimpl
    def model_source(self, model: str, pretrained: bool, weights: Mapping[str, Tensor]) -> ModelDefinition:
        import timm

        model = f"{_HUB_PREFIXES[0]}{model}" if model.startswith(_ORGANIZATION_PREFIX) else model
        name = model.removeprefix(convstem.PREFIX)
        pretrained_config = _load_pretrained_config(name)

        def create_network(shape: Shape, output_count: int) -> nn.Module:
            arguments: dict[str, Any] = {"img_size": shape[1:]} if pretrained_config.fixed_input_size else {}
            try:
                network = timm.create_model(name, pretrained, num_classes=output_count, in_chans=shape[0], **arguments)
            except Exception as error:
                action = "download and build" if pretrained else "build"
                raise UserError(f"timm cannot {action} '{name}' for images of shape {shape}: {error}") from error
            return network if name == model else convstem.replace_stem(network)

        definition = ModelDefinition(
            model,
            create_network,
            is_trained=pretrained and name == model and pretrained_config.num_classes > 0,
            has_pretrained_weights=True,
            size=pretrained_config.input_size[-1],
            crop=pretrained_config.crop_pct,
            mean=tuple(pretrained_config.mean),
            std=tuple(pretrained_config.std),
            output_count=pretrained_config.num_classes,
            head=pretrained_config.classifier if isinstance(pretrained_config.classifier, str) else None,
        )
        if not (pretrained or weights):
            return definition
        label_names = pretrained_config.label_names if pretrained and not weights else None
        return replace(
            definition,
            classes=tuple(label_names) if isinstance(label_names, list | tuple) else (),
            interpolation=pretrained_config.interpolation,
            crop_mode=pretrained_config.crop_mode,
            always_crop=True,
        )
