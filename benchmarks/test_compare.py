"""Tests of the comparison of two builds."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from benchmarks.compare import compare_builds, compare_paired_times
from benchmarks.fingerprints import compute_fingerprint, find_first_difference
from benchmarks.profiling import get_package_directory

# Appended to the `__init__.py` of a copy of knnfast, with one statement in the placeholder.
QUERY_PATCH = """
def _patch_query(query):
    def patched_query(self, Q, k):
        distances, indices = query(self, Q, k)
        {statement}
        return distances, indices
    return patched_query

Index.query = _patch_query(Index.query)
"""


@dataclass
class Neighbors:
    indices: object


def create_graph(indices: list[int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(2), np.array(indices), np.array([0, 2])), shape=(1, 3))


def create_ragged_array(last_index: int) -> np.ndarray:
    return np.array([np.array([0]), np.array([1, last_index])], dtype=object)


def compare_with_patched_build(directory: Path, statement: str) -> list[str]:
    """Compare knnfast with a copy in which `statement` runs at the end of `Index.query`."""
    package_directory = get_package_directory()
    shutil.copytree(package_directory, directory / "knnfast")
    # A build directory can be a checkout, whose benchmarks must not be used.
    (directory / "benchmarks").mkdir()
    (directory / "benchmarks" / "__init__.py").touch()
    with (directory / "knnfast" / "__init__.py").open("a") as stream:
        stream.write(QUERY_PATCH.format(statement=statement))
    return compare_builds(
        package_directory.parent, directory, pattern="strategy/scan", size="tiny", timing=False
    )


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [([1.2] * 18 + [0.5] * 2, True), ([1.08] * 20, False), ([1.5] * 12 + [0.7] * 8, False)],
)
def test_slowdown_must_be_large_and_consistent(ratios: list[float], expected: bool) -> None:
    assert compare_paired_times(ratios).is_regression == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.array([1.0, np.nan]), np.array([1.0, -np.nan])),
        (np.eye(2, 3), np.asfortranarray(np.eye(2, 3))),
        (create_ragged_array(2), create_ragged_array(2)),
        (create_graph([0, 1]), create_graph([0, 1])),
        ([{0, 8}, float("nan")], [{8, 0}, float("nan")]),
        (pd.DataFrame({"a": [np.nan], "b": ["x"]}), pd.DataFrame({"a": [np.nan], "b": ["x"]})),
        (pd.Series(["x", None], dtype="string"), pd.Series(["x", None], dtype="string")),
        (Neighbors({"a": np.arange(2)}), Neighbors({"a": np.arange(2)})),
    ],
)
def test_identical_outputs_have_equal_fingerprints(old: object, new: object) -> None:
    assert find_first_difference(compute_fingerprint(old), compute_fingerprint(new)) is None


@pytest.mark.parametrize(
    ("old", "new", "expected_path"),
    [
        (np.ones(1), np.nextafter(np.ones(1), 2), "output"),
        (np.zeros(1), -np.zeros(1), "output"),
        (np.zeros(1, np.int64), np.zeros(1, np.float64), "output"),
        (np.zeros((2, 3)), np.zeros((3, 2)), "output"),
        (np.array(["a"], "T"), np.array(["b"], "T"), "output.flat[0]"),
        ((np.ones(2), np.array([0, 1])), (np.ones(2), np.array([0, 2])), "output[1]"),
        ([1], (1,), "output"),
        ([1], [1, 1], "output"),
        ([{1, 2}], [{1, 3}], "output[0]"),
        ({"a": 1}, {"a": 2}, "output['a']"),
        (create_ragged_array(2), create_ragged_array(3), "output.flat[1]"),
        (create_graph([0, 1]), create_graph([1, 0]), "output.indices"),
        (create_graph([0, 1]), sparse.csr_matrix(create_graph([0, 1])), "output"),
        (create_graph([0, 1]).tocoo(), create_graph([0, 2]).tocoo(), "output.tocsr().indices"),
        (pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [2]}), "output.iloc[:, 0].values"),
        (pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), "output.iloc[:, 0].name"),
        (pd.Series([1], index=[0]), pd.Series([1], index=[1]), "output.index"),
        (Neighbors(np.array([0])), Neighbors(np.array([1])), "output.indices"),
    ],
)
def test_fingerprint_locates_changed_component(old: object, new: object, expected_path: str) -> None:
    difference = find_first_difference(compute_fingerprint(old), compute_fingerprint(new))
    assert str(difference).startswith(f"{expected_path}: ")


def test_fingerprint_rejects_unsupported_type() -> None:
    with pytest.raises(TypeError, match="fingerprint of a range"):
        compute_fingerprint([range(3)])


def test_equivalent_build_passes_without_timing(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    assert compare_with_patched_build(tmp_path, "pass") == []
    heading, row, _ = capsys.readouterr().out.splitlines()
    assert heading.split()[-4:] == ["old)", "exact_distances", "peak_mb", "output"]
    assert [row.split()[index] for index in (0, 1, 3)] == ["strategy/scan", "1.00", "identical"]


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("indices[-1, -1] += 1", "CHANGED\n    output[1]: ndarray int64"),
        ("query(self, Q, 10 * k)", "identical REGRESSION: exact_distances"),
        ("bytearray(10**8)", "identical REGRESSION: peak_mb"),
        ("raise RuntimeError('patched')", "FAILED in the new build: RuntimeError: patched"),
    ],
    ids=["changed_neighbor", "more_distances", "more_memory", "exception"],
)
def test_defective_build_fails(
    statement: str, expected_message: str, tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    assert compare_with_patched_build(tmp_path, statement) == ["strategy/scan"]
    assert expected_message in capsys.readouterr().out


def test_directory_without_knnfast_is_rejected(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="knnfast was imported from"):
        compare_builds(tmp_path, get_package_directory().parent)
