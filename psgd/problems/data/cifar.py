"""CIFAR-10's binary files. Each record is one byte of label, then a 3×32×32 image."""

import tarfile
from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import check_folder, opened
from psgd.problems.data.images import Images, check_labels

ARCHIVE = "cifar-10-binary.tar.gz"
_FOLDER = "cifar-10-batches-bin"
_NAMES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_SHAPE = (3, 32, 32)
_RECORD = 1 + 3 * 32 * 32


def read_cifar_folder(folder: Path) -> tuple[Images, Images]:
    """The training and test images, from the files' folder, the one above it, or one with their archive."""
    check_folder(folder, "CIFAR-10's binary files")
    if (folder / _FOLDER).is_dir():
        *train, test = _read_files(folder / _FOLDER)
    elif (folder / _NAMES[0]).exists():
        *train, test = _read_files(folder)
    elif (folder / ARCHIVE).exists():
        *train, test = _read_archive(folder / ARCHIVE)
    else:
        raise InputError(
            f"{folder} holds no {_NAMES[0]}, {_FOLDER} or {ARCHIVE}; psgd reads CIFAR-10's binary version, "
            "not the one for Python"
        )
    return Images(*map(np.concatenate, zip(*train, strict=True))), test


def _read_files(folder: Path) -> list[Images]:
    parts = []
    for name in _NAMES:
        with opened(folder / name) as file:
            parts.append(_parse(folder / name, file.read()))
    return parts


def _read_archive(path: Path) -> list[Images]:
    parts = {}
    try:
        with opened(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            for member in archive:
                name = Path(member.name).name
                if name in _NAMES and (content := archive.extractfile(member)):
                    parts[name] = _parse(f"{name} in {path}", content.read())
    except tarfile.TarError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    if missing := [name for name in _NAMES if name not in parts]:
        raise InputError(f"{path} holds no {missing[0]}")
    return [parts[name] for name in _NAMES]


def _parse(source: object, content: bytes) -> Images:
    if len(content) % _RECORD:
        raise InputError(
            f"{source} is truncated or of another format: {len(content):,} bytes "
            f"are no whole number of {_RECORD:,}-byte records"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD)
    check_labels(source, records[:, 0])
    return Images(records[:, 1:].reshape(-1, *_SHAPE), records[:, 0])
