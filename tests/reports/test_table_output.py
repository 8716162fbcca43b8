from pathlib import Path

import pytest

import robustkit
from robustkit.runtime.tables import Table
from tests.helpers import ROOT


@pytest.mark.parametrize("table", ["nosuch", "summary"])
def test_page_rejects_table(table):
    with pytest.raises(robustkit.UserError, match=f"--table '{table}' requires an --out that ends in"):
        robustkit.report(ROOT / "tests/stored/format-1", "report.html", table=table)
    assert not Path("report.html").exists()


@pytest.mark.parametrize("format_table", [Table.format_csv, Table.format_markdown, Table.format_latex])
def test_cell_reads_are_linear_in_row_count(format_table):
    class CountingRow(dict):
        read_count = 0

        def get(self, key):
            CountingRow.read_count += 1
            return super().get(key)

    def count_reads(row_count):
        CountingRow.read_count = 0
        format_table(Table("", "", [CountingRow(model=None, name="a")] * row_count))
        return CountingRow.read_count

    assert count_reads(200) <= 10 * count_reads(20)
