"""Builds the attack runners and the protocols of an evaluation."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from robustkit.attacks.runner import AttackRunner
from robustkit.attacks.threat import Threat
from robustkit.builders.attacks import build_attack_runner
from robustkit.builders.models import load_frozen_model
from robustkit.config.schema import UNDEFENDED, EvalConfig, Norm
from robustkit.config.shipped import DEFAULT_ATTACK, EVALUATION_ATTACKS
from robustkit.hooks.protocol_spec import load_protocol_spec
from robustkit.models.classifier import Classifier
from robustkit.runtime.errors import UserError, format_suggestion

OptionsByName = Mapping[str, Mapping[str, Any]]

# Examples at the source model's decision boundary transfer poorly, so the default attack must maximise the loss.
_DEFAULT_TRANSFER_ATTACKS: OptionsByName = {DEFAULT_ATTACK: {}}


@dataclass(frozen=True)
class EvaluationProtocol:
    """A set of attacks whose accuracy is reported separately from the robust accuracy."""

    name: str
    description: str
    runners: Mapping[str, AttackRunner]
    source_name: str | None = None
    source_model: nn.Module | None = None
    """The model that the attacks run on; None for the evaluated model."""


def build_white_box_runners(names: Sequence[str], options: OptionsByName, norm: Norm) -> list[AttackRunner]:
    """Build the attacks that define the robust accuracy.

    Args:
        names: The attack names. If none is bounded by eps, the default attacks of `norm` are prepended.
        options: The options of each attack, by name.
        norm: The norm of the budget.

    Returns:
        One runner per distinct attack.
    """
    runners = [build_attack_runner(name, options.get(name, {}), norm) for name in dict.fromkeys(names)]
    if any(runner.plugin.is_bounded for runner in runners):
        return runners
    return [*(build_attack_runner(name, options.get(name, {}), norm) for name in EVALUATION_ATTACKS[norm]), *runners]


def build_transfer_protocol(
    source: str, model: Classifier, threat: Threat, trust_code: bool, attacks: OptionsByName | None = None
) -> EvaluationProtocol:
    """Build the protocol that generates examples on `source` and scores them on `model`.

    Args:
        source: A run, a model name, or `undefended` for `model` without its input transforms.
        model: The evaluated model.
        threat: The primary threat.
        trust_code: Allow importing code that only a stored run refers to.
        attacks: The options of each attack to run, by name. By default, the default training attack.

    Returns:
        The protocol named `transfer`.
    """
    attacks = attacks or _DEFAULT_TRANSFER_ATTACKS
    runners = {name: build_attack_runner(name, options, threat.norm) for name, options in attacks.items()}
    description = f"examples generated on {_describe_source(source)}"
    return EvaluationProtocol("transfer", description, runners, source, _load_source_model(source, model, trust_code))


def build_protocol_runners(config: EvalConfig) -> dict[str, AttackRunner]:
    """Build the attacks of `config.protocol`, by label.

    They are `config.protocol_attacks` if it is set, else `config.attacks`, else the protocol's `default_attacks`.

    Raises:
        UserError: `config.protocol_attacks` contains a label that the protocol does not define.
    """
    assert config.protocol
    spec = load_protocol_spec(config.protocol)
    for label in config.protocol_attacks:
        if label not in spec.attacks:
            raise UserError(
                f"The {config.protocol} protocol has no attack '{label}'. {format_suggestion(label, spec.attacks)}"
            )
    if config.attacks and not config.protocol_attacks:
        return {name: build_attack_runner(name, config.options.get(name, {}), config.norm) for name in config.attacks}
    return {
        label: build_attack_runner(*spec.attacks[label], config.norm)
        for label in config.protocol_attacks or spec.default_attacks
    }


def build_named_protocol(
    config: EvalConfig, source: str | None, model: Classifier, trust_code: bool
) -> EvaluationProtocol:
    """Build the installed protocol `config.protocol`.

    Raises:
        UserError: It is a transfer protocol and `source` is None.
    """
    assert config.protocol
    spec, runners = load_protocol_spec(config.protocol), build_protocol_runners(config)
    if not spec.is_transfer:
        return EvaluationProtocol(config.protocol, spec.description, runners)
    if source is None:
        raise UserError(
            f"The {config.protocol} protocol requires --source, the frozen model that training started from."
        )
    description = f"{spec.description}, {_describe_source(source)}"
    source_model = _load_source_model(source, model, trust_code)
    return EvaluationProtocol(config.protocol, description, runners, source, source_model)


def _describe_source(source: str) -> str:
    return "the classifier without its input transforms" if source == UNDEFENDED else source


def _load_source_model(source: str, model: Classifier, trust_code: bool) -> nn.Module:
    if source != UNDEFENDED:
        return load_frozen_model(source, model.spec, trust_code=trust_code)
    undefended_model = copy.deepcopy(model)
    for classifier in [module for module in undefended_model.modules() if isinstance(module, Classifier)]:
        classifier.front.clear()
    return undefended_model
