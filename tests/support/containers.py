"""Converts one Arrow table to each container in which users keep their data."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

_NULLABLE_DTYPES = {
    pa.int64(): pd.Int64Dtype(),
    pa.float64(): pd.Float64Dtype(),
    pa.float32(): pd.Float32Dtype(),
    pa.bool_(): pd.BooleanDtype(),
    pa.string(): pd.StringDtype(),
}


def is_numeric(dtype):
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype)


def to_pandas(table):
    """Integers beside a null become Python objects, since floats would round the large ones."""
    return table.to_pandas(integer_object_nulls=True)


def to_sparse_pandas(table):
    frame = to_pandas(table)
    dtypes = {name: dtype for name, dtype in frame.dtypes.items() if dtype.kind in "bif"}
    return frame.astype({name: pd.SparseDtype(dtype, dtype.type(0).item()) for name, dtype in dtypes.items()})


def to_polars(table):
    enums = {
        name: pl.Enum(column.chunk(0).dictionary.to_pylist())
        for name, column in zip(table.column_names, table.columns, strict=True)
        if getattr(column.type, "ordered", False)
    }
    return pl.from_arrow(table).cast(dict.fromkeys(enums, pl.String)).cast(enums)


def to_indexed_arrow(table):
    """Return the table that Arrow creates from a filtered pandas frame."""
    frame = table.to_pandas(types_mapper=_NULLABLE_DTYPES.get)
    return pa.Table.from_pandas(frame.set_axis(np.arange(len(frame)) ** 2), preserve_index=True)


def to_list_of_rows(table):
    return [list(row.values()) for row in table.to_pylist()]


def to_masked_records(table):
    """Numbers and booleans keep their dtypes, and other values are objects."""
    fields = [
        column.fill_null(pa.scalar(1).cast(column.type)).to_numpy()
        if is_numeric(column.type)
        else np.array(column.to_pylist(), object)
        for column in table.columns
    ]
    records = np.rec.fromarrays(fields, names=table.column_names)
    return np.ma.masked_array(
        records, [tuple(value is None for value in row) for row in to_list_of_rows(table)]
    )


def write_parquet(table):
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def write_csv(table):
    return io.BytesIO(to_polars(table).cast({pl.Float32: pl.Float64}).write_csv().encode())


# These keep the order of ordered categories.
FRAMES = {
    "arrow": lambda table: table,
    "arrow_chunked": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "arrow_record_batch": lambda table: table.to_batches()[0],
    "arrow_with_index": to_indexed_arrow,
    "pandas": to_pandas,
    "pandas_nullable": lambda table: table.to_pandas(types_mapper=_NULLABLE_DTYPES.get),
    "pandas_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas_sparse": to_sparse_pandas,
    "polars": to_polars,
}
ARRAYS = {
    "list": to_list_of_rows,
    "object_array": lambda table: np.array(to_list_of_rows(table), object),
    "masked_records": to_masked_records,
}
PARQUET_FILES = {
    "parquet_arrow": lambda table: pyarrow.parquet.read_table(write_parquet(to_indexed_arrow(table))),
    "parquet_pandas": lambda table: pd.read_parquet(write_parquet(table), dtype_backend="numpy_nullable"),
    "parquet_polars": lambda table: pl.read_parquet(write_parquet(table)),
}
# Each reader infers its own types from the text.
CSV_FILES = {
    "csv_arrow": lambda table: pyarrow.csv.read_csv(
        write_csv(table), convert_options=pyarrow.csv.ConvertOptions(strings_can_be_null=True)
    ),
    "csv_pandas": lambda table: pd.read_csv(write_csv(table), dtype_backend="numpy_nullable"),
    "csv_polars": lambda table: pl.read_csv(write_csv(table), try_parse_dates=True),
}
CONTAINERS = FRAMES | ARRAYS | PARQUET_FILES | CSV_FILES
