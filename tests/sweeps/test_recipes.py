import pytest

import robustkit
from robustkit.config.recipes import list_recipe_files, read_settings
from tests.sweeps.helpers import SMALL_SETTINGS

SWEEP_RECIPES = [name for name, path in list_recipe_files().items() if "sweep" in read_settings(path)]


def run_reduced_recipe(recipe, npz, get_required_options, **overrides):
    settings = SMALL_SETTINGS | {
        "data": npz,
        "model": "small_cnn",
        "size": 16,
        "limit": 8,
        "eval.limit": 2,
        "eval.draws": 1,
    }
    for name, options in get_required_options("diffpure", "gdmp").items() if recipe == "shapepuri-table1" else ():
        settings |= {f"eval.{name}.{key}": value for key, value in options.items()}
    sweep = robustkit.ablate(recipe=recipe, **settings | {"attack": "pgd", "eval.attacks": "fgsm"} | overrides)
    assert {row.status for row in sweep.rows} <= {"done", "quoted"}, [row.errors for row in sweep.rows]
    return sweep


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks=[] if name.endswith("-table2") else [pytest.mark.slow]) for name in SWEEP_RECIPES],
)
def test_recipe_runs_at_reduced_size(recipe, npz, get_required_options):
    cheapest_attack = "PGD-20" if recipe.startswith("dfm") else "targeted PGD-40"
    assert all(
        row.protocol or row.status == "quoted"
        for row in run_reduced_recipe(recipe, npz, get_required_options, protocol_attacks=cheapest_attack).rows
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SWEEP_RECIPES)
def test_published_accuracies_have_measured_counterparts(recipe, npz, get_required_options):
    for row in run_reduced_recipe(recipe, npz, get_required_options, eps=0.6, **{"eval.eps": 0.6}).rows:
        assert row.published.keys() <= {"clean", *row.protocol} or row.status == "quoted"


def test_quoted_row_is_labelled(run_cli, npz):
    flags = [
        "--recipe",
        "shapepuri-table1",
        "--rows",
        "OSCP,ShapePuri",
        "--model",
        "small_cnn",
        "--data",
        npz,
        "--dry-run",
    ]
    lines = run_cli("ablate", *flags, "--size", 16).out.splitlines()
    assert [line for line in lines if "OSCP" in line and "74.19" in line and "quoted as published" in line]
    assert [line for line in lines if "ShapePuri" in line and "81.64" in line and "quoted" not in line]
