"""`topk` equals the first k columns of a stable sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from knnfast import topk


@given(
    seed=st.integers(0, 999),
    width=st.sampled_from([1, 7, 63, 64, 65, 129, 1500]),
    k_fraction=st.floats(0, 1),
    dtype=st.sampled_from(["?", "u1", "i4", "i8", "f2", "f4", ">f4", "f8"]),
    max_magnitude=st.sampled_from([2, 50, 10**4]),
    transform=st.sampled_from(
        [np.asarray, np.asfortranarray, np.sort, lambda scores: np.sort(scores)[:, ::-1]]
    ),
    largest=st.booleans(),
)
def test_topk_equals_a_stable_sort(
    instruction_set, small_leaves, seed, width, k_fraction, dtype, max_magnitude, transform, largest
):
    scores = transform(
        np.random.default_rng(seed).integers(-max_magnitude, max_magnitude, (11, width)).astype(dtype)
    )
    k = max(int(k_fraction**3 * width), 1)
    expected = np.argsort(scores * (-1.0 if largest else 1.0), axis=1, kind="stable")[:, :k]
    values, columns = topk(scores, k, largest)
    assert_array_equal(columns, expected, strict=True)
    assert_array_equal(values, np.take_along_axis(scores, expected, axis=1))


@pytest.mark.parametrize("outlier", [1, 1e7, 1e300, np.inf])
@pytest.mark.parametrize("spacing", [0.0, 5e-324, 1e-9])
def test_small_differences_are_ranked_despite_outliers(instruction_set, outlier, spacing):
    scores = spacing * np.random.default_rng(0).integers(60, size=(5, 120))
    scores[:, 7], scores[:, 70] = outlier, -outlier
    assert_array_equal(topk(scores, 120)[1], np.argsort(scores, kind="stable"))


def test_infinities_are_ranked(instruction_set):
    scores = np.full((1, 300), np.inf)
    scores[0, [200, 250]] = 0, -np.inf
    assert topk(scores, 4)[1].tolist() == [[250, 200, 0, 1]]
    assert topk(-scores, 4, largest=True)[1].tolist() == [[250, 200, 0, 1]]


def test_integers_beyond_float64_keep_their_order():
    values, columns = topk(2**60 + np.array([[3, 1, 2]]), 2)
    assert (values - 2**60).tolist() == columns.tolist() == [[1, 2]]


@pytest.mark.parametrize("column", [0, 200, 299])
def test_nan_raises(instruction_set, column):
    scores = np.zeros((3, 300), np.float32)
    scores[1, column] = np.nan
    with pytest.raises(ValueError, match=f"NaN at row 1, column {column}"):
        topk(scores, 2)


@pytest.mark.parametrize("k", [0, 4, 1.5, True])
def test_invalid_k_raises(k):
    with pytest.raises(ValueError, match=f"k={k} and n=3"):
        topk([[1, 2, 3]], k)
