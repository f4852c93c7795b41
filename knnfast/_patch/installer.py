"""Installs and removes the replacements of scikit-learn's methods."""

import functools
from collections.abc import Iterable
from typing import Any

import joblib
from sklearn import neighbors
from sklearn.utils.parallel import Parallel

from knnfast._patch import methods
from knnfast._patch.deferred_trees import initialize_tree
from knnfast._patch.methods import Method
from knnfast._patch.report import ACTIVE_REPORTS, PatchReport
from knnfast._patch.shadow_index import drop_all_shadow_indexes
from knnfast.estimators import _sklearn_internals


def _call_parallel(original: Method, parallel: joblib.Parallel, iterable: Iterable[Any]) -> Any:
    """Extend the patch to scikit-learn's tasks in worker processes. A remote worker may lack knnfast."""
    if isinstance(parallel, Parallel) and _sklearn_internals.uses_local_processes(parallel):
        iterable = ((_run_patched_task, task, {}) for task in iterable)
    return original(parallel, iterable)


def _run_patched_task(function: Method, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    with patch_sklearn():
        return function(*arguments, **options)


# The class, the name of its method, and a function that receives the original method before its arguments.
_REPLACEMENTS: tuple[tuple[Any, str, Method], ...] = (
    (*_sklearn_internals.FIT_METHOD, methods.fit),
    (_sklearn_internals.KNeighborsMixin, "kneighbors", methods.kneighbors),
    (_sklearn_internals.RadiusNeighborsMixin, "radius_neighbors", methods.radius_neighbors),
    (neighbors.KNeighborsClassifier, "predict", methods.predict),
    (neighbors.KNeighborsClassifier, "predict_proba", methods.predict_proba),
    (neighbors.RadiusNeighborsClassifier, "predict_proba", methods.predict_proba_within_radius),
    (neighbors.KDTree, "__init__", initialize_tree),
    (neighbors.BallTree, "__init__", initialize_tree),
    (joblib.Parallel, "__call__", _call_parallel),
)


class _ReplacedMethod:
    def __init__(self, owner: type, name: str, replacement: Method) -> None:
        self._owner, self._name, self._is_active = owner, name, True
        self._own_original, original = vars(owner).get(name), getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self._is_active:  # a caller or another patch may still refer to the wrapper afterwards
                return replacement(original, *arguments, **options)
            return original(*arguments, **options)

        self._wrapper = wrapper
        setattr(owner, name, wrapper)

    def restore_original(self) -> None:
        self._is_active = False
        if vars(self._owner).get(self._name) is not self._wrapper:
            return
        if self._own_original is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own_original)


class _Installation:
    """Counts the calls of `patch_sklearn` that have not ended. The lock of `ACTIVE_REPORTS` guards it."""

    def __init__(self) -> None:
        self._patch_count = 0
        self._replaced: list[_ReplacedMethod] = []

    def begin_patch(self) -> PatchReport:
        report = PatchReport(self.end_patch, _sklearn_internals.find_incompatibility())
        if report.incompatibility is None:
            with ACTIVE_REPORTS.lock:
                self._replaced = self._replaced or [_ReplacedMethod(*entry) for entry in _REPLACEMENTS]
                self._patch_count += 1
                ACTIVE_REPORTS.reports.add(report)
        return report

    def end_patch(self, report: PatchReport) -> None:
        with ACTIVE_REPORTS.lock:
            if report in ACTIVE_REPORTS.reports:
                ACTIVE_REPORTS.reports.remove(report)
                self._patch_count -= 1
                if self._patch_count == 0:
                    self.end_all_patches()

    def end_all_patches(self) -> None:
        with ACTIVE_REPORTS.lock:
            while self._replaced:
                self._replaced.pop().restore_original()
            self._patch_count = 0
            ACTIVE_REPORTS.reports.clear()
            drop_all_shadow_indexes()


_INSTALLATION = _Installation()


def patch_sklearn() -> PatchReport:
    """Make scikit-learn's own neighbour estimators search with knnfast, in all threads.

    This accelerates everything that uses them, such as DBSCAN, Isomap or SMOTE, whenever it was imported.
    Results equal scikit-learn's, except for rounding and the order of ties and of unsorted results. The
    estimators remain plain scikit-learn objects. A search that knnfast cannot serve falls back to them.

    The patch lasts until `unpatch_sklearn` or, in a ``with`` statement, until the end of the block. Calls can
    be repeated and nested: a block ends only its own call's patch.

    Returns
    -------
    report : PatchReport
        A context manager that records the later searches. Printing it shows which ones knnfast ran, which
        fell back, and why. Its attributes `accelerated` and `fallbacks` list them.

    Examples
    --------
    >>> from sklearn.cluster import DBSCAN
    >>> from knnfast import patch_sklearn
    >>> with patch_sklearn() as report:
    ...     labels = DBSCAN(1.5, min_samples=2).fit_predict([[0], [1], [8], [9]])
    >>> print(report)
    knnfast ran:
      NearestNeighbors.radius_neighbors, 1 call
    """
    return _INSTALLATION.begin_patch()


def unpatch_sklearn() -> None:
    """Undo every call of `patch_sklearn`. Estimators that were fitted meanwhile keep working.

    Examples
    --------
    >>> from knnfast import patch_sklearn, unpatch_sklearn
    >>> report = patch_sklearn()
    >>> unpatch_sklearn()
    """
    _INSTALLATION.end_all_patches()
