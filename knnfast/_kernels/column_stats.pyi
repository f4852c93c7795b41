from knnfast._core.arrays import Array, FloatArray

BLOCK_ROWS: int

def summarize_columns(rows: Array, thread_count: int) -> FloatArray: ...
