import pytest
import torch
from PIL import Image

import robustkit
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, save_image_directory
from tests.reports.helpers import CLASS_NAMES, MARKUP_NAMES, create_brightness_model


@pytest.fixture(scope="session")
def report_inputs(tmp_path_factory):
    """Paths of a run, an evaluation and a sweep, whose directory and class names contain markup characters."""
    root = tmp_path_factory.mktemp("report_inputs")
    settings = QUICK_SETTINGS | {
        "data": save_image_directory(root / "data", *toy_images(45), MARKUP_NAMES),
        "test_images": 9,
        "epochs": 2,
    }
    run = robustkit.train(
        plugins="sdf,gad,dfm", dfm={"stages": "input"}, test_attacks="pgd", out=root / MARKUP_NAMES[0], **settings
    ).run
    robustkit.evaluate(run, eps="4/255,0.1", attacks="pgd", out=root / MARKUP_NAMES[1], quiet=True)
    return (
        run,
        root / MARKUP_NAMES[1],
        robustkit.ablate(plugins="at", subsets=True, out=root / MARKUP_NAMES[2], **settings).path.parent,
    )


@pytest.fixture(scope="session")
def evaluations(tmp_path_factory):
    """A directory with `photos`, and the evaluations `before` and `after`, which fail and pass the same gates.

    The file names contain markup. The threshold of the model `before` is off centre.
    """
    root = tmp_path_factory.mktemp("evaluations")
    generator = torch.Generator().manual_seed(0)
    for label, (class_name, start) in enumerate(zip(CLASS_NAMES, (60, 156), strict=True)):
        (directory := root / "photos" / class_name).mkdir(parents=True)
        for index in range(40):
            pixels = start + index + torch.randint(-20, 21, (8, 8), generator=generator)
            name = f"<img src=x onerror=alert({label})>;=1+{index} %_#{'W' * 80}.png"
            Image.fromarray(pixels.byte().numpy()).save(directory / name)
    for name, threshold in {"before": 0.65, "after": 0.5}.items():
        robustkit.evaluate(
            create_brightness_model(threshold),
            root / "photos",
            eps=0.1,
            verdict={"queries": 5},
            fail_under="robust=0.8,clean=0.7,worst_class=0.6",
            out=root / name,
            quiet=True,
        )
    return root
