"""`python -m knnfast script.py` behaves as `python script.py` does."""

import subprocess
import sys

import pytest

SCRIPT = """
import atexit, pickle, sys
import helper
from sklearn.neighbors import NearestNeighbors

class Point:
    pass

NearestNeighbors(n_neighbors=1).fit([[0], [1]]).kneighbors()
atexit.register(lambda: print(len(pickle.dumps(Point()))))
print(__name__, __file__, __spec__, sys.argv, sys.path[0], input())
"""


def run_python(directory, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, input="text", capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("ending", ["sys.exit(7)", "raise KeyError(1)"])
def test_script_has_the_same_arguments_output_and_exit_status(tmp_path, ending):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/helper.py").touch()
    (tmp_path / "scripts/run.py").write_text(SCRIPT + ending)
    arguments = "scripts/run.py", "--report", "-m", "--", "two words"
    expected = run_python(tmp_path, *arguments)
    actual = run_python(tmp_path, "-m", "knnfast", "--report", *arguments)
    assert (actual.stdout, actual.returncode) == (expected.stdout, expected.returncode)
    assert actual.stderr == expected.stderr + "knnfast ran:\n  NearestNeighbors.kneighbors, 1 call\n"


def test_missing_script_exits_with_2(tmp_path):
    result = run_python(tmp_path, "-m", "knnfast", "missing.py")
    assert result.returncode == 2
    assert "can't open file 'missing.py'" in result.stderr
