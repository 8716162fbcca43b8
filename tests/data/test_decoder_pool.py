"""Decoding in worker processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile

from robustkit import UserError
from robustkit.data import decoder_pool, stores
from robustkit.data.decoder_pool import WORKER_COUNT_VARIABLE, get_decoder_pool, get_worker_count
from robustkit.data.decoding import ResizeCrop
from robustkit.data.files import create_file_store
from tests.helpers import run_python, wait_until

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 4), dtype=np.uint8)
RGB_IMAGE = Image.fromarray(PIXELS[..., :3])
RESIZE_CROP = ResizeCrop((3, 12, 20))
UNGUARDED_SCRIPT = """
import sys
from pathlib import Path
from robustkit.data.decoder_pool import get_decoder_pool
from robustkit.data.files import create_file_store
from robustkit.data.decoding import ResizeCrop

create_file_store([Path("0.jpg")] * 600).read_images(range(600), ResizeCrop((3, 8, 8)))
print(*(process._process.pid for process in get_decoder_pool()._idle_processes), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _use_two_workers(monkeypatch):
    monkeypatch.setenv(WORKER_COUNT_VARIABLE, "2")


@pytest.fixture
def paths():
    """Write a JPEG for each EXIF orientation, and files of other modes and formats."""
    for orientation in range(9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        RGB_IMAGE.save(f"{orientation}.jpg", exif=exif)
    Image.fromarray(PIXELS).save("alpha.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 250).save("gray16.png")
    RGB_IMAGE.convert("CMYK").save("cmyk.tif")
    RGB_IMAGE.quantize().save("palette.gif")
    return sorted(Path().iterdir())


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("resize_crop", [RESIZE_CROP, ResizeCrop((1, 7, 7), 0.875)])
def test_worker_output_equals_serial_decoding(paths, monkeypatch, resize_crop):
    store, rows = create_file_store(paths), np.random.default_rng(0).integers(len(paths), size=300).tolist()
    expected = torch.cat([store.read_images([row], resize_crop) for row in rows])
    monkeypatch.delattr(stores, "decode_image")  # Only the workers can decode now.
    assert torch.equal(store.read_images(rows, resize_crop), expected)


def test_truncated_image_is_retried_with_parent_pillow_settings(paths, monkeypatch):
    Path("3.jpg").write_bytes(Path("3.jpg").read_bytes()[:-30])
    with pytest.raises(UserError, match=r"3\.jpg: image file is truncated"):
        create_file_store(paths).read_images(range(len(paths)), RESIZE_CROP)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert len(create_file_store(paths).read_images(range(len(paths)), RESIZE_CROP)) == len(paths)


def test_killed_worker_falls_back_to_parent_process(paths):
    store, rows = create_file_store(paths), range(len(paths))
    expected = store.read_images(rows, RESIZE_CROP)
    for worker in get_decoder_pool()._idle_processes:
        worker._process.kill()
    with pytest.warns(UserWarning, match="decoder process failed"):
        assert torch.equal(store.read_images(rows, RESIZE_CROP), expected)
    assert torch.equal(store.read_images(rows, RESIZE_CROP), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_exit_when_unguarded_script_is_killed(paths):
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        worker_ids = list(map(int, script.stdout.readline().split()))
        assert list(map(is_running, worker_ids)) == [True, True]
        assert os.getpgid(script.pid) not in map(os.getpgid, worker_ids)
        script.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, worker_ids)), 30)


def test_worker_does_not_import_torch():
    assert run_python("-c", "import sys, robustkit.data.decoder_process; print('torch' in sys.modules)") == "False\n"


def test_worker_count_divides_cores_among_local_ranks(monkeypatch):
    monkeypatch.delenv(WORKER_COUNT_VARIABLE)
    monkeypatch.setattr(decoder_pool, "_count_usable_cores", lambda: 16)
    for rank_count, expected in ((1, 16), (3, 5), (32, 1)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
        assert get_worker_count() == expected
    monkeypatch.setenv(WORKER_COUNT_VARIABLE, "0")
    assert get_decoder_pool() is None
    monkeypatch.setenv(WORKER_COUNT_VARIABLE, "all")
    with pytest.raises(UserError, match=WORKER_COUNT_VARIABLE):
        get_worker_count()
