"""CSV and TSV files of file names and labels."""

import csv
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from robustkit import UserError
from robustkit.builders.data import open_dataset
from tests.data.samples import IMAGES, LABELS
from tests.helpers import save_image_directory

ROWS = [("images/1.png", "cat"), ("images/0.png", "dog"), ("images/2.png", "cat")]
CLEAN_TEXT = "file,label\n" + "".join(f"{name},{label}\n" for name, label in ROWS)


@pytest.fixture(autouse=True)
def _save_images(_isolate_test):
    save_image_directory(Path("root"), IMAGES[:4], LABELS[:4] * 0, ["images"])


def open_table(text, **options):
    Path("root/labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_dataset("root/labels.csv", **options)


def list_rows(dataset, split="train"):
    images = dataset.splits[split]
    return [(name, dataset.classes[label]) for name, label in zip(images.ids, images.labels, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TEXT,
        "\ufeff" + CLEAN_TEXT.replace("\n", "\r\n"),
        CLEAN_TEXT.replace("\n", "\r"),
        CLEAN_TEXT.replace(",", "\t"),
        CLEAN_TEXT.replace(",", " , "),
        "sep=;\n" + CLEAN_TEXT.replace(",", ";"),
        'Images,\n"Batch 7, March",\n,\n' + CLEAN_TEXT.replace("\n", ",,\n,,\n\n"),
        CLEAN_TEXT.replace("file,label", "File Name,CLASS"),
        CLEAN_TEXT.replace("file,label", "id,species"),
        CLEAN_TEXT.replace("/", "\\"),
        CLEAN_TEXT.replace("images/", "./images/").replace(".png", ".PNG"),
        CLEAN_TEXT.replace("images/", "").replace(".png", ""),
        CLEAN_TEXT + CLEAN_TEXT,
        CLEAN_TEXT.replace("2.png,cat", "2.png,Cat") + "images/1.png,cat\n",
        CLEAN_TEXT + "images/3.png,\nabsent.png,#N/A\n",
        ",label,id,file\n" + "".join(f"{row},{label},{row},{name}\n" for row, (name, label) in enumerate(ROWS)),
    ],
)
def test_variant_gives_rows_of_clean_table(text):
    assert list_rows(open_table(text)) == ROWS


def test_absolute_paths_are_named_relative_to_table():
    assert list_rows(open_table(CLEAN_TEXT.replace("images/", f"{Path('root/images').absolute()}/"))) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(" ,;\t|\"'=<&é\\x", min_size=1).map("a{}z".format), st.sampled_from(",;\t|"))
def test_class_name_round_trips_through_csv_writer(name, delimiter):
    rows = [("images/0.png", name), ("images/1.png", "other")]
    with Path("root/labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("file", "label"), *rows])
    assert list_rows(open_dataset("root/labels.csv")) == rows


def test_integer_labels_are_sorted_numerically():
    assert open_table("file,label\n0.png,10.0\n1.png,2.0\n2.png,2\n3.png,1E+01\n").classes == ("2", "10")


def test_split_column_assigns_splits_and_notes_report_decisions():
    dataset = open_table("file,label,Split,size\n0.png,a,Train,1\n1.png,b,training,1\n2.png,b,val,1\n3.png,,test,1\n")
    assert list_rows(dataset, "validation") == [("images/2.png", "b")]
    assert list(dataset.splits) == ["train", "validation"]
    assert dataset.has_unlabelled_split
    assert all(text in " ".join(dataset.notes) for text in ("ignored: 'size'", "in images/", "1 in test"))


def test_labels_are_optional_if_not_needed():
    assert len(open_table("file\n0.png\n1.png\n", needs_labels=False).splits["train"]) == 2
    assert len(open_table(CLEAN_TEXT + "images/3.png,\n", needs_labels=False).splits["train"]) == 4


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no header row"),
        (CLEAN_TEXT.partition("\n")[2], "no header row.*'images/1.png,cat'"),
        ("file,label\n", "no rows"),
        ("file\n0.png\n", "--labels predicted"),
        ("file,width,height\n0.png,1,2\n", "no column named label"),
        ("file,label,Label\n0.png,a,b\n", "several columns named 'label'"),
        (CLEAN_TEXT.encode("utf-16"), "CSV UTF-8"),
        (CLEAN_TEXT.replace("cat", "café").encode("cp1252"), "CSV UTF-8"),
        (CLEAN_TEXT + "\nTotal,3\n", "Line 6 .* no image 'Total'"),
        (CLEAN_TEXT + ",cat\n", "Line 5 .* no file name"),
        (CLEAN_TEXT + "images/3.png,cat, tabby\n", "Line 5 .* 3 cells"),
        (CLEAN_TEXT.replace("dog", '"dog'), "Line 3 .* double quotes"),
        (CLEAN_TEXT + "images/1.png,dog\n", "Lines 2 and 5 .* both 'cat' and 'dog'"),
        ("file,label,split\n0.png,a,fold1\n", "Line 2 .* 'fold1'"),
    ],
)
def test_malformed_table_is_rejected(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        open_table(text)


def test_ambiguous_file_name_is_rejected():
    Path("root/images/0.jpg").touch()
    with pytest.raises(UserError, match=r"may be 0\.jpg or 0\.png"):
        open_table("file,label\nimages/0,a\n")
    save_image_directory(Path("root"), IMAGES[:1], [0], ["masks"])
    with pytest.raises(UserError, match="both images/ and masks/"):
        open_table("file,label\n0.png,a\n")
