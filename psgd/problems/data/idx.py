"""A folder of IDX files, the format of MNIST and Fashion-MNIST."""

import math
import struct
from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import check_folder, opened
from psgd.problems.data.images import Images, check_labels

SIDE = 28
_UNSIGNED_BYTES = 8


def read_idx_folder(folder: Path) -> tuple[Images, Images]:
    """The training images and the test images."""
    check_folder(folder, "the four IDX files")
    return _read_part(folder, "train"), _read_part(folder, "t10k")


def _read_part(folder: Path, part: str) -> Images:
    image_file, label_file = _find(folder, f"{part}-images", 3), _find(folder, f"{part}-labels", 1)
    pixels, labels = _read_array(image_file, 3), _read_array(label_file, 1)
    if pixels.shape[1:] != (SIDE, SIDE):
        raise InputError(f"{image_file} holds images of {pixels.shape[1]}×{pixels.shape[2]}, not {SIDE}×{SIDE}")
    if len(pixels) != len(labels):
        raise InputError(f"{image_file} holds {len(pixels):,} images, but {label_file} holds {len(labels):,} labels")
    check_labels(label_file, labels)
    return Images(pixels[:, None], labels)


def _find(folder: Path, stem: str, axes: int) -> Path:
    names = [f"{stem}{joint}idx{axes}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"there is no file {folder / names[0]}, plain or gzipped; torchvision keeps it in MNIST/raw")


def _read_array(path: Path, axes: int) -> np.ndarray:
    with opened(path) as file:
        content = file.read()
    header = struct.Struct(f">{1 + axes}I")
    if len(content) < header.size:
        raise InputError(f"{path} is truncated: {len(content)} bytes are less than its header")
    magic, *shape = header.unpack_from(content)
    if magic != (expected := _UNSIGNED_BYTES << 8 | axes):
        raise InputError(f"{path} is no IDX file of this kind: it starts with {magic:08x}, not {expected:08x}")
    promised, found = math.prod(shape), len(content) - header.size
    if found != promised:
        fault = "truncated" if found < promised else "too long"
        raise InputError(f"{path} is {fault}: its header promises {promised:,} bytes, and {found:,} follow")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
