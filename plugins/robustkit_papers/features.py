"""Analyses the features of clean and adversarial images: t-SNE plots and class distances."""

import io
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Literal

import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE
from torch import Tensor, nn

from robustkit import UserError
from robustkit.reports.analysis import (
    Metric,
    PathLike,
    PluginReferences,
    Table,
    TableCell,
    create_figure_output,
    guard_imports,
    map_attacked_samples,
    normalize_paths,
    save_figure,
)

_DEFAULT_LIMIT = 500


def compute_class_geometry(features: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the mean distance to the class centroid and the mean distance between centroids, on unit vectors."""
    unit_features = nn.functional.normalize(features.double())
    classes, class_indices = labels.unique(return_inverse=True)
    centroids = torch.stack([unit_features[class_indices == index].mean(0) for index in range(len(classes))])
    return (unit_features - centroids[class_indices]).norm(dim=1).mean().item(), torch.pdist(centroids).mean().item()


@torch.no_grad()
def extract_features(model: nn.Module, images: Tensor) -> Tensor:
    """Return the input of the last Linear or Conv2d layer that runs, or the logits if there is none."""
    last_inputs: list[Tensor] = []

    def record_inputs(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        last_inputs[:] = inputs

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                stack.enter_context(layer.register_forward_pre_hook(record_inputs))
        logits = model(images)
    return (last_inputs[0] if last_inputs else logits).flatten(1).float().cpu()


@guard_imports
def feature_analysis(
    run: PathLike | Sequence[PathLike],
    *,
    attack: str = "pgd",
    data: PathLike | None = None,
    limit: int | None = _DEFAULT_LIMIT,
    eps: float | str | None = None,
    norm: str | None = None,
    plugins: PluginReferences | None = None,
    checkpoint: Literal["best", "last"] | None = None,
    seed: int | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    force: bool = False,
    trust_code: bool = False,
    **plugin_options: Mapping[str, object],
) -> Table:
    """Measure intra-class diversity and inter-class separation of the features of each run's test images.

    Args:
        run: One or several run directories.
        attack: The attack that generates the adversarial examples.
        data: The data set. By default, the run's.
        limit: The maximum number of images; None for all.
        eps: The budget of the attack. By default, the run's.
        norm: The norm of the budget. By default, the run's.
        plugins: Input transforms to apply before the model.
        checkpoint: The weights to load. By default, `best`.
        seed: The random seed.
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
        out: An image file to save the t-SNE plots to.
        force: Allow `out` to replace a file that robustkit did not write.
        trust_code: Allow importing code that only a run refers to.
        **plugin_options: The options of the attack and of each plugin, by plugin name.

    Returns:
        A table with two rows per run: clean and adversarial.

    Raises:
        UserError: `run` is empty, or the images have only one class.
    """
    if not (runs := normalize_paths(run)):
        raise UserError("--figure features requires --run RUN.")
    output = create_figure_output(out, force) if out else None
    settings = {
        "data": data,
        "limit": limit,
        "eps": eps,
        "norm": norm,
        "plugins": plugins,
        "checkpoint": checkpoint,
        "seed": seed,
        "device": device,
        **plugin_options,
    }
    figure, rows = Figure((9, 4.5 * len(runs)), layout="constrained"), list[dict[str, TableCell]]()
    for path, axes_pair in zip(runs, figure.subplots(len(runs), 2, squeeze=False), strict=True):
        samples = map_attacked_samples(extract_features, path, attack, settings, trust_code)
        labels = torch.cat(samples.labels)
        if len(labels.unique()) < 2:
            raise UserError(f"The {len(labels)} images have one class; at least 2 are required. Increase --limit.")
        feature_sets = {
            "clean": torch.cat(samples.clean),
            f"adversarial ({samples.attack_name})": torch.cat(samples.adversarial),
        }
        # One embedding for both sets, so that the two plots are comparable.
        all_features = nn.functional.normalize(torch.cat(list(feature_sets.values()))).numpy()
        tsne = TSNE(perplexity=min(30, len(labels) / 2), random_state=0)
        embeddings = tsne.fit_transform(all_features).reshape(2, -1, 2)
        for axes, (set_name, features), points in zip(axes_pair, feature_sets.items(), embeddings, strict=True):
            diversity, separation = (
                Metric(value, format_spec=".3f", scale=1) for value in compute_class_geometry(features, labels)
            )
            rows.append({"model": path.name, "images": set_name, "diversity": diversity, "separation": separation})
            axes.scatter(*points.T, s=9, c=labels % 10, cmap="tab10", vmin=0, vmax=9)
            axes.set_title(f"{path.name}, {set_name}\ndiversity {diversity}, separation {separation}", parse_math=False)
            axes.set(xticks=[], yticks=[])
    if output:
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
        save_figure(Image.open(buffer).convert("RGB"), output)
    return Table("features", "Intra-class diversity and inter-class separation of unit feature vectors.", rows)
