from pathlib import Path

import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from skimage.metrics import peak_signal_noise_ratio

import robustkit
from robustkit.testing import toy_images
from robustkit_papers.diversity import compute_diversity_metrics
from robustkit_papers.features import compute_class_geometry
from tests.helpers import QUICK_SETTINGS, save_image_directory


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return save_image_directory(tmp_path_factory.mktemp("images"), *toy_images(45))


@pytest.fixture(scope="module")
def randomized_run(tmp_path_factory, image_directory):
    """A run whose input transform is randomized."""
    settings = {"plugins": "dfm", "dfm": {"stages": "input"}, **QUICK_SETTINGS}
    return robustkit.train(data=image_directory, out=tmp_path_factory.mktemp("run"), **settings).run


@pytest.fixture
def image_paths(image_directory):
    return sorted(image_directory.glob("*/*.png"))[:2]


def test_feature_analysis_prints_table_and_saves_plot(run_cli, randomized_run):
    assert (
        "adversarial (pgd)" in run_cli("show", "--figure", "features", "--run", randomized_run, "--out", "tsne.png").out
    )
    assert Path("tsne.png").exists()


def test_feature_analysis_accepts_settings_and_options_from_set_flag(run_cli, run):
    flags = ["--set", "pgd.steps=1", "--set", "precision=fp32", "--eps", "0"]
    command_result = run_cli("show", "--figure", "features", "--run", run, *flags, "--out", "tsne.png")
    clean_row, adversarial_row = (line.split() for line in command_result.out.splitlines()[3:5])
    assert clean_row[-2:] == adversarial_row[-2:]


def test_diversity_metrics_follow_jitter_strength(image_paths):
    weak_result, strong_result = (
        robustkit.image_diversity(image_paths, jitter={"brightness": brightness, "hue": 0}).rows[0]
        for brightness in (0.2, 0.6)
    )
    for metric in ("PSNR", "SSIM", "MSE", "deviation", "KL", "mean absolute"):
        assert (weak_result[metric].value > strong_result[metric].value) == (metric in ("PSNR", "SSIM"))


def test_diversity_table_has_row_for_run(run_cli, image_paths, randomized_run):
    assert "the run" in run_cli("show", *image_paths, "--figure", "diversity", "--run", randomized_run).out


def test_class_geometry_matches_scipy():
    features, labels = torch.nn.functional.normalize(torch.randn(30, 5)), torch.arange(30) % 3 * 2
    centroids = torch.stack([features[labels == label].mean(0) for label in (0, 2, 4)])
    expected = cdist(features, centroids)[range(30), labels // 2].mean(), pdist(centroids).mean()
    assert compute_class_geometry(7 * features, labels) == pytest.approx(expected)


def test_psnr_matches_scikit_image():
    image, transformed_images = torch.rand(3, 16, 16), torch.rand(2, 3, 16, 16)
    psnr_values = [peak_signal_noise_ratio(image.numpy(), draw.numpy(), data_range=1) for draw in transformed_images]
    assert compute_diversity_metrics(image, transformed_images)["PSNR"] == pytest.approx(sum(psnr_values) / 2)
