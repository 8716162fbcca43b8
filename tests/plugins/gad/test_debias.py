"""Compare GAD with per-image transcriptions of its networks and of equation 6."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from robustkit_gad import debias
from robustkit_gad.networks import NETWORKS, WINDOW_SIZE


def draw_normal(*shape):
    return torch.empty(shape, dtype=torch.float64).normal_()


def apply_reference_convolution(inputs, out_channels):
    kernel_size = (1, 3)[torch.randint(2, ())]
    weights, biases = (
        draw_normal(len(inputs), out_channels, inputs.shape[1], kernel_size, kernel_size),
        draw_normal(len(inputs), out_channels),
    )
    return torch.stack(
        [F.conv2d(*arguments, padding="same") for arguments in zip(inputs, weights, biases, strict=True)]
    )


def apply_reference_conv_network(inputs):
    return apply_reference_convolution(F.leaky_relu(apply_reference_convolution(inputs, 2)), inputs.shape[1])


def apply_reference_residual_network(inputs):
    return inputs + apply_reference_convolution(
        F.leaky_relu(apply_reference_convolution(inputs, inputs.shape[1])), inputs.shape[1]
    )


def apply_reference_attention(inputs):
    image_count, channel_count, height, width = inputs.shape
    projections, output = draw_normal(3, image_count, channel_count, channel_count), torch.empty_like(inputs)
    for image_index, top, left in itertools.product(
        range(image_count), range(0, height, WINDOW_SIZE), range(0, width, WINDOW_SIZE)
    ):
        window = image_index, slice(None), slice(top, top + WINDOW_SIZE), slice(left, left + WINDOW_SIZE)
        q, k, v = inputs[window].flatten(1).T @ projections[:, image_index]
        output[window] = ((q @ k.T).softmax(1) @ v).T.reshape(inputs[window].shape)
    return output


def apply_reference_linear_network(inputs):
    image_count, _, height, width = inputs.shape
    width_matrix, height_matrix = (
        draw_normal(image_count, width, width) / width**0.5,
        draw_normal(image_count, height, height) / height**0.5,
    )
    return torch.einsum(
        "nij,ncjw->nciw", height_matrix, F.leaky_relu(torch.einsum("nchw,nwv->nchv", inputs, width_matrix))
    )


REFERENCE_NETWORKS = {
    "conv": apply_reference_conv_network,
    "resnet2": apply_reference_residual_network,
    "attention": apply_reference_attention,
    "linear": apply_reference_linear_network,
}


@pytest.mark.parametrize("net", NETWORKS)
@pytest.mark.parametrize(
    ("seed", "shape"), [(0, (3, 3, 16, 8)), (1, (2, 1, 11, 19)), (2, (1, 3, 5, 5)), (3, (2, 3, 9, 9))]
)
def test_value_and_gradient_match_equation_6(net, seed, shape):
    inputs, grad_output = torch.rand(shape, dtype=torch.float64, requires_grad=True), draw_normal(*shape)
    torch.manual_seed(seed)
    actual = debias(inputs, net)
    torch.manual_seed(seed)
    network_outputs, alphas = REFERENCE_NETWORKS[net](inputs), torch.rand(len(inputs), dtype=torch.float64)
    mixed_images = [
        alpha * network_output + (1 - alpha) * image
        for alpha, network_output, image in zip(alphas, network_outputs, inputs, strict=True)
    ]
    expected = torch.stack(
        [
            mixed_image * image.norm() / (mixed_image.norm() + 1e-5)
            for mixed_image, image in zip(mixed_images, inputs, strict=True)
        ]
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, grad_output) for output in (actual, expected)))


@pytest.mark.parametrize("net", NETWORKS)
def test_identical_512_px_images_get_independent_networks(net):
    images = torch.rand(1, 3, 512, 512).expand(2, -1, -1, -1)
    first_image, second_image = debias(images, net)
    assert not torch.allclose(first_image, second_image, atol=1e-3)
    assert first_image.double().norm() == pytest.approx(images[0].double().norm().item(), rel=1e-3)


@pytest.mark.parametrize("net", NETWORKS)
def test_zero_image_maps_to_zero(net):
    assert not debias(torch.zeros(2, 3, 8, 8), net).any()


@pytest.mark.parametrize("net", NETWORKS)
def test_output_is_independent_of_memory_format(net):
    images, results = torch.rand(2, 3, 16, 16), []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        results.append(debias(images.contiguous(memory_format=memory_format), net))
    torch.testing.assert_close(*results)
