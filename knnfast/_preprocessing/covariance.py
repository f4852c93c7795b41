"""Validates the `V` and `VI` of `metric_params`, for `seuclidean` and `mahalanobis`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from knnfast._core.arrays import Array, BoolArray, ColumnNames, FloatArray
from knnfast._core.exceptions import InputError

_VARIANCE_EXAMPLE = '{"V": np.var(X, axis=0)}'
_COVARIANCE_EXAMPLE = '{"V": np.cov(X, rowvar=False)}'

# An eigenvalue below this fraction of the largest one is a rounding error.
_RANK_TOLERANCE = 1e-12
# A negative eigenvalue can be larger, since computing a pseudo-inverse amplifies rounding errors.
_NEGATIVE_TOLERANCE = 1e-8
_MAX_PROJECTED_UNIT_RATIO = 1e3
_SAMPLE_ROWS = 33


def resolve_variances(params: Mapping[str, Any], rows: Array, names: ColumnNames) -> FloatArray:
    """Return the `V` of `seuclidean`. A variance of 0 becomes inf, so that its column is ignored."""
    if "V" not in params:
        raise ValueError(f'metric="seuclidean" needs the variances: pass metric_params={_VARIANCE_EXAMPLE}.')
    shape = (rows.shape[1],)
    variances = _to_array(params["V"], "V", shape, f"have shape {shape}, as in {_VARIANCE_EXAMPLE}").astype(
        float
    )
    if not (is_valid := variances >= 0).all():
        column = int(is_valid.argmin())
        raise InputError(
            "{argument} is {value} for {location}: pass a variance >= 0 for each column.",
            'metric_params["V"]',
            column=names[column] if names else column,
            value=str(variances[column]),
        )
    _check_columns_constant(variances == 0, rows, names)
    return np.where(variances == 0, np.inf, variances)


def resolve_inverse_covariance(params: Mapping[str, Any], rows: Array, names: ColumnNames) -> FloatArray:
    """Return the `VI` of `mahalanobis`: the one in `params`, or a pseudo-inverse of its `V`."""
    if not params:
        raise ValueError(
            f'metric="mahalanobis" needs the covariance: pass metric_params={_COVARIANCE_EXAMPLE}, '
            'or its inverse as "VI".'
        )
    if len(params) > 1:
        raise ValueError('metric_params has both the covariance "V" and its inverse "VI": pass only one.')
    ((key, values),), size = params.items(), rows.shape[1]
    requirement = f"be a {size} × {size} matrix, as in {_COVARIANCE_EXAMPLE}"
    matrix = _to_array(values, key, (size, size), requirement)
    precision = float(np.finfo(matrix.dtype).eps) if matrix.dtype.kind == "f" else 0.0
    matrix = matrix.astype(float, order="C")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f'metric_params["{key}"][{row}, {column}] is {matrix[row, column]}, but must be finite. '
            "Compute it from rows without missing or infinite values."
        )
    _check_positive_semidefinite(matrix, key, max(_NEGATIVE_TOLERANCE, 4 * precision))
    if key == "VI":
        _check_cancellation(matrix, rows)
        return matrix
    _check_columns_constant(matrix.diagonal() <= 0, rows, names)
    return _invert_covariance(matrix, max(_RANK_TOLERANCE, 4 * precision))


def _to_array(values: Any, key: str, shape: tuple[int, ...], requirement: str) -> Array:
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else np.array(array.tolist(), float)
    except TypeError, ValueError:
        raise ValueError(f'metric_params["{key}"] must contain only numbers, and {requirement}.') from None
    if array.size == 1 == shape[0]:  # np.cov returns a scalar for one column
        return array.reshape(shape)
    if array.shape != shape:
        raise ValueError(
            f'metric_params["{key}"] has shape {array.shape}, but X has {shape[0]} columns, '
            f"so it must {requirement}."
        )
    return array


def _check_columns_constant(has_zero_variance: BoolArray, rows: Array, names: ColumnNames) -> None:
    """A column can be ignored only if it adds the same term to a query's distance to every row."""
    for column in np.flatnonzero(has_zero_variance).tolist():
        if rows[:, column].min() < rows[:, column].max():
            template = (
                "{argument} has a variance of 0 for {location}, but that column of X is not constant, so its "
                "distances would be infinite. Compute the variance from all rows of X, or drop the column."
            )
            raise InputError(template, 'metric_params["V"]', column=names[column] if names else column)


def _is_positive_definite(matrix: FloatArray) -> bool:
    """Test the symmetric part by a Cholesky factorization, which is much faster than finding eigenvalues."""
    try:
        np.linalg.cholesky((matrix + matrix.T) / 2)
    except np.linalg.LinAlgError:
        return False
    return True


def _check_positive_semidefinite(matrix: FloatArray, key: str, tolerance: float) -> None:
    if _is_positive_definite(matrix):
        return
    eigenvalues = np.linalg.eigvalsh((matrix + matrix.T) / 2)
    if eigenvalues[0] < -tolerance * eigenvalues[-1]:
        raise ValueError(
            f'metric_params["{key}"] has the negative eigenvalue {eigenvalues[0]:.3g}, so it does not define '
            f"a distance. Pass metric_params={_COVARIANCE_EXAMPLE}, which may be singular."
        )


def _check_cancellation(inverse: FloatArray, rows: Array) -> None:
    """Raise if the squared distances between sample rows are no larger than their rounding errors."""
    with np.errstate(all="ignore"):
        differences = np.diff(rows[:: len(rows) // _SAMPLE_ROWS + 1].astype(float), axis=0)
        total = (differences @ inverse * differences).sum()
        total_magnitude = (abs(differences) @ abs(inverse) * abs(differences)).sum()
    if abs(total) < _RANK_TOLERANCE / 10 * total_magnitude < np.inf:
        raise ValueError(
            'With this metric_params["VI"], the distances between the rows of X are only rounding errors, as '
            "with the inverse of a singular covariance. "
            f"Pass metric_params={_COVARIANCE_EXAMPLE}, which may be singular."
        )


def _invert_covariance(covariance: FloatArray, tolerance: float) -> FloatArray:
    """Return a pseudo-inverse. The rank is that of the correlations, so the units cannot affect it."""
    inverse, varying = np.zeros_like(covariance), np.flatnonzero(covariance.diagonal() > 0)
    if not len(varying):
        return inverse
    block = np.ix_(varying, varying)
    deviations = np.sqrt(covariance.diagonal()[varying])[:, None]
    correlations = covariance[block] / deviations / deviations.T
    size = len(varying)  # no eigenvalue of a correlation matrix is larger
    if _is_positive_definite(correlations - tolerance * size * np.eye(size)):
        inverse[block] = np.linalg.inv(covariance[block])
        return inverse
    eigenvalues, eigenvectors = np.linalg.eigh((correlations + correlations.T) / 2)
    is_null, directions = eigenvalues <= tolerance * eigenvalues[-1], eigenvectors / deviations
    factor = directions[:, ~is_null] / np.sqrt(eigenvalues[~is_null])
    # The projection gives the Moore-Penrose inverse. It affects only differences outside the covariance's
    # range, but multiplies rounding errors by the squared ratio of the columns' units.
    if is_null.any() and deviations.max() <= _MAX_PROJECTED_UNIT_RATIO * deviations.min():
        null_basis = np.linalg.qr(directions[:, is_null]).Q
        factor -= null_basis @ (null_basis.T @ factor)
    inverse[block] = factor @ factor.T
    return inverse
