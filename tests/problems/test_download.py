import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pooch
import pytest

from psgd.errors import InputError
from psgd.problems import lenet
from psgd.problems.data.download import Source, data_folder


@pytest.fixture
def served(tmp_path, idx_folder, monkeypatch):
    """A source on a loopback server, and the requests that it has had."""
    folder, requests = idx_folder(suffix=".gz"), []

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def log_message(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache" / name)
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield Source("tiny", f"http://127.0.0.1:{server.server_port}/", checksums), requests
        server.shutdown()


def test_ranks_that_start_together_download_once(served, monkeypatch):
    source, requests = served
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(data_folder, [None] * 4, [source] * 4))) == 1
    monkeypatch.setattr(lenet, "MNIST", source)
    assert len(lenet.lenet().train_data) == 6
    assert len(requests) == 4


def test_a_damaged_copy_in_the_cache_is_replaced(served):
    source, _ = served
    path = data_folder(None, source) / next(iter(source.checksums))
    whole = path.read_bytes()
    path.write_bytes(whole[:10])
    data_folder(None, source)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("name", ["absent.gz", "train-labels-idx1-ubyte.gz"])
def test_a_missing_file_or_a_wrong_checksum_suggests_data(served, tmp_path, name):
    with pytest.raises(InputError, match=r"could not download tiny.*--data"):
        data_folder(None, served[0]._replace(checksums={name: "0" * 64}))
    assert not list((tmp_path / "cache").rglob("*.gz"))
