from pathlib import Path

import numpy as np
import pytest

from psgd.errors import InputError
from psgd.problems.logistic import logistic

FEATURES = np.array([[1, 2], [3, 4], [5, 6]])
LABELS = np.array([1, 0, 1])


@pytest.fixture
def save(tmp_path):
    def save(arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return str(tmp_path / "a.npz")

    return save


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": FEATURES, "y": LABELS},
        {"arr_0": np.asfortranarray(FEATURES, np.float32), "arr_1": LABELS[:, None] > 0},
        {"data": FEATURES, "target": np.array(["yes", "no", "yes"]), "notes": np.zeros(1)},
        {"features": FEATURES, "label": LABELS},
        {"x": FEATURES, "Y": np.array([b"yes", b"no", b"yes"])},
    ],
)
def test_each_way_of_saving_gives_the_same_rows(save, arrays):
    problem = logistic(save(arrays))
    assert problem.features.dtype == np.float64
    assert (problem.features.tolist(), problem.labels.tolist()) == (FEATURES.tolist(), [1, -1, 1])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"inputs": FEATURES, "y": LABELS}, "it holds inputs, y"),
        ({"X": FEATURES, "y": LABELS[:2]}, "3 rows need as many labels"),
        ({"X": FEATURES * 1j, "y": LABELS}, "real numbers"),
        ({"X": FEATURES.astype(object), "y": LABELS}, "plain arrays"),
        ({"X": np.where(FEATURES == 4, np.inf, FEATURES), "y": LABELS}, "row 2: a value is not finite"),
        ({"X": FEATURES, "y": np.array([1, 0, np.nan])}, "row 3: the label is missing"),
    ],
)
def test_unusable_arrays_are_refused(save, arrays, cause):
    with pytest.raises(InputError, match=rf"a\.npz.*{cause}"):
        logistic(save(arrays))


def test_another_format_under_the_name_is_refused(write):
    with pytest.raises(InputError, match=r"not an \.npz archive"):
        logistic(write("a.npz", "1,2,3\n"))


def test_a_compression_that_python_lacks_is_refused(save, write):
    content = bytearray(Path(save({"X": FEATURES, "y": LABELS})).read_bytes())
    content[content.index(b"PK\1\2") + 10] = 9  # Deflate64, which Windows uses for large files
    with pytest.raises(InputError, match=r"a\.npz.*compression method"):
        logistic(write("a.npz", content))


def test_a_test_file_of_another_format_must_fit(save, write):
    train = save({"X": FEATURES, "y": LABELS})
    assert logistic(train, write("b.svm", "0 1:7\n")).test_features.toarray().tolist() == [[7, 0]]
    with pytest.raises(InputError, match=r"b\.csv has 1 features, but .*a\.npz has 2"):
        logistic(train, write("b.csv", "7,0\n"))
    with pytest.raises(InputError, match=r"are for \.csv"):
        logistic(train, target="y")
