"""Plots of fitted models. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from knnfast._core.arrays import Array, FloatArray, TableLike
from knnfast._core.column_input import is_missing
from knnfast._core.dataframes import get_column_names
from knnfast._cv_curve import get_x_value, group_candidates, select_parameter, select_scorer
from knnfast._preprocessing.encoding import ColumnEncoder, ColumnKind, TableEncoder
from knnfast._preprocessing.tables import to_dense_table
from knnfast.estimators._parameters import check_parameter

try:
    from matplotlib import colors, pyplot, ticker
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("knnfast.plot needs Matplotlib: pip install matplotlib") from error

__all__ = ["centroid_profiles", "cv_curve", "decision_boundary", "feature_weights"]

# Okabe and Ito's palette, which color-blind readers can distinguish. The markers repeat the information.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "os^DvPX<>"
_MAX_LEGEND_ROWS = 15
_MIN_LOG_SCALE_RATIO = 30
_MAX_SLANTED_LABELS = 15
_MAX_FIXED_VALUES = 16
_MAX_VALUE_LENGTH = 30
_TITLE_WIDTH = 80

type _LegendEntry = tuple[Artist, object]


class _Style(NamedTuple):
    color: str
    marker: str


def cv_curve(model: BaseEstimator, ax: Axes | None = None) -> Axes:
    """Plot the cross-validated score against k or the shrinkage threshold, and mark the best candidate.

    Each combination of the other parameters has its own line, up to the best 7. The band around the best line
    is the standard deviation over the folds. A candidate without a numeric k or threshold is a dashed
    horizontal line. Of several scorers, the one named by `refit` is plotted, or else the first.

    Parameters
    ----------
    model : estimator
        A fitted `KNeighborsClassifierCV`, `KNeighborsRegressorCV`, `NearestShrunkenCentroid` or
        `GridSearchCV` that tried several values of `n_neighbors` or `threshold`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from knnfast import KNeighborsClassifierCV, plot
    >>> model = KNeighborsClassifierCV().fit(*load_iris(return_X_y=True))
    >>> plot.cv_curve(model).get_ylabel()
    'cross-validated accuracy'
    """
    check_is_fitted(model)
    results = getattr(model, "cv_results_", None) or {"params": [{}]}
    candidates = results["params"]
    parameter = select_parameter(candidates)
    x = np.array([get_x_value(model, candidate, parameter) for candidate in candidates])
    scorer_key, score_name = select_scorer(model, results)
    means, stds, ranks = (results[f"{field}_test_{scorer_key}"] for field in ("mean", "std", "rank"))
    ax, entries = _get_axes(ax), list[_LegendEntry]()
    lines = group_candidates(candidates, parameter, x, ranks)
    for (label, indices), style in zip(lines.items(), _list_styles(len(_COLORS)), strict=False):
        if np.isnan(x[indices[0]]):
            line = ax.axhline(means[indices[0]], color=style.color, linestyle="--")
        else:
            points = sorted(indices, key=x.__getitem__)
            (line,) = ax.plot(x[points], means[points], color=style.color, marker=style.marker, markersize=4)
            if not entries:
                lower, upper = (means - stds)[points], (means + stds)[points]
                ax.fill_between(x[points], lower, upper, color=style.color, alpha=0.15, linewidth=0)
        entries.append((line, label or ("mean score" if len(lines) == 1 else "default parameters")))
    best = getattr(model, "best_index_", np.argmin(ranks))
    if hasattr(model, "threshold_"):
        best = np.flatnonzero(x == model.threshold_)[0]
    is_k = parameter.endswith("n_neighbors")
    if np.isnan(x[best]):
        entries[0] = (entries[0][0], f"best: {means[best]:.4g} with {entries[0][1]}")
    else:
        circle = ax.scatter(x[best], means[best], s=160, facecolors="none", edgecolors="black", zorder=3)
        feature_count = f", {results['n_features'][best]:,} features" if "n_features" in results else ""
        location = f"{'k' if is_k else 'threshold'} = {x[best]:.4g}{feature_count}"
        entries.append((circle, f"best: {means[best]:.4g} at {location}"))
    if is_k and np.fmax.reduce(x) > _MIN_LOG_SCALE_RATIO * np.fmin.reduce(x):
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
    elif is_k:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _set_axis_labels(ax, "neighbours, k" if is_k else "threshold", f"cross-validated {score_name}")
    _add_legend(ax, entries)
    return ax


def decision_boundary(
    model: BaseEstimator,
    X: TableLike,
    y: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    features: Sequence[Hashable] | None = None,
    resolution: int = 200,
) -> Axes:
    """Plot a model's predictions over two numeric features, with the rows of `X` on top.

    Parameters
    ----------
    model : estimator
        A fitted classifier or regressor with one output.
    X : array-like or data frame of shape (n_samples, n_features)
        The rows to show. They also determine the range of each axis.
    y : array-like of shape (n_samples,), default=None
        The targets, which determine the color of each row. None draws the rows in gray.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a figure.
    features : sequence of two column labels or indices, default=None
        The features to plot. They are required if `X` has more than two, and the others are fixed at their
        median or mode. The title lists those values, and the legend marks each class that is not predicted
        at them.
    resolution : int, default=200
        The number of grid points along each axis.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from knnfast import KNeighborsClassifier, plot
    >>> X, y = load_iris(return_X_y=True)
    >>> model = KNeighborsClassifier().fit(X, y)
    >>> plot.decision_boundary(model, X, y, features=(2, 3)).get_xlabel()
    'feature 2'
    """
    table = to_dense_table(X)
    encoder = TableEncoder.fit(table, getattr(model, "categorical_features", None))
    rows = encoder.encode(table)
    names: list[Any] = list(get_column_names(X) or range(rows.shape[1]))
    requested: Sequence[Any] = names if features is None else features
    plotted = [names.index(feature) if feature in names else feature for feature in requested]
    numeric_names = {
        index: names[index]
        for index, column in enumerate(encoder.columns)
        if column.kind == ColumnKind.NUMBER
    }
    if len(plotted) != 2 or len(numeric_names.keys() & plotted) != 2:
        raise ValueError(
            f"Pass features=(a, b) with two of X's numeric columns, {list(numeric_names.values())}."
        )
    points = rows[:, plotted].T
    lower, upper = np.nanmin(points, axis=1), np.nanmax(points, axis=1)
    margins = np.where(lower < upper, 0.05 * (upper - lower), 1)
    grid = np.meshgrid(*np.linspace(lower - margins, upper + margins, resolution).T)
    typical_values = list(map(_compute_typical_value, encoder.columns, rows.T, strict=True))
    columns = [value.repeat(resolution**2) for value in typical_values]
    columns[plotted[0]], columns[plotted[1]] = (coordinates.ravel() for coordinates in grid)
    if isinstance(table, np.ndarray):
        queries = np.array(columns, dtype=float if table.dtype.kind in "biuf" else object).T
    else:
        library = nw.get_native_namespace(table)
        frame_type = library.table if nw.dependencies.is_pyarrow_table(table) else library.DataFrame
        queries = frame_type({name: values.tolist() for name, values in zip(names, columns, strict=True)})
    predictions = model.predict(queries)
    if np.shape(predictions) != (resolution**2,) or isinstance(predictions[0], set):
        raise ValueError("decision_boundary shows one output. Fit a model on one column of y.")
    ax = _get_axes(ax)
    if is_classifier(model):
        _draw_classes(ax, grid, predictions, points, y, model.classes_)
    else:
        _draw_values(ax, grid, predictions, points, y)
    labels = [f"feature {name}" for name in names] if isinstance(table, np.ndarray) else names
    _set_axis_labels(ax, *(labels[index] for index in plotted))
    if len(names) > 2:
        fixed_values = [
            (labels[index], value[0]) for index, value in enumerate(typical_values) if index not in plotted
        ]
        ax.set_title(_describe_fixed_values(fixed_values), fontsize="small", parse_math=False)
    return ax


def _describe_fixed_values(fixed_values: list[tuple[object, object]]) -> str:
    """Return a title that lists (feature, value) pairs, with line breaks only between pairs."""
    items = []
    for name, value in fixed_values[:_MAX_FIXED_VALUES]:
        text = str(value)
        if isinstance(value, float):
            text = f"{value:.4g}" if abs(value) < 1000 else f"{value:.10g}"
        items.append(f"{name} = {text[:_MAX_VALUE_LENGTH]}")
    if (omitted_count := len(fixed_values) - len(items)) > 0:
        items.append(f"and {omitted_count:,} more")
    lines = ["Other features at their median or mode:"]
    for item in [f"{item}," for item in items[:-1]] + items[-1:]:
        if len(lines) > 1 and len(lines[-1]) + len(item) < _TITLE_WIDTH:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return "\n".join(lines)


def _compute_typical_value(column: ColumnEncoder, encoded: FloatArray) -> Array:
    """Return a column's decoded median or mode, as an array of one element."""
    observed = encoded[~np.isnan(encoded)]
    if not len(observed):
        return np.array([np.nan])
    is_categorical = column.kind == ColumnKind.CATEGORY
    value = np.bincount(observed.astype(int)).argmax() if is_categorical else np.median(observed)
    return np.fromiter(column.decode(np.array([value], float)), object)


def _draw_classes(
    ax: Axes,
    grid: Sequence[FloatArray],
    predictions: Array,
    points: FloatArray,
    y: ArrayLike | None,
    classes: Array,
) -> None:
    labels = [] if y is None else np.ravel(y).tolist()
    observed = (label for label in [*predictions.tolist(), *labels] if not is_missing(label))
    code_by_label = {label: code for code, label in enumerate(dict.fromkeys([*classes.tolist(), *observed]))}
    styles = _list_styles(len(code_by_label))
    regions = np.reshape([code_by_label[label] for label in predictions.tolist()], grid[0].shape)
    # The pale regions need a gray border between them, which has the code -1.
    is_border = (
        np.diff(regions, axis=0, append=regions[-1:]) | np.diff(regions, append=regions[:, -1:])
    ) != 0
    regions[is_border] = -1
    tints = [0.25 * np.array(colors.to_rgb(style.color)) + 0.75 for style in styles]
    palette = colors.ListedColormap(np.array([colors.to_rgb("gray"), *tints]))
    ax.pcolormesh(*grid, regions, cmap=palette, vmin=-1.5, vmax=len(styles) - 0.5, rasterized=True)
    point_codes = np.array([code_by_label.get(label, -1) for label in labels] or [-1] * points.shape[1])
    if (is_unlabeled := point_codes < 0).any():
        ax.scatter(points[0, is_unlabeled], points[1, is_unlabeled], s=8, color="dimgray")
    handles = [
        ax.scatter(
            points[0, point_codes == code],
            points[1, point_codes == code],
            s=24,
            color=color,
            marker=marker,
            edgecolors="white",
            linewidths=0.4,
        )
        for code, (color, marker) in enumerate(styles)
    ]
    predicted = set(predictions.tolist())
    legend_labels = [
        label if label in predicted else f"{label} (not predicted here)" for label in code_by_label
    ]
    _add_legend(ax, zip(handles, legend_labels, strict=True))


def _draw_values(
    ax: Axes, grid: Sequence[FloatArray], predictions: Array, points: FloatArray, y: ArrayLike | None
) -> None:
    targets = None if y is None else np.ravel(y).astype(float)
    all_values = np.append(predictions, [] if targets is None else targets)
    color_scale: dict[str, Any] = {
        "cmap": "viridis",
        "norm": colors.Normalize(np.nanmin(all_values), np.nanmax(all_values)),
    }
    mesh = ax.pcolormesh(*grid, predictions.reshape(grid[0].shape), rasterized=True, **color_scale)
    fill: dict[str, Any] = {"color": "dimgray"} if targets is None else {"c": targets, **color_scale}
    ax.scatter(points[0], points[1], s=24, edgecolors="white", linewidths=0.6, **fill)
    ax.figure.colorbar(mesh, ax=ax, label="prediction")


def centroid_profiles(model: BaseEstimator, ax: Axes | None = None, *, max_features: int = 30) -> Axes:
    """Plot each class centroid's deviation from the overall mean, on the features where it is largest.

    Features that shrinkage has eliminated are omitted.

    Parameters
    ----------
    model : estimator
        A fitted `NearestCentroid` or `NearestShrunkenCentroid`.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a figure.
    max_features : int, default=30
        The largest number of features to show.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from knnfast import NearestCentroid, plot
    >>> model = NearestCentroid().fit(*load_iris(return_X_y=True))
    >>> len(plot.centroid_profiles(model).get_xticks())
    4
    """
    check_is_fitted(model)
    if not hasattr(model, "deviations_"):
        raise TypeError(f"centroid_profiles needs a centroid classifier, not {type(model).__name__}.")
    max_deviations = np.abs(model.deviations_).max(axis=0)
    if not (active_count := int(np.count_nonzero(max_deviations))):
        raise ValueError(
            "Shrinkage eliminated every feature, so there is nothing to draw. Lower the threshold."
        )
    shown = np.argsort(-max_deviations, kind="stable")[: min(active_count, max_features)]
    ax, class_count, entries = _get_axes(ax), len(model.classes_), list[_LegendEntry]()
    for code, (color, marker) in enumerate(_list_styles(class_count)):
        deviations = model.deviations_[code, shown]
        x = (np.arange(len(shown)) + 0.6 * ((code + 0.5) / class_count - 0.5))[deviations != 0]
        deviations = deviations[deviations != 0]
        ax.vlines(x, 0, deviations, color=color)
        entries.append((ax.scatter(x, deviations, s=24, color=color, marker=marker), model.classes_[code]))
    ax.axhline(0, color="dimgray", linewidth=0.8)
    names = getattr(model, "feature_names_in_", np.arange(len(max_deviations)))[shown]
    ax.set_xticks(
        range(len(shown)),
        map(str, names),
        rotation=45 if len(shown) <= _MAX_SLANTED_LABELS else 90,
        ha="right",
        rotation_mode="anchor",
        parse_math=False,
    )
    subset = f" (the strongest {len(shown)} of {active_count:,})" if len(shown) < active_count else ""
    _set_axis_labels(ax, f"feature{subset}", "centroid − overall mean, in standard errors")
    _add_legend(ax, entries)
    return ax


def feature_weights(model: BaseEstimator, ax: Axes | None = None, *, max_features: int = 30) -> Axes:
    """Plot the feature weights that a model uses, as bars with the largest at the top.

    Parameters
    ----------
    model : estimator
        A fitted neighbour estimator or CV estimator. Without `feature_weights`, every weight is 1.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a figure.
    max_features : int, default=30
        The largest number of features to show, >= 1.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from knnfast import KNeighborsClassifier, plot
    >>> model = KNeighborsClassifier(1, feature_weights=[1, 3]).fit([[0, 0], [1, 1]], [0, 1])
    >>> [label.get_text() for label in plot.feature_weights(model).get_yticklabels()]
    ['1', '0']
    """
    check_is_fitted(model)
    check_parameter("max_features", max_features)
    if not hasattr(model, "feature_weights_"):
        raise TypeError(f"feature_weights needs a neighbour estimator, not {type(model).__name__}.")
    weights = np.ones(model.n_features_in_) if model.feature_weights_ is None else model.feature_weights_
    shown = np.argsort(-weights, kind="stable")[:max_features]
    names = getattr(model, "feature_names_in_", np.arange(len(weights)))[shown]
    ax = _get_axes(ax)
    ax.barh(range(len(shown)), weights[shown], color=_COLORS[0])
    ax.set_yticks(range(len(shown)), map(str, names), parse_math=False)
    ax.yaxis.set_inverted(True)
    subset = f" (the largest {len(shown)} of {len(weights):,})" if len(shown) < len(weights) else ""
    _set_axis_labels(ax, "weight", f"feature{subset}")
    return ax


def _get_axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _list_styles(count: int) -> list[_Style]:
    return [_Style(_COLORS[index % len(_COLORS)], _MARKERS[index % len(_MARKERS)]) for index in range(count)]


def _set_axis_labels(ax: Axes, x_label: object, y_label: object) -> None:
    ax.set_xlabel(str(x_label), parse_math=False)
    ax.set_ylabel(str(y_label), parse_math=False)


def _add_legend(ax: Axes, entries: Iterable[_LegendEntry]) -> None:
    handles, labels = zip(*entries, strict=True)
    position: dict[str, Any] = (
        {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(labels) > len(_COLORS) + 1 else {}
    )
    column_count = 1 + len(labels) // _MAX_LEGEND_ROWS
    legend = ax.legend(handles, ["-"] * len(labels), fontsize="small", ncols=column_count, **position)
    # The labels are set afterwards, since Matplotlib drops one that starts with "_" and typesets "$".
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=str(label), parse_math=False)
