"""A type checker sees the public signatures from a user's script."""

import re
import subprocess
import sys
from pathlib import Path

import knnfast

# Analysing these libraries would take most of the time, and the script does not use their types.
CONFIGURATION = """
[mypy]
follow_imports = silent
[mypy-dask.*,distributed.*,matplotlib.*,pandas.*,polars.*,pyarrow.*,scipy.*,_pytest.*,pytest.*]
follow_imports = skip
follow_imports_for_stubs = true
"""
SCRIPT = """\
import numpy as np

import knnfast
from knnfast import Index, KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, NearestNeighbors

X, y = np.zeros((9, 2)), np.zeros(9)
KNeighborsClassifier(3, weights="distance", scale={"a": "minmax"}).fit(X, y).predict(X).mean()
KNeighborsClassifier().fit([[1, "a"], [None, "b"]], [{"x"}, set()]).predict_proba(X).sum()
KNeighborsClassifierCV([1, "sqrt"], scale=[None, "standard"]).fit(X, y).best_estimator_.explain(X).share
mean, std = KNeighborsRegressor().fit(X, y).predict(X, return_std=True)
NearestNeighbors().fit(X).kneighbors(X, return_distance=False).ravel()
Index(X).query(None, 1)[0].max()

KNeighborsClassifier(n_neighbours=3)  # call-arg
knnfast.KNNImputer(n_jobs="all")  # arg-type
KNeighborsRegressor().fit(X)  # call-arg
KNeighborsRegressor().fit(X, y).explain(X).distances  # attr-defined
NearestNeighbors().fit(X).kneighbors(X).ravel()  # attr-defined
Index(X).query(X, k=1.5)  # arg-type
knnfast.KNeighboursClassifier  # attr-defined
"""


def test_mypy_reports_exactly_the_mistakes_in_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(Path(knnfast.__file__).parents[1]))
    Path("script.py").write_text(SCRIPT)
    Path("mypy.ini").write_text(CONFIGURATION)
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "script.py"], capture_output=True, text=True
    ).stdout
    actual = re.findall(r"^script\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    lines = enumerate(SCRIPT.splitlines(), start=1)
    assert actual == [(str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line]
