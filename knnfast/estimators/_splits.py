"""Converts the `cv` parameter to a list of splits."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import (
    BaseCrossValidator,
    BaseShuffleSplit,
    KFold,
    LeaveOneGroupOut,
    StratifiedKFold,
    check_cv,
)
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping

from knnfast._core.arrays import IndexArray
from knnfast._core.table_batches import Table, count_rows
from knnfast._preprocessing.targets import ClassTargets, TargetLike, encode_label_targets

# The `cv` parameter: a number of folds, a splitter, or (training rows, test rows) pairs.
type CrossValidator = (
    int | BaseCrossValidator | BaseShuffleSplit | Iterable[tuple[ArrayLike, ArrayLike]] | None
)

DEFAULT_FOLD_COUNT = 5


class Split(NamedTuple):
    train: IndexArray
    test: IndexArray


class GroupRoutingMixin:
    """With scikit-learn's metadata routing, `fit` receives `groups` if the splitter uses them."""

    __metadata_request__fit: ClassVar = {"groups": UNUSED}  # it is the splitter that requests them

    _leaves_groups_out = False  # whether `cv=None` uses the groups

    cv: CrossValidator

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata routing of this estimator.

        Returns
        -------
        routing : sklearn.utils.metadata_routing.MetadataRouter
            A router that forwards the `groups` of `fit` to the splitter.
        """
        router = MetadataRouter(owner=self).add_self_request(self)
        splitter = LeaveOneGroupOut() if self.cv is None and self._leaves_groups_out else self.cv
        if not hasattr(splitter, "split"):
            return router
        return router.add(splitter=splitter, method_mapping=MethodMapping().add(caller="fit", callee="split"))


def check_groups(cv: CrossValidator, groups: ArrayLike | None) -> None:
    if cv is None and groups is not None:
        raise ValueError("groups needs a splitter that uses it, such as cv=GroupKFold().")


def list_splits(
    estimator: BaseEstimator, X: Table, y: TargetLike, cv: CrossValidator, groups: ArrayLike | None
) -> list[Split]:
    """Return the splits of `cv`, or shuffled folds if it is None. A classifier's folds are stratified."""
    check_groups(cv, groups)
    targets = encode_label_targets(y, warn=False) if is_classifier(estimator) else None
    codes = targets.codes[0] if isinstance(targets, ClassTargets) and targets.is_1d else None
    if cv is None:
        cv = (KFold if codes is None else StratifiedKFold)(DEFAULT_FOLD_COUNT, shuffle=True, random_state=0)
    splitter = check_cv(cv, codes, classifier=codes is not None)
    # StratifiedKFold reads only which labels are equal, and is several times slower on strings.
    uses_codes = type(splitter) is StratifiedKFold and codes is not None
    row_indices = np.arange(count_rows(X))  # a split may also consist of masks or lists
    pairs = splitter.split(X, codes if uses_codes else y, groups)
    if not (splits := [Split(row_indices[train], row_indices[test]) for train, test in pairs]):
        raise ValueError("cv gave no splits. If it is a generator that was already consumed, pass a list.")
    return splits
