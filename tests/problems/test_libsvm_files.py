import bz2
import gzip

import pytest

from psgd.errors import InputError
from psgd.problems.data.libsvm import MAX_INDEX
from psgd.problems.least_squares import least_squares
from psgd.problems.logistic import logistic

CLEAN = "+1 1:0.5 3:-2\n-1\n+1 2:7\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a", CLEAN),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.t.bz2", bz2.compress(CLEAN.encode())),
        ("a", "\ufeff" + CLEAN.replace("\n", " \r\n\r\n")),
        ("a", CLEAN.replace("\n", "\r").replace(" ", "\t").strip()),
        ("a", CLEAN.encode("utf-16")),
        ("a", "# three rows\n" + CLEAN.replace("\n", " # a note\n")),
        ("a", "1 0:0.5 2:-2\n0\n1.0 1:7\n"),
        ("a", "2 qid:1 1:0.5 3:-2\n1 qid:1\n2 qid:2 2:7\n"),
        ("a", "spam 1:0.5 3:-2\nham\nSpam 2:7\n"),
    ],
)
def test_each_way_of_saving_gives_the_same_rows(write, name, content):
    problem = logistic(write(name, content))
    assert problem.features.format == "csr"
    assert problem.features.toarray().tolist() == [[0.5, 0, -2], [0, 0, 0], [0, 7, 0]]
    assert problem.labels.tolist() == [1, -1, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1 2:abc", "abc"),
        ("1 2:", "INDEX:VALUE"),
        ("1 2", "INDEX:VALUE"),
        ("1 2:0,5", "0,5"),
        ("1 3:1 2:1", "rising"),
        ("1 2:1 2:1", "rising"),
        ("1 -2:1", "-2"),
        ("1 2:nan", "not finite"),
        ("1 2:1e999", "not finite"),
        ("nan 2:1", "not finite"),
        ("2:1 3:1", "not one label"),
        ("1,2,3", r"\.csv"),
        ("3 2:1", "3 is a third label"),
        (f"1 {MAX_INDEX + 1}:1", "limit of 67,108,864"),
        (f"1 {10**30}:1", "limit of 67,108,864"),
    ],
)
def test_a_broken_row_is_refused_with_its_line(write, row, cause):
    with pytest.raises(InputError, match=rf"a\.svm, line 3002: .*{cause}"):
        logistic(write("a.svm", f"\n{CLEAN * 1000}{row}\n{CLEAN}"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a", "\n", "no rows"),
        ("a", "1\n-1\n", "no INDEX:VALUE"),
        ("a", "1 1:2\n", "the one label 1"),
        ("a.bz2", bz2.compress(CLEAN.encode())[:-5], "truncated"),
    ],
)
def test_a_file_without_usable_rows_is_refused(write, name, content, cause):
    with pytest.raises(InputError, match=cause):
        logistic(write(name, content))


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path, cause in [(tmp_path / "absent", "there is no file"), (tmp_path, "cannot be read")]:
        with pytest.raises(InputError, match=cause):
            logistic(str(path))


def test_a_long_file_is_as_wide_as_its_widest_row(write):
    problem = least_squares(write("a", "0.5 1:1\n" * 5000 + "2.5 3:4\n"))
    assert problem.features.sum(0).tolist() == [5000, 0, 4]
    assert problem.labels[-2:].tolist() == [0.5, 2.5]


@pytest.mark.parametrize(
    ("test", "train_row", "test_row"),
    [
        ("1 1:9", [0.5, 0, -2], [9, 0, 0]),
        ("1 4:9", [0.5, 0, -2, 0], [0, 0, 0, 9]),
        ("1 0:9", [0, 0.5, 0, -2], [9, 0, 0, 0]),
        ("1", [0.5, 0, -2], [0, 0, 0]),
    ],
)
def test_both_files_decide_the_width_and_the_first_index(write, test, train_row, test_row):
    problem = logistic(write("a", CLEAN), write("a.t", test))
    assert problem.features.toarray()[0].tolist() == train_row
    assert problem.test_features.toarray().tolist() == [test_row]


def test_test_labels_mean_what_they_mean_in_training(write):
    train = write("a", "2 1:1\n4 1:2\n")
    assert logistic(train, write("low", "2 1:1\n")).test_labels.tolist() == [-1]
    assert logistic(train, write("high", "4 1:1\n")).test_labels.tolist() == [1]
    with pytest.raises(InputError, match="other, line 2: 1 is a third label"):
        logistic(train, write("other", "2 1:1\n1 1:1\n"))
