"""Measure knnfast on your own data, and compare it with a saved run.

The exit status is 0 if the run passes, 1 for a regression or changed results, and 2 for invalid input.
"""

import argparse
import sys
from typing import NoReturn

from knnfast.bench import run_benchmark


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print only the cause, on one line."""
        text = " ".join(message.split())
        self.exit(2, f"knnfast.bench: error: {text if text.isprintable() else repr(text)}\n")


def _create_parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        "python -m knnfast.bench", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("rows", metavar="ROWS", help="the training rows: a .npy, sparse .npz or Parquet file")
    add("--queries", metavar="FILE", help="the queries (default: search each row among the other rows)")
    add("-k", type=int, help="the number of neighbours (default: 10)")
    add("--metric", help="the name of the distance (default: euclidean)")
    add("--target", metavar="COLUMN", help="the name or index of a column to predict, instead of searching")
    add("--task", choices=["classification", "regression"], help="the kind of target (default: inferred)")
    add("--ignore", metavar="COLUMN", action="append", help="a column that is not a feature; can be repeated")
    add("--concurrency", metavar="N", type=int, help="the number of callers for the latency (default: 1)")
    add("--time-budget", metavar="SECONDS", type=float, help="the time to spend on timing (default: 5)")
    add("--save", metavar="FILE", help="write this run to a JSON file")
    add("--baseline", metavar="FILE", help="compare with a saved run of the same data and options")
    return parser


def run_command(arguments: list[str]) -> int:
    parser = _create_parser()
    try:
        result = run_benchmark(**vars(parser.parse_args(arguments)), progress=sys.stderr.isatty())
    except (OSError, ValueError, TypeError, MemoryError) as error:
        parser.error(str(error) or type(error).__name__)
    print(result)
    return 1 if result.failures else 0


if __name__ == "__main__":
    sys.exit(run_command(sys.argv[1:]))
