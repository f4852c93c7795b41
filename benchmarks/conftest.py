import os
from pathlib import Path

import pytest

from benchmarks.datasets import SIZE_LIMITS


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--size",
        choices=list(SIZE_LIMITS),
        default="small",
        help="limit on the dataset sizes; tiny also checks the exact-distance counts against ceilings.json",
    )
    parser.addoption("--data", type=Path, help="directory of real datasets")
    parser.addoption(
        "--update-ceilings",
        action="store_true",
        help="rewrite ceilings.json from the measured exact-distance counts; requires --size=tiny",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.option.size == "tiny":
        # The counts depend on the instruction set and the thread count. Every machine supports these values.
        os.environ.update(KNNFAST_ISA="portable", OMP_NUM_THREADS="1")
    elif config.option.update_ceilings:
        raise pytest.UsageError("--update-ceilings requires --size=tiny.")
