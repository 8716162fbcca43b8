"""`robustkit.show`: renders the panels that plugins supply for an image."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from robustkit.config.shipped import DEFAULT_ATTACK, FIGURE_PLUGINS
from robustkit.reports.figures import grid
from robustkit.reports.figures.context import FigureContext, PluginReferences, normalize_paths
from robustkit.reports.figures.panels import Panels, compute_plugin_panels
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds
from robustkit.runtime.user_code import guard_imports

_FIGURES = ("steps", "compare", "attack")


@guard_imports
def show(
    images: PathLike | Sequence[PathLike],
    *,
    figure: str = "steps",
    run: PathLike | Sequence[PathLike] = (),
    attack: str = DEFAULT_ATTACK,
    plugins: PluginReferences | None = None,
    size: int | None = None,
    eps: float | str | None = None,
    norm: str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    force: bool = False,
    trust_code: bool = False,
    **plugin_options: Mapping[str, object],
) -> Image.Image:
    """Render a grid of captioned panels, with rows for each image and run.

    Args:
        images: Image files.
        figure: `steps` shows the intermediate results of each plugin in one row. `compare` shows the plugins' final
            results side by side. `attack` shows them for the image and for an adversarial example.
        run: Run directories, which supply the model and the defaults of `plugins`, `eps` and `norm`.
        attack: The attack of `figure="attack"`.
        plugins: The plugins to illustrate: names, `.py` files or instances.
        size: Resize and centre-crop the images to this size. With `run`, the model's input size applies.
        eps: The budget of the attack.
        norm: The norm of the budget: `linf`, `l2` or `l1`.
        seed: The random seed.
        out: An image file to save the figure to.
        force: Allow `out` to replace a file that robustkit did not write.
        trust_code: Allow importing code that only a run refers to.
        **plugin_options: The options of each plugin, by plugin name.

    Returns:
        The figure.

    Raises:
        UserError: An argument is invalid, `figure="attack"` has no `run`, or no plugin supplies a panel.
    """
    paths, runs = normalize_paths(images), normalize_paths(run or ())
    if figure not in _FIGURES:
        raise UserError(f"Unknown figure '{figure}'. {format_suggestion(figure, _FIGURES)}")
    if not paths:
        raise UserError("show requires at least one image file.")
    if figure == "attack" and not runs:
        raise UserError("--figure attack requires --run RUN, the model to attack.")
    output = grid.create_figure_output(out, force, paths) if out else None
    settings = {"plugins": plugins, "size": size, "eps": eps, "norm": norm, "seed": seed, **plugin_options}
    contexts = [FigureContext.open(run_path, settings, default_plugins=FIGURE_PLUGINS) for run_path in runs or (None,)]
    rows = [
        row
        for index, path in enumerate(paths)
        for context in contexts
        for row in _build_rows(
            context, context.read_image(path), Seeds(context.config.seed).derive_seed(index), figure, attack
        )
    ]
    grid_image = grid.render_grid(rows)
    if output:
        grid.save_figure(grid_image, output)
    return grid_image


def _build_rows(context: FigureContext, image: Tensor, seeds: Seeds, figure: str, attack: str) -> Iterator[Panels]:
    def iterate_plugin_panels(input_image: Tensor) -> Iterator[Panels]:
        panels_by_plugin = []
        for name in context.plugins:
            with seeds.seed_global_rng(name), torch.no_grad():
                panels_by_plugin.append(compute_plugin_panels(context, name, input_image, figure != "steps", attack))
        if figure != "attack" and not any(panels_by_plugin):
            raise UserError(
                f"No selected plugin ({', '.join(context.plugins) or 'none'}) implements the `illustrate` hook or "
                f"transforms images. Try --plugins {','.join(FIGURE_PLUGINS)}."
            )
        return filter(None, panels_by_plugin)

    def merge_plugin_panels(input_image: Tensor, caption_prefix: str = "") -> Panels:
        return {
            caption_prefix + caption: panel
            for panels in iterate_plugin_panels(input_image)
            for caption, panel in panels.items()
        }

    if figure == "steps":
        yield from ({"Clean": image, **panels} for panels in iterate_plugin_panels(image))
    elif figure == "compare":
        yield {"Clean": image, **merge_plugin_panels(image)}
    else:
        assert context.model is not None
        with seeds.seed_global_rng("prediction"), torch.no_grad():
            prediction = context.model(image[None]).argmax(1)
        example = context.create_adversary(attack)(image[None], prediction)[0]
        attack_panels = {
            "Clean": image,
            f"Adversarial ({attack})": example,
            "Difference": grid.normalize_difference(image, example),
        }
        yield attack_panels | merge_plugin_panels(image, "Clean, ") | merge_plugin_panels(example, "Adversarial, ")
