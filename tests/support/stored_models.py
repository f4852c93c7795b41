"""One small model of every kind, and the outputs that a saved copy of it must reproduce.

To record a release's formats, install the release and run
`PYTHONPATH=tests python -m support.stored_models DIRECTORY`. Never change a case, since the files of earlier
releases use it. The stored pickles name `sum_observed_differences`, which therefore cannot be renamed.
"""

import contextlib
import datetime
import pickle
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist, cityblock
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import knnfast

ROW_COUNT = 24
_VALUES = np.sin(np.arange(4.0 * (ROW_COUNT + 6)) ** 2).round(3).reshape(-1, 4)
CODES = np.arange(ROW_COUNT) % 3
STRINGS = np.array(["a", "b", "c"])[CODES]
INDICATORS = (_VALUES[:ROW_COUNT, :3] > 0).astype(np.int8)
LABEL_SETS = [{"x", label} if code else set() for code, label in zip(CODES, STRINGS.tolist(), strict=True)]
NUMBERS = _VALUES[:ROW_COUNT, 0] * 3 + CODES
WEIGHTS = np.arange(ROW_COUNT) % 5 * 0.75  # some are 0 and some exceed 1
INDEX_FILE_SUFFIX = ".knnfast"


def sum_observed_differences(a, b, *, missing_values):
    return np.nansum(np.abs(a - b))


def _create_mixed_frame():
    steps = np.arange(len(_VALUES))
    return pd.DataFrame(
        {
            "number": np.where(steps % 7 == 3, np.nan, _VALUES[:, 0]),
            "text": [None if step % 5 == 0 else "uvw"[step % 3] for step in steps],
            "flag": steps % 2 == 0,
            "date": np.datetime64("2020-01-01", "us") + steps**2 * np.timedelta64(1, "D"),
            "duration": steps % 4 * np.timedelta64(3600, "s"),
        },
        index=100 + steps,
    )


def _create_tables():
    """Return (training rows, queries) by name."""
    date_labels = [datetime.date(2020, 1, day) for day in range(1, 5)]
    tables = {
        "dense": _VALUES,
        "float32": _VALUES.astype(np.float32),
        "integers": (_VALUES * 3).astype(np.int8),
        "positive": np.abs(_VALUES),
        "booleans": np.hstack([_VALUES > 0, _VALUES > -0.9]),
        "packed": np.packbits(np.hstack([_VALUES > 0, _VALUES > 0.5, _VALUES > -0.5]), axis=1),
        "angles": _VALUES[:, :2],
        "missing": np.where(np.arange(_VALUES.size).reshape(-1, 4) % 7 == 3, np.nan, _VALUES),
        "sparse": sparse.csr_array(np.where(_VALUES > -0.6, _VALUES, 0)),
        "distances": cdist(_VALUES, _VALUES[:ROW_COUNT]),
        "graph": sparse.csr_matrix(cdist(_VALUES, _VALUES[:ROW_COUNT]) + 0.5),
        "frame": pd.DataFrame(_VALUES, columns=list("pqrs"), index=100 + np.arange(len(_VALUES))),
        "date_labels": pd.DataFrame(_VALUES, columns=date_labels),
        "mixed": _create_mixed_frame(),
        "strings": np.array(list("uvw"))[(_VALUES * 1.4 + 1.5).astype(int)],
    }
    return {name: (table[:ROW_COUNT], table[ROW_COUNT:]) for name, table in tables.items()}


TABLES = _create_tables()

# name: (table, arguments of Index)
INDEX_CASES = {
    "euclidean": ("dense", {}),
    "minkowski": ("float32", {"p": 3, "feature_weights": [1, 2, 0, 4], "algorithm": "brute", "n_jobs": 1}),
    "cosine": ("frame", {"metric": "cosine", "algorithm": "tree"}),
    "hamming": ("integers", {"metric": "hamming"}),
    "haversine": ("angles", {"metric": "haversine"}),
    "nan_euclidean": ("missing", {"metric": "nan_euclidean"}),
    "packed_hamming": ("packed", {"metric": "hamming", "packed": True}),
    "packed_jaccard": ("packed", {"metric": "jaccard", "packed": True}),
    "sparse": ("sparse", {"metric": "manhattan", "feature_weights": [1, 2, 3, 4]}),
    "date_labels": ("date_labels", {}),
    "inner_product": ("float32", {"metric": "inner_product"}),
    "jaccard": ("booleans", {"metric": "jaccard"}),
    "sparse_jaccard": ("sparse", {"metric": "jaccard"}),
    "removed_rows": ("frame", {}),
    "sparse_removed_rows": ("sparse", {"metric": "cosine"}),
}


def _list_estimator_cases():
    """Return (unfitted estimator, table, other arguments of fit) by name."""
    Classifier, Regressor = knnfast.KNeighborsClassifier, knnfast.KNeighborsRegressor
    RadiusClassifier, Neighbors = knnfast.RadiusNeighborsClassifier, knnfast.NearestNeighbors
    covariance, generator = np.eye(4) + 0.25, np.random.RandomState(0)
    return {
        "classifier": (Classifier(3), "dense", STRINGS),
        "classifier_weighted": (
            Classifier(4, weights="gaussian", scale="standard", class_weight="balanced"),
            "frame",
            STRINGS,
            WEIGHTS,
        ),
        "classifier_random": (Classifier(2, tie_break="random", random_state=generator), "integers", CODES),
        "classifier_ovr": (Classifier(multiclass="ovr", class_weight="balanced"), "dense", CODES.clip(1)),
        "classifier_ovo": (Classifier(multiclass="ovo", class_weight={0: 2}), "dense", CODES, WEIGHTS),
        "classifier_ovo_sparse": (Classifier(multiclass="ovo", tie_break="nearest"), "sparse", STRINGS),
        "classifier_ovo_precomputed": (
            Classifier(multiclass="ovo", metric="precomputed"),
            "distances",
            CODES,
        ),
        "classifier_gower": (Classifier("sqrt", metric="gower", feature_weights="relief"), "mixed", STRINGS),
        "classifier_hamming": (Classifier(metric="hamming"), "strings", CODES),
        "classifier_multioutput": (
            Classifier(weights=np.exp),
            "dense",
            np.column_stack([CODES, CODES[::-1]]),
        ),
        "classifier_indicators": (Classifier(class_weight="balanced"), "dense", INDICATORS),
        "classifier_sparse_labels": (Classifier(scale="minmax"), "sparse", sparse.csr_matrix(INDICATORS)),
        "classifier_label_sets": (Classifier(feature_weights="mutual_info"), "dense", LABEL_SETS),
        "radius_classifier": (RadiusClassifier(0.8, outlier_label="most_frequent"), "dense", STRINGS),
        "radius_classifier_indicators": (RadiusClassifier(0.8, outlier_label=0), "dense", INDICATORS),
        "regressor": (Regressor(weights="distance", scale={"p": "robust"}), "frame", NUMBERS, WEIGHTS),
        "regressor_median": (Regressor(aggregate="median", p=1.5), "float32", _VALUES[:ROW_COUNT, :2]),
        "regressor_missing": (Regressor(metric="nan_euclidean"), "missing", NUMBERS),
        "regressor_graph": (Regressor(metric="precomputed"), "graph", NUMBERS, WEIGHTS),
        "regressor_canberra": (Regressor(metric="canberra", scale="minmax"), "dense", NUMBERS, WEIGHTS),
        "radius_regressor": (knnfast.RadiusNeighborsRegressor(1.2, weights="triangular"), "dense", NUMBERS),
        "mlknn": (knnfast.MLkNN(3, 0.5), "dense", LABEL_SETS),
        "mlknn_classes": (knnfast.MLkNN(3), "sparse", STRINGS),
        "neighbors": (Neighbors(feature_weights={"q": 2}), "frame"),
        "neighbors_learned_weights": (Neighbors(feature_weights="relief"), "dense", NUMBERS),
        "neighbors_haversine": (Neighbors(metric="haversine"), "angles"),
        "neighbors_sparse_cosine": (Neighbors(metric="cosine"), "sparse"),
        "neighbors_jaccard": (Neighbors(metric="jaccard"), "booleans"),
        "neighbors_dice": (Neighbors(metric="dice"), "booleans"),
        "neighbors_braycurtis": (Neighbors(metric="braycurtis", feature_weights=[1, 2, 3, 4]), "positive"),
        "neighbors_correlation": (Neighbors(metric="correlation"), "dense"),
        "neighbors_mahalanobis": (Neighbors(metric="mahalanobis", metric_params={"V": covariance}), "dense"),
        "neighbors_seuclidean": (Neighbors(metric="seuclidean", metric_params={"V": [1, 2, 3, 4]}), "dense"),
        "neighbors_callable": (Neighbors(metric=cityblock), "dense"),
        "neighbors_pyfunc": (Neighbors(metric="pyfunc", metric_params={"func": cityblock}), "dense"),
        "neighbors_precomputed": (Neighbors(metric="precomputed"), "distances"),
        "transformer": (knnfast.KNeighborsTransformer(n_neighbors=2), "dense"),
        "radius_transformer": (knnfast.RadiusNeighborsTransformer(mode="connectivity"), "dense"),
        "classifier_cv": (knnfast.KNeighborsClassifierCV([1, 3], scale=[None, "minmax"]), "frame", STRINGS),
        "regressor_cv": (knnfast.KNeighborsRegressorCV([1, 3], cv=2), "dense", NUMBERS),
        "eliminator": (knnfast.FeatureEliminator(Regressor(2)), "frame", NUMBERS),
        "eliminator_general": (knnfast.FeatureEliminator(Ridge(), cv=2), "dense", NUMBERS),
        "imputer": (knnfast.KNNImputer(add_indicator=True, scale="standard"), "missing"),
        "imputer_gower": (knnfast.KNNImputer(metric="gower"), "mixed"),
        "imputer_callable": (knnfast.KNNImputer(metric=sum_observed_differences), "missing"),
        "centroid": (knnfast.NearestCentroid(shrink_threshold=0.1, priors=[0.5, 0.3, 0.2]), "frame", STRINGS),
        "centroid_manhattan": (knnfast.NearestCentroid("manhattan"), "sparse", CODES),
        "shrunken_centroid": (knnfast.NearestShrunkenCentroid([0, 0.5]), "dense", STRINGS),
        "pipeline": (make_pipeline(knnfast.KNNImputer(), Classifier()), "missing", CODES),
        "classifier_nca": (Classifier(feature_weights="nca", scale="standard"), "frame", STRINGS),
        "classifier_cv_thresholds": (
            knnfast.KNeighborsClassifierCV([3, 5], tune_thresholds=True),
            "dense",
            INDICATORS,
        ),
        "regressor_cv_weights": (
            knnfast.KNeighborsRegressorCV([1, 3], feature_weights=[None, "relief"]),
            "dense",
            NUMBERS,
        ),
        "components_analysis": (knnfast.NeighborhoodComponentsAnalysis(2, random_state=0), "frame", CODES),
        "outlier_factor": (knnfast.LocalOutlierFactor(4), "dense"),
        "outlier_factor_novelty": (knnfast.LocalOutlierFactor(4, novelty=True), "frame"),
    }


ESTIMATOR_CASES = _list_estimator_cases()
_QUERY_METHODS = (
    *("predict", "predict_proba", "label_proba", "decision_function", "transform", "explain"),
    *("kneighbors", "radius_neighbors"),
)
_FITTED_ATTRIBUTES = (
    *("classes_", "n_features_in_", "feature_names_in_", "n_samples_fit_", "n_neighbors_", "outputs_2d_"),
    *("effective_metric_", "feature_weights_", "outlier_label_", "posteriors_", "centroids_", "deviations_"),
    *("class_prior_", "within_class_std_dev_", "threshold_", "support_", "eliminated_", "scores_"),
    *("best_params_", "best_score_", "best_index_", "n_splits_"),
    *("components_", "negative_outlier_factor_", "offset_"),
)


def to_builtin(value):
    """Convert an output to lists and dicts, which open under any version of any library."""
    if sparse.issparse(value):
        return {"sparse": value.toarray().tolist()}
    if isinstance(value, pd.DataFrame):
        return value.astype(str).to_dict("split")
    if hasattr(value, "to_frame"):  # an Explanation
        # An optional field may be newer than the stored result.
        return to_builtin({name: item for name, item in vars(value).items() if item is not None})
    if isinstance(value, np.ndarray | np.generic):
        return to_builtin(value.tolist())
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    if callable(value):
        return value.__name__
    return [to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def compute_index_outputs(index, name):
    _, queries = TABLES[INDEX_CASES[name][0]]
    outputs = {"rows": index.rows, "query": index.query(queries, 3), "self_query": index.query(None, 2)}
    outputs["query_radius"] = index.query_radius(queries, np.nanmedian(outputs["query"][0]))
    index.add(queries)
    return to_builtin(outputs | {"query_after_add": index.query(queries, 3)})


def compute_estimator_outputs(model, name):
    """Return the fitted attributes and each query method's result, before and after a `partial_fit`."""
    _, table_name, *fit_arguments = ESTIMATOR_CASES[name]
    rows, queries = TABLES[table_name]

    def call_query_methods():
        results = {}
        for method in _QUERY_METHODS:
            with contextlib.suppress(AttributeError, ValueError):  # the method does not apply to this model
                results[method] = getattr(model, method)(queries)
        return results

    with warnings.catch_warnings(action="ignore"):
        outputs = {name: getattr(model, name) for name in _FITTED_ATTRIBUTES if hasattr(model, name)}
        outputs |= call_query_methods()
        if hasattr(model, "partial_fit") and model.metric != "precomputed":
            model.partial_fit(rows[:7], *(y[:7] for y in fit_arguments[:1]))
            outputs["after_partial_fit"] = call_query_methods()
    return to_builtin(outputs)


def create_index(name):
    table_name, arguments = INDEX_CASES[name]
    index = knnfast.Index(TABLES[table_name][0], **arguments)
    if name.endswith("removed_rows"):
        index.remove_rows([0, 5, ROW_COUNT - 1])
    return index


def fit_estimator(name):
    estimator, table_name, *fit_arguments = ESTIMATOR_CASES[name]
    with warnings.catch_warnings(action="ignore"):
        return clone(estimator).fit(TABLES[table_name][0], *fit_arguments)


def create_results():
    """Return the public objects other than fitted models that a user can pickle."""
    rows, queries = TABLES["dense"]
    model, index = fit_estimator("classifier"), create_index("euclidean")
    index.query(queries, 1)
    return {
        "batch": next(model.predict_batches(queries, output=("prediction", "indices"))),
        "explanation": model.explain(queries),
        "diagnosis": knnfast.diagnose(rows, CODES),
        "last_search": index.last_search,
        "unfitted": knnfast.KNeighborsClassifier(7, scale="robust"),
        "feature_shares": model.explain(queries, by_feature=True),
        "trees": [knnfast.KDTree(rows), knnfast.BallTree(rows, metric="manhattan")],
    }


def write_fixtures(directory):
    """Write a file of each kind, and `pickles.pickle`, which maps names to pickles and outputs."""
    directory.mkdir(parents=True, exist_ok=True)
    indexes, estimators = {}, {}
    for name in INDEX_CASES:
        path = (directory / name).with_suffix(INDEX_FILE_SUFFIX)
        create_index(name).save(path)
        # An index that was loaded from a file can have other column labels than the original.
        pickles = [pickle.dumps(index) for index in (create_index(name), knnfast.Index.load(path))]
        indexes[name] = pickles, compute_index_outputs(create_index(name), name)
    for name in ESTIMATOR_CASES:
        model = fit_estimator(name)
        estimators[name] = pickle.dumps(model), compute_estimator_outputs(model, name)
    joblib.dump(fit_estimator("classifier"), directory / "classifier.joblib")
    results = {name: pickle.dumps(result) for name, result in create_results().items()}
    fixtures = {"indexes": indexes, "estimators": estimators, "results": results}
    (directory / "pickles.pickle").write_bytes(pickle.dumps(fixtures))
    knnfast.bench.run_benchmark(*TABLES["dense"], k=3, time_budget=0.1, save=directory / "bench.json")


if __name__ == "__main__":
    from support import stored_models  # so that the pickles name this module, not __main__

    stored_models.write_fixtures(Path(sys.argv[1]))
