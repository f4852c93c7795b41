"""Compares learned distances with equal weights and with boosting: `python -m benchmarks.accuracy`."""

import argparse
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knnfast
from knnfast.bench._timing import time_call

MAX_ROW_COUNT = 60_000
TRAINING_FRACTION = 0.75
MODEL_NAMES = ("Equal weights", '`feature_weights="nca"`', "Linear map", "Boosting")


class Task(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def split_rows(X: np.ndarray, y: np.ndarray) -> Task:
    order = np.random.default_rng(0).permutation(len(X))[:MAX_ROW_COUNT]
    train, test = np.split(order, [int(len(order) * TRAINING_FRACTION)])
    return Task(X[train], y[train], X[test], y[test])


def iter_tasks(data_directory: Path) -> Iterator[tuple[str, bool, Task]]:
    """Yield each task's name, whether it is a regression, and its rows."""
    for name in ("letter", "covtype", "diamonds", "vowel"):
        with np.load(data_directory / f"{name}.npz") as arrays:
            task = Task(**arrays) if "X_test" in arrays else split_rows(arrays["X"], arrays["y"])
        yield name, name == "diamonds", task
    for name in ("digits", "breast_cancer", "diabetes"):
        yield name, name == "diabetes", split_rows(*getattr(datasets, f"load_{name}")(return_X_y=True))
    yield "friedman1", True, split_rows(*datasets.make_friedman1(8000, 20, noise=1, random_state=0))


def list_model_factories(is_regression: bool) -> list[Callable[[], Any]]:
    search_type = knnfast.KNeighborsRegressorCV if is_regression else knnfast.KNeighborsClassifierCV
    boosting_type = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    target = "continuous" if is_regression else "classes"
    return [
        lambda: search_type(scale="standard"),
        lambda: search_type(scale="standard", feature_weights="nca"),
        lambda: make_pipeline(
            StandardScaler(),
            knnfast.NeighborhoodComponentsAnalysis(target=target, random_state=0),
            search_type(),
        ),
        lambda: boosting_type(random_state=0),
    ]


def measure_model(model: Any, task: Task) -> str:
    seconds, _ = time_call(model.fit, task.X, task.y)
    return f"{model.score(task.X_test, task.y_test):.3f} ({seconds:.2g} s)"


def print_table() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the real datasets")
    parser.add_argument("--only", default="", help="a regular expression for the names of the datasets")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| Data | Rows × columns | {' | '.join(MODEL_NAMES)} |\n|---|--:|{'--:|' * len(MODEL_NAMES)}")
    for name, is_regression, task in iter_tasks(arguments.data):
        if re.search(arguments.only, name):
            cells = [measure_model(create(), task) for create in list_model_factories(is_regression)]
            shape = f"{len(task.X):,} × {task.X.shape[1]}"
            print(f"| `{name}`{', R²' * is_regression} | {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_table()
