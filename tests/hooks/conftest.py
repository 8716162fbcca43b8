import sys

import pytest

from robustkit.runtime.entry_points import PLUGIN_GROUP, clear_entry_point_cache


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Return a function that makes a one-module distribution discoverable, and returns its metadata directory."""
    site_directory, modules = tmp_path / "site", []

    def install_distribution(module, name, code, group=PLUGIN_GROUP, class_name="Example"):
        (metadata_directory := site_directory / f"{module}-1.2.dist-info").mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {module}\nVersion: 1.2")
        (metadata_directory / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:{class_name}")
        (site_directory / f"{module}.py").write_text(code)
        modules.append(module)
        monkeypatch.syspath_prepend(site_directory)
        clear_entry_point_cache()
        return metadata_directory

    yield install_distribution
    for module in modules:
        sys.modules.pop(module, None)
    clear_entry_point_cache()
