"""docs/api.md lists every public name with its actual parameters and defaults."""

import inspect
import operator
import re
from pathlib import Path

import pytest
from sklearn import neighbors

import knnfast

API_PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
FIRST_COLUMN_CELLS = re.findall(r"^\| (`.*?) \|", API_PAGE, re.MULTILINE)
# A signature that ends in "..." omits these parameters, which the page lists separately.
SHARED_PARAMETERS = [text for cell in FIRST_COLUMN_CELLS for text in re.findall(r"`(\w+=[^`]+)`", cell)]
SKLEARN_NAMES = [name for name in neighbors.__all__ if getattr(knnfast, name) is getattr(neighbors, name)]


def iter_documented_signatures():
    """Yield (name, parameter list) for each signature in the first column of the page's tables.

    A name that starts with a dot is a method of the first class in the same cell.
    """
    for cell in FIRST_COLUMN_CELLS:
        signatures = re.findall(r"`([\w.]+)\(([^`]*)\)`", cell)
        for name, parameters in signatures:
            class_name = re.sub(r"\.[a-z_]+$", "", signatures[0][0])
            yield class_name + name if name.startswith(".") else name, parameters


def format_parameter(parameter):
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={parameter.default!r}".replace("'", '"').replace("=nan", "=np.nan")


def test_every_public_name_is_documented():
    public_names = set(knnfast.__all__) - set(SKLEARN_NAMES)
    assert all(f"`{name}`" in API_PAGE for name in SKLEARN_NAMES)
    for module in ("bench", "dask", "plot"):
        public_names |= {f"{module}.{name}" for name in getattr(knnfast, module).__all__}
    index_methods = inspect.getmembers(knnfast.Index, callable)
    public_names |= {f"Index.{name}" for name, _ in index_methods if not name.startswith("_")}
    assert public_names <= dict(iter_documented_signatures()).keys()


@pytest.mark.parametrize(("name", "documented"), list(iter_documented_signatures()))
def test_documented_signature_matches_the_code(name, documented):
    parameters = inspect.signature(operator.attrgetter(name)(knnfast)).parameters.values()
    omitted = ["self", *SHARED_PARAMETERS] if documented.endswith("...") else ["self"]
    expected = ", ".join(text for text in map(format_parameter, parameters) if text not in omitted)
    assert documented.replace("*, ", "").removesuffix(", ...") == expected
