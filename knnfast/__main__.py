"""`python -m knnfast script.py ARGS` runs a script as `python` would, under `patch_sklearn`."""

import argparse
import atexit
import builtins
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

from knnfast import patch_sklearn


def _parse_arguments(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the options, and the script's own arguments, which argparse must not interpret."""
    parser = argparse.ArgumentParser(
        "python -m knnfast",
        "%(prog)s [--report] [-m] script [argument ...]",
        "Run a script while scikit-learn's neighbor searches use knnfast.",
    )
    parser.add_argument("--report", action="store_true", help="print the searches to standard error on exit")
    parser.add_argument(
        "-m", action="store_true", dest="is_module", help="the script is the name of a module"
    )
    parser.add_argument("script", help="the Python file to run")
    end = next(
        (index + 1 for index, text in enumerate(arguments) if not text.startswith("-")), len(arguments)
    )
    options = parser.parse_args(arguments[:end])
    if not (options.is_module or (os.path.exists(options.script) and not os.path.isdir(options.script))):
        parser.error(f"can't open file {options.script!r}")
    return options, arguments[end:]


def _run_script(path: str) -> None:
    """`runpy.run_path` would restore `__main__` too early for the script's threads and exit handlers."""
    path = os.path.abspath(path)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    module, loader = types.ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    try:
        exec(compile(loader.get_data(path), path, "exec"), vars(module))
    except Exception as error:  # report it without the frames of this module
        error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def run_command(arguments: list[str]) -> None:
    options, script_arguments = _parse_arguments(arguments)
    report = patch_sklearn()
    if options.report:
        atexit.register(print, report, file=sys.stderr)
    sys.argv = [options.script, *script_arguments]
    if options.is_module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        _run_script(options.script)


if __name__ == "__main__":
    run_command(sys.argv[1:])
