"""The three kinds of `y`. Each is stored as the voting kernels read it, and decodes to the user's format.

Targets are immutable, and share no memory with `y`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence, Set
from typing import Any, Literal

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from knnfast._core import serialization
from knnfast._core.arrays import (
    Array,
    ColumnNames,
    CsrMatrix,
    FloatArray,
    IndexArray,
    SparseMatrix,
    is_sparse,
    to_object_array,
)
from knnfast._core.column_input import find_missing, is_missing, is_vector
from knnfast._core.dataframes import get_column_names
from knnfast._core.exceptions import warn_caller
from knnfast._core.sparse_input import to_rows, to_sparse
from knnfast._core.validation import check_column_names, reject_elements, to_matrix
from knnfast._core.voting import VoteLabels
from knnfast._preprocessing.labels import (
    factorize,
    find_class_indices,
    get_unique_labels,
    merge_classes,
    read_targets,
    to_label_array,
)

type TargetLike = ArrayLike | SparseMatrix | Sequence[Hashable | Set[Hashable]]
# Usually an array. A multilabel model returns a sparse matrix or a list of sets if `y` was one,
# and several outputs give a list of arrays. `Any` lets a type checker accept those uses without a cast.
type ArrayOutput = Array | Any
type ClassList = Collection[Any]  # the labels of one output, or one collection of labels per output

type Targets = RegressionTargets | ClassTargets | MultilabelTargets
type LabelTargets = ClassTargets | MultilabelTargets

_MISSING_TARGET_REMEDY = "A target cannot be missing: drop that row or impute it."


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionTargets:
    values: FloatArray  # shape (rows, outputs)
    is_1d: bool
    column_names: ColumnNames = None  # of `y`, if it is a data frame

    def __len__(self) -> int:
        return len(self.values)

    @property
    def output_count(self) -> int:
        return self.values.shape[1]

    def describe_rows(self, row_indices: IndexArray) -> Array:
        """Return one printable value for each row."""
        return _to_one_value_per_row(self.values[row_indices])

    def get_output_bytes(self, with_probabilities: bool) -> int:
        """Estimate the memory that the prediction of one query needs."""
        return 16 * self.output_count

    def append(self, y: TargetLike, classes: ClassList | None = None) -> RegressionTargets:
        check_column_names(self.column_names, y, "y")
        new = encode_regression_targets(y)
        check_output_count(self.output_count, new.output_count)
        return dataclasses.replace(self, values=np.concatenate([self.values, new.values]))


@dataclasses.dataclass(frozen=True, eq=False)
class ClassTargets:
    """One class for each row and output."""

    classes: list[Array]  # the sorted classes of each output
    codes: NDArray[np.int32]  # indices into `classes`, shape (outputs, rows)
    column_names: ColumnNames = None

    def __len__(self) -> int:
        return self.codes.shape[1]

    @property
    def output_count(self) -> int:
        return len(self.classes)

    @property
    def is_1d(self) -> bool:
        return len(self.classes) == 1

    @property
    def public_classes(self) -> ArrayOutput:
        """The value of an estimator's `classes_`."""
        return self.classes[0] if self.is_1d else self.classes

    def decode(self, codes: Sequence[Array] | Array) -> Array:
        """Convert one array of codes per output to labels in the shape of `y`."""
        if len(self.classes) == 1:
            return self.classes[0].take(codes[0])
        return np.stack(list(map(np.take, self.classes, codes, strict=True)), axis=-1)

    def take(self, rows: IndexArray | slice) -> Array:
        return self.decode(self.codes[:, rows])

    def describe_rows(self, row_indices: IndexArray) -> Array:
        labels = self.take(row_indices)
        return labels if self.is_1d else _to_one_value_per_row(labels)

    def get_output_bytes(self, with_probabilities: bool) -> int:
        bytes_per_class = 8 if with_probabilities else 0
        return sum(16 + 2 * classes.itemsize + bytes_per_class * len(classes) for classes in self.classes)

    def sum_class_weights(self, sample_weight: FloatArray | None) -> list[Array]:
        """Return the total sample weight of each class, for each output."""
        outputs = zip(self.classes, self.codes, strict=True)
        return [np.bincount(codes, sample_weight, len(classes)) for classes, codes in outputs]

    def create_vote_labels(self) -> list[VoteLabels]:
        return [
            VoteLabels(codes, len(classes)) for classes, codes in zip(self.classes, self.codes, strict=True)
        ]

    def append(self, y: TargetLike, classes: ClassList | None = None) -> ClassTargets:
        check_column_names(self.column_names, y, "y")
        new = _encode_classes(to_label_array(y))
        check_output_count(self.output_count, new.output_count)
        old, new = self.add_classes(new.public_classes), new.add_classes(self.public_classes)
        return dataclasses.replace(old, codes=np.hstack([old.codes, new.codes])).add_classes(classes)

    def add_classes(self, classes: ClassList | None) -> ClassTargets:
        """Return the same targets with additional classes, which need not occur in any row."""
        if classes is None:
            return self
        classes_by_output = [classes] if self.is_1d else classes
        check_output_count(self.output_count, len(classes_by_output), "classes")
        merged = [
            merge_classes(old, new if isinstance(new, np.ndarray) else _to_class_array(new))
            for old, new in zip(self.classes, classes_by_output, strict=True)
        ]
        codes = [
            codes if len(new) == len(old) else find_class_indices(old, new)[codes]
            for new, old, codes in zip(merged, self.classes, self.codes, strict=True)
        ]
        return ClassTargets(merged, np.array(codes, np.int32), self.column_names)


@dataclasses.dataclass(frozen=True, eq=False)
class MultilabelTargets:
    """Any number of labels for each row. Each label is an output with the classes 0 and 1."""

    matrix: CsrMatrix  # the 0/1 indicator matrix, in the dtype of `y`
    format: Literal["dense", "csr_matrix", "csr_array", "sets"]  # the format of `y`
    names: Array | None = None  # for "sets", the sorted labels
    column_names: ColumnNames = None
    is_1d = False

    def __len__(self) -> int:
        return self.matrix.shape[0]

    @property
    def output_count(self) -> int:
        return self.matrix.shape[1]

    @property
    def classes(self) -> list[Array]:
        return [np.array([0, 1], self.matrix.dtype)] * self.output_count

    @property
    def public_classes(self) -> ArrayOutput:
        return self.classes if self.names is None else self.names

    @functools.cached_property
    def max_labels_per_row(self) -> int:
        return int(np.diff(self.matrix.indptr).max(initial=0))

    def decode(self, indicators: CsrMatrix) -> ArrayOutput:
        """Convert an indicator matrix to the format of `y`."""
        if self.names is not None:
            names = self.names[indicators.indices].tolist()
            return [set(names[start:stop]) for start, stop in itertools.pairwise(indicators.indptr.tolist())]
        matrix_type: Any = sparse.csr_matrix if self.format == "csr_matrix" else sparse.csr_array
        matrix = matrix_type(indicators, dtype=self.matrix.dtype)
        matrix.sort_indices()
        return matrix.toarray() if self.format == "dense" else matrix

    def take(self, rows: IndexArray | slice) -> ArrayOutput:
        return self.decode(self.matrix[rows])

    def describe_rows(self, row_indices: IndexArray) -> Array:
        if self.format == "sets":
            return to_object_array(list(self.take(row_indices)))
        return _to_one_value_per_row(self.matrix[row_indices].toarray())

    def get_output_bytes(self, with_probabilities: bool) -> int:
        bytes_per_column = 40 if with_probabilities else 8 if self.format == "dense" else 0
        bytes_per_label = 256 if self.format == "sets" else 64
        return bytes_per_label * self.max_labels_per_row + bytes_per_column * self.output_count

    def sum_class_weights(self, sample_weight: FloatArray | None) -> Array:
        """Return the total sample weight of the rows without and with each label, shape (labels, 2)."""
        weights = np.ones(len(self)) if sample_weight is None else sample_weight
        with_label = self.matrix.T @ weights
        return np.stack([weights.sum() - with_label, with_label], axis=1)

    def create_vote_labels(self) -> list[VoteLabels]:
        """Return a single item, since one vote decides all labels."""
        codes, offsets = self.matrix.indices.astype(np.int32, copy=False), self.matrix.indptr.astype(np.int64)
        return [VoteLabels(codes, self.output_count, offsets)]

    def append(self, y: TargetLike, classes: ClassList | None = None) -> LabelTargets:
        check_column_names(self.column_names, y, "y")
        new = encode_label_targets(y, allow_single_label=True)
        if len(new) == 0:
            return self.add_classes(classes)
        if isinstance(new, ClassTargets) and self.format == "dense":  # the first batch happened to be 0/1
            return self._to_classes().append(y, classes)
        if isinstance(new, ClassTargets) or (new.format == "sets") != (self.format == "sets"):
            raise ValueError(f"y must have the format of the earlier targets, which is {self.format!r}.")
        old, new = self.add_names(new.names), new.add_names(self.names)
        check_output_count(old.output_count, new.output_count)
        matrix = sparse.vstack([old.matrix, new.matrix], "csr")
        return dataclasses.replace(old, matrix=matrix).add_classes(classes)

    def add_names(self, names: Iterable[Hashable] | None) -> MultilabelTargets:
        """Return the same sets with a column for each additional label."""
        if names is None or self.names is None:
            return self
        merged = merge_classes(self.names, to_object_array(list(names)))
        columns = find_class_indices(self.names, merged)[self.matrix.indices]
        return MultilabelTargets(
            create_indicators(columns, np.diff(self.matrix.indptr), len(merged)), "sets", merged
        )

    def add_classes(self, classes: ClassList | None) -> LabelTargets:
        """Add labels to sets, or classes to each column of a matrix, which may then cease to be binary."""
        if classes is None or self.format == "sets":
            return self.add_names(classes)
        is_binary = np.ndim(next(iter(classes))) == 0 or np.isin(np.concatenate(list(classes)), (0, 1)).all()
        return self if is_binary else self._to_classes().add_classes(classes)

    def _to_classes(self) -> ClassTargets:
        return _encode_classes(self.matrix.toarray(), self.column_names)


def encode_regression_targets(y: TargetLike) -> RegressionTargets:
    if is_sparse(y):
        raise TypeError("y is sparse, but regression targets must be dense. Pass y.toarray().")
    array = read_targets(y)
    if array.dtype == object and array.ndim == 1 and len(array) and is_vector(array[0]):
        array = to_matrix(array, "y")
    if array.dtype.kind in "USTMm" or any(isinstance(value, str) for value in array.flat[:1]):
        raise ValueError("y contains strings or dates. Convert them to numbers, or use a classifier.")
    values = np.array(to_matrix(array[:, None] if array.ndim == 1 else array, "y"), np.float64, order="C")
    reject_elements(~np.isfinite(values), values, "y", _MISSING_TARGET_REMEDY)
    return RegressionTargets(values, array.ndim == 1, _get_output_names(y))


def encode_label_targets(y: TargetLike, warn: bool = True, allow_single_label: bool = False) -> LabelTargets:
    """Encode classes or labels. A one-column 0/1 matrix is multilabel only if `allow_single_label` is set."""
    if is_sparse(y):
        matrix = to_sparse(to_rows(y, "y")).copy()
        matrix.eliminate_zeros()
        if (matrix.data != 1).any():
            raise ValueError("A sparse y must be a matrix of 0 and 1. Pass other targets as y.toarray().")
        return MultilabelTargets(matrix, "csr_matrix" if sparse.isspmatrix(y) else "csr_array")
    if nw.dependencies.is_pandas_series(y) and str(y.dtype).startswith(("str", "category")):
        codes, uniques = y.factorize()  # pandas does this without creating a Python object for each row
        if codes.min(initial=0) >= 0 and isinstance(
            unique := encode_label_targets(np.asarray(uniques)), ClassTargets
        ):
            return ClassTargets(unique.classes, unique.codes.take(codes, axis=1))
    labels = to_label_array(y)
    if 0 < len(labels) == labels.size and isinstance(labels.flat[0], set | frozenset):
        return _encode_sets(labels.ravel())
    may_be_multilabel = labels.ndim == 2 and (labels.shape[1] > 1 or allow_single_label)
    if may_be_multilabel and labels.dtype.kind in "biuf" and ((labels == 0) | (labels == 1)).all():
        # SciPy supports neither float16 nor a non-native byte order.
        dtype = np.dtype(np.float32) if labels.dtype.char == "e" else labels.dtype.newbyteorder("=")
        return MultilabelTargets(
            sparse.csr_array(labels != 0, dtype=dtype), "dense", None, _get_output_names(y)
        )
    if warn and labels.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn_caller(message, DataConversionWarning)
    return _encode_classes(labels, _get_output_names(y))


def _get_output_names(y: TargetLike) -> ColumnNames:
    """A single output cannot be confused with another, so its label is not kept."""
    names = get_column_names(y)
    return names if names and len(names) > 1 else None


def _to_class_array(classes: Collection[Any]) -> Array:
    labels = list(classes)
    return (
        to_object_array(labels)
        if any(isinstance(label, tuple) for label in labels)
        else to_label_array(labels)
    )


def create_indicators(columns: Array, counts: Array, column_count: int) -> CsrMatrix:
    """Return the 0/1 matrix whose row `i` has ones in the next `counts[i]` of the flat `columns`."""
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    return sparse.csr_array(
        (np.ones(len(columns), np.int8), columns, offsets), shape=(len(counts), column_count)
    )


def check_output_count(expected: int, actual: int, argument: str = "y") -> None:
    if actual != expected:
        raise ValueError(f"{argument} has {actual} output(s), but the model has {expected}.")


def _encode_sets(label_sets: Array) -> MultilabelTargets:
    for row, labels in enumerate(label_sets):
        if not isinstance(labels, set | frozenset):
            raise ValueError(
                f"y contains sets of labels, but {labels!r} at row {row}. Use set() for no label."
            )
    counts = np.fromiter(map(len, label_sets), np.int64, len(label_sets))
    names, columns = factorize(to_object_array(list(itertools.chain.from_iterable(label_sets))))
    if any(map(is_missing, names)):
        raise ValueError(f"A set in y contains a missing label. {_MISSING_TARGET_REMEDY}")
    return MultilabelTargets(create_indicators(columns, counts, len(names)).sorted_indices(), "sets", names)


def _encode_classes(labels: Array, column_names: ColumnNames = None) -> ClassTargets:
    matrix = labels[:, None] if labels.ndim == 1 else labels
    if matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    if matrix.dtype.kind in "fMm":
        reject_elements(~np.isfinite(matrix), matrix, "y", _MISSING_TARGET_REMEDY)
    elif matrix.dtype == object and any(map(is_missing, get_unique_labels(matrix))):
        reject_elements(find_missing(matrix), matrix, "y", _MISSING_TARGET_REMEDY)
    classes_by_output, codes = zip(*map(factorize, matrix.T), strict=True)
    for classes in classes_by_output:
        if classes.dtype.kind in "fO" and any(
            isinstance(label, float | np.floating) and label % 1 for label in classes
        ):
            raise ValueError(
                "Unknown label type: continuous. Use a regressor, or pass y as strings or integers. "
                'NeighborhoodComponentsAnalysis accepts numbers with target="continuous".'
            )
    return ClassTargets(list(classes_by_output), np.array(codes, np.int32), column_names)


def _to_one_value_per_row(targets: Array) -> Array:
    return targets[:, 0] if targets.shape[1] == 1 else to_object_array(list(map(tuple, targets.tolist())))


def dump_targets(targets: Targets) -> serialization.State:
    state: serialization.State = {"column_names": targets.column_names}
    if isinstance(targets, RegressionTargets):
        return state | {"kind": "regression", "values": targets.values, "is_1d": targets.is_1d}
    if isinstance(targets, ClassTargets):
        return state | {"kind": "classes", "classes": targets.classes, "codes": targets.codes}
    matrix = serialization.dump_rows(targets.matrix)
    return state | {"kind": "multilabel", "matrix": matrix, "format": targets.format, "names": targets.names}


def load_targets(state: serialization.State) -> Targets:
    if state["kind"] == "regression":
        return RegressionTargets(state["values"], state["is_1d"], state["column_names"])
    if state["kind"] == "classes":
        return ClassTargets(state["classes"], state["codes"], state["column_names"])
    matrix = to_sparse(serialization.load_rows(state["matrix"]))
    return MultilabelTargets(matrix, state["format"], state["names"], state["column_names"])
