"""Runs the tests of on_ranks/ under mpiexec. pytest-mpi starts nothing itself, and skips without a word."""

import sys
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, mpiexec, run_command


@pytest.mark.timeout(240)
def test_the_suite_passes_on_five_ranks(tmp_path):
    pytest_run = [
        sys.executable,
        "-m",
        "pytest",
        "--with-mpi",
        "-x",
        "-n0",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/on_ranks",
    ]
    per_rank = f'exec "$@" --basetemp={tmp_path}/$$ --junitxml={tmp_path}/rank-$$.xml'
    command = run_command([*mpiexec(5), "sh", "-c", per_rank, "sh", *pytest_run], timeout=220)
    assert command.status == 0, command.stdout[-6000:] + command.stderr[-3000:]
    suites = [ElementTree.parse(report).find("testsuite").attrib for report in tmp_path.glob("rank-*.xml")]
    assert len(suites) == 5
    assert all(int(suite["tests"]) >= 40 and suite["skipped"] == "0" for suite in suites)
    print(f"{suites[0]['tests']} tests passed on each of 5 ranks")
