"""Writes parquet files in the Hugging Face layout."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.helpers import convert_to_uint8


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def create_table(images, labels):
    """Return a table with the columns `img` and `label`, and the class names a, b and c."""
    image_column = [{"bytes": encode_png(pixels), "path": None} for pixels in convert_to_uint8(images)]
    metadata = {"info": {"features": {"label": {"names": ["a", "b", "c"]}}}}
    table = pa.table({"img": image_column, "label": labels.numpy()})
    return table.replace_schema_metadata({"huggingface": json.dumps(metadata)})


def save_parquet(path, images, labels):
    """Write row groups of 7 images to `path`, and return its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(create_table(images, labels), path, row_group_size=7)
    return path.parent
