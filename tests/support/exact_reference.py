"""The true distances, from exact rational arithmetic, and the rounding error that is accepted around them.

Sums are `Fraction`s. Roots, powers and sines are `Decimal`s of 40 digits. With n columns, the accepted
relative error is (n + 4) ulps, or:

- for minkowski, that divided by min(p, 1), plus 2 |ln x| ulps for the most extreme x among the distance and
  the differences, because 1 / p is rounded;
- for haversine, that error in the chord, plus an ulp of the longitude difference if that exceeds π;
- for cosine, an absolute error of (n + 4) ulps of 1 in the chord, since normalization rounds each coordinate;
- for the inner product, that fraction of the sum of the terms' magnitudes, and any value if that overflows.

A subnormal distance may also be off by one subnormal step.
"""

import decimal
import itertools
import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

CONTEXT = decimal.Context(prec=40, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
ULP, SUBNORMAL_STEP, INFINITY = Decimal(sys.float_info.epsilon), Decimal(math.ulp(0)), Decimal("inf")


class Interval(NamedTuple):
    """The accepted values of a distance. Both ends are inf if it is undefined."""

    low: Decimal
    high: Decimal


def compute_intervals(query, rows, metric):
    """Return the `Interval` of each row. The true distances are between the rows as scaled in float64."""
    offset = 0 if metric.offset is None else metric.offset
    divisor = 1 if metric.divisor is None else metric.divisor
    query, rows = (((array.astype(float) - offset) / divisor).tolist() for array in (query, rows))
    weights = (
        [Fraction(1)] * len(query) if metric.weights is None else list(map(Fraction, metric.weights.tolist()))
    )
    with decimal.localcontext(CONTEXT):
        tolerance = (len(query) + 4) * ULP
        if metric.name == "cosine":
            return [_bound_cosine(query, row, weights, tolerance) for row in rows]
        if metric.name == "inner_product":
            return [_bound_product(query, row, tolerance) for row in rows]
        if metric.name == "jaccard":
            return [_bound_jaccard(query, row) for row in rows]
        if metric.name == "haversine":
            return [_bound_haversine(query, row, tolerance) for row in rows]
        return [_bound_sum(query, row, weights, metric, tolerance) for row in rows]


def _to_decimal(fraction):
    numerator, denominator = fraction.as_integer_ratio()
    return Decimal(numerator) / denominator


def _widen(low, high):
    """Add the rounding of a subnormal result. A positive distance must not become 0."""
    if high == 0:
        return Interval(low, high)
    return Interval(max(low - SUBNORMAL_STEP, min(low, SUBNORMAL_STEP)), high + SUBNORMAL_STEP)


def _bound_sum(query, row, weights, metric, tolerance):
    differences = [
        None if math.isnan(q) or math.isnan(x) else abs(Fraction(q) - Fraction(x))
        for q, x in zip(query, row, strict=True)
    ]
    terms = [(w, d) for w, d in zip(weights, differences, strict=True) if w and d is not None]
    if metric.name == "gower":
        costs = [
            Fraction(missing_cost) if d is None else min(d, 1) if is_categorical else d
            for d, is_categorical, missing_cost in zip(
                differences, metric.categorical, metric.missing_costs.tolist(), strict=True
            )
        ]
        distance = _to_decimal(sum(w * cost for w, cost in zip(weights, costs, strict=True)) / sum(weights))
    elif not terms:
        return Interval(INFINITY, INFINITY)
    elif metric.name == "hamming":
        distance = _to_decimal(sum(w for w, d in terms if d) / sum(weights))
    elif metric.name == "chebyshev":
        distance = _to_decimal(max(d for _, d in terms))
    elif metric.name == "manhattan":
        distance = _to_decimal(sum(w * d for w, d in terms))
    elif metric.name == "minkowski":
        p = Decimal(metric.p)
        distance = sum(_to_decimal(w) * _to_decimal(d) ** p for w, d in terms) ** (1 / p)
        exponents = [abs(x.adjusted()) + 1 for x in [distance, *(_to_decimal(d) for _, d in terms)] if x]
        tolerance = tolerance / min(p, 1) + 2 * Decimal(math.log(10)) * max(exponents, default=0) * ULP
    else:
        square = _to_decimal(sum(w * d * d for w, d in terms) * sum(weights) / sum(w for w, _ in terms))
        distance = square if metric.name == "sqeuclidean" else square.sqrt()
    return _widen(distance / (1 + tolerance), distance * (1 + tolerance))


def _bound_product(query, row, tolerance):
    terms = [Fraction(q) * Fraction(x) for q, x in zip(query, row, strict=True) if q and x]
    distance, magnitude = _to_decimal(-sum(terms)), _to_decimal(sum(map(abs, terms)))
    error = tolerance * magnitude + len(terms) * SUBNORMAL_STEP
    if magnitude * (1 + tolerance) >= sys.float_info.max:
        error = INFINITY
    return Interval(distance - error, distance + error)


def _bound_jaccard(query, row):
    pairs = [(q != 0, x != 0) for q, x in zip(query, row, strict=True) if q or x]
    distance = Decimal(sum(q != x for q, x in pairs) / max(len(pairs), 1))
    return Interval(distance, distance)


def _bound_cosine(query, row, weights, tolerance):
    columns = [(w, Fraction(q), Fraction(x)) for w, q, x in zip(weights, query, row, strict=True) if w]
    if not any(q and x for _, q, x in columns):
        distance = Decimal(any(q or x for _, q, x in columns))
        return Interval(distance, distance)
    product = sum(w * q * x for w, q, x in columns)
    squared_cosine = product**2 / (
        sum(w * q * q for w, q, _ in columns) * sum(w * x * x for w, _, x in columns)
    )
    magnitude = _to_decimal(squared_cosine).sqrt()
    distance = _to_decimal(1 - squared_cosine) / (1 + magnitude) if product > 0 else 1 + magnitude
    chord = (2 * distance).sqrt()
    return Interval(max(chord - tolerance, Decimal(0)) ** 2 / 2, (chord + tolerance) ** 2 / 2)


def _sum_taylor_series(x, first_power):
    """Return sin(x) if `first_power` is 1, and cos(x) if it is 0."""
    with decimal.localcontext(prec=70):
        total = term = x if first_power else Decimal(1)
        for power in itertools.count(first_power + 2, 2):
            term *= -x * x / (power * (power - 1))
            if total + term == total:
                break
            total += term
    return total


def _bound_haversine(query, row, tolerance):
    latitude, longitude = (_to_decimal(Fraction(x) - Fraction(q)) for q, x in zip(query, row, strict=True))
    cosines = _sum_taylor_series(Decimal(query[0]), 0) * _sum_taylor_series(Decimal(row[0]), 0)
    square = _sum_taylor_series(latitude / 2, 1) ** 2 + cosines * _sum_taylor_series(longitude / 2, 1) ** 2
    half_chord = square.sqrt()
    error = half_chord * tolerance + (abs(longitude) * ULP if abs(longitude) > math.pi else 0)
    ends = max(half_chord - error, Decimal(0)), min(half_chord + error, Decimal(1))
    return _widen(*(2 * (Decimal(math.asin(x)) if x > 1e-20 else x) for x in ends))
