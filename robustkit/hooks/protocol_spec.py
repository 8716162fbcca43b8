"""An evaluation protocol, which a package declares in the entry-point group `robustkit.protocols`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from robustkit.runtime.entry_points import PROTOCOL_GROUP, load_entry_point
from robustkit.runtime.errors import UserError


@dataclass(frozen=True)
class ProtocolSpec:
    """A named set of attacks, which `--protocol` runs and reports separately from the robust accuracy."""

    description: str
    """One line, which is printed with the protocol's accuracy."""
    is_transfer: bool
    """True to generate the examples on `--source`, by default the frozen model that training started from."""
    attacks: Mapping[str, tuple[str, Mapping[str, Any]]]
    """The plugin name and the options of each attack, by label."""
    default_attacks: tuple[str, ...]
    """The labels to run if neither `protocol_attacks` nor `attacks` is set."""


def load_protocol_spec(name: str) -> ProtocolSpec:
    """Return the installed protocol `name`.

    Raises:
        UserError: It is not installed, fails to import, or is not a `ProtocolSpec`.
    """
    if not isinstance(spec := load_entry_point(name, PROTOCOL_GROUP), ProtocolSpec):
        raise UserError(f"The protocol '{name}' must be a robustkit.ProtocolSpec; got {type(spec).__name__}.")
    return spec
