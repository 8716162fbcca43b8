"""Resuming an interrupted evaluation."""

import pytest
import torch
from safetensors.torch import load_file

import robustkit
from robustkit import UserError
from robustkit.evaluation import chunk_evaluator, samples
from robustkit.testing import toy_images


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_resumed_evaluation_matches_uninterrupted_evaluation(run, monkeypatch, is_in_memory):
    monkeypatch.setattr(samples, "_CHUNK_PIXELS", 0)
    evaluate_chunk, start_indices = chunk_evaluator.ChunkEvaluator.evaluate_chunk, []

    def interrupt_second_chunk(self, images, labels, start_index, advance):
        start_indices.append(start_index)
        if start_indices == [0, 8]:
            raise KeyboardInterrupt
        return evaluate_chunk(self, images, labels, start_index, advance)

    def evaluate_run(out, **overrides):
        data = toy_images(18, seed=2) if is_in_memory else None
        settings = {"batch_size": 2, "eps": 0.07, "quiet": True, "save_adversarial": f"{out}.safetensors"} | overrides
        return robustkit.evaluate(run, data, out=out, **settings)

    monkeypatch.setattr(chunk_evaluator.ChunkEvaluator, "evaluate_chunk", interrupt_second_chunk)
    with pytest.raises(KeyboardInterrupt):
        evaluate_run("interrupted")
    with pytest.raises(UserError, match="eps was"):
        evaluate_run("interrupted", resume=True, eps=0.2)
    resumed_result = evaluate_run("interrupted", resume=True)
    assert start_indices == [0, 8, 8, 16]
    assert (
        resumed_result.per_image
        == evaluate_run("interrupted", resume=True).per_image
        == evaluate_run("uninterrupted").per_image
    )
    torch.testing.assert_close(load_file("interrupted.safetensors"), load_file("uninterrupted.safetensors"))


def test_resume_rejects_changed_weights(toy_problem):
    model, *data = toy_problem
    robustkit.evaluate(model, data, out="out", attacks="fgsm", quiet=True)
    with pytest.raises(UserError, match="have changed"):
        robustkit.evaluate(
            torch.nn.Sequential(model, torch.nn.Linear(5, 5)), data, out="out", attacks="fgsm", resume=True
        )
