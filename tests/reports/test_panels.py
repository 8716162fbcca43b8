import pytest
import torch
from PIL import Image

import robustkit
from robustkit.reports.figures.context import FigureContext
from robustkit.reports.figures.panels import compute_plugin_panels
from tests.helpers import ROOT, FunctionModule


class InvertView(robustkit.Plugin):
    @robustkit.hookimpl
    def input_transform(self):
        return [robustkit.View("inverted", lambda step: 1 - step.clean)]


class InvertModule(robustkit.Plugin):
    @robustkit.hookimpl
    def input_transform(self):
        return FunctionModule(lambda images: 1 - images)


class AttackView(robustkit.Plugin):
    @robustkit.hookimpl
    def input_transform(self):
        return [robustkit.View("attacked", lambda step: step.adversarial)]


@pytest.fixture
def image_path(tmp_path):
    Image.new("RGB", (16, 16), (255, 0, 0)).save(path := tmp_path / "red.png")
    return path


@pytest.mark.parametrize("figure_name", ["compare", "steps"])
@pytest.mark.parametrize("plugin", [InvertView(), InvertModule()])
def test_figure_shows_input_transform_without_illustrate(image_path, plugin, figure_name):
    figure = robustkit.show(image_path, figure=figure_name, plugins=[plugin, "trades"])
    assert [figure.getpixel((column, 120)) for column in range(115, figure.width, 230)] == [(255, 0, 0), (0, 255, 255)]


def test_compare_combines_illustrated_plugins_and_views(image_path):
    assert robustkit.show(image_path, figure="compare", plugins=[InvertView(), "edge", "mixup"]).width // 224 == 4


def test_view_that_attacks_requires_run(image_path):
    with pytest.raises(robustkit.UserError, match="requires --run"):
        robustkit.show(image_path, plugins=AttackView())
    (run,) = ROOT.glob("tests/stored/format-1/trainings/*")
    context = FigureContext.open(run, {"plugins": [AttackView()]})
    image, (name,) = context.read_image(image_path), context.plugins
    with torch.no_grad():
        panels = compute_plugin_panels(context, name, image, brief=True, attack="fgsm")
    assert (panels[name] - image).abs().max().item() == pytest.approx(context.config.eps)
