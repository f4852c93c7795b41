"""The report that `diagnose` returns. Pickles name this module, so it cannot move."""

import dataclasses
import textwrap
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal

from knnfast._core.text_columns import describe_conversion_calls

_MIN_ROWS_PER_FEATURE = 5
_MAX_DISTANCE_RATIO = 0.5
_HIGH_CLASS_IMBALANCE = 3
_MAX_CONTRADICTED_SHARE = 0.1
_MAX_LISTED_NAMES = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`. It prints as a report with advice.

    Columns and rows are identified by a data frame's labels, or otherwise by index. The shape, the missing
    values and targets, and `text_features` describe all rows. The other attributes describe the sampled rows.

    Attributes
    ----------
    n_rows, n_features : int
        The shape of `X`.
    n_sampled : int
        The number of rows that were examined.
    rows_per_feature : float
        ``n_rows / n_features``.
    distance_ratio : float
        The median over rows of the nearest distance divided by the farthest.
    dominant_features : list
        A few columns that account for 90% of the variance because of their scale, if there are any.
    non_numeric_features : list
        The columns that contain text, categories, dates or durations.
    missing_values : dict
        The number of missing values in each column that has any, including "?" in `text_features`.
    duplicates : int
        The number of rows that equal an earlier row.
    missing_targets : int
        The number of rows whose target is missing.
    weak_features : list
        Columns with a low ReliefF weight that can all be dropped without raising the leave-one-out error.
    class_imbalance : float or None
        The size of the largest class divided by that of the smallest. This attribute and the next two are
        None unless `y` is one column of classes.
    contradicted_rows : list or None
        Of up to 2,000 rows, those whose 5 nearest neighbours vote for another class.
    contradicted_share : float or None
        The fraction of those rows that are contradicted.
    identifier_features : list
        The columns that appear to number or name the rows.
    text_features : dict
        "numbers" or "dates" for each column that stores those as text.
    is_scaling_harmful : bool
        Whether there are dominant features, but standard scaling raises the leave-one-out error.
    advice : list of str
        A description of each problem, with its remedy.
    """

    n_rows: int
    n_features: int
    n_sampled: int
    distance_ratio: float
    dominant_features: list[Hashable]
    non_numeric_features: list[Hashable]
    missing_values: dict[Hashable, int]
    duplicates: int
    missing_targets: int = 0
    weak_features: list[Hashable] = dataclasses.field(default_factory=list)
    class_imbalance: float | None = None
    contradicted_rows: list[Hashable] | None = None
    contradicted_share: float | None = None
    identifier_features: list[Hashable] = dataclasses.field(default_factory=list)
    text_features: dict[Hashable, Literal["numbers", "dates"]] = dataclasses.field(default_factory=dict)
    is_scaling_harmful: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Diagnosis(**state)))  # a pickle from release 0.1 lacks some fields

    @property
    def rows_per_feature(self) -> float:
        return self.n_rows / self.n_features

    @property
    def advice(self) -> list[str]:
        return list(self._iter_advice())

    def _iter_column_advice(self) -> Iterator[str]:
        """Yield the advice about types, missing values and scales. No item conflicts with another."""
        if self.identifier_features:
            yield (
                f"Features that appear to identify the rows: {_format_names(self.identifier_features)}. Drop "
                "them, unless they are measurements. In sorted data they reveal y, but not for new rows."
            )
        text_features = {
            name: kind for name, kind in self.text_features.items() if name not in self.identifier_features
        }
        for kind in dict.fromkeys(text_features.values()):
            names = _format_names(name for name in text_features if text_features[name] == kind)
            yield (
                f"Features that store {kind} as text: {names}. Convert each column with "
                f"{describe_conversion_calls(kind)}, and run diagnose again."
            )
        covered = {*self.identifier_features, *text_features}
        non_numeric = [name for name in self.non_numeric_features if name not in covered]
        incomplete = [name for name in self.missing_values if name not in covered]
        if non_numeric:
            yield f'Non-numeric features: {_format_names(non_numeric)}. Use metric="gower".'
        if incomplete:
            remedy = (
                'Use metric="gower", or impute them with KNNImputer(metric="gower").'
                if non_numeric
                else 'Use metric="gower" or "nan_euclidean", or impute them with KNNImputer.'
            )
            yield f"Features with missing values: {_format_names(incomplete)}. {remedy}"
        # Gower distance scales the columns itself, and does not accept `scale`.
        if self.dominant_features and not non_numeric and not self.is_scaling_harmful:
            exception = ', except with metric="gower"' if incomplete else ""
            yield (
                "Features that dominate the distance because of their scale: "
                f'{_format_names(self.dominant_features)}. Use scale="standard"{exception}.'
            )

    def _iter_advice(self) -> Iterator[str]:
        yield from self._iter_column_advice()
        if self.missing_targets:
            yield f"y is missing in {self.missing_targets:,} rows. Drop them before fit."
        # PCA ignores y, and often discards the directions that predict it.
        if self.rows_per_feature < _MIN_ROWS_PER_FEATURE:
            yield (
                f"There are fewer than {_MIN_ROWS_PER_FEATURE} rows per feature. Use NearestShrunkenCentroid "
                'to predict classes, or feature_weights="relief". If there is no y, reduce the columns with '
                "PCA."
            )
        if self.distance_ratio > _MAX_DISTANCE_RATIO:
            yield (
                'The nearest rows are almost as far away as the farthest. Use feature_weights="relief". If '
                "there is no y, reduce the columns with PCA."
            )
        if self.weak_features:
            yield (
                f"Features that do not help to predict y: {_format_names(self.weak_features)}. "
                "Drop the columns in weak_features."
            )
        if (self.class_imbalance or 0) >= _HIGH_CLASS_IMBALANCE:
            yield (
                "Class imbalance biases the vote towards the large classes. If the small classes matter as "
                'much, use class_weight="balanced", which trades accuracy for balanced accuracy.'
            )
        if self.duplicates:
            yield "Duplicates vote twice, and bias cross-validation scores upward. Drop accidental ones."
        if (self.contradicted_share or 0) > _MAX_CONTRADICTED_SHARE:
            yield (
                "Many rows are contradicted by their neighbours: classes overlap, or labels are noisy. "
                "Let KNeighborsClassifierCV select k."
            )

    def __repr__(self) -> str:
        measurements = {
            "rows per feature": f"{self.rows_per_feature:,.2f}",
            "nearest / farthest": f"{self.distance_ratio:.2f}",
            "missing values": f"{sum(self.missing_values.values()):,}",
            "duplicate rows": f"{self.duplicates:,}",
        }
        if self.contradicted_rows is not None:
            rows = f" (rows {_format_names(self.contradicted_rows)})" if self.contradicted_rows else ""
            measurements["largest / smallest class"] = f"{self.class_imbalance:,.1f}"
            measurements["contradicted rows"] = f"{self.contradicted_share:.1%}{rows}"
        sample = f", measured on a sample of {self.n_sampled:,}" if self.n_sampled < self.n_rows else ""
        lines = [f"{self.n_rows:,} rows, {self.n_features:,} features{sample}"]
        lines += [f"  {name:<26}{value}" for name, value in measurements.items()]
        advice = [
            textwrap.fill(text, 100, initial_indent="  - ", subsequent_indent="    ") for text in self.advice
        ]
        return "\n".join([*lines, *(["Advice", *advice] if advice else ["No problem found."])])


def _format_names(names: Iterable[Hashable]) -> str:
    quoted = list(map(repr, names))
    listed, omitted_count = ", ".join(quoted[:_MAX_LISTED_NAMES]), len(quoted) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
