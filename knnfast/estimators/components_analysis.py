"""`NeighborhoodComponentsAnalysis`, which learns a linear map for neighbour models."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

from knnfast._core.arrays import Array, ColumnNames, FloatArray, IndexArray, Rows, TableLike, is_sparse
from knnfast._core.dataframes import get_column_names
from knnfast._core.denormals import preserve_denormals
from knnfast._core.progress import show_progress
from knnfast._core.sparse_input import to_rows
from knnfast._core.threads import get_thread_count
from knnfast._core.validation import check_column_names
from knnfast._preprocessing.nca.linear_map import MappedDistance
from knnfast._preprocessing.nca.loss import PredictionLoss
from knnfast._preprocessing.nca.optimizer import (
    Optimizer,
    Schedule,
    count_training_rows,
    sample_training_rows,
)
from knnfast._preprocessing.tables import to_sklearn_input
from knnfast._preprocessing.targets import (
    ClassTargets,
    TargetLike,
    Targets,
    encode_label_targets,
    encode_regression_targets,
)
from knnfast.estimators._parameters import RandomState, check_parameters

_MAX_COMPONENT_ELEMENTS = 1 << 24  # the optimizer stores about ten arrays of this size
_MIN_THREADED_ELEMENTS = 4096  # for a smaller map, idle BLAS threads only compete with the search threads


class NeighborhoodComponentsAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a linear map after which each row's nearest neighbours predict its target.

    It has the parameters and attributes of scikit-learn's class. It trains on minibatches of at most 100,000
    sampled rows, and compares each row only with its 40 nearest neighbours. From 16 rows on, up to a quarter
    of them are held out, and the initial map is kept unless they show a significant gain.

    Parameters
    ----------
    n_components : int, default=None
        The number of output columns, at most n_features. None is n_features. Its product with n_features is
        limited to 2**24.
    init : {"auto", "pca", "lda", "identity", "random"} or array of shape (n_components, n_features), \
            default="auto"
        The initial map. "auto" is "lda" if `X` is dense and there are more classes than components, else
        "pca" if there are fewer components than rows and columns, and else "identity".
    warm_start : bool, default=False
        Whether a further `fit` starts from `components_`, and ignores `init`.
    max_iter : int, default=50
        The largest number of iterations, each of 2 to 6 minibatches. The step size decays over them. A map
        that shows a gain is then refined on all rows, in five more iterations that are not reported.
    tol : float, default=1e-05
        Training stops once no parameter changes by more than this in an iteration. It also stops if the loss
        of the held-out rows has not improved for 15 iterations.
    callback : callable, default=None
        Is called after each iteration, with the flattened map and the number of iterations so far.
    verbose : int, default=0
        If positive, the loss of each iteration is printed.
    random_state : int or RandomState, default=None
        The seed for the held-out rows, the minibatches and `init`.
    target : {"classes", "continuous"}, default="classes"
        Whether `y` contains class labels or numbers.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The linear map.
    n_iter_ : int
        The number of iterations that were run.
    random_state_ : RandomState
        The generator that `random_state` stands for.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> import numpy as np
    >>> from knnfast import NeighborhoodComponentsAnalysis
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> nca = NeighborhoodComponentsAnalysis(random_state=0).fit(X, X[:, 2] > 0)
    >>> int(np.linalg.norm(nca.components_, axis=0).argmax())
    2
    """

    components_: FloatArray
    n_iter_: int
    random_state_: np.random.RandomState
    _column_names: ColumnNames

    def __init__(
        self,
        n_components: int | None = None,
        *,
        init: str | ArrayLike = "auto",
        warm_start: bool = False,
        max_iter: int = 50,
        tol: float = 1e-5,
        callback: Callable[[FloatArray, int], object] | None = None,
        verbose: int = 0,
        random_state: RandomState = None,
        target: str = "classes",
        n_jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.init = init
        self.warm_start = warm_start
        self.max_iter = max_iter
        self.tol = tol
        self.callback = callback
        self.verbose = verbose
        self.random_state = random_state
        self.target = target
        self.n_jobs = n_jobs
        self.progress = progress

    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike) -> Self:
        """Learn the map.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            At least two training rows, without missing values.
        y : array-like or sparse matrix of shape (n_samples,) or (n_samples, n_outputs)
            The classes or multilabel targets or, with ``target="continuous"``, the numbers.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_parameters(self.get_params(deep=False))
        draft = copy.copy(self)  # a fit that raises leaves the estimator unchanged
        rows = draft._validate_rows(X, y=y, reset=True)
        check_array(rows, accept_sparse=True, ensure_min_samples=2, ensure_all_finite=False, estimator=self)
        targets = encode_regression_targets(y) if self.target == "continuous" else encode_label_targets(y)
        check_consistent_length(rows, range(len(targets)))
        draft._fit_components(rows, targets)
        draft._column_names = get_column_names(X)
        self.__dict__ = draft.__dict__
        return self

    @preserve_denormals
    def transform(self, X: TableLike) -> FloatArray:
        """Apply the map.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_rows, n_features)
            The rows.

        Returns
        -------
        mapped : ndarray of shape (n_rows, n_components)
            The product ``X @ components_.T``.
        """
        check_is_fitted(self)
        if "feature_names_in_" not in vars(self):  # scikit-learn compares only names that are strings
            check_column_names(self._column_names, X, "X")
        return self._validate_rows(X, reset=False) @ self.components_.T

    def _validate_rows(self, X: TableLike, **options: Any) -> Rows:
        rows = check_array(to_rows(X, "X"), accept_sparse=True, estimator=self, input_name="X")
        validate_data(self, to_sklearn_input(X), skip_check_array=True, **options)
        return rows

    def _fit_components(self, rows: Rows, targets: Targets) -> None:
        self.random_state_, self.n_iter_ = check_random_state(self.random_state), 0
        rng = np.random.default_rng(self.random_state_.randint(2**31 - 1))
        sample = sample_training_rows(rows, np.arange(rows.shape[0]), rng)
        rows = rows[sample]
        training = slice(count_training_rows(len(sample)))
        initial = self._create_initial_map(rows[training], targets, sample[training])
        distance = MappedDistance(rows, initial, self.n_jobs)

        def report_iteration(parameters: FloatArray, loss: float) -> None:
            self.n_iter_ += 1
            advance(1)
            if self.verbose:
                print(f"[{type(self).__name__}] iteration {self.n_iter_}: loss {loss:.6g}")
            if self.callback is not None:
                self.callback(distance.get_components(parameters).ravel(), self.n_iter_)

        optimizer = Optimizer(distance, PredictionLoss(targets, sample), rng)
        title = type(self).__name__ if self.progress else None
        blas_thread_count = get_thread_count(self.n_jobs) if initial.size >= _MIN_THREADED_ELEMENTS else 1
        with (
            threadpool_limits(blas_thread_count, "blas"),
            show_progress(title, self.max_iter, "iteration") as advance,
        ):
            parameters, _ = optimizer.fit_parameters(Schedule(self.max_iter, self.tol, report_iteration))
        self.components_ = distance.get_components(parameters) if parameters.any() else initial

    def _create_initial_map(self, rows: Rows, targets: Targets, row_indices: IndexArray) -> FloatArray:
        (row_count, column_count), init = rows.shape, self.init
        if self.warm_start and hasattr(self, "components_"):
            return _validate_map(self.components_, "The components_ of the previous fit", None, column_count)
        if not isinstance(init, str):
            return _validate_map(init, "init", self.n_components, column_count)
        component_count = self.n_components or column_count
        _check_map_shape(component_count, column_count)
        has_classes = isinstance(targets, ClassTargets) and targets.is_1d and not is_sparse(rows)
        codes = targets.codes[0, row_indices] if isinstance(targets, ClassTargets) and has_classes else None
        if init == "auto":
            if (
                codes is not None
                and component_count < len(np.unique(codes))
                and _has_group_variance(rows, codes)
            ):
                init = "lda"
            else:
                init = "pca" if component_count < min(row_count, column_count) else "identity"
        if init == "random":
            return self.random_state_.standard_normal((component_count, column_count))
        # PCA and LDA may return fewer than `component_count` rows. The others remain rows of the identity.
        components = np.eye(component_count, column_count)
        direction_count = min(component_count, row_count - 1, column_count - is_sparse(rows))
        if init == "pca" and direction_count and _has_group_variance(rows, np.zeros(row_count, np.int32)):
            components[:direction_count] = (
                PCA(direction_count, random_state=self.random_state_).fit(rows).components_
            )
        elif init == "lda":
            if codes is None or not _has_group_variance(rows, codes):
                raise ValueError(
                    'init="lda" needs one column of classes, and a dense X that varies within them. '
                    'Use init="pca".'
                )
            discriminants = (
                LinearDiscriminantAnalysis(n_components=component_count).fit(rows, codes).scalings_.T
            )
            components[: len(discriminants)] = discriminants[:component_count]
        return components

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = tags.input_tags.sparse = True
        return tags


def _has_group_variance(rows: Any, codes: Array) -> bool:
    """Return True if two different rows have the same code."""
    _, first_rows, groups = np.unique(codes, return_index=True, return_inverse=True)
    return bool((rows != rows[first_rows[groups]]).sum())


def _check_map_shape(component_count: int, column_count: int) -> None:
    if component_count > column_count:
        raise ValueError(f"n_components={component_count} exceeds n_features={column_count}.")
    if component_count * column_count > _MAX_COMPONENT_ELEMENTS:
        raise ValueError(
            f"A map of n_components={component_count} by n_features={column_count} exceeds the limit of "
            f"{_MAX_COMPONENT_ELEMENTS:,} elements. Lower n_components."
        )


def _validate_map(values: ArrayLike, name: str, component_count: int | None, column_count: int) -> FloatArray:
    components = check_array(values, dtype=np.float64, copy=True, input_name=name)
    expected = component_count or len(components), column_count
    if components.shape != expected:
        raise ValueError(
            f"{name} must have the shape (n_components, n_features) = {expected}, got {components.shape}."
        )
    _check_map_shape(*expected)
    return components
