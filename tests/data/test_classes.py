"""Mapping of classes to model outputs."""

from robustkit.builders.data import open_dataset
from robustkit.data.classes import get_imagenet_ids, infer_output_classes, map_classes_to_outputs
from tests.data.samples import IMAGES, LABELS
from tests.helpers import save_image_directory


def test_imagenet_subset_maps_to_imagenet_output_indices(tmp_path):
    class_names = [get_imagenet_ids()[index] for index in (5, 207, 999)]
    dataset = open_dataset(str(save_image_directory(tmp_path, IMAGES, LABELS, class_names)))
    assert map_classes_to_outputs(dataset, infer_output_classes(dataset, 1000)).tolist() == [5, 207, 999]
