"""Every external metric matches a reference, whatever the batches, blocks, dtype and memory order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference
from support.external_metrics import BOOLEAN_METRICS, compute_external_distances

from knnfast import NearestNeighbors
from knnfast._backends import distance_functions, pairwise, transformed
from knnfast.estimators._queries import NearestQuery

ROW_COUNT, QUERY_COUNT = 60, 12
WEIGHTED_METRICS = (*BOOLEAN_METRICS, "braycurtis", "canberra", "correlation")


def compute_lorentzian_distance(u, v):
    return np.log1p(np.abs(u - v)).sum()


def draw_rows(rng, kind, column_count):
    shape = ROW_COUNT + QUERY_COUNT, column_count
    rows = rng.integers(-2, 3, shape) if kind == "integers" else rng.normal(size=shape).astype(np.float32)
    rows[rng.random(shape) < 0.3] = 0
    rows[[2, 3, 4, ROW_COUNT + 1]] = 0
    rows[[20, ROW_COUNT + 2]] = 1
    rows[[40, ROW_COUNT + 3]] = rows[9]
    return rows[:ROW_COUNT], rows[ROW_COUNT:]


def draw_params(rng, key, column_count):
    if key in ("w", "V"):
        return {key: rng.uniform(0.5, 2, column_count)}
    if key in ("VI", "singular_VI"):
        factor = rng.normal(size=(column_count, column_count + 3 if key == "VI" else column_count // 2))
        return {"VI": factor @ factor.T}
    return {}


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(pairwise.PairwiseBackend, "_get_block_size", lambda *_: 25)
    monkeypatch.setattr(transformed.TransformedBackend, "_get_block_size", lambda *_: 2)
    monkeypatch.setattr(transformed, "_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(pairwise, "_BATCH_DISTANCES", 200)
    monkeypatch.setattr(distance_functions, "_TERMS_PER_CALL", 500)


@pytest.mark.parametrize(("kind", "column_count"), [("integers", 4), ("integers", 19), ("floats", 37)])
@pytest.mark.parametrize(
    ("metric", "param_key"),
    [
        *((metric, key) for metric in WEIGHTED_METRICS for key in (None, "w")),
        ("seuclidean", "V"),
        ("mahalanobis", "VI"),
        ("mahalanobis", "singular_VI"),
        (compute_lorentzian_distance, None),
    ],
)
def test_neighbors_are_independent_of_batching(metric, param_key, kind, column_count, monkeypatch):
    # Constant queries test the correlation backend too, although `kneighbors` rejects them.
    monkeypatch.setattr(NearestQuery, "check_neighbors", lambda *_: None)
    rng = np.random.default_rng(column_count)
    rows, queries = draw_rows(rng, kind, column_count)
    params = draw_params(rng, param_key, column_count)
    model = NearestNeighbors(metric=metric, metric_params=params).fit(rows)

    distances, indices = model.kneighbors(queries, ROW_COUNT)
    matrix = np.empty_like(distances)
    np.put_along_axis(matrix, indices, distances, axis=1)
    expected_matrix = compute_external_distances(queries, rows, metric, **params)
    if metric == "correlation":  # SciPy's weighted mean of a constant row has a rounding error
        expected_matrix[np.ptp(queries, axis=1) == 0] = expected_matrix[:, np.ptp(rows, axis=1) == 0] = np.nan
    assert_allclose(matrix, expected_matrix, rtol=1e-10, atol=1e-12)
    assert_array_equal((distances, indices), reference.select_nearest(matrix, ROW_COUNT))

    for batch_size in (1, 5):
        for start in range(0, QUERY_COUNT, batch_size):
            batch = slice(start, start + batch_size)
            assert_array_equal(
                model.kneighbors(queries[batch], 7), (distances[batch, :7], indices[batch, :7])
            )
    many_queries = np.tile(queries, (1 if callable(metric) else 20, 1))
    assert_array_equal(model.kneighbors(many_queries, 7)[0][:QUERY_COUNT], distances[:, :7])

    use_small_blocks(monkeypatch)
    model.fit(np.asfortranarray(rows[:10], float)).partial_fit(rows[10:])
    queries, radius = np.asfortranarray(queries, float), np.nanmedian(matrix)
    for k in (7, ROW_COUNT):
        assert_array_equal(model.kneighbors(queries, k), (distances[:, :k], indices[:, :k]))
    graph = model.radius_neighbors_graph(queries, radius, "distance")
    expected_csr = reference.select_within_radius(matrix, radius)
    for actual, expected in zip((graph.data, graph.indices, graph.indptr), expected_csr, strict=True):
        assert_array_equal(actual, expected)
