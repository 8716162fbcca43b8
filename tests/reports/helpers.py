import torch

from tests.helpers import FunctionModule

MARKUP_NAMES = ["<script>", "=1+1", "a_b&c"]
CLASS_NAMES = ['"><i>dark', "=light" + "W" * 30]


def create_brightness_model(threshold=0.5):
    """Return a model whose margin for class 1 is twice the difference between an image's mean and `threshold`."""
    model = FunctionModule(lambda images: (images.mean((1, 2, 3)) - model.threshold)[:, None] * torch.tensor([-1, 1]))
    model.register_buffer("threshold", torch.tensor(threshold))
    return model


def create_uniform_images(levels):
    return torch.as_tensor(levels).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
