"""Measures how well a table suits nearest-neighbour methods."""

from typing import Any

import numpy as np
from scipy import sparse

from knnfast._backends.factory import create_backend
from knnfast._backends.subset import RowSubset
from knnfast._core.arrays import IndexArray, Rows, TableLike, is_sparse
from knnfast._core.dataframes import get_column_names, is_pandas_frame
from knnfast._core.denormals import preserve_denormals
from knnfast._core.metrics import Metric
from knnfast._core.search import SearchBackend
from knnfast._core.table_batches import count_rows
from knnfast._core.voting import TieBreak, select_classes
from knnfast._diagnosis import Diagnosis
from knnfast._preprocessing.encoding import ColumnKind
from knnfast._preprocessing.feature_space import DistanceOptions, FeatureSpace
from knnfast._preprocessing.gower import fit_gower_metric
from knnfast._preprocessing.sampling import sample_rows
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.tables import count_columns, take_rows, to_csr, to_dense_table
from knnfast._preprocessing.targets import ClassTargets, TargetLike
from knnfast._table_checks import (
    TableSample,
    count_duplicates,
    find_dominant_columns,
    find_identifier_columns,
    read_sample,
)
from knnfast._target_checks import (
    QUERY_COUNT,
    LeaveOneOut,
    find_weak_columns,
    infer_targets,
    read_target_rows,
)

# Most checks use a large sample of the table, and searches use fewer of the sampled rows as queries.
_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_ELEMENTS = 2_000_000
_RATIO_QUERIES = 200
_FARTHEST_CANDIDATES = 1000


@preserve_denormals
def diagnose(X: TableLike, y: TargetLike | None = None) -> Diagnosis:
    """Measure how well a data set suits nearest-neighbour methods, and recommend parameters.

    Missing values are counted in all rows. The other checks sample a large table with a fixed seed, so the
    result is reproducible.

    Parameters
    ----------
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The training rows. They may contain categories, dates and missing values.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        Classes, labels or regression targets. They enable the checks of features and classes.

    Returns
    -------
    diagnosis : Diagnosis
        The measurements. Printing the object shows a report, and `advice` lists the recommendations.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from knnfast import diagnose
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> diagnose(X, y).dominant_features
    ['proline']
    """
    table = sparse.csr_array(to_csr(X)) if is_sparse(X) else to_dense_table(X)
    row_count, column_count = count_rows(table), count_columns(table)
    if row_count < 2:
        raise ValueError(f"diagnose compares rows, so X needs at least 2, but has {row_count}.")
    if y is not None and (target_count := count_rows(y)) != row_count:  # type: ignore[arg-type]
        raise ValueError(f"X has {row_count} rows, but y has {target_count}.")
    sample_size = min(_MAX_SAMPLE_ROWS, max(QUERY_COUNT, _MAX_SAMPLE_ELEMENTS // column_count))
    row_indices = sample_rows(np.arange(row_count), sample_size)
    names = get_column_names(X) or range(column_count)
    sample = read_sample(table, row_indices, names)
    duplicate_count = count_duplicates(sample.rows)
    identifiers = find_identifier_columns(sample, len(row_indices) - duplicate_count)
    is_non_numeric = sample.kinds != ColumnKind.NUMBER
    is_non_numeric[list(sample.conversions)] = True

    # The other checks assume that the advice so far is followed.
    columns = np.delete(np.arange(column_count), identifiers)
    rows = sample.rows[:, columns] if identifiers else sample.rows
    dominant_columns = columns[find_dominant_columns(rows, sample.kinds[columns] == ColumnKind.NUMBER)]
    metrics = _list_candidate_metrics(sample, rows, columns, has_dominant_columns=len(dominant_columns) > 0)
    metric, target_fields = metrics[0], dict[str, Any]()
    if y is not None:
        y, has_no_target = read_target_rows(y)
        target_fields["missing_targets"] = int(has_no_target.sum())
        if len(labeled := np.flatnonzero(~has_no_target[row_indices])) >= 2:
            labeled_rows = rows[labeled] if len(labeled) < len(row_indices) else rows
            targets = infer_targets(take_rows(y, row_indices[labeled]))
            searches = [LeaveOneOut.search(labeled_rows, targets, metric) for metric in metrics]
            best = min(searches, key=LeaveOneOut.compute_error)
            metric = best.metric
            target_fields["is_scaling_harmful"] = best is not searches[0]
            target_fields["weak_features"] = [names[index] for index in columns[find_weak_columns(best)]]
            row_labels = X.index[row_indices] if is_pandas_frame(X) else row_indices
            target_fields |= _measure_classes(best, row_labels[labeled])
    return Diagnosis(
        row_count,
        column_count,
        len(row_indices),
        distance_ratio=_measure_distance_ratio(create_backend(rows, metric, "auto", None)),
        dominant_features=[names[index] for index in dominant_columns],
        non_numeric_features=[names[index] for index in np.flatnonzero(is_non_numeric)],
        missing_values={
            names[index]: int(sample.missing_counts[index]) for index in np.flatnonzero(sample.missing_counts)
        },
        duplicates=duplicate_count,
        identifier_features=[names[index] for index in identifiers],
        text_features={names[index]: conversion.kind for index, conversion in sample.conversions.items()},
        **target_fields,
    )


def _list_candidate_metrics(
    sample: TableSample, rows: Rows, columns: IndexArray, has_dominant_columns: bool
) -> list[Metric]:
    """Return the recommended distance over `columns`, followed by the unscaled one if that is an option."""
    needs_gower = sample.missing_counts[columns].any() or (sample.kinds[columns] != ColumnKind.NUMBER).any()
    if needs_gower and not is_sparse(rows):
        return [fit_gower_metric(rows, sample.is_nominal[columns])]
    scales: list[ScaleOption] = ["standard", None] if has_dominant_columns else [None]
    return [FeatureSpace.create(rows, DistanceOptions(scale=scale))[0].fit(rows).metric for scale in scales]


def _measure_distance_ratio(index: SearchBackend) -> float:
    all_rows = np.arange(len(index))
    query_indices, candidates = (
        sample_rows(all_rows, _RATIO_QUERIES),
        sample_rows(all_rows, _FARTHEST_CANDIDATES),
    )
    queries = index.rows[query_indices]
    nearest = RowSubset(index).find_nearest(queries, 1, None, query_indices).distances[:, 0]
    subset = RowSubset.select(index, candidates, "auto", None)
    farthest = subset.find_nearest(queries, len(candidates), None).distances[:, -1]
    return float(np.median(np.divide(nearest, farthest, out=np.ones(len(nearest)), where=farthest > 0)))


def _measure_classes(search: LeaveOneOut, row_labels: Any) -> dict[str, Any]:
    """Return the fields of a `Diagnosis` that need one column of classes."""
    if not (isinstance(search.targets, ClassTargets) and search.targets.is_1d):
        return {}
    (labels,) = search.targets.create_vote_labels()
    predictions = select_classes(search.neighbors, labels, TieBreak("nearest"), None)
    is_contradicted = predictions != labels.codes[search.query_indices]
    class_counts = np.bincount(labels.codes)
    return {
        "class_imbalance": float(class_counts.max() / class_counts.min()),
        "contradicted_rows": row_labels[search.query_indices[is_contradicted]].tolist(),
        "contradicted_share": float(is_contradicted.mean()),
    }
