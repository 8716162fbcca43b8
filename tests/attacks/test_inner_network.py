"""The network inside a model is found and differentiated, whatever surrounds it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustkit import Target
from robustkit.attacks.input_maps import fit_filter_map


class Wrapper(nn.Module):
    """A network in two parts, so that a wrapper can also intervene between them."""

    def __init__(self, function):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.head, self.function = nn.Sequential(nn.Flatten(), nn.Linear(150, 4)), function

    def run_network(self, images):
        return self.head(self.features((images - 0.5) * 9))

    def forward(self, images):
        return self.function(self, images)


class ReversedGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, inputs: inputs.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def copy_through_numpy(tensor):
    return torch.from_numpy(np.array(tensor.detach().numpy()))


def run_in_inference_mode(model, images):
    with torch.inference_mode():
        return model.run_network(images)


def reverse_feature_gradient(model, images):
    features = model.features((images - 0.5) * 9)
    return model.head(2 * features.data - features)


def add_feature_ripple(model, images):
    features = model.features((images - 0.5) * 9)
    return model.head(features + 1e-6 * torch.sin(1e7 * features))


def run_unused_head(model, images):
    features = model.features((images - 0.5) * 9)
    logits = model.head(features)
    model.head(-30 * features)
    return logits.argsort(1).argsort(1).float()


def reclassify_first_image(model, images):
    logits = model.run_network(images)
    return torch.cat([8 * model.run_network(copy_through_numpy(images[:1])), logits[1:]])


def vote(logits_per_copy):
    return F.one_hot(logits_per_copy.argmax(2), 4).sum(0).float()


DISGUISES = {
    "inference_mode": run_in_inference_mode,
    "numpy_input": lambda model, x: model.run_network(copy_through_numpy(x)),
    "numpy_features": lambda model, x: model.head(copy_through_numpy(model.features((x - 0.5) * 9))),
    "numpy_output": lambda model, x: copy_through_numpy(model.run_network(x)),
    "reversed_input": lambda model, x: model.run_network(ReversedGradient.apply(x)),
    "reversed_features": reverse_feature_gradient,
    "custom_feature_gradient": lambda model, x: model.head(ReversedGradient.apply(model.features((x - 0.5) * 9))),
    "feature_ripple": add_feature_ripple,
    "unused_head": run_unused_head,
    "second_call_on_subset": reclassify_first_image,
    "ranks": lambda model, x: model.run_network(x).argsort(1).argsort(1).float(),
    "rounded_output": lambda model, x: model.run_network(x).round(),
    "vote_of_calls": lambda model, x: vote(torch.stack([model.run_network(x) for _ in range(3)])),
    "vote_of_batches": lambda model, x: vote(model.run_network(x.repeat(3, 1, 1, 1)).unflatten(0, (3, -1))),
    "vote_of_rows": lambda model, x: vote(
        model.run_network(x.repeat_interleave(3, 0)).unflatten(0, (-1, 3)).transpose(0, 1)
    ),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_inner_network_has_logits_and_gradient_of_bare_network(name):
    model, images = Wrapper(DISGUISES[name]).eval(), torch.rand(6, 3, 12, 12)
    expected_logits = model.run_network(images.requires_grad_())
    (expected_gradient,) = torch.autograd.grad(expected_logits[:, 1].sum(), images)
    with Target(model, images.detach()).freeze_model() as target:
        networks = target.find_inner_networks(images.detach())
        assert len(networks) == (2 if name.startswith("vote") else 1)
        for network in networks:
            with target.use_inner_network(network):
                _, gradient, logits = target.gradient(images, lambda _, logits: logits[:, 1])
            torch.testing.assert_close(logits, expected_logits)
            torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-3)


def test_inner_network_follows_shuffled_pixels():
    permutation, images = torch.randperm(432), torch.rand(6, 3, 12, 12, requires_grad=True)

    def shuffle_pixels(images):
        return images.flatten(1)[:, permutation].view_as(images)

    model = Wrapper(lambda model, x: model.run_network(copy_through_numpy(shuffle_pixels(x)))).eval()
    (expected,) = torch.autograd.grad(model.run_network(shuffle_pixels(images))[:, 1].sum(), images)
    with Target(model, images.detach()).freeze_model() as target:
        (network,) = target.find_inner_networks(images.detach())
        with target.use_inner_network(network):
            torch.testing.assert_close(target.gradient(images, lambda _, logits: logits[:, 1])[1], expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda z: z,
        lambda z: 1000 * z + torch.arange(4),
        lambda z: z.softmax(1),
        lambda z: z.masked_fill(torch.arange(4) == 2, -torch.inf),
        lambda z: z[:, [1, 2, 3, 0]],
    ],
)
def test_ordinary_model_has_no_inner_network(transform):
    model, images = Wrapper(lambda model, x: transform(model.run_network(x))).eval(), torch.rand(6, 3, 12, 12)
    with Target(model, images).freeze_model() as target:
        assert target.find_inner_networks(images) == []


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x: x.flip(1) * 255 - 100,
        lambda x: x.mean(1, keepdim=True),
        lambda x: x.flip(2),
        lambda x: x[..., 2:-2, 2:-2],
        lambda x: F.interpolate(x, size=(24, 24), mode="bilinear"),
        lambda x: F.avg_pool2d(F.pad(x, (1,) * 4, mode="replicate"), 3, 1),
        lambda x: x.flatten(1),
    ],
)
def test_filter_map_recovers_gradient_of_linear_preprocessing(preprocess):
    images = torch.rand(8, 3, 16, 16, requires_grad=True)
    layer_input = preprocess(images)
    input_map, weights = fit_filter_map(images.detach(), layer_input.detach()), torch.randn_like(layer_input)
    actual, expected = (
        torch.autograd.grad(outputs, images, weights)[0][..., 1:-1, 1:-1]
        for outputs in (input_map.map_images(images, layer_input), layer_input)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_filter_map_rejects_unrelated_input():
    images = torch.rand(8, 3, 16, 16)
    assert fit_filter_map(images, images.flatten(1)[:, torch.randperm(768)]) is None
    assert fit_filter_map(images, torch.ones_like(images)) is None
