"""The weights of training rows. A row of weight w counts as w copies of itself."""

from typing import NamedTuple, Self

import numpy as np

from knnfast._core.arrays import FloatArray
from knnfast._core.batching import append_amortized

_MAX_SLOT_TOTAL = 2.0**62


class SampleWeights(NamedTuple):
    """Of a query's k neighbour slots, a row takes max(w, 1), or as many as remain after the nearer rows."""

    values: FloatArray
    slot_counts: FloatArray | None  # None if every row takes one slot
    slot_weights: FloatArray  # the weight of a row's vote for each slot that it takes
    slot_total: float  # over the rows of positive weight

    @classmethod
    def create(cls, values: FloatArray, slot_counts: FloatArray | None) -> Self:
        if slot_counts is None or not (slot_counts > 1).any():
            return cls(values, None, values, int(np.count_nonzero(values)))
        with np.errstate(over="ignore"):
            slot_total = min(float(slot_counts[values > 0].sum()), _MAX_SLOT_TOTAL)
        return cls(values, slot_counts, values / slot_counts, slot_total)

    @classmethod
    def from_values(cls, values: FloatArray) -> Self:
        return cls.create(values, np.maximum(values, 1))

    def concatenate(self, other: Self) -> Self:
        values = append_amortized(self.values, other.values)
        if self.slot_counts is None and other.slot_counts is None:
            return type(self)(values, None, values, self.slot_total + other.slot_total)
        parts = [
            np.ones(len(part.values)) if part.slot_counts is None else part.slot_counts
            for part in (self, other)
        ]
        return self.create(values, np.concatenate(parts))
