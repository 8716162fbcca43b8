"""Opens a manifest: a UTF-8 text file with one tab-separated line per image.

A line has the image's path relative to the manifest, its class name, and optionally train, validation or test.
"""

from pathlib import Path

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import SPLIT_NAMES, DatasetSplits, ImageSet, create_file_store

SUFFIX = ".example"


def read_manifest(path: Path) -> dict[str, list[tuple[str, str]]]:
    """Return the image path and the class name of each line, by split."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    records: dict[str, list[tuple[str, str]]] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        fields = line.split("\t")
        split = SPLIT_NAMES.get(fields[2]) if len(fields) == 3 else "train"
        if len(fields) not in (2, 3) or split is None:
            raise UserError(f"Line {line_number} of {path} must be PATH<tab>CLASS[<tab>SPLIT]; got {line!r}.")
        records.setdefault(split, []).append((fields[0], fields[1]))
    if not records:
        raise UserError(f"{path} lists no images.")
    return records


class Example(DataSource):
    """Image files that a tab-separated manifest lists with their classes."""

    syntax = f"a {SUFFIX} file"

    def recognizes(self, value: str) -> bool:
        return value.endswith(SUFFIX) and Path(value).expanduser().is_file()

    @hookimpl
    def data_source(self, data: str) -> DatasetSplits:
        path = Path(data).expanduser().absolute()
        records = read_manifest(path)
        classes = sorted({class_name for rows in records.values() for _, class_name in rows})
        class_indices = {class_name: index for index, class_name in enumerate(classes)}
        splits = {}
        for split, rows in records.items():
            # The relative paths are the ids, so a run finds its test images even if the lines are reordered.
            ids = [image_path for image_path, _ in rows]
            store = create_file_store([path.parent / image_path for image_path in ids])
            splits[split] = ImageSet.from_store(store, [class_indices[class_name] for _, class_name in rows], ids)
        return DatasetSplits(str(path), tuple(classes), splits, has_class_indices=False)

    def create_example(self, directory: Path) -> str:
        from PIL import Image

        lines = []
        for index in range(40):
            class_name, color = ("red", (255, index, 0)) if index % 2 else ("blue", (0, index, 255))
            Image.new("RGB", (16, 16), color).save(directory / f"{index}.png")
            lines.append(f"{index}.png\t{class_name}\n")
        path = directory / f"sample{SUFFIX}"
        path.write_text("".join(lines), encoding="utf-8")
        return str(path)
