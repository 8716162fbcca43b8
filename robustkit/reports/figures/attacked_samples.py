"""Applies a function to a run's test images and their adversarial examples, for analyses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from robustkit.builders.standalone import Adversary
from robustkit.config.runs import Run
from robustkit.evaluation.inputs import load_model_and_samples
from robustkit.evaluation.request import resolve_eval_config
from robustkit.models.classifier import Classifier
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.files import PathLike
from robustkit.runtime.seeding import Seeds

_BATCH_SIZE = 64


@dataclass(frozen=True)
class AttackedSamples:
    """The results of `map_attacked_samples`. Each list has one tensor per batch."""

    attack_name: str
    clean: list[Tensor]
    adversarial: list[Tensor]
    labels: list[Tensor]


def map_attacked_samples(
    function: Callable[[Classifier, Tensor], Tensor],
    run: PathLike,
    attack: str,
    settings: Mapping[str, object],
    trust_code: bool,
) -> AttackedSamples:
    """Apply `function` to each batch of a run's test images, and to its adversarial examples.

    Args:
        function: Takes the run's model and a batch of images.
        run: The run directory.
        attack: The attack's name or file.
        settings: Settings of `evaluate`.
        trust_code: Allow code that only the run refers to.

    Returns:
        The results of `function`, and the labels on the CPU.
    """
    stored_run = Run.open(run)
    config = resolve_eval_config({**settings, "attacks": attack}, stored_run)
    device, attack_name = DeviceConfig.from_settings(config.device).device, config.attacks[0]
    model, samples = load_model_and_samples(config, stored_run, None, None, trust_code)
    options = config.options.get(attack_name, {})
    adversary = Adversary(
        model.to(device).eval(), attack, eps=config.eps[0], norm=config.norm, seed=config.seed, **options
    )
    results = AttackedSamples(attack_name, [], [], [])
    with Seeds(config.seed, device).seed_global_rng("features"):
        for _, chunk in samples.iterate_chunks(_BATCH_SIZE, device):
            for images, labels in zip(*(column.split(_BATCH_SIZE) for column in chunk), strict=True):
                results.clean.append(function(model, images))
                results.adversarial.append(function(model, adversary(images, labels)))
                results.labels.append(labels.cpu())
    return results
