"""Data sets on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from robustkit import DataSource, UserError, hookimpl
from robustkit.data import DatasetSplits

HUB_NAMES = {
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
    "mnist": "ylecun/mnist",
    "tiny-imagenet": "zh-plus/tiny-imagenet",
}


class HubSource(DataSource):
    """A parquet data set on the Hugging Face hub, by `hf:org/name` or by a short name."""

    syntax = f"hf:org/name, {', '.join(HUB_NAMES)}"

    def recognizes(self, value: str) -> bool:
        return value in HUB_NAMES or value.startswith("hf:")

    @hookimpl
    def data_source(self, data: str, preferred_splits: Sequence[str]) -> DatasetSplits:
        from robustkit_data.hub_download import open_hub_dataset

        if data in HUB_NAMES and Path(data).exists():
            raise UserError(f"'{data}' is both a hub data set and a local path. Use ./{data} or hf:{HUB_NAMES[data]}.")
        segments = HUB_NAMES.get(data, data.removeprefix("hf:")).split("/")
        segments = [segment for segment in segments if segment not in ("", ".")]
        if not segments or ".." in segments:
            raise UserError(f"'{data}' must have the form hf:org/name or hf:org/name/directory.")
        hub_path = "/".join(segments)
        return open_hub_dataset(hub_path, data if data in HUB_NAMES else f"hf:{hub_path}", preferred_splits)
