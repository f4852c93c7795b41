"""The results of batched calls and of `explain`. Pickles name this module, so it cannot move."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike
lazy import pandas as pd

from knnfast._core.arrays import Array, FloatArray, IndexArray

_COLUMNS = ("query", "rank", "row", "distance", "target", "share")
_MAX_PRINTED_ROWS = 60
_MAX_PRINTED_FEATURES = 3
_FORMAT_BY_COLUMN = frozendict(distance="{:.6g}", share="{:.1%}")


class Batch(tuple[Any, ...]):
    """The outputs of `predict_batches` or `query_batches` for one batch of rows.

    It is a tuple in the order of the `output` argument. Each item is also available as ``batch.name`` and
    ``batch["name"]``, and ``dict(batch)`` contains all of them. NumPy converts a batch of one output to that
    output, so ``np.concatenate`` accepts a list of such batches.

    Attributes
    ----------
    prediction : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        The result of `predict`, if it was requested. Multilabel targets keep the format of `y`.
    proba : ndarray of shape (n_rows, n_classes)
        The result of `predict_proba`, if it was requested.
    distances, indices : ndarray of shape (n_rows, k)
        The neighbours, if they were requested. For a radius model, each is an array of arrays.
    """

    prediction: Array
    proba: FloatArray
    distances: Array
    indices: Array

    def __new__(cls, outputs: Iterable[object], names: Sequence[str] = ()) -> Self:
        batch = super().__new__(cls, outputs)
        # pickle passes no names, and sets them afterwards.
        vars(batch).update(zip(names, batch, strict=False))
        return batch

    def keys(self) -> Iterable[str]:
        """Return the names of the outputs."""
        return vars(self).keys()

    def __contains__(self, name: object) -> bool:
        return name in vars(self)

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self[0] if len(self) == 1 else list(self), dtype, copy=copy or None)

    def __repr__(self) -> str:
        return f"Batch({vars(self)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The result of `explain`: one entry for each query and neighbour, nearest first. It prints as a table.

    Attributes
    ----------
    query : ndarray of shape (n_entries,)
        The query's index, or its label if the queries are a pandas frame.
    rank : ndarray of shape (n_entries,)
        The neighbour's rank, from 1.
    row : ndarray of shape (n_entries,)
        The neighbour's training row index, or its label if the model was fitted on a pandas frame.
    distance : ndarray of shape (n_entries,)
        The distance from the query to the neighbour.
    target : ndarray of shape (n_entries,)
        The neighbour's target. Several outputs form a tuple.
    share : ndarray of shape (n_entries,)
        The neighbour's fraction of the query's vote.
    feature_shares : ndarray of shape (n_entries, n_features), or None
        With ``by_feature=True``, each feature's fraction of the sum that makes up the distance. An entry's
        fractions add up to 1, or are all 0 if the distance is.
    feature_names : tuple of length n_features, or None
        With ``by_feature=True``, the labels or indices of the columns.
    """

    query: Array
    rank: IndexArray
    row: Array
    distance: FloatArray
    target: Array
    share: FloatArray
    feature_shares: FloatArray | None = None
    feature_names: tuple[Hashable, ...] | None = None

    def __len__(self) -> int:
        return len(self.rank)

    def to_frame(self) -> pd.DataFrame:
        """Return the entries as a pandas frame. The shares of a feature are in the column "share_<name>"."""
        frame = pd.DataFrame({name: getattr(self, name) for name in _COLUMNS})
        if self.feature_names is None:
            return frame
        names = [f"share_{name}" for name in self.feature_names]
        return pd.concat([frame, pd.DataFrame(self.feature_shares, columns=names)], axis=1)

    def __repr__(self) -> str:
        columns = [
            [
                name,
                *(
                    _format_value(value, _FORMAT_BY_COLUMN.get(name))
                    for value in getattr(self, name)[:_MAX_PRINTED_ROWS]
                ),
            ]
            for name in _COLUMNS
        ]
        if self.feature_shares is not None and self.feature_names is not None:
            printed = self.feature_shares[:_MAX_PRINTED_ROWS]
            columns.append(
                ["largest features", *(_format_shares(row, self.feature_names) for row in printed)]
            )
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.rjust, row, widths, strict=True)) for row in zip(*columns, strict=True)]
        if len(self) > _MAX_PRINTED_ROWS:
            lines.append(f"... and {len(self) - _MAX_PRINTED_ROWS:,} more; to_frame() returns all entries")
        return "\n".join(lines)


def _format_shares(shares: FloatArray, names: Sequence[Hashable]) -> str:
    largest = np.argsort(-shares, kind="stable")[:_MAX_PRINTED_FEATURES]
    return ", ".join(
        f"{_format_value(names[index], None)}: {shares[index]:.0%}" for index in largest if shares[index]
    )


def _format_value(value: object, template: str | None) -> str:
    text = template.format(value) if template else str(value)
    return text if text.isprintable() else repr(text)
