"""`train` and `evaluate` reject an output directory that holds other files."""

from pathlib import Path

import pytest

import robustkit
from robustkit import UserError
from tests.helpers import QUICK_SETTINGS


@pytest.mark.parametrize("resume", [False, True])
def test_non_empty_directory_is_not_overwritten(npz, run, resume):
    Path("existing").mkdir()
    Path("existing/config.toml").write_text("existing")
    with pytest.raises(UserError, match="never overwritten"):
        robustkit.train(data=npz, out="existing", resume=resume, **QUICK_SETTINGS)
    with pytest.raises(UserError, match="never overwritten"):
        robustkit.evaluate(run, out="existing", resume=resume)
    assert [(path.name, path.read_text()) for path in Path("existing").iterdir()] == [("config.toml", "existing")]


def test_run_directory_is_not_overwritten(run, npz):
    with pytest.raises(UserError, match="never overwritten"):
        robustkit.train(data=npz, out=run, **QUICK_SETTINGS)
    with pytest.raises(UserError, match="never overwritten"):
        robustkit.evaluate(run, out=run, resume=True)
