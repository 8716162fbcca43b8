"""Measures the distance between an image and random draws of an input transform, as in DFM's Table IX."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
from kornia import metrics
from torch import Tensor, nn

from robustkit import UserError
from robustkit.reports.analysis import (
    FigureContext,
    Metric,
    PathLike,
    PluginReferences,
    Seeds,
    Table,
    TableCell,
    guard_imports,
    normalize_paths,
)

_DRAW_COUNT = 32
_HISTOGRAM_BIN_COUNT = 32
_SSIM_WINDOW_SIZE = 11


def _compute_histogram(image: Tensor) -> Tensor:
    """Return the distribution of pixel values, with add-one smoothing."""
    return (image.clamp(0, 1).histc(_HISTOGRAM_BIN_COUNT, 0, 1) + 1) / (image.numel() + _HISTOGRAM_BIN_COUNT)


def compute_diversity_metrics(image: Tensor, draws: Tensor) -> dict[str, float]:
    """Compare the CHW `image` with its transformed copies, the NCHW `draws`, and average each metric over them."""
    images = image.expand_as(draws)
    squared_errors = (draws - images).square().mean((1, 2, 3))
    reference, *histograms = map(_compute_histogram, (image, *draws))
    return {
        "PSNR": (-10 * squared_errors.log10()).mean().item(),
        "SSIM": metrics.ssim(images, draws, _SSIM_WINDOW_SIZE).mean().item(),
        "MSE": squared_errors.mean().item(),
        "deviation": draws.std(0).mean().item(),
        "KL": fmean((reference * (reference / histogram).log()).sum().item() for histogram in histograms),
        "mean absolute": 255 * (draws - images).abs().mean().item(),
    }


@guard_imports
def image_diversity(
    images: PathLike | Sequence[PathLike],
    *,
    run: PathLike | None = None,
    plugins: PluginReferences | None = None,
    size: int | None = None,
    seed: int | None = None,
    trust_code: bool = False,
    **plugin_options: Mapping[str, object],
) -> Table:
    """Measure how much randomized input transforms change `images`.

    Args:
        images: Image files.
        run: A run directory, which supplies the model and the default of `plugins`.
        plugins: The input transforms: names, `.py` files or instances. Without `run`, the default is `jitter`.
        size: Resize and centre-crop the images to this size. With `run`, the model's input size applies.
        seed: The random seed.
        trust_code: Allow importing code that only the run refers to.
        **plugin_options: The options of each plugin, by plugin name.

    Returns:
        A table with one row per input transform, and one for the composed transforms of `run`.

    Raises:
        UserError: `images` is empty, an image is too small for SSIM, or there is no input transform.
    """
    settings = {"plugins": plugins, "size": size, "seed": seed, **plugin_options}
    context = FigureContext.open(normalize_paths(run)[0] if run else None, settings, default_plugins=["jitter"])
    tensors = [context.read_image(path) for path in normalize_paths(images)]
    if not tensors:
        raise UserError("--figure diversity requires at least one image file.")
    if (min_size := min(length for image in tensors for length in image.shape[1:])) <= _SSIM_WINDOW_SIZE // 2:
        raise UserError(f"Image height and width must exceed {_SSIM_WINDOW_SIZE // 2} pixels; got {min_size}.")
    transforms: dict[str, Callable[[Tensor], Tensor]] = (
        {"the run": context.model.transform_images} if context.model else {}
    )
    for name in context.plugins:
        module = context.plugins.call_hook(name, "input_transform", image_shape=tensors[0].shape)
        if isinstance(module, nn.Module):
            transforms[name] = module.eval()
    if not transforms:
        raise UserError(
            f"No selected plugin ({', '.join(context.plugins) or 'none'}) supplies an input transform. "
            "Try --plugins jitter."
        )
    rows: list[dict[str, TableCell]] = []
    for name, transform in transforms.items():
        with Seeds(context.config.seed).seed_global_rng(name), torch.no_grad():
            per_image = [
                compute_diversity_metrics(image, transform(image.repeat(_DRAW_COUNT, 1, 1, 1))) for image in tensors
            ]
        means = {
            key: Metric(fmean(values[key] for values in per_image), format_spec=".4g", scale=1) for key in per_image[0]
        }
        rows.append({"transform": name, **means})
    return Table("diversity", f"Means over {_DRAW_COUNT} draws for each of {len(tensors)} images.", rows)
