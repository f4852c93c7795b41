"""Count the false alarms of `python -m knnfast.bench`, and the injected regressions that it detects."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from benchmarks.datasets import DatasetSpec

SPECS = (
    DatasetSpec(synthetic.make_gaussian, 100_000, 128, 1_000),
    DatasetSpec(synthetic.make_uniform, 300_000, 3, 100_000, "float64"),
    DatasetSpec(synthetic.make_clustered, 30_000, 16, 5_000),
    DatasetSpec(synthetic.make_low_rank, 20_000, 256, 2_000),
)
# The command, with one statement at the end of `Index.query`.
PROGRAM = """
import runpy, time, knnfast

def patched_query(self, Q, k, query=knnfast.Index.query):
    start = time.perf_counter()
    distances, indices = query(self, Q, k)
    end = time.perf_counter()
    {statement}
    return distances, indices

knnfast.Index.query = patched_query
runpy.run_module("knnfast.bench", run_name="__main__")
"""
STATEMENTS = frozendict(
    {
        "unchanged": "pass",
        "30% slower": "while time.perf_counter() < end + 0.3 * (end - start): pass",
        "one changed neighbour": "indices[len(indices) // 2, -1] ^= 1",
    }
)


def run_command(case: str, path_stem: Path, *options: str) -> subprocess.CompletedProcess[str]:
    """Run the command on the files that start with `path_stem`. An invalid input raises an exception."""
    arguments = [f"{path_stem}-rows.npy", "--queries", f"{path_stem}-queries.npy", *options]
    program = PROGRAM.format(statement=STATEMENTS[case])
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    if process.stderr:
        raise RuntimeError(process.stderr)
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="the number of comparisons of each case")
    trial_count, failure_counts = parser.parse_args().trials, Counter[str]()
    with tempfile.TemporaryDirectory() as directory:
        path_stems = [Path(directory, str(index)) for index in range(len(SPECS))]
        for spec, path_stem in zip(SPECS, path_stems, strict=True):
            dataset = spec.create_dataset(None)
            np.save(f"{path_stem}-rows.npy", np.asarray(dataset.X))
            np.save(f"{path_stem}-queries.npy", np.asarray(dataset.Q))
            run_command("unchanged", path_stem, "--save", f"{path_stem}.json")
        for trial_index in range(trial_count):
            path_stem = path_stems[trial_index % len(SPECS)]
            for case in STATEMENTS:
                # A changed result needs no timing, and must not be credited for a false alarm of the times.
                is_result_case = case == "one changed neighbour"
                options = ["--time-budget", "0.01"] if is_result_case else []
                process = run_command(case, path_stem, "--baseline", f"{path_stem}.json", *options)
                verdict = process.stdout.splitlines()[-1]
                failure_counts[case] += "indices" in verdict if is_result_case else process.returncode
                print(f"Trial {trial_index}, {case}:\n{process.stdout}", file=sys.stderr, flush=True)
    for case in STATEMENTS:
        print(f"{case}: {failure_counts[case]} of {trial_count} comparisons failed")


if __name__ == "__main__":
    main()
