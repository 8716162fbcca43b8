"""Error messages for invalid attack names and options."""

import sys

import pytest

from robustkit import UserError
from robustkit.builders.attacks import build_attack_runner


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("torchattacks:MIFGSN", {}, "Did you mean 'MIFGSM'"),
        ("torchattacks:MIFGSM", {"step": "3"}, "Did you mean 'steps'"),
        ("torchattacks:MIFGSM", {"steps": "many"}, "a value like 10"),
        ("torchattacks:PGDL2", {}, "supports norm l2"),
        ("sdf", {}, "not an attack"),
    ],
)
def test_invalid_attack_name_or_option_raises_user_error(name, options, message):
    with pytest.raises(UserError, match=message):
        build_attack_runner(name, options, "linf")


def test_missing_torchattacks_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(UserError, match="pip install torchattacks"):
        build_attack_runner("cw", {}, "linf")
