"""Every public name has a numpydoc docstring that matches the code, and every example runs."""

import doctest
import importlib
import inspect
import pkgutil
import re

import dask
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpydoc.docscrape import NumpyDocString
from sklearn.base import BaseEstimator
from sklearn.datasets import load_iris

import knnfast


def is_defined_by_knnfast(value):
    return getattr(value, "__module__", "").partition(".")[0] == "knnfast"


def iter_public_methods(cls):
    for name, member in inspect.getmembers(
        cls, lambda member: inspect.isroutine(member) and callable(member)
    ):
        if not name.startswith("_") and is_defined_by_knnfast(member):
            yield member


def iter_examples():
    """Yield a doctest for each docstring of the package that has an example."""
    for module_info in pkgutil.walk_packages(knnfast.__path__, "knnfast."):
        # The CPU may not support the instruction set of a compiled module.
        if not module_info.name.startswith("knnfast._kernels."):
            module = importlib.import_module(module_info.name)
            # Without the module's globals, an example must import what it uses.
            yield from (test for test in doctest.DocTestFinder().find(module, globs={}) if test.examples)


def parse_docstring(value):
    """Parse the object's own docstring. `inspect.getdoc` would fall back to that of a base class."""
    return NumpyDocString(inspect.cleandoc(value.__doc__ or ""))


def list_parameters(value):
    return [
        parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"
    ]


def format_default(value):
    return "np.nan" if value is np.nan else repr(value).replace("'", '"')


def get_qualified_name(value):
    return value.__qualname__


EXPORTS = [
    getattr(module, name)
    for module in (knnfast, knnfast.bench, knnfast.dask, knnfast.plot)
    for name in module.__all__
]
EXPORTS = list(filter(is_defined_by_knnfast, EXPORTS))
CLASSES = [value for value in EXPORTS if inspect.isclass(value)]
ESTIMATORS = [cls for cls in CLASSES if issubclass(cls, BaseEstimator)]
METHODS = list(
    {method.__qualname__: method for cls in CLASSES for method in iter_public_methods(cls)}.values()
)
FUNCTIONS = [value for value in EXPORTS if not inspect.isclass(value)] + METHODS
EXAMPLES = list(iter_examples())


@pytest.mark.parametrize("value", EXPORTS + METHODS, ids=get_qualified_name)
def test_documented_parameters_match_the_signature(value):
    docstring = parse_docstring(value)
    assert "".join(docstring["Summary"]).endswith(".")
    documented = docstring["Parameters"]
    assert [entry.name.lstrip("*") for entry in documented] == [
        parameter.name for parameter in list_parameters(value)
    ]
    assert [entry.name for entry in documented if not (entry.type and entry.desc)] == []


@pytest.mark.parametrize("value", EXPORTS + METHODS, ids=get_qualified_name)
def test_documented_defaults_match_the_signature(value):
    documented = {
        entry.name: match[1]
        for entry in parse_docstring(value)["Parameters"]
        if (match := re.search(r", default=(.+)$", entry.type))
    }
    expected = {
        parameter.name: format_default(parameter.default)
        for parameter in list_parameters(value)
        if parameter.default is not parameter.empty
    }
    assert documented == expected


@pytest.mark.parametrize("function", FUNCTIONS, ids=get_qualified_name)
def test_result_is_documented_if_there_is_one(function):
    docstring = parse_docstring(function)
    has_result = inspect.signature(function).return_annotation is not None
    assert bool(docstring["Returns"] or docstring["Yields"]) == has_result


@pytest.mark.parametrize("cls", CLASSES, ids=get_qualified_name)
def test_public_properties_have_docstrings(cls):
    properties = inspect.getmembers(cls, lambda member: isinstance(member, property))
    assert [name for name, member in properties if not name.startswith("_") and not member.__doc__] == []


@pytest.mark.parametrize("estimator_type", ESTIMATORS, ids=get_qualified_name)
def test_documented_attributes_match_the_fitted_estimator(estimator_type):
    arguments = [knnfast.KNeighborsClassifier()] if estimator_type is knnfast.FeatureEliminator else []
    model = estimator_type(*arguments).fit(*load_iris(return_X_y=True, as_frame=True))
    fitted = {name for name in dir(model) if name.endswith("_") and not name.startswith("_")}
    documented = {entry.name for entry in parse_docstring(estimator_type)["Attributes"]}
    assert fitted - documented == set()
    assert [name for name in documented if not hasattr(model, name)] == []


@pytest.mark.parametrize("value", EXPORTS, ids=get_qualified_name)
def test_class_or_function_has_an_example_that_is_run(value):
    assert parse_docstring(value)["Examples"]
    assert f"{value.__module__}.{value.__qualname__}" in {example.name for example in EXAMPLES}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_prints_the_documented_output(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    report = []
    with dask.config.set(scheduler="synchronous"):
        results = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    pyplot.close("all")
    assert results.failed == 0, "".join(report)
