"""Fingerprints of workload outputs, which let two processes check that their outputs are bit-identical."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy from scipy import sparse

from benchmarks.datasets import read_dataset
from benchmarks.implementations import Implementation
from knnfast.bench._digests import hash_arrays

# Maps the path of each component of an output, such as "output[1].indices", to a summary of its value.
type Fingerprint = dict[str, str]


def compute_fingerprint(output: object) -> Fingerprint:
    """Summarize the types, shapes and bytes in `output`. All NaNs are equal, but 0.0 and -0.0 differ."""
    return dict(_summarize_components(output, "output"))


def fingerprint_implementation(implementation: Implementation, dataset_path: Path) -> Fingerprint:
    dataset = read_dataset(dataset_path)
    return compute_fingerprint(implementation(dataset)(dataset.Q))


def find_first_difference(old: Fingerprint, new: Fingerprint) -> str | None:
    """Describe the first component that differs, or return None if the outputs are identical."""
    for path in old | new:
        if old.get(path) != new.get(path):
            return f"{path}: {old.get(path, 'absent')} -> {new.get(path, 'absent')}"
    return None


def _summarize_components(value: object, path: str) -> Iterator[tuple[str, str]]:
    summary, children = _decompose_value(value)
    yield path, f"{type(value).__name__} {summary}".rstrip()
    for suffix, child in children.items():
        yield from _summarize_components(child, path + suffix)


def _decompose_value(value: object) -> tuple[str, Mapping[str, object]]:
    """Return a summary of `value` itself, and its children by path suffix."""
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind not in "OT":
            return f"{value.dtype} {value.shape} {hash_arrays(np.asarray(value))}", {}
        case np.ndarray():
            # The buffer of an object or variable-width string array contains pointers.
            elements = {f".flat[{index}]": element for index, element in enumerate(value.flat)}
            return f"{value.dtype} {value.shape}", elements
        case None | int() | float() | str() | bytes():
            return repr(value), {}
        case tuple() | list():
            return f"of length {len(value)}", {f"[{index}]": item for index, item in enumerate(value)}
        case set() | frozenset():
            return repr(sorted(list(compute_fingerprint(item).values()) for item in value)), {}
        case dict():
            return f"with keys {list(value)}", {f"[{key!r}]": item for key, item in value.items()}
        case _ if dataclasses.is_dataclass(value):
            # An optional field that is None may not exist in the other revision.
            fields = {f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
            return "", {name: item for name, item in fields.items() if item is not None}
        case sparse.csr_matrix() | sparse.csr_array() | sparse.csc_matrix() | sparse.csc_array():
            # The stored order is part of the output: a neighbour graph lists each row by distance.
            return str(value.shape), {".data": value.data, ".indices": value.indices, ".indptr": value.indptr}
        case _ if sparse.issparse(value):
            return "", {".tocsr()": value.tocsr()}
        case pd.DataFrame():
            columns = {f".iloc[:, {index}]": column for index, (_, column) in enumerate(value.items())}
            return str(value.shape), columns
        case pd.Series():
            labels = {".name": value.name, ".index": value.index.to_numpy()}
            return repr(value.dtype), {**labels, ".values": value.to_numpy()}
        case _ if value is pd.NA:
            return "", {}
    raise TypeError(f"Cannot compute the fingerprint of a {type(value).__name__}.")
