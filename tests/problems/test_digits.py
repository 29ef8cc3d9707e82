import numpy as np
from sklearn.datasets import load_digits

from psgd.problems.digits import Digits, digits


def test_the_data_is_what_scikit_learns_own_loader_gives():
    found, expected = digits(), Digits(*load_digits(return_X_y=True))
    for part in ("images", "labels", "test_images", "test_labels"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part), strict=True)
