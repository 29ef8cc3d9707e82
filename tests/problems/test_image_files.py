import shutil

import numpy as np
import pytest
import torch

from psgd.errors import InputError
from psgd.problems.cifar10_full import cifar10_full
from psgd.problems.data.images import read_cifar, read_idx_folder
from psgd.problems.lenet import lenet, lenet_300_100

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize("joint", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_lenet_reads_each_spelling(idx_folder, joint, suffix):
    problem = lenet(str(idx_folder(joint, suffix)))
    images, labels = problem.train_data.tensors
    assert (images.shape, images.dtype, labels.dtype) == ((6, 1, 28, 28), torch.float32, torch.int64)
    assert images[:, 0, 3, 4].tolist() == [10 * count / 256 for count in range(6)]
    assert problem.test_data.tensors[1].tolist() == [0, 1, 2, 3]


def test_lenet_300_100_standardises_its_input(idx_folder):
    images, _ = lenet_300_100(str(idx_folder())).train_data.tensors
    assert images[5, 0, 0, 0].item() == pytest.approx((50 / 255 - 0.2860) / 0.3530, rel=1e-5)


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("", lambda content: content[:-1], "truncated"),
        ("", lambda content: content[:5], "truncated"),
        ("", lambda content: content + b"0", "too long"),
        ("", lambda content: b"<html>404, not found</html>", "no IDX file"),
        (".gz", lambda content: content[:-20], "truncated"),
        (".gz", lambda content: content[:12] + bytes(30) + content[42:], "cannot be read"),
        (".gz", lambda content: b"plain text", "cannot be read"),
    ],
)
def test_a_damaged_idx_file_is_named(idx_folder, suffix, damage, cause):
    path = idx_folder(suffix=suffix) / (IMAGES + suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{IMAGES}.*{cause}"):
        read_idx_folder(path.parent)


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        (IMAGES, np.zeros((6, 32, 32)), "32×32, not 28×28"),
        (IMAGES, np.zeros((5, 28, 28)), "5 images, but .* 6 labels"),
        (LABELS, np.array([0, 1, 26, 3, 4, 5]), "image 3 has the label 26"),
    ],
)
def test_mismatched_idx_files_are_named(idx_folder, idx_bytes, name, array, cause):
    folder = idx_folder()
    (folder / name).write_bytes(idx_bytes(array))
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_idx_folder(folder)


def test_what_is_missing_is_named(idx_folder):
    folder = idx_folder()
    (folder / LABELS).unlink()
    for path, cause in [
        (folder, f"{LABELS}.*MNIST/raw"),
        (folder / "absent", "no folder"),
        (folder / IMAGES, "not a folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_idx_folder(path)


@pytest.fixture
def cifar_folder(tmp_path):
    """File i holds two images of label i, whose red, green and blue are i, 2 i and 3 i."""
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for number, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], 1):
        record = bytes([number]) + b"".join(bytes([number * channel]) * 1024 for channel in (1, 2, 3))
        (folder / f"{name}.bin").write_bytes(record * 2)
    return folder


def archived(folder):
    path = folder.parent / "archive" / "cifar-10-binary.tar.gz"
    shutil.make_archive(path.parent / "cifar-10-binary", "gztar", folder.parent, folder.name)
    return path


@pytest.mark.parametrize("place", [lambda it: it, lambda it: it.parent, archived, lambda it: archived(it).parent])
def test_cifar_is_raw_values_minus_the_training_mean(cifar_folder, place):
    problem = cifar10_full(str(place(cifar_folder)))
    images, labels = problem.train_data.tensors
    assert labels.tolist() == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert images[0, :, 31, 0].tolist() == [-2, -4, -6]
    assert problem.test_data.tensors[0][1, :, 0, 31].tolist() == [3, 6, 9]


@pytest.mark.parametrize(
    ("content", "cause"), [(bytes(3072), "truncated"), (b"", "no images"), (b"\x0a" * 3073, "label 10")],
    ids=["short", "empty", "label"],
)  # fmt: skip
def test_a_damaged_cifar_file_is_named(cifar_folder, content, cause):
    (cifar_folder / "data_batch_4.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"data_batch_4\.bin.*{cause}"):
        read_cifar(cifar_folder)


def test_an_incomplete_cifar_is_refused(cifar_folder):
    (cifar_folder / "test_batch.bin").unlink()
    archive = archived(cifar_folder)
    for folder in (cifar_folder, archive.parent):
        with pytest.raises(InputError, match=r"no .*test_batch\.bin"):
            read_cifar(folder)
    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(InputError, match=r"tar\.gz is truncated"):
        read_cifar(archive.parent)
    archive.unlink()
    with pytest.raises(InputError, match="binary version"):
        read_cifar(archive.parent)
