"""The compiled modules, built from src/."""

import importlib.util

if importlib.util.find_spec("knnfast._kernels.runtime") is None:
    raise ImportError(
        f"knnfast's kernels are not built in {__path__[0]}. If that is a source checkout, it hides the "
        "installed package: start Python in another directory, or build in place with `pip install -e .`"
    )
