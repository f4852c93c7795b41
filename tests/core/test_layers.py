"""The package is layered, and NumPy is the only library that importing and using its core loads."""

import ast
import importlib.util
from pathlib import Path
from typing import NamedTuple

import pytest
from support.processes import run_python

import knnfast

PACKAGE_DIRECTORY = Path(knnfast.__file__).parent

# From lowest to highest. A module can import from the same layer or from a lower one.
LAYERS = ["_kernels", "_core", "_backends", "_preprocessing", "estimators"]
# These are outside _core, but the same rules apply. Every other top-level module is in the highest layer.
TOP_LEVEL_CORE_MODULES = {"_index", "_index_file", "_migration", "_results"}
# The core can import these libraries lazily, to handle data frames and sparse matrices.
LAZY_LIBRARIES = {"narwhals", "pandas", "scipy"}


class Import(NamedTuple):
    name: str  # For `from module import member`, this is "module.member".
    is_lazy: bool


def iter_imports(node, package, in_function=False):
    """Yield each import below the AST `node`, with relative names resolved against `package`."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), package) + "."
        for alias in node.names:
            yield Import(prefix + alias.name, in_function or bool(node.is_lazy))
    for child in ast.iter_child_nodes(node):
        yield from iter_imports(child, package, in_function or isinstance(node, ast.FunctionDef))


def get_layer_index(module_name):
    top_level_name = module_name.split(".")[1]
    if top_level_name in TOP_LEVEL_CORE_MODULES:
        return LAYERS.index("_core")
    return LAYERS.index(top_level_name) if top_level_name in LAYERS else len(LAYERS) - 1


def find_forbidden_imports(module_name, source):
    """Return the names that `source`, the code of the module `module_name`, must not import."""
    layer_index = get_layer_index(module_name)
    is_core = layer_index <= LAYERS.index("_core")

    def is_forbidden(name, is_lazy):
        if name.startswith("knnfast."):
            return get_layer_index(name) > layer_index
        library = name.partition(".")[0]
        return is_core and (library == "sklearn" or (library in LAZY_LIBRARIES and not is_lazy))

    imports = iter_imports(ast.parse(source), package=module_name.rpartition(".")[0])
    return [name for name, is_lazy in imports if is_forbidden(name, is_lazy)]


def test_modules_import_only_what_their_layer_allows():
    forbidden_imports = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        forbidden_imports[module_name] = find_forbidden_imports(module_name, path.read_text("utf-8"))
    assert {f"knnfast.{name}" for name in TOP_LEVEL_CORE_MODULES} <= forbidden_imports.keys()
    assert {name: imports for name, imports in forbidden_imports.items() if imports} == {}


@pytest.mark.parametrize(
    ("module_name", "source", "expected"),
    [
        ("knnfast._core.a", "lazy from sklearn import base", ["sklearn.base"]),
        ("knnfast._core.a", "import scipy.sparse", ["scipy.sparse"]),
        ("knnfast._core.a", "lazy import scipy.sparse", []),
        ("knnfast._core.a", "def convert(): import pandas", []),
        ("knnfast._core.a", "from .._backends import b", ["knnfast._backends.b"]),
        ("knnfast._index", "lazy from knnfast import KNNImputer, _index_file", ["knnfast.KNNImputer"]),
        ("knnfast._kernels.a", "import knnfast._core", ["knnfast._core"]),
        ("knnfast._backends.a", "import sklearn, knnfast._preprocessing", ["knnfast._preprocessing"]),
        ("knnfast._preprocessing.a", "import knnfast._backends, knnfast.estimators", ["knnfast.estimators"]),
    ],
)
def test_import_check_detects_each_kind_of_violation(module_name, source, expected):
    assert find_forbidden_imports(module_name, source) == expected


@pytest.mark.parametrize(
    "call",
    [
        "Index([[0]]).query([[1]], 1)",
        "Index(X).query(X, 5)",
        "pairwise_distances([[0]])",
        "pairwise_distances(X)",
        "topk([[1]], 1)",
        "vote([[0]])",
        "info()",
    ],
)
def test_core_function_loads_no_library_but_numpy(call):
    process = run_python(
        f"""
        import sys
        import numpy as np
        import knnfast

        X = np.random.default_rng(0).normal(size=(100, 32))
        knnfast.{call}
        print(*sys.modules)
        """
    )
    loaded_modules = set(process.stdout.split())
    assert "knnfast._core" in loaded_modules
    assert loaded_modules & {"sklearn", "dask", *LAZY_LIBRARIES} == set()
