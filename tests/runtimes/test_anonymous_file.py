import os

from psgd.host.anonymous_file import anonymous_file


def test_the_file_is_in_memory_even_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(anonymous_file(), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:psgd")
        assert not os.get_inheritable(file.fileno())
