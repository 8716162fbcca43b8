"""The image classifiers of transformers, which is imported only when one is named."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit.data import Shape
from robustkit_models.transformers_preprocessing import adopt_image_processor

_REPOSITORY_PATTERN = re.compile(r"(?!timm/)\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".py", ".safetensors")


class TransformersSource(ModelSource):
    """A repository on the Hugging Face hub, or a directory from `save_pretrained`."""

    syntax = "a transformers model, as ORG/NAME or a directory"
    is_fallback = True

    def recognizes(self, value: str) -> bool:
        path = Path(value).expanduser()
        if (path / "config.json").is_file():
            return True
        # A misspelt local path must not be sent to the hub.
        is_local = path.parent.exists() or path.suffix in _FILE_SUFFIXES
        return _REPOSITORY_PATTERN.fullmatch(value) is not None and not is_local

    def implies_pretrained(self, value: str, for_training: bool) -> bool:
        return True

    @hookimpl
    def model_source(self, model: str, pretrained: bool, trust_code: bool) -> ModelDefinition:
        if not importlib.util.find_spec("transformers"):
            raise UserError(f"The model '{model}' requires transformers. Install it: pip install transformers")
        from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

        path = Path(model).expanduser()
        name = str(path.resolve()) if path.is_dir() else model

        def call_loader(loader: Any, source: object, **arguments: object) -> Any:
            try:
                return loader(source, trust_remote_code=trust_code, **arguments)
            except Exception as error:  # The errors of the hub's client and of transformers have no common base.
                if "trust_remote_code" in str(error):
                    raise UserError(
                        f"Loading '{name}' runs code from its repository. "
                        "If you trust it, pass --trust-code (trust_code=True in Python)."
                    ) from None
                reason = str(error).partition("\n")[0]
                raise UserError(f"transformers cannot load '{name}' as an image classifier: {reason}") from error

        config = call_loader(AutoConfig.from_pretrained, name)
        if config.model_type == "timm_wrapper":
            raise UserError(
                f"'{name}' is a timm model. Pass a repository as hf-hub:ORG/NAME, or pass the architecture to --model "
                "and the weights file to --weights."
            )
        has_head = any("ForImageClassification" in architecture for architecture in config.architectures or ())
        labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
        has_names = len(labels) > 1 and labels != tuple(f"LABEL_{index}" for index in range(len(labels)))
        with torch.device("meta"):
            layers = call_loader(AutoModelForImageClassification.from_config, config).named_modules()
        head = [layer_name for layer_name, layer in layers if isinstance(layer, nn.Linear)][-1]

        def create_network(_shape: Shape, output_count: int) -> nn.Module:
            network_config = type(config).from_dict(config.to_dict())
            if has_new_head := output_count != len(labels) or not has_head:
                network_config.num_labels = output_count
            if not pretrained:
                return call_loader(AutoModelForImageClassification.from_config, network_config, dtype=torch.float32)  # type: ignore[no-any-return]
            network, loading_info = call_loader(
                AutoModelForImageClassification.from_pretrained,
                name,
                config=network_config,
                dtype=torch.float32,
                ignore_mismatched_sizes=has_new_head,
                output_loading_info=True,
            )
            missing_keys = sorted(key for key in loading_info["missing_keys"] if "num_batches_tracked" not in key)
            if missing_keys and not has_new_head:
                raise UserError(f"The weights of '{name}' lack {len(missing_keys)} tensors, such as {missing_keys[0]}.")
            return network  # type: ignore[no-any-return]

        definition = ModelDefinition(
            name,
            create_network,
            is_trained=pretrained and has_head,
            has_pretrained_weights=True,
            classes=labels if pretrained and has_head and has_names else (),
            output_count=len(labels) if has_head else 0,
            head=head,
        )
        processor = call_loader(AutoImageProcessor.from_pretrained, name)
        return adopt_image_processor(definition, processor, getattr(config, "num_channels", 3))
