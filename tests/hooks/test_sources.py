"""Source selection, and third-party sources in every command."""

import json
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import robustkit
from robustkit import DataSource, ModelSource, Plugin, UserError, hookimpl
from robustkit.builders.data import open_dataset
from robustkit.builders.model_definitions import resolve_model
from robustkit.hooks.sources import SourceRegistry, load_source
from robustkit.runtime.entry_points import DATA_SOURCE_GROUP, MODEL_SOURCE_GROUP
from robustkit.testing import check_plugin, register_source, toy_images
from tests.helpers import QUICK_SETTINGS, assert_same_weights
from tests.hooks.helpers import copy_template, read_template

STUB_SOURCE = """
from robustkit import DataSource, hookimpl

class Example(DataSource):
    is_fallback = {is_fallback}

    def recognizes(self, value):
        return {condition}

    def list_names(self):
        return {names}

    @hookimpl
    def data_source(self):
        return {result}
"""
SCHEME_SUBCLASS = """
from dataclasses import replace

class SchemeSource(Example):
    def recognizes(self, value):
        return value == "store:sample"

    @hookimpl
    def {hook}(self):
        return replace(super().{hook}({path!r}), name="store:sample")
"""


@pytest.fixture
def install_stub(install_package):
    def install_source(name, condition, is_fallback=False, names="()", result="None"):
        code = STUB_SOURCE.format(condition=condition, is_fallback=is_fallback, names=names, result=result)
        install_package(f"{name}_package", name, code, DATA_SOURCE_GROUP)

    return install_source


@pytest.mark.parametrize("is_fallback", [False, True])
def test_conflict_error_names_both_sources(run_cli, install_stub, is_fallback):
    for name in ("first", "second"):
        install_stub(name, "value == 'shared'", is_fallback)
    command_result = run_cli("train", "--data", "shared")
    assert command_result.code == 2
    assert "'first' of first_package 1.2 and 'second' of second_package 1.2" in command_result.err
    assert open_dataset("digits").name == "digits"


def test_regular_source_precedes_fallback(install_stub):
    install_stub("a_fallback", "value.startswith('stub:')", is_fallback=True)
    install_stub("regular", "value in ('stub:regular', 'special')")
    for directory in ("special", "other"):
        Path(directory).mkdir()
    values = ["stub:regular", "stub:other", "special", "other", "absent"]
    expected_sources = ["regular", "a_fallback", "regular", "directory", None]
    assert list(map(SourceRegistry(DataSource).find_source, values)) == expected_sources


@pytest.mark.parametrize(
    ("code", "expected_error"),
    [
        ("import no_such_module", "fails to import"),
        ("class Example: ...", "is not a subclass of robustkit.DataSource"),
        ("import robustkit\nclass Example(robustkit.DataSource): ...", "must implement both"),
        (read_template("data_source") + "\n    def __init__(self): 1 / 0", "cannot be instantiated"),
    ],
    ids=["import", "base class", "interface", "constructor"],
)
def test_source_that_fails_to_load_is_skipped(run_cli, install_package, npz, code, expected_error):
    install_package("defective", "defective", code, DATA_SOURCE_GROUP)
    with pytest.warns(UserWarning, match=f"'defective' of defective 1.2 {expected_error}"):
        assert len(open_dataset(str(npz)).splits["train"]) == 90
    errors = {entry["name"]: entry["error"] for entry in run_cli("plugins", "list", "--json").json if entry["error"]}
    assert errors.keys() == {"defective"}
    assert expected_error in errors["defective"]
    assert expected_error in run_cli("plugins", "check", "defective").err


def test_exception_in_recognizes_skips_source(install_stub, npz):
    install_stub("defective", "1 / 0")
    with pytest.warns(UserWarning, match="'defective'.*ZeroDivisionError"):
        assert len(open_dataset(str(npz)).splits["train"]) == 90


def test_exception_in_list_names_skips_source(install_stub):
    install_stub("defective", "False", names="1 / 0")
    install_stub("working", "False", names="['fixed-name']")
    with pytest.warns(UserWarning, match="'defective'.*ZeroDivisionError"):
        assert "fixed-name" in SourceRegistry(DataSource).list_names()


def test_exception_in_hook_names_package(install_stub):
    install_stub("defective", "value == 'stub'", result="1 / 0")
    with pytest.raises(ZeroDivisionError, match=r"'defective', from defective_package 1\.2"):
        open_dataset("stub")


def test_registered_source_is_removed_on_exit():
    class MemorySource(ModelSource):
        def recognizes(self, value):
            return value == "memory"

        @hookimpl
        def model_source(self): ...

    with register_source(MemorySource()) as name:
        assert SourceRegistry(ModelSource).find_source("memory") == name == "memory_source"
        assert name not in SourceRegistry(DataSource).sources
    assert name not in SourceRegistry(ModelSource).sources


def test_list_marks_sources(run_cli):
    categories = {entry["name"]: entry["kind"] for entry in run_cli("plugins", "list", "--json").json}
    assert (categories["npz"], categories["timm"]) == ("data source", "model source")
    source_table = run_cli("plugins", "list").out.partition("Sources are selected")[2]
    assert all(text in source_table for text in ("npz", "data source", ".npz file", "model source"))


@pytest.mark.parametrize(("hook", "flag"), [("data_source", "--data"), ("model_source", "--model")])
def test_plugins_flag_rejects_source_file(run_cli, hook, flag):
    command_result = run_cli("train", "--plugins", copy_template(hook))
    assert command_result.code == 2
    assert all(text in command_result.err for text in (f"is a {hook.replace('_', ' ')}", f"robustkit.{hook}s", flag))


@pytest.mark.parametrize(("name", "flag"), [("npz", "--data"), ("timm", "--model")])
def test_plugins_flag_rejects_installed_source(run_cli, name, flag):
    command_result = run_cli("train", "--plugins", name)
    assert command_result.code == 2
    assert f"'{name}' is a source, which is selected by the value of {flag}" in command_result.err


def test_hook_setting_selects_among_sources_with_same_name(install_package):
    install_package("data_package", "shared", read_template("data_source"), DATA_SOURCE_GROUP)
    install_package("model_package", "shared", read_template("model_source"), MODEL_SOURCE_GROUP)
    with pytest.raises(UserError, match="hook=data_source or model_source"):
        check_plugin("shared")
    assert "labels" in [check["name"] for check in check_plugin("shared", hook="data_source")]


@pytest.fixture(params=["suffix", "scheme"])
def source_values(request, install_package, tmp_path):
    """Install the two template sources, and return their values. The model's classes are the data's, reversed."""
    values = {}
    for key, base_class in (("data", DataSource), ("model", ModelSource)):
        code, class_name = read_template(base_class.hook), "Example"
        values[key] = f"{key}/sample.example"
        if request.param == "scheme":
            code += SCHEME_SUBCLASS.format(hook=base_class.hook, path=str(tmp_path / values[key]))
            class_name, values[key] = "SchemeSource", "store:sample"
        install_package(f"custom_{key}", "custom", code, base_class.group, class_name)
    for directory in ("data", "model", "elsewhere"):
        Path(directory).mkdir()
    load_source("custom", DataSource).create_example(Path("data"))
    write_color_classifier(scale=1)
    return values


def write_color_classifier(scale):
    weight = [[scale, 0, -scale], [-scale, 0, scale]]
    weight = (torch.tensor(weight).repeat_interleave(16, 1) / 16).tolist()
    fields = {"classes": ["red", "blue"], "image_shape": [3, 4, 4], "weight": weight, "bias": [0.0, 0.0]}
    Path("model/sample.example").write_text(json.dumps(fields))


def test_eval_maps_data_classes_to_model_source_outputs(run_cli, source_values):
    flags = ["--data", source_values["data"], "--model", source_values["model"], "--attacks", "fgsm"]
    result = run_cli("eval", *flags, "--json").json
    assert (result["samples"], result["clean_accuracy"]) == (40, 1)


def test_run_loads_and_evaluates_in_another_directory(source_values):
    training_result, images = robustkit.train(**source_values, **QUICK_SETTINGS), toy_images(4, (3, 4, 4))[0]
    run_directory = training_result.run.absolute()
    with chdir("elsewhere"):
        model = robustkit.load(run_directory)
        result = robustkit.evaluate(run_directory, attacks="fgsm", quiet=True)
    assert (model.spec.classes, model.spec.image_shape) == (("red", "blue"), (3, 4, 4))
    torch.testing.assert_close(model(images), training_result.model(images))
    assert (result.samples, result.clean_accuracy) == (8, 1)


class Interruption(Plugin):
    def __init__(self, is_enabled=False):
        super().__init__()
        self.is_enabled = is_enabled

    @hookimpl
    def on_event(self, event):
        if self.is_enabled and event["event"] == "epoch":
            raise InterruptedError


def test_resumed_run_matches_uninterrupted_run(source_values, tmp_path):
    settings = QUICK_SETTINGS | {"epochs": 3, "checkpoint_seconds": 0}
    expected = robustkit.train(**source_values, plugins=[Interruption()], **settings)
    with pytest.raises(InterruptedError):
        robustkit.train(**source_values, plugins=[Interruption(True)], out="run", **settings)
    with chdir("elsewhere"):
        resumed_result = robustkit.train(plugins=[Interruption()], out=tmp_path / "run", resume=True, quiet=True)
    assert_same_weights(resumed_result, expected)


def test_ablate_retrains_only_if_fingerprint_changes(run_cli, source_values):
    def count_training_runs():
        flags = ["--data", source_values["data"], "--model", source_values["model"], "--epochs", 1, "--out", "sweep"]
        rows = run_cli("ablate", *flags, "--vary", "lr=0.01,0.02", "--json").json["rows"]
        assert [row["status"] for row in rows] == ["done", "done"]
        return len(list(Path("sweep").rglob("run.json")))

    fingerprint = resolve_model(source_values["model"]).fingerprint
    assert [count_training_runs(), count_training_runs()] == [2, 2]
    write_color_classifier(scale=2)
    assert resolve_model(source_values["model"]).fingerprint != fingerprint
    assert count_training_runs() == 4
