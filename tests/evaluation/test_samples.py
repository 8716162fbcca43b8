import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from robustkit import UserError
from robustkit.evaluation import samples
from tests.evaluation.helpers import run_quiet_evaluation
from tests.helpers import EPS, FunctionModule


def test_tensors_datasets_and_loaders_give_equal_results(toy_problem):
    model, images, labels = toy_problem
    dataset = TensorDataset(images, labels)
    inputs = [
        (images, labels),
        (images.numpy(), labels.numpy()),
        dataset,
        DataLoader(dataset, 13),
        iter(DataLoader(dataset, 39)),
    ]
    reference, *results = (run_quiet_evaluation(model, data, eps=EPS, limit=37) for data in inputs)
    assert reference.samples == 37
    assert all(result.per_image == reference.per_image for result in results)


def test_images_are_read_one_chunk_at_a_time(toy_problem, monkeypatch):
    model, images, labels = toy_problem
    monkeypatch.setattr(samples, "_CHUNK_PIXELS", 1)
    read_labels, read_counts_at_forward = [], set()

    def iterate_batches():
        for image, label in zip(images, labels, strict=True):
            read_labels.append(label)
            yield image[None], label[None]

    recording_model = nn.Sequential(
        FunctionModule(lambda inputs: read_counts_at_forward.add(len(read_labels)) or inputs), model
    )
    result = run_quiet_evaluation(
        recording_model, iterate_batches(), eps=EPS, batch_size=3, save_adversarial="examples.safetensors"
    )
    assert read_counts_at_forward == {1, 12, 24, 36, 40}
    saved_tensors = load_file("examples.safetensors")
    assert torch.equal(saved_tensors["labels"], labels)
    assert (saved_tensors["images"] - images).abs().max() <= EPS + 1e-6
    assert (model(saved_tensors["images"]).argmax(1) == labels).tolist() == result.per_image["robust"]


@pytest.mark.parametrize(
    ("corrupt_data", "message"),
    [
        (lambda x, y: ((x - 0.5) / 0.25, y), r"must lie in \[0, 1\]"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), r"\(N, C, H, W\)"),
        (lambda x, y: (x, y[:-1]), "40 images need 40 labels"),
        (lambda x, y: (x, y + 1), "label 5, but the model has 5 outputs"),
        (lambda x, y: (x[:0], y[:0]), "N ≥ 1"),
        (lambda x, y: DataLoader(TensorDataset(x, y), 7, drop_last=True), "drop_last"),
        (lambda x, y: DataLoader(x, 7), "pairs of"),
    ],
)
def test_invalid_data_raises_user_error(toy_problem, corrupt_data, message):
    with pytest.raises(UserError, match=message):
        run_quiet_evaluation(toy_problem[0], corrupt_data(*toy_problem[1:]), eps=EPS)


def test_pixel_range_check_tolerates_rounding_error(toy_problem):
    model, images, labels = toy_problem
    assert run_quiet_evaluation(model, (images - images.min() - 3e-8), labels, eps=EPS).samples == 40
