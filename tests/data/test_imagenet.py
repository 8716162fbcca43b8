"""Matching of ImageNet classes to the outputs of ImageNet heads."""

import pytest
from timm.data.imagenet_info import ImageNetInfo

from robustkit import UserError
from robustkit.data import DatasetSplits
from robustkit.data.classes import get_imagenet_ids, infer_output_classes, is_imagenet, map_classes_to_outputs

DESCRIPTIONS = tuple(ImageNetInfo().label_descriptions())


def map_classes(classes, output_count=1000):
    dataset = DatasetSplits("photos", tuple(classes), {})
    return map_classes_to_outputs(dataset, infer_output_classes(dataset, output_count)).tolist()


def test_english_names_match_their_outputs():
    classes = ("tench, Tinca tinca", "English_springer", "chainsaw", "n03888257-parachute", "Golf Ball")
    assert is_imagenet(classes)
    assert map_classes(classes) == [0, 217, 491, 701, 574]
    assert not is_imagenet(("cat", "dog"))


def test_full_english_list_resolves_repeated_names_by_index():
    assert is_imagenet(DESCRIPTIONS)
    assert map_classes(DESCRIPTIONS) == list(range(1000))


def test_wordnet_ids_match_outputs_named_in_english():
    dataset = DatasetSplits("photos", (get_imagenet_ids()[517], get_imagenet_ids()[134]), {})
    assert map_classes_to_outputs(dataset, DESCRIPTIONS).tolist() == [517, 134]


@pytest.mark.parametrize("output_count", [11821, 21841, 21843])
def test_wordnet_ids_match_larger_heads(output_count):
    classes = ["n02099601", "n01443537"]
    assert [get_imagenet_ids(output_count)[index] for index in map_classes(classes, output_count)] == classes


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("crane", "'crane' .* ambiguous"), ("n02666347", "no output for the class 'n02666347'"), ("tensh", "'tensh'")],
)
def test_unmatched_class_is_rejected(name, expected_message):
    with pytest.raises(UserError, match=expected_message):
        map_classes(["n01443537", "goldfinch", name])
