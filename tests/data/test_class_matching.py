"""Matching of class names to outputs, with and without the setting `classes`."""

import json
from pathlib import Path

import pytest
from timm.data.imagenet_info import ImageNetInfo

from robustkit import UserError
from robustkit.config.schema import EvalConfig
from robustkit.data import DatasetSplits
from robustkit.data.imagenet import get_imagenet_ids
from robustkit.data.output_classes import resolve_output_classes

IMAGENET_IDS = get_imagenet_ids()
ENGLISH_NAMES = tuple(ImageNetInfo().label_descriptions())
PETS = {"dog": "151-268", "cat": ["tabby", "n02123159", 283]}


def parse_classes(value):
    return EvalConfig.parse({"classes": value}).classes


def match_classes(data_classes, output_names, setting=None):
    """Return the outputs that count as each of `data_classes`."""
    classes = resolve_output_classes(parse_classes(setting), output_names)
    indices = classes.map_dataset_classes(DatasetSplits("photos", tuple(data_classes), {}, has_class_indices=False))
    return [(classes.class_indices == index).nonzero()[0].tolist() for index in indices]


@pytest.mark.parametrize(
    ("data_classes", "output_names", "expected"),
    [
        (["Sea_Lion", "cat"], ["CAT", "sea lion"], [[1], [0]]),
        (["A", "a"], ["a", "A"], [[1], [0]]),
        (["golf ball", "tench"], ["n01440764", "n03445777"], [[1], [0]]),
        (["n01440764"], ["golf ball", "Tinca tinca"], [[1]]),
        (["tabby cat", "n01440764", "goldfish, Carassius auratus"], ENGLISH_NAMES, [[281], [0], [1]]),
    ],
)
def test_classes_match_by_name_or_wordnet_id(data_classes, output_names, expected):
    assert match_classes(data_classes, output_names) == expected


@pytest.mark.parametrize("output_names", [IMAGENET_IDS, ENGLISH_NAMES], ids=["ids", "english"])
def test_mapping_selects_outputs_by_range_name_and_id(output_names):
    dogs = list(range(151, 269))
    assert match_classes(["Cat", "dog", "pug", "tench"], output_names, PETS) == [[281, 282, 283], dogs, dogs, [0]]


def test_repeated_names_merge_unless_they_are_imagenet_homonyms():
    assert match_classes(["a", "b"], "012", "a,b,a") == [[0, 2], [1]]
    names = ["dog" if 151 <= index <= 268 else name for index, name in enumerate(ENGLISH_NAMES)]
    assert list(map(len, match_classes(["dog"], IMAGENET_IDS, names))) == [118]
    with pytest.raises(UserError, match="ambiguous"):
        match_classes(["crane"], IMAGENET_IDS, names)
    assert match_classes(["crane"], IMAGENET_IDS, {"crane": 134}) == [[134]]


def test_integer_labels_are_output_indices():
    assert match_classes("023", "0123", {"even": "0,2", "odd": "1,3"}) == [[0, 2], [0, 2], [1, 3]]
    assert match_classes("01", "0123", {"1": "0-1", "0": "2-3"}) == [[2, 3], [0, 1]]
    classes = resolve_output_classes(parse_classes("vehicle,animal,vehicle"), "012")
    assert classes.map_dataset_classes(DatasetSplits("parquet", ("car", "bird", "ship"), {})).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("data_classes", "output_names", "setting", "expected_message"),
    [
        (["crane"], IMAGENET_IDS, None, "(?s)ambiguous.*--classes.*output 134: .*bird.*output 517"),
        (["crane"], ENGLISH_NAMES, None, "(?s)ambiguous.*output 134.*output 517"),
        (["cat"], IMAGENET_IDS, None, "(?s)--classes.*output 281: n02123045, tabby"),
        (["jaguar"], ["panther", "lion"], None, "no output for the class 'jaguar'"),
        (["A", "a"], ["A", "B"], None, "both match the output 'A'"),
        (["bird"], IMAGENET_IDS, {"bird": "crane"}, "'crane' of --classes is ambiguous"),
        ("01", IMAGENET_IDS, PETS, "gives output 0 no class"),
        ("ab", "012", "a,b", "lists 2 names, but the model has 3"),
        ("ab", "012", {"a": "0-1", "b": "1-2"}, "output 1 to both 'a' and 'b'"),
        ("ab", "012", {"a": "1-3"}, "outputs are 0-2"),
        ("ab", "012", {"a": "0-2"}, "two or more classes"),
        ("ab", "012", "dog,cat,DOG", "both 'dog' and 'DOG'"),
        ("ab", "012", {"a": "0.0"}, "maps '0.0' to 'a', but"),
        ("ab", "abc", {"a": "b"}, "omits output 0"),
    ],
)
def test_unclear_match_is_rejected(data_classes, output_names, setting, expected_message):
    with pytest.raises(UserError, match=expected_message):
        match_classes(data_classes, output_names, setting)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("classes.txt", "\ufeffdog\r\ncat, tabby \r\n\r\n"),
        ("classes.json", json.dumps(["dog", "cat, tabby"])),
        ("classes.json", json.dumps({"cat, tabby": 1, "dog": 0})),
        ("config.json", json.dumps({"model_type": "vit", "id2label": {"1": "cat, tabby", "0": "dog"}})),
        ("classes.csv", "My classes\n\nClass;Index\ncat, tabby;1\ndog;0\n"),
        ("classes.csv", 'class\ndog\n"cat, tabby"\n'),
    ],
)
def test_file_gives_output_order(file_name, text):
    Path(file_name).write_text(text, "utf-8")
    assert resolve_output_classes(parse_classes(file_name), "01").names == ("dog", "cat, tabby")


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        ("absent.txt", None, "no such file"),
        ("classes.txt", "\n", "at least one class"),
        ("classes.json", "[dog]", "not valid JSON"),
        ("classes.json", '{"dog": null}', "got None"),
        ("classes.csv", "label,name\n1,cat\n0,dog\n", "no column named output"),
        ("classes.csv", "output,class\n0,dog\n1,\n", "Line 3 .* no class"),
    ],
)
def test_malformed_file_is_rejected(file_name, text, expected_message):
    if text:
        Path(file_name).write_text(text)
    with pytest.raises(UserError, match=expected_message):
        parse_classes(file_name)
