"""Create or update the checkout's `.venv` with uv. The arguments are the extras to install.

This runs on the machine's default `python3`, so it uses only the standard library of Python 3.9.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
SETUP_DIRECTORY = ROOT / ".setup"
VENV = ROOT / ".venv"
VENV_CONFIG = VENV / "pyvenv.cfg"
VENV_PYTHON = VENV / "bin" / "python"
STATE_FILE = VENV / "robustkit-setup.json"
VENV_SUBDIRECTORIES = ("bin", "include", "lib", "share")


class SetupError(Exception):
    """The setup cannot continue. The message names the cause and the fix."""


def run_command(*command: str | Path, failure_message: str) -> None:
    # The child inherits the lock, so it stays held if only this process is killed.
    exit_code = subprocess.run(command, cwd=ROOT, close_fds=False).returncode
    if exit_code < 0:
        raise KeyboardInterrupt
    if exit_code:
        raise SetupError(failure_message)


def find_or_install_uv() -> str | Path:
    """Return the uv on PATH, or a private copy that pip installs on first use."""
    private_uv = SETUP_DIRECTORY / "uv"
    if system_uv := shutil.which("uv"):
        return system_uv
    if not private_uv.exists():
        print(f"Installing uv into {SETUP_DIRECTORY}")
        message = (
            "uv is not on PATH, and pip could not install it. Install uv (https://docs.astral.sh/uv/), "
            "or Python's venv module (python3-venv on Debian and Ubuntu), and check the network connection."
        )
        with tempfile.TemporaryDirectory(dir=SETUP_DIRECTORY) as directory:
            run_command(sys.executable, "-m", "venv", directory, failure_message=message)
            run_command(Path(directory, "bin", "python"), "-m", "pip", "install", "-q", "uv", failure_message=message)
            Path(directory, "bin", "uv").replace(private_uv)
    return private_uv


def has_required_python() -> bool:
    if not (VENV_CONFIG.is_file() and os.access(VENV_PYTHON, os.X_OK)):
        return False
    code = "import sys; print('%d.%d' % sys.version_info[:2])"
    process = subprocess.run([VENV_PYTHON, "-I", "-c", code], capture_output=True, text=True)
    return process.stdout.strip() == PYTHON_VERSION


def read_state() -> dict[str, Any]:
    """Return the record of the last installation, or an empty dict if that installation was interrupted."""
    try:
        return dict(json.loads(STATE_FILE.read_text()))
    except ValueError:
        return {}
    except OSError:  # The user created this environment, or it does not exist yet.
        return {"root": str(ROOT), "pyproject": None, "extras": []}


def recreate_venv(uv: str | Path) -> None:
    """Replace the interpreter and packages of `.venv`. Any other file in it is kept."""
    is_venv_or_empty = VENV_CONFIG.is_file() or not any(path.is_file() for path in [VENV, *VENV.rglob("*")])
    if VENV.is_symlink() or not is_venv_or_empty:
        raise SetupError(
            f"{VENV} is a symbolic link or not a virtual environment, so it is not replaced with one for "
            f"Python {PYTHON_VERSION}. Move it away."
        )
    message = (
        f"Python {PYTHON_VERSION} is required, and uv could neither find nor download it. "
        f"Install it, with python{PYTHON_VERSION} on PATH."
    )
    # Obtain the interpreter first, so that a failure leaves an existing environment intact.
    with tempfile.TemporaryDirectory(dir=SETUP_DIRECTORY) as directory:
        run_command(uv, "venv", "--quiet", "--python", PYTHON_VERSION, directory, failure_message=message)
        interpreter = Path(directory, "bin", "python").resolve()
    VENV.mkdir(exist_ok=True)
    VENV_CONFIG.touch()
    STATE_FILE.write_text("")
    for name in VENV_SUBDIRECTORIES:
        shutil.rmtree(VENV / name, ignore_errors=True)
    message = f"uv could not create {VENV}. Check the free disk space."
    run_command(uv, "venv", "--quiet", "--allow-existing", "--python", interpreter, VENV, failure_message=message)


def update_venv(extras: list[str]) -> None:
    """Install robustkit with `extras` and all previously installed extras, unless `.venv` is already up to date."""
    state, pyproject_digest = read_state(), hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    # A virtual environment contains absolute paths, so a moved or copied checkout needs a new one.
    is_usable = state.get("root") == str(ROOT) and has_required_python()
    is_current = is_usable and state["pyproject"] == pyproject_digest and (VENV / "bin" / "robustkit").exists()
    if is_current and set(extras) <= set(state["extras"]):
        return
    uv = find_or_install_uv()
    print(f"Installing robustkit into {VENV} with Python {PYTHON_VERSION}")
    if not is_usable:
        recreate_venv(uv)
    extras = sorted({*extras, *(state["extras"] if is_usable else ())})
    message = (
        "uv could not install the dependencies; its error is above. They need a network connection and 7 GB of disk. "
        "To use a package mirror, set UV_DEFAULT_INDEX."
    )
    STATE_FILE.write_text("")
    try:
        # pip lets the user install plugin packages.
        requirements = ("pip", "--editable", f".[{','.join(extras)}]")
        run_command(uv, "pip", "install", "--python", VENV_PYTHON, *requirements, failure_message=message)
    except SetupError:
        if is_usable:  # uv downloads every package before it changes any.
            STATE_FILE.write_text(json.dumps(state))
        raise
    STATE_FILE.write_text(json.dumps({"root": str(ROOT), "pyproject": pyproject_digest, "extras": extras}))


def main() -> None:
    try:
        SETUP_DIRECTORY.mkdir(exist_ok=True)
        with (SETUP_DIRECTORY / "lock").open("a") as lock:
            os.set_inheritable(lock.fileno(), True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            update_venv(sys.argv[1:])
    except (SetupError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
