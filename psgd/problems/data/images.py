"""Labelled images, from the IDX files of MNIST and Fashion-MNIST, or from CIFAR-10's binary files."""

import math
import struct
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from psgd.errors import InputError
from psgd.problems.data.files import format_suffix, opened

CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_FOLDER = "cifar-10-batches-bin"
_CIFAR_NAMES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_RECORD = 1 + 3 * 32 * 32
_WHICH_VERSION = "psgd reads CIFAR-10's binary version, not the one for Python"
_CLASSES, _SIDE = 10, 28
_UNSIGNED_BYTES = 8


class Images(NamedTuple):
    pixels: np.ndarray  # bytes, images × channels × height × width
    labels: np.ndarray

    def dataset(self, mean: float | np.ndarray = 0.0, scale: float = 1.0) -> TensorDataset:
        """A model's input is (pixel - mean) × scale, in float32."""
        inputs = np.subtract(self.pixels, mean, dtype=np.float32)
        inputs *= scale
        return TensorDataset(torch.from_numpy(inputs), torch.from_numpy(self.labels.astype(np.int64)))


def read_idx_folder(folder: Path) -> tuple[Images, Images]:
    """The training images and the test images."""
    _check_folder(folder, "the four IDX files")
    return _read_idx_pair(folder, "train"), _read_idx_pair(folder, "t10k")


def _read_idx_pair(folder: Path, part: str) -> Images:
    image_file, label_file = _find_idx(folder, f"{part}-images", 3), _find_idx(folder, f"{part}-labels", 1)
    pixels, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
    if pixels.shape[1:] != (_SIDE, _SIDE):
        raise InputError(f"{image_file} holds images of {pixels.shape[1]}×{pixels.shape[2]}, not {_SIDE}×{_SIDE}")
    if len(pixels) != len(labels):
        raise InputError(f"{image_file} holds {len(pixels):,} images, but {label_file} holds {len(labels):,} labels")
    _check_labels(label_file, labels)
    return Images(pixels[:, None], labels)


def _find_idx(folder: Path, stem: str, axes: int) -> Path:
    names = [f"{stem}{joint}idx{axes}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"there is no file {folder / names[0]}, plain or gzipped; torchvision keeps it in MNIST/raw")


def _read_idx(path: Path, axes: int) -> np.ndarray:
    content = _content(path)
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


def read_cifar(path: Path) -> tuple[Images, Images]:
    """The training and test images, from the files' folder, their archive, or the folder above either."""
    *train, test = _read_batches(path)
    return Images(*map(np.concatenate, zip(*train, strict=True))), test


def _read_batches(path: Path) -> list[Images]:
    if path.is_file() and format_suffix(path) == ".tar":
        return _read_archive(path)
    _check_folder(path, "CIFAR-10's binary files")
    if (path / _CIFAR_FOLDER).is_dir():
        path /= _CIFAR_FOLDER
    elif not (path / _CIFAR_NAMES[0]).exists():
        if (path / CIFAR_ARCHIVE).exists():
            return _read_archive(path / CIFAR_ARCHIVE)
        raise InputError(f"{path} holds no {_CIFAR_NAMES[0]}, {_CIFAR_FOLDER} or {CIFAR_ARCHIVE}; {_WHICH_VERSION}")
    return [_parse_batch(path / name, _content(path / name)) for name in _CIFAR_NAMES]


def _read_archive(path: Path) -> list[Images]:
    parts = {}
    try:
        with opened(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            for member in archive:
                name = Path(member.name).name
                if name in _CIFAR_NAMES and (content := archive.extractfile(member)):
                    parts[name] = _parse_batch(f"{name} in {path}", content.read())
    except tarfile.TarError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if missing := [name for name in _CIFAR_NAMES if name not in parts]:
        raise InputError(f"{path} holds no {missing[0]}; {_WHICH_VERSION}")
    return [parts[name] for name in _CIFAR_NAMES]


def _parse_batch(source: object, content: bytes) -> Images:
    """Each record is one byte of label, then a 3×32×32 image."""
    if len(content) % _CIFAR_RECORD:
        raise InputError(
            f"{source} is truncated or of another format: {len(content):,} bytes "
            f"are no whole number of {_CIFAR_RECORD:,}-byte records"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD)
    _check_labels(source, records[:, 0])
    return Images(records[:, 1:].reshape(-1, *_CIFAR_SHAPE), records[:, 0])


def _content(path: Path) -> bytes:
    with opened(path) as file:
        return file.read()


def _check_folder(folder: Path, contents: str) -> None:
    if not folder.is_dir():
        fault = f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}"
        raise InputError(f"{fault}; --data takes the folder that holds {contents}")


def _check_labels(source: object, labels: np.ndarray) -> None:
    if not len(labels):
        raise InputError(f"{source} holds no images")
    if labels.max() >= _CLASSES:
        first = int(np.argmax(labels >= _CLASSES))
        raise InputError(
            f"{source}: image {first + 1} has the label {labels[first]}; labels run from 0 to {_CLASSES - 1}"
        )
