"""Head warm-up: a new classification head is trained before the pretrained layers (Hua et al., 2024)."""

from torch import nn

from robustkit.models.classifier import Classifier
from robustkit.runtime.errors import UserError

HEAD_LR_FACTOR = 10


def get_body_parameters(model: Classifier) -> list[nn.Parameter]:
    """Return the backbone's parameters, excluding the head: the last layer with one output per class.

    Raises:
        UserError: If no Linear or Conv2d layer has one output per class.
    """
    layers = (module for module in model.backbone.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    heads = [layer for layer in layers if len(layer.weight) == len(model.spec.classes)]
    if not heads:
        raise UserError(
            f"head_warmup needs a Linear or Conv2d layer with {len(model.spec.classes)} outputs, "
            "and the model has none. Pass --set head_warmup=0."
        )
    head_parameters = set(heads[-1].parameters())
    return [parameter for parameter in model.backbone.parameters() if parameter not in head_parameters]
