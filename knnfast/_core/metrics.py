"""The table of metric traits, and a metric with its validated options."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from knnfast._core.array_input import to_float_array
from knnfast._core.arrays import BoolArray, FloatArray

# A larger weight could make a term that underflowed to 0 significant.
MAX_WEIGHT = 1e100

# How the metric maps to a p-norm, which gives it lower bounds. See src/dense/distance/embedding.pxi.
type Embedding = Literal[
    "p_norm",  # it is the weighted `Metric.p`-norm of x - q, or the square of that if `is_squared`
    "unit_vectors",  # half the squared L2 distance between the normalized rows
    "latitude_longitude",  # the angle between two points on the unit sphere
    "masked_l2",  # L2 over the columns that are present in both rows, scaled up to all columns
    "masked_l1",  # the weighted mean of capped absolute differences, with a fixed cost for a missing value
    "centered_rows",  # no norm: it is minus the inner product, which has bounds from 8-bit codes only
]
# What the metric counts, which gives it bounds from 8-bit codes. See src/dense/quantization/encoding.pxi.
type MismatchCount = Literal[
    "values",  # the fraction of unequal values
    "bits",  # the number of unequal bits
    "bits_over_union",  # the same, divided by the number of bits that are set in either row
]
# The term that it sums, which makes re-ranking faster. See src/dense/distance/row_major.pxi.
type RowMajorTerm = Literal["squared_difference", "absolute_difference", "squared_chord", "product"]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class MetricTraits:
    """The properties of a metric, which code tests instead of listing names. Each default is safe."""

    is_native: bool = False  # `Index` accepts it by name; it needs a `formula`
    allows_nan: bool = False  # NaN in a row is a missing value, not an error
    supports_sparse: bool = False
    supports_weights: bool = False
    supports_scale: bool = True  # False if its columns have fixed units
    is_translation_invariant: bool = False  # subtracting an offset from all rows has no effect
    is_boolean: bool = False  # it reads only whether each value is nonzero
    compares_equality: bool = False  # it reads only whether two values are equal
    accepts_categories: bool = False  # estimators encode strings, dates and categories for it
    may_be_undefined: bool = False  # a distance can be NaN
    rejects_undefined_queries: bool = False  # `kneighbors` raises, as `predict` does, if all are NaN
    undefined_remedy: str = "The metric is NaN for all of them: drop that row, or use another metric."
    required_columns: tuple[str, ...] = ()  # their meanings, if the number of columns is fixed
    packed_traits: MetricTraits | None = None  # of its variant for `np.packbits` rows, if there is one

    # The exact distance, in src/dense/distance/exact.pxi.
    min_distance: float = 0  # if it is 0, so is the distance from a row to itself
    formula: str | None = None  # a key of FORMULAS in that file
    is_squared: bool = False  # it is the square of a norm, so it can underflow
    normalizes_rows: bool = False  # the formula receives rows of unit L2 norm
    max_magnitudes: tuple[float, ...] | None = None  # the largest valid absolute value, by column
    # The cause and remedy for the error about a larger value, given the largest magnitude of each column.
    explain_magnitudes: Callable[[FloatArray], str] | None = None

    # Optimizations. With none of them, a search computes the exact distance to every row. Each asserts an
    # identity that the formula must satisfy, or else a search returns wrong neighbours.
    embedding: Embedding | None = None
    mismatch_count: MismatchCount | None = None
    row_major_term: RowMajorTerm | None = None


_MAX_LATITUDE = float(np.float32(math.pi / 2))  # float32 rounds the pole's latitude up
_MAX_LONGITUDE = 4 * math.pi


def _explain_coordinates(max_magnitudes: FloatArray) -> str:
    """Infer the unit and the column order of invalid haversine input from the range of each column."""
    first, second = max_magnitudes
    if first <= _MAX_LONGITUDE and second <= _MAX_LATITUDE:
        remedy = (
            "The longitude appears to be first: swap the two columns. If they are degrees, apply np.radians."
        )
    elif first <= 90 and second <= 720:
        remedy = "The values appear to be degrees: convert them with np.radians, and put the latitude first."
    elif first <= 720 and second <= 90:
        remedy = (
            "The values appear to be degrees, longitude first: swap the two columns and apply np.radians."
        )
    else:
        remedy = 'Remove invalid rows or, for projected coordinates, use metric="euclidean".'
    return f"Haversine takes (latitude, longitude) in radians, within ±π/2 and ±4π. {remedy}"


_P_NORM = MetricTraits(
    is_native=True, supports_weights=True, is_translation_invariant=True, embedding="p_norm"
)
_SPARSE_P_NORM = dataclasses.replace(_P_NORM, supports_sparse=True)
_WEIGHTED = MetricTraits(supports_weights=True, may_be_undefined=True)
_BOOLEAN = dataclasses.replace(_WEIGHTED, is_boolean=True)
_USER_FUNCTION = MetricTraits(supports_sparse=True, may_be_undefined=True)
_DEFAULT_TRAITS = MetricTraits(may_be_undefined=True)  # any other metric of scikit-learn

METRIC_TRAITS = frozendict(
    euclidean=dataclasses.replace(_SPARSE_P_NORM, formula="euclidean", row_major_term="squared_difference"),
    sqeuclidean=dataclasses.replace(
        _SPARSE_P_NORM, formula="sqeuclidean", is_squared=True, row_major_term="squared_difference"
    ),
    manhattan=dataclasses.replace(_SPARSE_P_NORM, formula="manhattan", row_major_term="absolute_difference"),
    chebyshev=dataclasses.replace(_P_NORM, formula="chebyshev"),
    minkowski=dataclasses.replace(_P_NORM, formula="minkowski"),
    cosine=MetricTraits(
        is_native=True,
        supports_sparse=True,
        supports_weights=True,
        formula="cosine",
        normalizes_rows=True,
        embedding="unit_vectors",
        row_major_term="squared_chord",
    ),
    hamming=MetricTraits(
        is_native=True,
        supports_weights=True,
        compares_equality=True,
        accepts_categories=True,
        packed_traits=MetricTraits(formula="packed_hamming", mismatch_count="bits"),
        formula="hamming",
        mismatch_count="values",
    ),
    haversine=MetricTraits(
        is_native=True,
        supports_scale=False,
        required_columns=("latitude", "longitude"),
        formula="haversine",
        max_magnitudes=(_MAX_LATITUDE, _MAX_LONGITUDE),
        explain_magnitudes=_explain_coordinates,
        embedding="latitude_longitude",
    ),
    nan_euclidean=dataclasses.replace(
        _P_NORM,
        allows_nan=True,
        may_be_undefined=True,
        undefined_remedy='They share no observed column. Drop or impute that row, or use metric="gower".',
        formula="nan_euclidean",
        embedding="masked_l2",
    ),
    inner_product=MetricTraits(
        is_native=True,
        supports_sparse=True,
        min_distance=-math.inf,
        formula="inner_product",
        embedding="centered_rows",
        row_major_term="product",
    ),
    # The kernels compute it without weights or scaling. The estimators leave those to SciPy.
    jaccard=dataclasses.replace(
        _BOOLEAN,
        is_native=True,
        supports_sparse=True,
        packed_traits=MetricTraits(formula="jaccard", mismatch_count="bits_over_union"),
        formula="jaccard",
        mismatch_count="bits_over_union",
    ),
    # Only the estimators accept the following names.
    gower=MetricTraits(
        allows_nan=True,
        supports_weights=True,
        supports_scale=False,
        accepts_categories=True,
        formula="gower",
        embedding="masked_l1",
    ),
    dice=_BOOLEAN,
    rogerstanimoto=_BOOLEAN,
    russellrao=_BOOLEAN,
    sokalsneath=_BOOLEAN,
    yule=_BOOLEAN,
    braycurtis=_WEIGHTED,
    canberra=dataclasses.replace(_WEIGHTED, formula="canberra"),
    correlation=dataclasses.replace(
        _WEIGHTED,
        rejects_undefined_queries=True,
        undefined_remedy="A correlation is undefined if either row is constant, with one value in all "
        'columns. Drop such rows, or use metric="cosine" or "euclidean".',
    ),
    callable=_USER_FUNCTION,
    pyfunc=_USER_FUNCTION,
    precomputed=MetricTraits(supports_sparse=True, supports_scale=False, may_be_undefined=True),
)

_P_BY_ALIAS = frozendict(
    euclidean=2.0, l2=2.0, manhattan=1.0, cityblock=1.0, l1=1.0, chebyshev=math.inf, infinity=math.inf
)
_NAME_BY_P = frozendict({2.0: "euclidean", 1.0: "manhattan", math.inf: "chebyshev"})
MINKOWSKI_NAMES = ("minkowski", "p")
NATIVE_METRIC_NAMES = frozenset(
    {*_P_BY_ALIAS, *MINKOWSKI_NAMES, *(name for name, traits in METRIC_TRAITS.items() if traits.is_native)}
)
SPARSE_METRIC_NAMES = tuple(
    name for name, traits in METRIC_TRAITS.items() if traits.is_native and traits.supports_sparse
)
_PACKED_METRIC_NAMES = tuple(name for name, traits in METRIC_TRAITS.items() if traits.packed_traits)


def get_metric_traits(metric: object) -> MetricTraits:
    """Return the traits of a canonical metric name, or of a callable."""
    return METRIC_TRAITS.get(metric, _DEFAULT_TRAITS) if isinstance(metric, str) else _USER_FUNCTION


def has_sparse_kernel(metric: object, p: object) -> bool:
    """Return True if the kernels compute the metric with this name or alias on sparse rows."""
    if not isinstance(metric, str) or metric not in NATIVE_METRIC_NAMES:
        return False
    return _resolve_alias(metric, p)[0] in SPARSE_METRIC_NAMES


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A distance with its options, validated once and then shared by every kernel call.

    Every array has one element per column. The kernels read a value as `(value - offset) / divisor`, so
    scaled rows are never stored. Gower's distance is the weighted mean of the columns' absolute differences.
    A difference is capped at 1 where `categorical` is True, and is `missing_costs` if either value is NaN.
    """

    name: str
    p: float = 2.0
    weights: FloatArray | None = None
    packed: bool = False
    offset: FloatArray | None = None
    divisor: FloatArray | None = None
    categorical: BoolArray | None = None
    missing_costs: FloatArray | None = None

    @classmethod
    def from_options(
        cls, metric: object, p: object, feature_weights: ArrayLike | None, packed: bool, column_count: int
    ) -> Self:
        """Validate the arguments of `Index`, and return the metric under its canonical name."""
        if not isinstance(packed, bool | np.bool_):
            raise TypeError(f"packed must be True or False, got {packed!r}")
        if not isinstance(metric, str) or metric not in (
            _PACKED_METRIC_NAMES if packed else NATIVE_METRIC_NAMES
        ):
            raise _create_name_error(metric, packed)
        name, power = _resolve_alias(metric, p)
        if (columns := METRIC_TRAITS[name].required_columns) and len(columns) != column_count:
            raise ValueError(
                f'metric="{name}" needs {len(columns)} columns, ({", ".join(columns)}), got {column_count}'
            )
        if feature_weights is None:
            return cls(name, power, None, bool(packed))
        if packed or METRIC_TRAITS[name].is_boolean or not METRIC_TRAITS[name].supports_weights:
            option = "packed=True" if packed else f'metric="{name}"'
            raise ValueError(f"{option} does not support feature_weights: pass feature_weights=None")
        return cls(name, power, validate_feature_weights(feature_weights, column_count))

    @property
    def traits(self) -> MetricTraits:
        traits = get_metric_traits(self.name)
        return (traits.packed_traits or traits) if self.packed else traits


def _create_name_error(metric: object, packed: bool) -> ValueError:
    if packed:
        return ValueError(f"packed=True needs a metric in {_PACKED_METRIC_NAMES}, got {metric!r}")
    return ValueError(f"metric must be one of {sorted(NATIVE_METRIC_NAMES)}, got {metric!r}")


def _resolve_alias(name: str, p: object) -> tuple[str, float]:
    """Return the canonical name and the Minkowski power, which is 2 for a metric that has none."""
    if name in _P_BY_ALIAS:
        p = _P_BY_ALIAS[name]
    elif name not in MINKOWSKI_NAMES:
        return name, 2.0
    if not isinstance(p, numbers.Real) or isinstance(p, bool) or not float(p) > 0:
        raise ValueError(f"p must be a number > 0, or inf, got {p!r}")
    return _NAME_BY_P.get(float(p), "minkowski"), float(p)


def validate_feature_weights(feature_weights: ArrayLike, column_count: int) -> FloatArray:
    """Return a float64 copy of `feature_weights`."""
    try:
        weights = to_float_array(feature_weights)
    except TypeError, ValueError:
        raise TypeError(f"feature_weights must be an array of numbers, got {feature_weights!r}") from None
    if weights.shape != (column_count,):
        raise ValueError(
            f"feature_weights must have shape ({column_count},), one per column, got {weights.shape}"
        )
    is_valid = (weights >= 0) & (weights <= MAX_WEIGHT)
    if not is_valid.all():
        column = is_valid.argmin()
        raise ValueError(f"feature_weights[{column}] is {weights[column]}: use values from 0 to {MAX_WEIGHT}")
    if not weights.any():
        raise ValueError("feature_weights are all 0: give at least one column a positive weight")
    return weights
