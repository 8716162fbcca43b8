"""Helpers for the attack tests."""

import robustkit
from robustkit import Target
from robustkit.builders.attacks import build_attack_runner


def run_attack(name, model, images, labels, threat, **options):
    target = Target(model, images[:2])
    with target.freeze_model():
        return build_attack_runner(name, options, threat.norm)(target, images, labels, threat)


def evaluate_reference_model(shared, factory, limit, **settings):
    model, weights = f"{shared}/models/nets.py:{factory}", shared / "models/small-at.safetensors"
    return robustkit.evaluate(model, shared / "data/cifar10-jpeg", weights=weights, limit=limit, quiet=True, **settings)
