"""Test ShapePuri's five loss streams, from `sdf` and `gad` together."""

import pytest
import torch

import robustkit
from robustkit_shape.sdf import Sdf
from tests.helpers import QUICK_SETTINGS
from tests.plugins.comparisons import DATA, UpdateComparison, X, Y
from tests.references import compute_cross_entropy


def test_sdf_and_gad_loss_matches_algorithm_1():
    comparison = UpdateComparison("sdf,gad")
    reference_model = comparison.reference_model
    clean, adversarial, clean_gad, adversarial_gad = comparison.get_views(
        "clean", "adversarial", "clean_gad", "adversarial_gad"
    )
    assert (adversarial - clean).abs().max() == pytest.approx(0.05, abs=1e-6)
    for debiased_images, source in ((clean_gad, clean), (adversarial_gad, adversarial)):
        torch.testing.assert_close(
            *(images.flatten(1).norm(dim=1) for images in (debiased_images, source)), rtol=1e-5, atol=0
        )
    base_loss = compute_cross_entropy(reference_model(clean), Y) + compute_cross_entropy(
        reference_model(adversarial), Y
    )
    shape_loss = compute_cross_entropy(reference_model(adversarial * (1 + 0.5 * Sdf().maps(clean))), Y)
    appearance_loss = compute_cross_entropy(reference_model(clean_gad), Y) + compute_cross_entropy(
        reference_model(adversarial_gad), Y
    )
    comparison.assert_loss_and_gradients(base_loss + shape_loss + appearance_loss)


def test_only_clean_and_adversarial_views_update_batchnorm_statistics():
    five_streams, two_streams = UpdateComparison("sdf,gad"), UpdateComparison("")
    five_streams.update.backward()
    two_streams.update.backward()
    torch.testing.assert_close(
        list(five_streams.phase.model.buffers()), list(two_streams.phase.model.buffers()), atol=0, rtol=0
    )
    assert five_streams.phase.model.backbone.layer1[1].num_batches_tracked == 2


def test_five_streams_have_peak_activation_memory_of_one_stream():
    def measure_peak_saved_bytes(plugins):
        byte_counts = {"current": 0, "peak": 0}

        class SavedTensor:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                byte_counts["current"] += tensor.nbytes
                byte_counts["peak"] = max(byte_counts.values())

            def __del__(self):
                byte_counts["current"] -= self.tensor.nbytes

        update = UpdateComparison(plugins).update
        with torch.autograd.graph.saved_tensors_hooks(SavedTensor, lambda saved_tensor: saved_tensor.tensor):
            update.backward()
        return byte_counts["peak"]

    assert 0 < measure_peak_saved_bytes("sdf,gad") <= 1.05 * measure_peak_saved_bytes("at")


def test_shapepuri_adds_no_inference_modules():
    shapepuri, baseline = (
        robustkit.load(robustkit.train(data=DATA, plugins=plugins, **QUICK_SETTINGS))
        for plugins in ("sdf,gad", "natural")
    )
    assert [type(module) for module in shapepuri.modules()] == [type(module) for module in baseline.modules()]
    baseline.load_state_dict(shapepuri.state_dict())
    assert torch.equal(shapepuri(X), baseline(X))
