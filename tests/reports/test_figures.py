import pytest
from PIL import Image


@pytest.mark.parametrize(
    ("flags", "row_count", "column_count"),
    [
        ("--figure compare --plugins edge,contour,skeleton,sdf", 1, 5),
        ("--figure compare --plugins jitter,dfm --run {run}", 1, 5),
        ("--figure attack --plugins gad --run {run}", 1, 5),
        ("--plugins dfm --run {run} --run {run}", 2, 4),
    ],
)
def test_figure_has_expected_grid_shape(run_cli, report_inputs, flags, row_count, column_count):
    image = next(report_inputs[0].parent.glob("data/*/*.png"))
    assert run_cli("show", image, *flags.format(run=report_inputs[0]).split(), "--out", "figure.png").code == 0
    with Image.open("figure.png") as figure:
        assert (figure.height // 224, figure.width // 224) == (row_count, column_count)
