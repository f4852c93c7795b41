# Every build of the engine has this interface.

from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from knnfast._core.metrics import Metric

_Array = NDArray[Any]
_Work = tuple[int, int, int, int, int]

HAVERSINE_LIMITS: tuple[float, float]

class InadmissibleValue(Exception): ...
class UnrepresentableDistance(Exception): ...

@final
class Distance:
    def __init__(self, metric: Metric, width: int) -> None: ...

@final
class Space:
    def __init__(self, distance: Distance, rows: _Array | None, has_zero_row: bool) -> None: ...
    @property
    def dims(self) -> int: ...
    @property
    def has_positions(self) -> bool: ...
    @property
    def has_boxes(self) -> bool: ...
    @property
    def is_euclidean(self) -> bool: ...

@final
class Projection:
    def __init__(self, space: Space, directions: _Array) -> None: ...
    def reduce(self, rows: _Array, threads: int) -> NDArray[np.float32]: ...

@final
class Leaves:
    def __init__(
        self,
        space: Space,
        rows: _Array,
        nodes: _Array,
        order: NDArray[np.int32],
        as_floats: bool,
        projection: Projection | None,
        threads: int,
    ) -> None: ...

def take_in(distance: Distance, source: _Array, target: _Array | None, threads: int) -> bool: ...
def pairwise(distance: Distance, queries: _Array, rows: _Array, threads: int) -> NDArray[np.float64]: ...
def best_columns(scores: _Array, columns: NDArray[np.int64], largest: bool, threads: int) -> None: ...
def has_byte_codes(space: Space) -> bool: ...
def multiply(left: _Array, right: _Array, threads: int) -> NDArray[np.float32]: ...
def orthonormal(columns: _Array, passes: int) -> NDArray[np.float64]: ...
def sample_positions(space: Space, rows: _Array) -> NDArray[np.float32]: ...
def one_leaf(count: int) -> _Array: ...
def build_tree(
    space: Space, rows: _Array, leaf_rows: int, threads: int
) -> tuple[_Array, NDArray[np.int32]]: ...
def nearest(
    space: Space,
    rows: _Array,
    leaves: Leaves | None,
    queries: _Array,
    distances: NDArray[np.float64],
    indices: NDArray[np.int64],
    own_row: int,
    include_self: bool,
    threads: int,
) -> _Work: ...
def within(
    space: Space,
    rows: _Array,
    leaves: Leaves | None,
    queries: _Array,
    radii: NDArray[np.float64],
    own_row: int,
    include_self: bool,
    threads: int,
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64], _Work]: ...
def bounds_table(
    space: Space, rows: _Array, leaves: Leaves | None, queries: _Array
) -> NDArray[np.float32]: ...
