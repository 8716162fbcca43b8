"""Output to a stdout whose encoding is not UTF-8."""

import io
import sys

import pytest

from robustkit.cli import main


def test_unencodable_characters_are_escaped(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit) as exit_info:
        main(["eval", str(run), "--attacks", "fgsm", "--limit", "2"])
    assert not exit_info.value.code
    assert rb"\u03b5 = 8/255" in stdout.buffer.getvalue()
