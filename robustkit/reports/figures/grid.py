"""Renders captioned panels as one image."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.runtime.outputs import OutputFile

_PANEL_SIZE = 224
_CAPTION_HEIGHT = 22
_PADDING = 6
_NEGATIVE_COLOR = (0.13, 0.35, 0.75)
_POSITIVE_COLOR = (0.80, 0.13, 0.10)


def normalize_difference(image: Tensor, example: Tensor) -> Tensor:
    """Scale `example - image` to [0, 1], with zero at 0.5."""
    difference = example - image
    return 0.5 + difference / (2 * difference.abs().max().clamp_min(1e-12))


def render_panel(panel: Tensor, size: int = _PANEL_SIZE) -> Image.Image:
    """Render a CHW image in [0, 1], or an HW heatmap, with its longer dimension scaled to `size` pixels."""
    if panel.ndim == 2:  # White at zero, red for positive values and blue for negative ones.
        intensity = panel / panel.abs().max().clamp_min(1e-12)
        colors = torch.where(
            intensity > 0, torch.tensor(_POSITIVE_COLOR).view(3, 1, 1), torch.tensor(_NEGATIVE_COLOR).view(3, 1, 1)
        )
        panel = torch.lerp(torch.ones_like(colors), colors, intensity.abs())
    display_channels = panel if len(panel) == 3 else panel.mean(0, keepdim=True)
    pixels = display_channels.float().clamp(0, 1).mul(255).round().byte().expand(3, -1, -1)
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    scale = size / max(image.size)
    scaled_size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(scaled_size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BICUBIC)


def render_grid(rows: Sequence[Mapping[str, Tensor]]) -> Image.Image:
    """Render `rows`, each of which maps captions to panels."""
    rendered_rows = [{caption: render_panel(panel) for caption, panel in row.items()} for row in rows]
    heights = [max(image.height for image in row.values()) + _CAPTION_HEIGHT + _PADDING for row in rendered_rows]
    figure = Image.new(
        "RGB", (max(map(len, rows)) * (_PANEL_SIZE + _PADDING) + _PADDING, sum(heights) + _PADDING), "white"
    )
    draw, font = ImageDraw.Draw(figure), ImageFont.load_default(15)
    for row_index, row in enumerate(rendered_rows):
        top = _PADDING + sum(heights[:row_index])
        for column_index, (caption, image) in enumerate(row.items()):
            center_x = _PADDING + column_index * (_PANEL_SIZE + _PADDING) + _PANEL_SIZE // 2
            draw.text((center_x, top), caption, "black", font, anchor="ma")
            figure.paste(image, (center_x - image.width // 2, top + _CAPTION_HEIGHT))
    return figure


def _get_image_format(path: Path) -> str:
    if (image_format := Image.registered_extensions().get(path.suffix.lower(), "")) not in Image.SAVE:
        raise UserError(f"--out must end in the suffix of an image format, such as .png; got {path}.")
    return image_format


def create_figure_output(out: PathLike, force: bool, inputs: Sequence[Path] = ()) -> OutputFile:
    """Validate the output path of a figure. Call this before computing the figure.

    Args:
        out: The image file.
        force: Allow replacing a file that robustkit did not write.
        inputs: Files that must not be replaced, even with `force`.

    Returns:
        The output to pass to `save_figure`.

    Raises:
        UserError: The suffix is not that of an image format, or the file cannot be replaced.
    """
    path = Path(out).expanduser()
    _get_image_format(path)
    return OutputFile(path, force, inputs)


def save_figure(figure: Image.Image, output: OutputFile) -> None:
    """Write `figure` atomically to `output`, in the format of its suffix."""
    with output.write_atomically() as temporary_path:
        figure.save(temporary_path, _get_image_format(output.path))
