from knnfast._core.arrays import FloatArray, IndexArray

def compute_column_terms(
    query_rows: FloatArray,
    rows: FloatArray,
    queries: IndexArray,
    neighbors: IndexArray,
    power: float,
    caps: FloatArray | None,
    missing_terms: FloatArray | None,
) -> FloatArray: ...
def compute_squared_distances(rows: FloatArray, queries: IndexArray, neighbors: IndexArray) -> FloatArray: ...
def compute_row_gradients(
    rows: FloatArray, queries: IndexArray, neighbors: IndexArray, distance_gradients: FloatArray
) -> FloatArray: ...
def compute_prediction_losses(
    distances: FloatArray,
    sharpness: float,
    queries: IndexArray,
    neighbors: IndexArray,
    target_values: FloatArray,
    target_columns: IndexArray,
    target_offsets: IndexArray,
    output_count: int,
) -> tuple[FloatArray, FloatArray, float]: ...
