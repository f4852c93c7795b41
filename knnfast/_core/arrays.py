"""The array types that the layers share, and predicates on them."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeIs

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from narwhals.typing import IntoDataFrame
lazy from scipy.sparse import csr_array, sparray, spmatrix

type Array = NDArray[Any]
type BoolArray = NDArray[np.bool_]
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.int64]
type SparseMatrix = sparray[Any, Any] | spmatrix[Any]
type CsrMatrix = csr_array[Any, tuple[int, int]]

# Validated rows, as a search reads them: a 2-D array of a real dtype, or a CSR matrix in canonical format.
type Rows = Array | CsrMatrix
# A table as users pass it. A list of rows may mix types, and may contain None for a missing value.
type TableLike = ArrayLike | Sequence[object] | SparseMatrix | IntoDataFrame
# The column labels of a data frame, or None for any other table.
type ColumnNames = tuple[Hashable, ...] | None

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this magnitude


class LabeledArray(np.ndarray):
    """A 2-D array that has the field names of the record array from which it was converted."""

    column_names: ColumnNames = None

    def __array_finalize__(self, source: Array | None) -> None:
        if isinstance(source, LabeledArray) and source.shape[1:] == self.shape[1:]:
            self.column_names = source.column_names


def is_sparse(data: object) -> TypeIs[CsrMatrix]:
    """Return True for a SciPy sparse matrix of any format, without importing SciPy."""
    return type(data) is not np.ndarray and hasattr(type(data), "tocsr")


def is_read_only_memmap(array: object) -> bool:
    """Return True if `array` is a view of a file that was mapped with `mode="r"`."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap):
            return array.mode == "r"
        array = array.base
    return False


def to_read_only(array: Array) -> Array:
    """Return a view that can neither be made writeable, nor lead to a writeable array through `base`."""
    return array.view() if is_read_only_memmap(array) else np.asarray(memoryview(array).toreadonly())


def may_contain_rounded_integers(array: Array) -> bool:
    """Return True if NumPy could have rounded an integer when it promoted `array` to float64."""
    return array.dtype == np.float64 and bool((np.abs(array) >= MAX_EXACT_INTEGER).any())


def exceeds_exact_integers(array: Array) -> bool:
    """Return True if `array` contains an integer whose magnitude exceeds `MAX_EXACT_INTEGER`."""
    is_int64 = array.itemsize == 8 and array.dtype.kind in "iu" and array.size > 0
    return is_int64 and max(int(array.max()), -int(array.min())) > MAX_EXACT_INTEGER


def is_within_precision(values: FloatArray, dtype: np.dtype[Any]) -> bool:
    """Return True if a cast to the float `dtype` only rounds `values`, without overflow or underflow."""
    with np.errstate(all="ignore"):
        return np.allclose(values.astype(dtype), values, np.finfo(dtype).eps, atol=0, equal_nan=True)


def get_element_types(array: Array) -> set[type]:
    return set(map(type, array.flat))


def may_contain_masked_values(data: object) -> bool:
    """Return True for a masked array with a masked element, and for a list that contains a masked array."""
    if isinstance(data, list | tuple):
        item_types = set(map(type, data)) - {list, tuple}
        return bool(item_types) and any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types)
    return hasattr(data, "mask") and isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data)


def to_object_array(items: Sequence[object]) -> Array:
    """Return a 1-D object array, even if the items are sequences of equal length."""
    return np.fromiter(items, object, len(items))
