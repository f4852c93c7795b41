"""Neighbour search and neighbour graphs, without a target."""

from collections.abc import Mapping
from typing import Any, Self

from sklearn import neighbors
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.metaestimators import available_if

from knnfast._backends.external_metric import MetricOption
from knnfast._core.arrays import TableLike
from knnfast._core.denormals import preserve_denormals
from knnfast._preprocessing.encoding import CategoricalFeatures
from knnfast._preprocessing.feature_space import FeatureWeights
from knnfast._preprocessing.scaling import ScaleOption
from knnfast._preprocessing.targets import TargetLike
from knnfast.estimators._base import NeighborsEstimator, check_can_add_rows
from knnfast.estimators._graphs import Graph
from knnfast.estimators._search_mixins import KNeighborsMixin, RadiusNeighborsMixin
from knnfast.estimators._state import AtomicTransformerMixin


class _UnsupervisedEstimator(NeighborsEstimator[Any]):
    @preserve_denormals
    def fit(self, X: TableLike, y: TargetLike | None = None) -> Self:
        """Store and index the training rows.

        The scaling and the feature weights are learned here. If the call fails, the estimator is unchanged.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The training rows. With ``metric="precomputed"``, their distances, of shape (n_samples,
            n_samples), and each query is then a row of distances to the training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets. They are used only if `feature_weights` names a method that learns the weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(X, y)

    @available_if(check_can_add_rows)
    @preserve_denormals
    def partial_fit(self, X: TableLike, y: TargetLike | None = None) -> Self:
        """Add training rows, with the same result as one `fit` on all rows.

        The first call is equivalent to `fit`. Later calls extend the index, or rebuild it if the distance
        depends on the training data, as it does with `scale`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            The rows to add. They receive the next row indices.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets. They are used only if `feature_weights` names a method that learns the weights.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter that defines the distance has changed since the first fit.

        Examples
        --------
        >>> from knnfast import NearestNeighbors
        >>> model = NearestNeighbors(n_neighbors=1).partial_fit([[0], [1]])
        >>> model.partial_fit([[9]]).kneighbors([[8]])
        (array([[1.]]), array([[2]]))
        """
        return self._partial_fit(X, y)


@neighbors.NearestNeighbors.register
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin, _UnsupervisedEstimator):
    """Exact search for the k nearest training rows, or for all training rows within a radius.

    Neighbours are sorted by distance, and rows at the same distance by row index.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=5
        The number of neighbours, k. "sqrt" is round(√n) for n training rows.
    radius : float, default=1.0
        The largest distance of a neighbour, inclusive, in the units that result from `scale`.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    scale : {"standard", "minmax", "robust"} or dict, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    feature_weights : array-like of shape (n_features,), dict or str, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbours in use.
    effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with ``p=2``.
    effective_metric_params_ : dict
        The keyword arguments of that metric.
    feature_weights_ : ndarray of shape (n_features,) or None
        The feature weights in use, or None if the columns are not weighted.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [6, 8]])
    >>> model.kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int | str = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricOption = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress


class _GraphTransformer(ClassNamePrefixFeaturesOutMixin, AtomicTransformerMixin, _UnsupervisedEstimator):
    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_


@neighbors.KNeighborsTransformer.register
class KNeighborsTransformer(KNeighborsMixin, _GraphTransformer):
    """Transformer from rows to the sparse graph of their k nearest training rows.

    Estimators such as `TSNE` and `Isomap` accept the distance graph with ``metric="precomputed"``. It has
    k + 1 neighbours per row, because in `fit_transform` each row finds itself. The connectivity graph has k.

    Parameters
    ----------
    mode : {"connectivity", "distance"}, default="distance"
        Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
    n_neighbors : int or "sqrt", default=5
        The number of neighbours, k. "sqrt" is round(√n) for n training rows.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    scale : {"standard", "minmax", "robust"} or dict, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    feature_weights : array-like of shape (n_features,), dict or str, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    n_neighbors_ : int
        The number of neighbours in use.
    effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with ``p=2``.
    effective_metric_params_ : dict
        The keyword arguments of that metric.
    feature_weights_ : ndarray of shape (n_features,) or None
        The feature weights in use, or None if the columns are not weighted.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int | str = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricOption = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    @preserve_denormals
    def transform(self, X: TableLike) -> Graph:
        """Compute the graph from each query to its k nearest training rows, or k + 1 for distances.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        graph : sparse matrix of shape (n_queries, n_samples_fit)
            The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a
            `csr_array`, according to scikit-learn's ``sparse_interface`` setting.
        """
        model = self._get_snapshot()
        k = model.n_neighbors_ + 1 if model.mode == "distance" else model.n_neighbors_
        return model.kneighbors_graph(X, k, model.mode)


@neighbors.RadiusNeighborsTransformer.register
class RadiusNeighborsTransformer(RadiusNeighborsMixin, _GraphTransformer):
    """Transformer from rows to the sparse graph of the training rows within a radius.

    Estimators such as `DBSCAN` accept the distance graph with ``metric="precomputed"``.

    Parameters
    ----------
    mode : {"connectivity", "distance"}, default="distance"
        Whether the graph contains ones or distances. A distance of 0 is stored explicitly.
    radius : float, default=1.0
        The largest distance of a neighbour, inclusive, in the units that result from `scale`.
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        A hint for the search strategy. It affects only speed.
    leaf_size : int, default=30
        Accepted for compatibility with scikit-learn, and ignored.
    metric : str or callable, default="minkowski"
        The name of a scikit-learn metric, such as "euclidean", "manhattan", "cosine" or "nan_euclidean";
        "gower" for mixed column types; "precomputed" if `X` contains distances; or a function of two rows.
    p : float, default=2
        The power of the Minkowski metric: a number > 0, or inf.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None and -1 use every core that is available to the process.
    scale : {"standard", "minmax", "robust"} or dict, default=None
        The column scaling to learn in `fit`. A dict maps column names or indices to these methods.
    feature_weights : array-like of shape (n_features,), dict or str, default=None
        A factor for each column's term in the distance, after scaling. A dict maps column names or indices to
        weights. "nca", "relief" and "mutual_info" learn the weights from `y`.
    categorical_features : array-like of str, int or bool, default=None
        The names, indices or mask of the columns to treat as unordered categories. It requires the metric
        "gower" or "hamming".
    progress : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with ``p=2``.
    effective_metric_params_ : dict
        The keyword arguments of that metric.
    feature_weights_ : ndarray of shape (n_features,) or None
        The feature weights in use, or None if the columns are not weighted.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns of the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if `X` is a data frame whose column names are all strings.

    Examples
    --------
    >>> from knnfast import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2.0).fit([[0], [1], [5]]).transform([[3]]).toarray()
    array([[0., 2., 2.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: MetricOption = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
        scale: ScaleOption = None,
        feature_weights: FeatureWeights = None,
        categorical_features: CategoricalFeatures = None,
        progress: bool = False,
    ) -> None:
        self.mode = mode
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.scale = scale
        self.feature_weights = feature_weights
        self.categorical_features = categorical_features
        self.progress = progress

    @preserve_denormals
    def transform(self, X: TableLike) -> Graph:
        """Compute the graph from each query to the training rows within `radius`.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        graph : sparse matrix of shape (n_queries, n_samples_fit)
            The neighbours in CSR format, with each row sorted by distance. It is a `csr_matrix` or a
            `csr_array`, according to scikit-learn's ``sparse_interface`` setting.
        """
        model = self._get_snapshot()
        return model.radius_neighbors_graph(X, mode=model.mode)
