"""Time the reading of a LIBSVM file, and of a copy 10 times its size.

python benchmarks/reading.py FILE
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

from psgd.errors import InputError
from psgd.problems.data.files import opened_text
from psgd.problems.linear_data import read_tables

COPIES = 10
REPEATS = 5


def median_seconds(path: Path) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        read_tables(str(path))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_bytes(path: Path) -> int:
    """What Python and NumPy allocate. Tracing slows the reading, so this run is not timed."""
    tracemalloc.start()
    read_tables(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the reading of a LIBSVM file at two sizes.")
    parser.add_argument("file", type=Path)
    source = parser.parse_args().file
    try:
        read_tables(str(source))  # also keeps the imports out of the timings
    except InputError as error:
        parser.error(str(error))
    with opened_text(source) as file:
        text = file.read().rstrip("\n") + "\n"

    print(f"{'':8}{'file MB':>10}{'seconds':>10}{'peak MB':>10}")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, COPIES):
            path = Path(folder, f"{copies}.svm")
            path.write_text(text * copies, encoding="utf-8")
            rows.append((path.stat().st_size / 1e6, median_seconds(path), peak_bytes(path) / 1e6))
            print(f"{f'{copies}×':8}" + "".join(f"{figure:10.2f}" for figure in rows[-1]))
    print(f"{'ratio':8}" + "".join(f"{large / small:10.2f}" for small, large in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
