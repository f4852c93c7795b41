"""The exit status and the output of `python -m knnfast.bench`. No test depends on a measured time."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from knnfast import Index
from knnfast._kernels import dispatch
from knnfast.bench.__main__ import run_command
from knnfast.bench._sampling import Sampler, Timing

X = np.random.default_rng(0).random((300, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"))


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", X)
    np.save("queries.npy", X[:20] + 0.01)
    FRAME.assign(label=np.where(X[:, 0] > 0.5, "yes", "no")).to_parquet("rows.parquet")
    sparse.save_npz("rows.npz", sparse.csc_array(X.round()))


@pytest.fixture(autouse=True)
def constant_times(monkeypatch):
    compute_timings = Sampler.compute_timings
    timing = Timing(seconds=1, relative_time=1, noise=0, calibration_seconds=1)
    monkeypatch.setattr(Sampler, "compute_timings", lambda self: dict.fromkeys(compute_timings(self), timing))


def run_bench(arguments):
    return run_command([*arguments.split(), "--time-budget", "0.001"])


def edit_baseline(edit):
    content = json.loads(Path("run.json").read_text())
    edit(content)
    Path("run.json").write_text(json.dumps(content))


def make_baseline_faster(content):
    content["timings"]["query"]["relative_time"] /= 1.3


def get_error_line(arguments, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        run_bench(arguments)
    output = capsys.readouterr()
    assert (exit_info.value.code, output.out) == (2, "")
    [line] = output.err.splitlines()
    return line


def test_module_prints_a_table_and_no_progress_bar_to_a_pipe():
    command = [sys.executable, "-m", "knnfast.bench", "rows.npy", "--time-budget=0.01", "--concurrency=3"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stderr == ""
    labels = [line.split("  ")[0] for line in process.stdout.split("\n\n")[1].splitlines()]
    assert labels[:6] == [
        "build time",
        "query time",
        "median latency",
        "p99 latency",
        "peak memory",
        "strategy",
    ]
    assert "exact_distances" in labels


def test_terminal_shows_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_bench("rows.npy")
    assert "Benchmark: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "rows.npy",
        "rows.npy --queries queries.npy -k 3 --metric canberra --concurrency 2",
        "rows.npy --target -1 --queries queries.npy",
        "rows.npz --metric cosine",
        "rows.parquet --target label --ignore a",
        "rows.parquet --metric gower",
    ],
)
def test_unchanged_build_passes(arguments, capsys):
    assert run_bench(f"{arguments} --save run.json") == 0
    assert run_bench(f"{arguments} --baseline run.json") == 0
    assert capsys.readouterr().out.endswith("\nPASSED\n")


@pytest.mark.parametrize("other_machine", [{}, {"cpu": "other"}, {"core_count": 999}])
def test_times_are_compared_only_on_the_same_machine(other_machine, capsys):
    run_bench("rows.npy --save run.json")
    edit_baseline(make_baseline_faster)
    edit_baseline(lambda content: content["environment"].update(other_machine))
    assert run_bench("rows.npy --baseline run.json") == (0 if other_machine else 1)
    assert capsys.readouterr().out.splitlines()[-1] == ("PASSED" if other_machine else "FAILED: query time")


@pytest.mark.parametrize(
    ("environment", "key", "expected"),
    [
        ({"cpu": "other"}, "work", "exact_distances"),
        ({"isa": "other"}, "portable_work", "portable exact_distances"),
    ],
)
def test_counters_are_compared_on_any_machine(environment, key, expected, capsys):
    run_bench("rows.npy --save run.json")
    edit_baseline(lambda content: content["environment"].update(environment))
    edit_baseline(lambda content: content[key]["counters"].update(exact_distances=100))
    assert run_bench("rows.npy --baseline run.json") == 1
    assert capsys.readouterr().out.splitlines()[-1] == f"FAILED: {expected}"


def test_baseline_of_another_instruction_set_passes(instruction_set):
    build = dispatch.build
    run_bench("rows.npy --save run.json")
    assert dispatch.build == build
    with dispatch.use_build(dispatch.get_available_builds()[-1]):
        assert run_bench("rows.npy --baseline run.json") == 0


@pytest.mark.parametrize(
    ("statement", "expected"), [("neighbor", "digest of indices"), ("memory", "peak memory")]
)
def test_failed_run_does_not_overwrite_its_baseline(statement, expected, monkeypatch, capsys):
    def patched_query(self, Q, k, query=Index.query):
        distances, indices = query(self, Q, k)
        if statement == "neighbor":
            indices[-1, -1] ^= 1
        else:
            bytearray(10**7)
        return distances, indices

    run_bench("rows.npy --save run.json")
    saved = Path("run.json").read_bytes()
    monkeypatch.setattr(Index, "query", patched_query)
    assert run_bench("rows.npy --baseline run.json --save run.json") == 1
    assert capsys.readouterr().out.splitlines()[-1] == f"FAILED: {expected}"
    assert Path("run.json").read_bytes() == saved


@pytest.mark.parametrize("name", ["rows.npy", "rows.npz", "rows.parquet", "run.json"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.99, None])
def test_missing_or_truncated_file_is_named(name, fraction, capsys):
    run_bench("rows.npy --save run.json")
    content = Path(name).read_bytes()
    if fraction is None:
        Path(name).unlink()
    else:
        Path(name).write_bytes(content[: int(fraction * len(content))])
    assert f"'{name}'" in get_error_line(
        f"rows.npy --baseline {name}" if name == "run.json" else name, capsys
    )


def test_pickles_are_not_loaded(capsys):
    objects = np.array([[CreatesFileWhenUnpickled()]])
    np.save("objects.npy", objects)
    np.savez("objects.npz", format="csr", data=objects, indices=[0], indptr=[0, 1], shape=[1, 1])
    Path("pickle.npy").write_bytes(pickle.dumps(objects))
    for arguments in ["objects.npy", "objects.npz", "pickle.npy", "rows.npy --baseline pickle.npy"]:
        assert f"'{arguments.split()[-1]}'" in get_error_line(arguments, capsys)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([["one", "two"]]), "'one'"),
        (np.ones(3), "2-D"),
        (np.ones((0, 3)), "rows is empty"),
        (np.where(X > 0.99, np.nan, X), "NaN"),
        (X * 1j, "omplex"),
        (X[:5], "k must be"),
    ],
)
def test_invalid_array_is_explained(array, expected, capsys):
    np.save("invalid.npy", array)
    assert expected in get_error_line("invalid.npy", capsys)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("rows.parquet", "column 'label'"),
        ("rows.parquet --target price", "no column 'price'; its columns are ['a', 'b', 'c', 'd', 'label']"),
        ("rows.npy --target 4", "no column '4'"),
        ("rows.parquet --metric cosine", "pass --ignore COLUMN"),
        ("dense.npz", "Write a dense array with np.save"),
        ("rows.npy --task regression", "needs a target"),
        ("run.json", "must be a .npy, sparse .npz or .parquet file"),
        ("rows.npy -k 0", "k must be"),
        ("rows.npy -k many", "invalid int value"),
        ("rows.npy --metric unknown", "'unknown'"),
        ("rows.npy --concurrency 100000", "from 1 to 1024"),
        ("rows.npy --save rows.npy", "must not overwrite"),
        ("rows.npy --save absent/run.json", "writable directory"),
        ("rows.npy -k 5 --baseline run.json", "k is '10' there and '5' here"),
        ("rows.npy --concurrency 2 --baseline run.json", "concurrency is '1' there"),
        ("rows.npy --queries queries.npy --baseline run.json", "queries is 'none' there"),
        ("changed.npy --baseline run.json", "rows is '300 x 4 float64, digest"),
    ],
)
def test_invalid_option_is_explained(arguments, expected, capsys):
    np.savez("dense.npz", X=X)
    np.save("changed.npy", np.where(X.max() == X, 0, X))
    run_bench("rows.npy --save run.json")
    assert expected in get_error_line(arguments, capsys)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda content: content.update(knnfast_bench_format=2), "its format is 2"),
        (lambda content: content["timings"].pop("query"), "lacks the key 'query'"),
        (lambda content: content["timings"]["query"].update(relative_time=0), "a time is 0"),
        (lambda content: content.update(peak_mb=float("nan")), "nan is not a valid float"),
        (lambda content: content.update(digests=[]), "[] is not a valid dict"),
    ],
)
def test_malformed_baseline_is_explained(edit, expected, capsys):
    run_bench("rows.npy --save run.json")
    edit_baseline(edit)
    assert expected in get_error_line("rows.npy --baseline run.json", capsys)
