"""CIFAR-10's binary files. Each record is one byte of label, then a 3×32×32 image."""

import tarfile
from pathlib import Path

import numpy as np

from psgd.errors import InputError
from psgd.problems.data.files import check_folder, format_suffix, opened
from psgd.problems.data.images import Images, check_labels

ARCHIVE = "cifar-10-binary.tar.gz"
_FOLDER = "cifar-10-batches-bin"
_NAMES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_SHAPE = (3, 32, 32)
_RECORD = 1 + 3 * 32 * 32
_WHICH_VERSION = "psgd reads CIFAR-10's binary version, not the one for Python"


def read_cifar(path: Path) -> tuple[Images, Images]:
    """The training and test images, from the files' folder, their archive, or the folder above either."""
    *train, test = _read_parts(path)
    return Images(*map(np.concatenate, zip(*train, strict=True))), test


def _read_parts(path: Path) -> list[Images]:
    if path.is_file() and format_suffix(path) == ".tar":
        return _read_archive(path)
    check_folder(path, "CIFAR-10's binary files")
    if (path / _FOLDER).is_dir():
        return _read_files(path / _FOLDER)
    if (path / _NAMES[0]).exists():
        return _read_files(path)
    if (path / ARCHIVE).exists():
        return _read_archive(path / ARCHIVE)
    raise InputError(f"{path} holds no {_NAMES[0]}, {_FOLDER} or {ARCHIVE}; {_WHICH_VERSION}")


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
        raise InputError(f"{path} holds no {missing[0]}; {_WHICH_VERSION}")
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
