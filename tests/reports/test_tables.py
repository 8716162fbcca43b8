import csv
import io
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import robustkit
from robustkit.reports.budget import compute_pixel_change, describe_budget
from robustkit.reports.names import format_class_name, format_image_name
from robustkit.runtime.tables import Table


def test_markup_in_names_is_escaped_in_every_format(run_cli, report_inputs):
    def write_report(name, *flags):
        assert run_cli("report", *report_inputs[:2], "--out", name, *flags).code == 0
        return Path(name).read_text()

    rows = list(csv.DictReader(write_report("classes.csv", "--table", "classes").splitlines()))
    assert {row["class"] for row in rows} == {"<script>", "'=1+1", "a_b&c"}
    assert {row["model"] for row in rows} == {"<script>", "'=1+1"}
    assert all(float(row["robust low"]) <= float(row["robust"]) <= float(row["robust high"]) for row in rows)
    assert all(text in write_report("tables.tex") for text in (r"\textless{}script\textgreater{}", r"a\_b\&c"))
    assert all(text in write_report("tables.md") for text in (r"\<script\>", r"a\_b\&c"))
    assert "<script" not in write_report("page.html")


def test_sweep_csv_contains_cells_and_differences(report_inputs):
    rows = list(csv.DictReader(robustkit.report(report_inputs[2], "sweep.csv").read_text().splitlines()))
    assert [row["cell"] for row in rows] == ["none", "at"]
    assert float(rows[1]["difference"]) == pytest.approx(float(rows[1]["robust"]) - float(rows[0]["robust"]), abs=1e-4)


@given(st.text("ab |&\\\n_%{}[]$#~^", min_size=1))
def test_cell_text_cannot_add_rows_or_columns(text):
    table = Table("", "", [{"first": text, "second": "x"}])
    assert [
        line.replace("\\\\", "").replace("\\|", "").count("|") for line in table.format_markdown().strip().splitlines()
    ] == [3] * 3
    row = table.format_latex().split("\\midrule\n")[1].split("\n\\bottomrule")[0]
    assert (row.count("&") - row.count("\\&"), row.count("\\\\"), row.count("%") - row.count("\\%")) == (1, 1, 0)


def test_file_names_stay_text_in_every_format(evaluations):
    def write_table(suffix):
        return robustkit.report(evaluations / "before", f"weakest{suffix}", table="weakest").read_text()

    names = [row["image"] for row in csv.DictReader(write_table(".csv").splitlines())]
    assert len(names) == 12
    assert all(name.startswith("'=light") and ";'=1+" in name for name in names)
    assert all((evaluations / "photos" / name.replace("'", "")).is_file() for name in names)
    assert write_table(".tex").count(r"\%\_\#") == write_table(".md").count(r"\<img") == 12


@settings(max_examples=300)
@given(st.text('=+-@\uff1d ;,\t\n\r"a'), st.sampled_from(",;\t"))
def test_no_cell_is_formula_under_any_separator(text, separator):
    content = Table("", "", [{"first": "x", "second": text}]).format_csv()
    cells = [cell for row in csv.reader(io.StringIO(content), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@\uff1d"))]


def test_latex_prevents_ligatures():
    latex = Table("", "", [{"name": "a---b''c!`"}]).format_latex()
    assert r"a-{}-{}-b'{}'c!\textasciigrave{}" in latex


def test_names_show_english_for_wordnet_ids_and_no_absolute_path():
    assert list(map(format_class_name, ["n01440764", "n00000000", "cat"])) == ["n01440764 (tench)", "n00000000", "cat"]
    assert list(map(format_image_name, ["/home/bob/a/b.png", "cat (old)/a/b.png"])) == ["b.png", "cat (old)/a/b.png"]


@pytest.mark.parametrize(("norm", "order"), [("linf", torch.inf), ("l2", 2), ("l1", 1)])
def test_even_pixel_change_has_norm_eps(norm, order):
    perturbation = torch.full((3, 5, 7), compute_pixel_change(norm, 0.3, (3, 5, 7)) / 255)
    assert torch.linalg.vector_norm(perturbation, order).item() == pytest.approx(0.3, rel=1e-5)
    assert "7×5 pixel" in describe_budget(norm, 0.3, (3, 5, 7))
