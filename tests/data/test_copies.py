"""Content identity, its cache, and the grouping of copies."""

import io
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from robustkit.builders.data import open_dataset
from robustkit.data import create_tensor_dataset, identity_cache
from robustkit.data.copies import group_copies
from robustkit.data.identity import concatenate_identities, identify_batch
from robustkit.data.identity_cache import identify_split
from robustkit.data.splits import split_dataset
from robustkit.testing import toy_images
from tests.helpers import convert_to_uint8, save_image_directory


def create_photos(image_count, side=32):
    """Return distinct smooth images."""
    coarse = torch.rand(image_count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, side, mode="bicubic").clamp(0, 1)


def add_noise(images):
    return (images + torch.randn_like(images) * 3 / 255).clamp(0, 1)


def encode_as_jpeg(images):
    decoded = []
    for image in convert_to_uint8(images):
        Image.fromarray(image).save(buffer := io.BytesIO(), "jpeg", quality=80)
        decoded.append(np.asarray(Image.open(buffer)))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2)


def resize(images):
    return F.interpolate(images, 50, mode="bicubic").clamp(0, 1)


@pytest.mark.parametrize("transform", [torch.clone, add_noise, encode_as_jpeg, resize])
def test_each_copy_is_grouped_with_its_original_only(transform):
    photos = create_photos(100)
    groups = group_copies(concatenate_identities([identify_batch(photos), identify_batch(transform(photos))]))
    assert len(set(groups)) == 100
    assert groups[:100].tolist() == groups[100:].tolist()


def create_sparse_images():
    images = torch.zeros(64, 1, 32, 32)
    for index in range(64):
        images[index, 0, index // 8 * 4, index % 8 * 4] = 1
    return images


def create_low_contrast_images():
    return 0.5 + torch.rand(64, 1, 32, 32) / 50


def create_coloured_images():
    return create_photos(1)[:, :1] * torch.eye(3).view(3, 3, 1, 1)


@pytest.mark.parametrize(
    "create_images", [create_sparse_images, create_low_contrast_images, create_coloured_images, lambda: toy_images()[0]]
)
def test_distinct_images_are_not_grouped(create_images):
    images = create_images()
    assert len(set(group_copies(identify_batch(images)))) == len(images)


@pytest.mark.parametrize("transform", [torch.clone, add_noise])
def test_copies_stay_in_one_split_of_full_size(transform):
    images, labels = transform(create_photos(50).repeat(4, 1, 1, 1)), torch.arange(200) % 2
    splits = split_dataset(create_tensor_dataset(images, labels), 0)
    photo_sets = [set(images.rows % 50) for images in (splits.train, splits.validation, splits.test)]
    assert sum(map(len, photo_sets)) == 50
    assert (len(splits.validation), splits.test.labels.tolist().count(0), len(splits.test)) == (16, 20, 40)


def test_classes_of_one_scene_are_split():
    splits = split_dataset(
        create_tensor_dataset(add_noise(create_photos(2).repeat(25, 1, 1, 1)), torch.arange(50) % 2), 0
    )
    assert np.bincount(splits.test.labels).tolist() == [5, 5]


def test_files_and_tensors_have_equal_hashes(tmp_path):
    images, labels = toy_images(12)
    from_files = identify_split(open_dataset(str(save_image_directory(tmp_path, images, labels))), "train")
    assert set(from_files.hashes) == set(identify_batch((images * 255).round() / 255).hashes)


def test_cache_decodes_only_files_whose_content_changed(tmp_path, monkeypatch):
    for name, values in (("a", (1, 2)), ("b", (3, 4))):
        (tmp_path / name).mkdir()
        for value in values:
            Image.new("L", (4, 4), value).save(tmp_path / name / f"{value}.bmp")
    hashes_before = identify_split(open_dataset(str(tmp_path)), "train").hashes
    stat = (path := tmp_path / "b" / "3.bmp").stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        Image.new("L", (4, 4), 9).save(path)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    identify_rows, decoded_rows = identity_cache.identify_rows, []
    monkeypatch.setattr(
        identity_cache, "identify_rows", lambda store, rows: decoded_rows.extend(rows) or identify_rows(store, rows)
    )
    for _ in range(2):
        hashes_after = identify_split(open_dataset(str(tmp_path)), "train").hashes
        assert (hashes_before != hashes_after).tolist() == [False, False, True, False]
    assert decoded_rows == [2]


@pytest.mark.slow
def test_few_mnist_digits_are_grouped(shared):
    identities = identify_split(open_dataset(str(shared / "mnist" / "test.npz")), "train")
    assert len(set(group_copies(identities))) > 0.99 * len(identities)


def test_noisy_frames_of_low_contrast_are_grouped():
    frames = add_noise((0.3 + 0.4 * create_photos(40, side=16)).repeat_interleave(10, 0))
    groups = group_copies(identify_batch(frames)).reshape(40, 10)
    assert len(np.unique(groups)) == 40
    assert (groups == groups[:, :1]).all()
