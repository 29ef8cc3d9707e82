import gzip
import struct

import numpy as np
import pytest


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def idx_bytes():
    def idx_bytes(array):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        return header + array.astype(np.uint8).tobytes()

    return idx_bytes


@pytest.fixture
def idx_folder(tmp_path, idx_bytes):
    """Makes a folder of 6 training and 4 test images. All of image i's pixels are 10 i, and its label is i."""

    def make(joint="-", suffix=""):
        folder = tmp_path / "idx"
        folder.mkdir()
        for part, count in (("train", 6), ("t10k", 4)):
            labels = np.arange(count)
            for kind, array in (("images", np.full((count, 28, 28), 10 * labels[:, None, None])), ("labels", labels)):
                content = gzip.compress(idx_bytes(array)) if suffix else idx_bytes(array)
                (folder / f"{part}-{kind}{joint}idx{array.ndim}-ubyte{suffix}").write_bytes(content)
        return folder

    return make
