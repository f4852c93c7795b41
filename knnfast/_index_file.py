"""The file that `Index.save` writes: a JSON header, aligned arrays and a checksum. See docs/saving.md."""

import contextlib
import json
import math
import os
import re
import shutil
import struct
import zlib
from collections.abc import Buffer, Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from knnfast._core import serialization
from knnfast._core.arrays import Array, ColumnNames, Rows, is_sparse
from knnfast._core.batching import iter_copy_slices
from knnfast._core.dataframes import drop_index_names
from knnfast._core.row_store import RowStore
from knnfast._core.sparse_input import CSR_ARRAY_NAMES

FORMAT_VERSION = 2

type Header = dict[str, Any]

_MAGIC = b"\x89knnfast"
_PREAMBLE = struct.Struct("<8sII")  # the magic number, the format version and the header's length
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64
_TYPE_STRING = re.compile(r"[<>|=]?[biuf][0-9]{1,2}")  # NumPy would evaluate parts of other strings
_OPTION_KEYS = ("metric", "p", "packed", "algorithm", "n_jobs")


def save_index(
    path: str | os.PathLike[str], store: RowStore, n_jobs: int | None, columns: ColumnNames
) -> None:
    metric, rows = store.backend.metric, store.get_rows()
    if metric.offset is not None or metric.divisor is not None or metric.categorical is not None:
        raise ValueError(
            "Index.save cannot store fitted scaling or metric='gower'. Save the estimator with joblib.dump."
        )
    arrays = {name: getattr(rows, name) for name in CSR_ARRAY_NAMES} if is_sparse(rows) else {"rows": rows}
    if metric.weights is not None:
        arrays["feature_weights"] = metric.weights
    if store.row_count < store.next_index:
        arrays["row_indices"] = store.get_row_indices()
    header = {
        "metric": metric.name,
        "p": metric.p if metric.name == "minkowski" else 2,
        "packed": metric.packed,
        "algorithm": store.backend.algorithm,
        "n_jobs": n_jobs,
        "shape": rows.shape,
        "next_row_index": store.next_index,
        "columns": columns and _encode_label(columns),
    }
    write_file(path, header, arrays)


def load_index(
    path: str | os.PathLike[str], mmap: bool
) -> tuple[Rows, dict[str, Any], ColumnNames, tuple[Array, int] | None]:
    """Return the rows, the other arguments of `Index`, the column names, and the numbering of the rows.

    The numbering is the row indices and the next row index, or None if no row was removed.
    """
    header, arrays = read_file(path, mmap)
    shape, columns = tuple(header["shape"]), header["columns"]
    rows = serialization.load_rows(arrays["rows"] if "rows" in arrays else arrays | {"shape": shape})
    columns = columns and list(drop_index_names(columns, shape[1]))
    if rows.shape != shape or (columns is not None and len(columns) != shape[1]):
        raise ValueError(f"its rows or column names do not have the shape {shape} of its header")
    options = {key: header[key] for key in _OPTION_KEYS} | {"feature_weights": arrays.get("feature_weights")}
    numbering = None
    if "row_indices" in arrays or header.get("next_row_index", shape[0]) != shape[0]:
        numbering = arrays["row_indices"], header["next_row_index"]
    return rows, options, load_column_names(columns), numbering


def write_file(path: str | os.PathLike[str], header: Header, arrays: dict[str, Array]) -> None:
    """Write a temporary file, sync it, and rename it to `path`."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a file, but {target} is a directory or a device")
    temporary = target.with_name(f"{target.name[:40]}.{os.urandom(6).hex()}.partial")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                _copy_ownership(target, file.fileno())
                shutil.copymode(target, temporary)  # last, since a change of owner clears some mode bits
            checksum = 0
            for chunk in _iter_chunks(header, arrays):
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
            file.write(_CHECKSUM.pack(checksum))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _copy_ownership(source: Path, file_descriptor: int) -> None:
    """Copy the group and the owner separately, since a process may be permitted to set only the group."""
    if os.name == "posix":
        status = source.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.fchown(file_descriptor, owner, group)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows, some file systems and unreadable directories do not support this."""
    with contextlib.suppress(OSError):
        file_descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(file_descriptor)
        finally:
            os.close(file_descriptor)


def _iter_chunks(header: Header, arrays: dict[str, Array]) -> Iterator[Buffer]:
    """Yield the file's contents up to the checksum."""
    layout = [[name, array.dtype.newbyteorder("<").str, array.shape] for name, array in arrays.items()]
    text = json.dumps({**header, "arrays": layout}).encode()
    yield _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(text)) + text
    offset = _PREAMBLE.size + len(text)
    for array in arrays.values():
        padding = -offset % _ALIGNMENT
        yield bytes(padding)
        offset += padding + array.nbytes
        for rows in iter_copy_slices(array):
            yield np.ascontiguousarray(array[rows], array.dtype.newbyteorder("<"))


def read_file(path: str | os.PathLike[str], mmap: bool) -> tuple[Header, dict[str, Array]]:
    """Return the header and the arrays, as memory maps. An index copies them unless they are read-only."""
    with open(path, "rb") as file:
        content_size = os.fstat(file.fileno()).st_size - _CHECKSUM.size
        magic, version, header_size = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size, b"\0"))
        if magic != _MAGIC:
            raise ValueError("it does not start with the magic number that Index.save writes")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this knnfast reads up to {FORMAT_VERSION}. "
                "Upgrade knnfast"
            )
        end = _PREAMBLE.size + header_size
        if content_size < end or not _has_valid_checksum(file, content_size):
            raise ValueError("it is truncated or damaged. Copy or save it again")
        file.seek(_PREAMBLE.size)
        header = _parse_header(file.read(header_size))
        arrays: dict[str, Array] = {}
        for name, type_string, shape in header["arrays"]:
            if not (_TYPE_STRING.fullmatch(type_string) and _is_shape(shape)):
                raise ValueError(f"it does not contain the array {name!r} that its header describes")
            dtype, start = np.dtype(type_string), end + -end % _ALIGNMENT
            end = start + math.prod(shape) * dtype.itemsize
            if not start <= end <= content_size:
                raise ValueError(f"it does not contain the array {name!r} that its header describes")
            arrays[name] = np.memmap(file, dtype, "r" if mmap else "c", start, tuple(shape))
        if end != content_size:
            raise ValueError("it contains more than its header describes")
    return header, arrays


def _parse_header(text: bytes) -> Header:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    if not _is_shape(header["shape"]) or not isinstance(header["columns"], list | None):
        raise ValueError("its header has an invalid shape or invalid column names")
    return header


def _is_shape(shape: object) -> bool:
    return isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)


def _has_valid_checksum(file: BinaryIO, content_size: int) -> bool:
    contents, stored_checksum = np.split(np.memmap(file, np.uint8, "r"), [content_size])
    checksum = 0
    for chunk in iter_copy_slices(contents):
        checksum = zlib.crc32(contents[chunk].data, checksum)
    return bytes(stored_checksum) == _CHECKSUM.pack(checksum)


class _PrintedLabel:
    """A column label of a type that JSON lacks, such as a date. It equals any label with the same `str`.

    An `Index` in pickle format 1 can name this class and its attribute, so neither can be renamed.
    """

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return str(other) == self.text

    def __hash__(self) -> int:
        return hash(self.text)


def _encode_label(label: Hashable, keep_objects: bool = False) -> object:
    """Convert a tuple to a list, and a label that JSON cannot store to `{"printed": text}`."""
    if isinstance(label, tuple):
        return [_encode_label(level, keep_objects) for level in label]
    if isinstance(label, str | int | None) or (keep_objects and not isinstance(label, _PrintedLabel)):
        return label
    return {"printed": str(label)}


def _decode_label(label: Any) -> Hashable:
    if isinstance(label, list):
        return tuple(map(_decode_label, label))
    return _PrintedLabel(str(label["printed"])) if isinstance(label, dict) else label


def dump_column_names(columns: ColumnNames) -> object:
    """Return the column names for a pickle, which can store any label except a `_PrintedLabel`."""
    return _encode_label(columns, keep_objects=True)


def load_column_names(labels: list[Any] | None) -> ColumnNames:
    return None if labels is None else tuple(map(_decode_label, labels))
