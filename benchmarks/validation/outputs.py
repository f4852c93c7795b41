"""The output of a workload for one query, and the interface of the validators that check it."""

__lazy_modules__ = ["scipy"]

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from scipy import sparse

from benchmarks.datasets import Dataset

# The components of one query's output, by name.
type QueryOutput = Mapping[str, np.ndarray]
# Returns whether the output for one query is correct.
type Validator = Callable[[QueryOutput], bool]
# Takes a dataset and query indices, and returns a validator for each of those queries.
type ValidatorFactory = Callable[[Dataset, np.ndarray], Iterable[Validator]]

RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12


def extract_query_output(output: object, query_index: int) -> QueryOutput:
    """Return the part of a workload's output that belongs to one query.

    An array gives "values". A `(distances, indices)` pair or a CSR matrix also gives "indices", and an
    `Explanation` gives its columns. A list has one output per query. A pair of integers and any other
    dataclass summarize the whole workload, so they are the same for every query.
    """
    match output:
        case np.ndarray():
            return {"values": np.asarray(output[query_index])}
        case list():
            return extract_query_output(output[query_index], 0)
        case (np.ndarray() as distances, np.ndarray() as indices):
            return {"values": np.asarray(distances[query_index]), "indices": np.asarray(indices[query_index])}
        case (int(), int()):
            return {"values": np.array(output)}
        case _ if dataclasses.is_dataclass(output):
            fields = {name: value for name, value in vars(output).items() if value is not None}
            if "query" in fields:
                return {name: column[fields["query"] == query_index] for name, column in fields.items()}
            return {name: np.array(value) for name, value in fields.items()}
        case sparse.csr_matrix() | sparse.csr_array():
            entries = slice(*output.indptr[query_index : query_index + 2])
            return {"values": output.data[entries], "indices": output.indices[entries]}
    raise TypeError(f"Cannot extract the output of one query from a {type(output).__name__}.")


def drop_distances(output: QueryOutput) -> QueryOutput:
    """Reduce neighbours to their indices. A baseline's distances may be squared, or rounded to float32."""
    return {"values": output["indices"]} if "indices" in output else output


def is_close(actual: np.ndarray, expected: object) -> bool:
    """Return whether shapes and values are equal. Only floats have a tolerance, and NaN equals NaN."""
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return bool(np.all(actual == expected))
    return np.allclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)


def create_value_validator(**expected: object) -> Validator:
    """Return a validator that compares each named component with its `expected` value."""
    return lambda output: all(is_close(output[name], value) for name, value in expected.items())


def create_choice_validator(accepted_values: Iterable[object]) -> Validator:
    """Return a validator that accepts any of `accepted_values`, for a tie that rounding decides."""
    choices = list(accepted_values)
    return lambda output: any(is_close(output["values"], choice) for choice in choices)
