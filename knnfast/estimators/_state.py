"""The base class that gives an estimator one immutable fitted state, and a versioned pickle format."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self, SupportsIndex

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from knnfast._core import serialization
from knnfast._core.array_input import expand_empty_vectors
from knnfast._core.arrays import TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._core.serialization import State
from knnfast._preprocessing.tables import to_sklearn_input
from knnfast._preprocessing.targets import TargetLike
from knnfast.estimators._parameters import check_parameters
lazy from knnfast import _migration

_FORMAT_KEY = "_pickle_format"
_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")

# Public fitted attributes by name, such as `classes_`.
type Attributes = Mapping[str, object]


class FittedState:
    """Everything that an estimator's queries read from `fit`. Subclasses are frozen dataclasses.

    By default, the fields are stored in pickles under their names. A subclass whose fields are not plain
    containers, arrays or public classes overrides both methods.
    """

    def to_dict(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, state: State) -> Self:
        return cls(**state)


class StatefulEstimator[StateT: FittedState](BaseEstimator):
    """`fit` builds a new state without modifying the estimator, and publishes it in one assignment.

    That assignment replaces `__dict__`, and a query reads only the `__dict__` that it started with. So a
    failed `fit` changes nothing, and a query during a `fit` in another thread sees the old model or the new.
    """

    _state_type: type[StateT]
    _state: StateT
    n_features_in_: int

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def set_params(self, **params: object) -> Self:
        """Set parameters, all of them or none.

        Parameters
        ----------
        **params : dict
            The new values by parameter name. ``<component>__<parameter>`` addresses a nested estimator.

        Returns
        -------
        self : estimator
            This estimator.
        """
        draft = copy.copy(self)
        BaseEstimator.set_params(draft, **params)
        self.__dict__ = draft.__dict__
        return self

    def _get_snapshot(self) -> Self:
        """Return a view of this estimator that a later `fit` or `set_params` does not affect."""
        snapshot = object.__new__(type(self))
        snapshot.__dict__ = self.__dict__
        return snapshot

    def _get_state(self) -> StateT:
        try:
            return self._state
        except AttributeError:
            check_is_fitted(self)  # raises scikit-learn's NotFittedError
            raise

    def _set_state(self, state: StateT, attributes: Attributes) -> None:
        retained = dict(vars(self))
        if "n_features_in_" in attributes:  # a new X, which may have no feature names
            retained.pop("feature_names_in_", None)
        self.__dict__ = {**retained, **attributes, "_state": state}

    def _describe_input(self, X: object, y: object = "no_validation") -> dict[str, object]:
        """Return `n_features_in_` and `feature_names_in_` for `X`. Raise if `y` is None but is required."""
        scratch = copy.copy(self)
        validate_data(scratch, to_sklearn_input(X), y, skip_check_array=True)
        return {name: vars(scratch)[name] for name in _INPUT_ATTRIBUTES if name in vars(scratch)}

    def _check_input(self, X: object) -> None:
        """Compare the feature count and names of `X` with those of the training rows."""
        validate_data(self, to_sklearn_input(X), reset=False, skip_check_array=True)

    def _expand_empty_vectors(self, X: Any) -> Any:
        """Return `X`, or an array without rows if it is an empty column of vectors."""
        return X if "feature_names_in_" in vars(self) else expand_empty_vectors(X, self.n_features_in_)

    def _check_parameters(self) -> None:
        """Check the parameters that knnfast defines. A subclass may give the other names any meaning."""
        public_type = next(base for base in type(self).__mro__ if base.__module__.startswith("knnfast."))
        check_parameters({name: getattr(self, name, None) for name in _get_parameter_names(public_type)})

    def __copy__(self) -> Self:
        """Share the immutable state. The default would rebuild it from the pickled state."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = dict(vars(self))
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return restore, (serialization.PICKLE_FORMAT, type(self)), self.__getstate__()

    def __getstate__(self) -> State:
        attributes = {**super().__getstate__(), _FORMAT_KEY: serialization.PICKLE_FORMAT}
        if "_state" in attributes:
            attributes["_state"] = attributes["_state"].to_dict()
        return attributes

    @preserve_denormals
    def __setstate__(self, attributes: State) -> None:
        attributes = dict(attributes)
        if attributes.pop(_FORMAT_KEY, 1) == 1:
            attributes = _migration.migrate_estimator(attributes)
        if "_state" in attributes:
            attributes["_state"] = self._state_type.from_dict(attributes["_state"])
        super().__setstate__(attributes)


class AtomicTransformerMixin(TransformerMixin):
    def fit_transform(self, X: TableLike, y: TargetLike | None = None, **fit_params: object) -> Any:
        """Fit to `X` and transform it. If either step fails, the estimator is unchanged.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets, if `fit` uses them.
        **fit_params : dict
            Further arguments of `fit`.

        Returns
        -------
        X_new : array, data frame or sparse matrix of shape (n_samples, n_features_new)
            The result of `transform`.
        """
        draft = copy.copy(self)
        result = TransformerMixin.fit_transform(draft, X, y, **fit_params)
        self.__dict__ = draft.__dict__
        return result


@functools.cache
def _get_parameter_names(estimator_type: type) -> list[str]:
    return list(inspect.signature(estimator_type).parameters)


def restore[T](version: int, estimator_type: type[T]) -> T:
    """Create an empty estimator before pickle reads its state. Pickles name this function."""
    serialization.check_pickle_format(version, estimator_type)
    if version == 1:
        _migration.register_format_1_modules()
    return object.__new__(estimator_type)
