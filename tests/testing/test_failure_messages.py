"""The messages of failed conformance checks."""

from pathlib import Path

import pytest
from torch import nn

from robustkit import Plugin, Stream, hookimpl
from robustkit.testing import check_plugin
from robustkit.testing.plugin_checks import PluginUnderTest, check_learning

BROKEN_PLUGIN = """from robustkit import Plugin, Stream, hookimpl

class Broken(Plugin):
    @hookimpl
    def loss_stream(self):
        return [Stream("broken", ("clean",), lambda step, logits: step.clean.view(977))]
"""


def test_exception_is_reported_once_with_file_and_line():
    Path("broken.py").write_text(BROKEN_PLUGIN)
    first_message, *others = (check["message"] for check in check_plugin("broken.py") if not check["passed"])
    assert "RuntimeError at broken.py:6: shape '[977]'" in first_message
    assert others
    assert all(message.endswith("the same exception as 'shapes'.") for message in others)


class DetachedHead(Plugin):
    @hookimpl
    def loss_stream(self):
        self.head = nn.Linear(3, 3)
        return [Stream("head", ("clean",), lambda step, logits: (self.head(logits).detach() * logits).mean())]


def test_learning_check_fails_if_parameters_never_change(tmp_path):
    with pytest.raises(AssertionError, match="detached_head/head never change"):
        check_learning(PluginUnderTest.from_reference(DetachedHead(), {}, tmp_path))
