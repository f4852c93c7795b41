"""The script of a `Worker` process. It evaluates pickled calls until its standard input is closed."""

import os
import pickle
import sys
import types
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


def configure_imports(import_directories: list[str]) -> None:
    sys.path[:0] = import_directories
    # These two packages always come from this checkout, while knnfast itself may be older or absent.
    for name in ("benchmarks", "knnfast.bench"):
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(REPOSITORY_ROOT.joinpath(*name.split(".")))]


def serve_requests() -> None:
    with open(sys.stdin.fileno(), "rb") as requests, open(os.dup(sys.stdout.fileno()), "wb") as responses:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library may print
        while requests.peek(1):
            try:
                function, arguments = pickle.loads(pickle.load(requests))
                response = pickle.dumps((function(*arguments), None))
            except Exception as error:
                response = pickle.dumps((None, f"{type(error).__name__}: {error}"))
            responses.write(response)
            responses.flush()


if __name__ == "__main__":
    configure_imports(sys.argv[1:])
    serve_requests()
