"""The margin, the adversarial class and the hash of each image, the gallery, and the fingerprints."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from torch import nn

import robustkit
from robustkit.evaluation import chunk_evaluator, samples
from robustkit.models.weights import hash_weights
from robustkit.reports.weaknesses import build_weakest_image_table
from robustkit.runtime.files import read_state, write_state
from robustkit.testing import toy_images
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import convert_to_uint8, save_image_directory, save_npz
from tests.reports.helpers import create_brightness_model, create_uniform_images

SETTINGS = {"eps": 0.1, "attacks": "fgsm"}
# Of class 1: 5 are misclassified, 5 are within ε of the threshold 0.5, and 10 are robust.
LEVELS = (0.41 + 0.02 * torch.arange(20))[torch.randperm(20, generator=torch.Generator().manual_seed(0))]
DATA = create_uniform_images(LEVELS), torch.ones(20, dtype=torch.long)


@pytest.mark.parametrize("output_layer", [nn.Identity(), nn.Softmax(1)])
def test_rows_have_name_clean_margin_and_adversarial_class(output_layer):
    run_quiet_evaluation(nn.Sequential(create_brightness_model(), output_layer), *DATA, out="out", **SETTINGS)
    rows = list(map(json.loads, Path("out/images.jsonl").read_text().splitlines()))
    assert [row["name"] for row in rows] == [f"row {row}" for row in range(20)]
    assert [row["margin"] for row in rows] == pytest.approx((2 * LEVELS - 1).tolist(), abs=1e-3)
    assert [row["adversarial_class"] for row in rows] == [0 if 0.5 < level < 0.6 else None for level in LEVELS]


def test_weakest_images_are_selected_over_all_chunks(monkeypatch):
    monkeypatch.setattr(samples, "_CHUNK_PIXELS", 0)
    result = run_quiet_evaluation(create_brightness_model(), *DATA, batch_size=1, **SETTINGS)
    names = [f"row {row}" for row in LEVELS.argsort().tolist()]
    assert result.gallery.names == names[5:13]
    torch.testing.assert_close(result.gallery.images[:, 0, 0, 0], LEVELS.sort().values[5:13])
    rows = build_weakest_image_table({"": result}).rows
    assert [row["image"] for row in rows] == names[:4] + names[5:13]
    assert [row["outcome"].split()[0] for row in rows] == ["wrong"] * 4 + ["changed"] * 5 + ["withstood"] * 3


def test_fingerprints_depend_only_on_content():
    images, labels = toy_images(12, classes=2)

    def get_provenance(data, threshold=0.5, **settings):
        return run_quiet_evaluation(create_brightness_model(threshold), data, **SETTINGS | settings).provenance

    expected = get_provenance(save_npz(Path("data.npz"), images, labels))
    pixels = torch.from_numpy(convert_to_uint8(images)).permute(0, 3, 1, 2)
    directory = save_image_directory(Path("photos"), images.flip(0), labels.flip(0), "01")
    equal_provenances = [get_provenance(directory, size=8), get_provenance((pixels, labels), threshold=0.4)]
    assert {provenance["data_fingerprint"] for provenance in equal_provenances} == {expected["data_fingerprint"]}
    assert expected["model_fingerprint"] not in {provenance["model_fingerprint"] for provenance in equal_provenances}
    for data in ((pixels, 1 - labels), (pixels.flip(3), labels)):
        assert get_provenance(data)["data_fingerprint"] != expected["data_fingerprint"]
    assert datetime.fromisoformat(expected["date"]) <= datetime.now(UTC)
    assert torch.__version__.startswith(expected["versions"]["torch"])


def test_model_fingerprint_covers_sparse_buffers():
    model, fingerprints = create_brightness_model(), set()
    for scale in (1, 2):
        model.register_buffer("adjacency", (scale * torch.eye(2)).to_sparse())
        fingerprints.add(hash_weights(model))
    assert len(fingerprints) == 2


def test_resume_accepts_chunk_of_earlier_release(monkeypatch):
    monkeypatch.setattr(samples, "_CHUNK_PIXELS", 0)
    evaluate_chunk = chunk_evaluator.ChunkEvaluator.evaluate_chunk

    def interrupt_second_chunk(self, images, labels, start_index, advance):
        if start_index:
            raise KeyboardInterrupt
        return evaluate_chunk(self, images, labels, start_index, advance)

    settings = SETTINGS | {"batch_size": 2, "out": "out"}
    with monkeypatch.context() as patch:
        patch.setattr(chunk_evaluator.ChunkEvaluator, "evaluate_chunk", interrupt_second_chunk)
        with pytest.raises(KeyboardInterrupt):
            run_quiet_evaluation(create_brightness_model(), *DATA, **settings)
    chunk = read_state(path := Path("out/progress/000000000000.pt"))
    chunk["gallery"] = {key: chunk["gallery"][key] for key in ("images", "examples", "labels", "predictions")}
    for key in ("margin", "worst_prediction", "hash"):
        del chunk["columns"][key]
    write_state(path, chunk)
    assert run_quiet_evaluation(create_brightness_model(), *DATA, resume=True, **settings).robust_accuracy == 0.5
    assert "does not rank its images" in robustkit.report("out", "report.html").read_text()
