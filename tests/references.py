"""Unoptimised reference implementations for tests and benchmarks. They share no code with robustkit."""

import numpy as np
import torch
from scipy import ndimage
from torch import nn


def compute_otsu_mask(gray_image):
    histogram = np.bincount(gray_image.ravel(), minlength=256).astype(float)
    lower_counts, lower_sums = histogram.cumsum(), (histogram * np.arange(256)).cumsum()
    upper_counts, upper_sums = lower_counts[-1] - lower_counts, lower_sums[-1] - lower_sums
    with np.errstate(all="ignore"):
        between_variances = lower_counts * upper_counts * (lower_sums / lower_counts - upper_sums / upper_counts) ** 2
    return gray_image > np.nan_to_num(between_variances).argmax()


def refine_mask(mask, tau, delta):
    """Invert `mask` if it covers more than `tau`, select the principal object within `delta` px, and fill holes."""
    mask = ~mask if mask.mean() > tau else mask
    components, component_count = ndimage.label(mask, np.ones((3, 3)))
    if component_count > 1:
        component_ids = np.arange(1, component_count + 1)
        depths = ndimage.mean(ndimage.distance_transform_edt(mask), components, component_ids)
        principal_id = component_ids[np.argmax(ndimage.sum(mask, components, component_ids) * depths**2)]
        gaps = ndimage.minimum(ndimage.distance_transform_edt(components != principal_id), components, component_ids)
        mask = np.isin(components, component_ids[gaps <= delta])
    return ndimage.binary_fill_holes(mask)


def compute_signed_distances(mask):
    if mask.all() or not mask.any():
        return np.zeros(mask.shape)
    return ndimage.distance_transform_edt(mask) - ndimage.distance_transform_edt(~mask)


def run_sdf_pipeline(image, sigma=0.012, tau=0.5, delta=0.03):
    """Return the normalised signed distance field of `image`, a CHW array in [0, 1]."""
    gray_image = 255 * (np.tensordot([0.299, 0.587, 0.114], image, 1) if len(image) == 3 else image[0])
    shorter_side = min(gray_image.shape)
    blurred_image = (
        ndimage.gaussian_filter(gray_image.round(), sigma * shorter_side, mode="mirror", truncate=3)
        .round()
        .astype(np.uint8)
    )
    field = compute_signed_distances(refine_mask(compute_otsu_mask(blurred_image), tau, max(delta * shorter_side, 2)))
    return field / max(np.abs(field).max(), 1)


def compute_kl(p, q):
    return (p * (p / q).log()).sum(1)


def compute_cross_entropy(logits, labels):
    return -logits.softmax(1)[range(len(labels)), labels].log().mean()


class ReferenceDfm(nn.Module):
    def __init__(self, channel_count, r1=0.01, r2=0.1):
        super().__init__()
        self.r1, self.r2 = r1, r2
        widths = ((channel_count, 64), (64, 64), (64, channel_count))
        layers = [
            (nn.Conv2d(in_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU())
            for in_channels, out_channels in widths
        ]
        self.phi = nn.Sequential(*[layer for group in layers for layer in group][:-2])

    def forward(self, f, masks=None):
        m1, m2 = masks or (torch.rand_like(f) >= self.r1, torch.rand_like(f) >= self.r2)
        visual_component = self.phi(f)
        return visual_component * m1 + (f - visual_component) * m2


class ReferenceResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        self.skip = nn.Sequential(*(projection if stride > 1 else ()))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.skip(x)).relu()


def create_plain_resnet18(dfm_stages=()):
    layers = [nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    for stage, (in_channels, width) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), 1):
        layers += [
            ReferenceResidualBlock(in_channels, width, 1 if stage == 1 else 2),
            ReferenceResidualBlock(width, width, 1),
        ]
        layers += [ReferenceDfm(width)] if stage in dfm_stages else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def run_eot_attack(model, images, labels, eps, target_count=4, step_count=25, draw_count=8, selection_draw_count=10):
    """Run a targeted L∞ attack with expectation over transformation: sign ascent on z_t − z_y.

    Args:
        model: A classifier, which may be random.
        images: NCHW images in [0, 1].
        labels: The class index per image.
        eps: The L∞ budget.
        target_count: The number of highest-scoring incorrect classes to target.
        step_count: The number of steps per target.
        draw_count: The number of model draws whose gradients are summed per step.
        selection_draw_count: The number of model draws averaged to rank targets and candidates.

    Returns:
        Per image, the candidate with the highest mean margin.
    """
    indices = torch.arange(len(images))

    def compute_mean_logits(inputs):
        with torch.no_grad():
            return torch.stack([model(inputs) for _ in range(selection_draw_count)]).mean(0)

    def compute_margins(inputs):
        logits = compute_mean_logits(inputs)
        return logits.scatter(1, labels[:, None], -torch.inf).amax(1) - logits[indices, labels]

    best, best_margins = images.clone(), compute_margins(images)
    for target in compute_mean_logits(images).scatter(1, labels[:, None], -torch.inf).topk(target_count).indices.T:
        x = images.clone()
        for step in range(step_count):
            x.requires_grad_()
            logits_per_draw = (model(x) for _ in range(draw_count))
            gradient = sum(
                torch.autograd.grad((z[indices, target] - z[indices, labels]).sum(), x)[0] for z in logits_per_draw
            )
            x = x.detach() + eps * (1 + np.cos(np.pi * step / step_count)) * gradient.sign()
            x = x.clamp(images - eps, images + eps).clamp(0, 1)
        margins = compute_margins(x)
        is_better = margins > best_margins
        best[is_better], best_margins[is_better] = x[is_better], margins[is_better]
    return best
