"""Public data sets, downloaded once into a cache."""

from pathlib import Path
from typing import NamedTuple

from psgd.errors import InputError
from psgd.problems.data.images import CIFAR_ARCHIVE


class Source(NamedTuple):
    name: str
    url: str
    checksums: dict[str, str]


MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
    },
)
FASHION_MNIST = Source(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    {
        "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
    },
)
CIFAR10 = Source(
    "cifar10",
    "https://www.cs.toronto.edu/~kriz/",
    {CIFAR_ARCHIVE: "md5:c32a1d4ab5d03f1284b67883e8d87530"},
)


def data_folder(data: str | None, source: Source) -> Path:
    """The folder that the user gave, or else the source's folder in the cache, with its files in it."""
    if data is not None:
        return Path(data)
    import pooch
    from filelock import FileLock

    folder = pooch.os_cache("psgd") / source.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "download.lock"):  # of ranks that start together, only the first downloads
            for name, checksum in source.checksums.items():
                pooch.retrieve(source.url + name, checksum, name, folder)
    except (OSError, ValueError) as error:  # requests' errors are OSErrors; a wrong checksum is a ValueError
        raise InputError(
            f"could not download {source.name} from {source.url} into {folder}; "
            f"put {', '.join(source.checksums)} in a folder and give it as --data ({error})"
        ) from None
    return folder
