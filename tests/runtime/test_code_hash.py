"""`hash_code`, and the import of code whose modules were edited."""

import shutil
from pathlib import Path

import pytest

from robustkit.runtime.user_code import hash_code, import_factory


def write_files(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


@pytest.mark.parametrize(
    ("source", "dependency"),
    [
        ("import blocks", "project/blocks.py"),
        ("def create():\n    from blocks import layer", "project/blocks.py"),
        ("from package import first", "project/package/second.py"),
        ("import namespace.inner.layers", "project/namespace/inner/layers.py"),
        ("import importlib\nimportlib.import_module('blocks')", "project/blocks.py"),
        ("import sys\nsys.path.insert(0, 'source')\nimport blocks", "project/source/blocks.py"),
        ("import runpy\nrunpy.run_path('other.py')", "project/other.py"),
    ],
)
def test_hash_covers_imported_files_by_content_without_running_them(source, dependency):
    write_files({"project/package/__init__.py": "", "project/package/first.py": "from . import second"})
    write_files({"project/net.py": f"raise SystemExit\nimport torch\n{source}", dependency: "width = 1"})
    digest = hash_code("project/net.py:create")
    shutil.copytree("project", "copy")
    write_files({"project/unrelated.py": "width = 2"})
    assert hash_code("project/net.py:create") == hash_code("copy/net.py:create") == digest
    assert hash_code("project/net.py:create_other") != digest
    write_files({dependency: "width = 2"})
    assert hash_code("project/net.py:create") != digest


def test_hash_covers_module_spec():
    write_files({"zoo/__init__.py": "", "zoo/net.py": "from .blocks import width", "zoo/blocks.py": "width = 1"})
    digest = hash_code("zoo.net:create")
    write_files({"zoo/blocks.py": "width = 2"})
    assert hash_code("zoo.net:create") != digest


def test_import_uses_current_sibling_modules():
    source = "import sibling_widths\ndef get_width():\n    return sibling_widths.width"
    for directory, width in (("first", 1), ("second", 2), ("first", 30)):
        write_files({f"{directory}/net.py": source, f"{directory}/sibling_widths.py": f"width = {width}"})
        assert import_factory(f"{directory}/net.py:get_width")() == width
