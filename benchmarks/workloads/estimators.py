"""Workloads for the predictors, the transformers, model selection and `diagnose`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import cast

import numpy as np
lazy from scipy.sparse import csr_matrix
lazy from sklearn.base import BaseEstimator
lazy from sklearn.feature_selection import mutual_info_classif

from benchmarks import synthetic, transforms
from benchmarks.datasets import Dataset, DatasetSpec
from benchmarks.implementations import (
    Implementation,
    QueryFunction,
    wrap_classifier,
    wrap_estimator,
    wrap_scaled,
)
from benchmarks.search_task import SearchTask
from benchmarks.synthetic import make_clustered, make_gaussian
from benchmarks.transforms import add_labels
from benchmarks.validation import tools
from benchmarks.validation.distances import (
    DistanceFunction,
    iter_gower_distances,
    iter_scaled_distances,
    iter_weighted_distances,
)
from benchmarks.validation.outputs import ValidatorFactory
from benchmarks.validation.predictions import ReferenceModel, create_centroid_validators
from benchmarks.workloads.base import (
    Workload,
    create_model_workload,
    create_validator_factory,
)
from benchmarks.workloads.dense import LETTER
lazy import knnfast


def generate_predictor_workloads() -> Iterator[Workload]:
    classification = DatasetSpec(make_clustered, 30_000, 16, 5_000, transform=add_labels)
    regression = replace(classification, transform=transforms.add_regression_targets)
    frames = replace(classification, transform=transforms.convert_to_frames)
    multilabel = replace(classification, transform=transforms.add_multilabel_targets)
    reference, top_5 = ReferenceModel(), SearchTask(k=5)
    select_baselines = partial(top_5.select_adapted_baselines, classification.column_count)

    validators: ValidatorFactory = reference.create_proba_validators
    baselines = select_baselines("proba")
    yield _create_predictor_workload(
        "probabilities", classification, validators, baselines, method="predict_proba"
    )
    yield _create_predictor_workload(
        "frames", frames, reference.create_class_validators, select_baselines("classes")
    )
    validators = ReferenceModel(weights="distance").create_mean_validators
    baselines = select_baselines("distance_weighted_mean")
    yield _create_predictor_workload(
        "regressor", regression, validators, baselines, "KNeighborsRegressor", weights="distance"
    )
    validators = ReferenceModel(radius=1.2).create_class_validators
    baselines = SearchTask(radius=1.2).select_adapted_baselines(classification.column_count, "classes")
    yield _create_predictor_workload(
        "radius-classifier",
        classification,
        validators,
        baselines,
        "RadiusNeighborsClassifier",
        radius=1.2,
        outlier_label=0,
    )
    validators = ReferenceModel(radius=2.5).create_mean_validators
    baselines = SearchTask(radius=2.5).select_adapted_baselines(regression.column_count, "mean")
    yield _create_predictor_workload(
        "radius-regressor", regression, validators, baselines, "RadiusNeighborsRegressor", radius=2.5
    )
    for name, class_count in [("centroids", 10), ("centroids-100", 100)]:
        transform = partial(add_labels, class_count=class_count)
        spec = DatasetSpec(make_gaussian, 50_000, 100, 50_000, transform=transform)
        baselines = {
            "scikit-learn": wrap_estimator("sklearn.neighbors:NearestCentroid"),
            "faiss": _fit_faiss_centroids,
        }
        yield _create_predictor_workload(name, spec, create_centroid_validators, baselines, "NearestCentroid")
    for scale, scaler_name in [("standard", "StandardScaler"), ("robust", "RobustScaler")]:
        validators = _create_class_validator_factory(partial(iter_scaled_distances, scaler_name))
        baselines = {
            name: wrap_scaled(scaler_name, vote) for name, vote in select_baselines("classes").items()
        }
        yield _create_predictor_workload(f"scale-{scale}", classification, validators, baselines, scale=scale)
    # With uniform weights, one-vs-rest predicts the same classes as a single vote.
    spec, validators = replace(classification, query_count=1_000), reference.create_class_validators
    yield _create_predictor_workload(
        "one-vs-rest", spec, validators, select_baselines("classes"), multiclass="ovr"
    )
    yield create_model_workload(
        "model/mutual-information",
        replace(classification, row_count=5_000, query_count=100),
        wrap_classifier(feature_weights="mutual_info"),
        {"scikit-learn": _fit_mutual_information_baseline},
        target_speedup=2,
        validator_factory=_create_class_validator_factory(partial(iter_weighted_distances, "mutual_info")),
    )
    relief_validators = _create_class_validator_factory(partial(iter_weighted_distances, "relief"))
    for name, spec, implementation, validator_factory in [
        ("relief", classification, wrap_classifier(feature_weights="relief"), relief_validators),
        ("explain", classification, wrap_classifier("explain"), reference.create_explanation_validators),
        (
            "ml-knn",
            multilabel,
            wrap_estimator("knnfast:MLkNN"),
            ReferenceModel(k=10).create_ml_knn_validators,
        ),
    ]:
        yield Workload(f"model/{name}", spec, implementation, validator_factory=validator_factory)


def generate_tool_workloads() -> Iterator[Workload]:
    """Yield workloads for cross-validation, imputation, feature selection, mixed data and `diagnose`."""
    n_neighbors, weights = list(range(1, 31)), ["uniform", "distance"]
    param_grid = {"n_neighbors": n_neighbors, "weights": weights}
    yield create_model_workload(
        "tool/grid-search",
        LETTER,
        wrap_estimator("knnfast:KNeighborsClassifierCV", cv=5, n_neighbors=n_neighbors, weights=weights),
        _create_grid_search_baseline("KNeighborsClassifier", param_grid),
        target_speedup=60,
        validator_factory=partial(
            tools.create_grid_search_validators, k_candidates=n_neighbors, is_classifier=True
        ),
    )
    yield create_model_workload(
        "tool/one-vs-one",
        LETTER,
        wrap_classifier(multiclass="ovo"),
        _create_meta_baseline("multiclass:OneVsOneClassifier", n_jobs=-1),
        target_speedup=40,
        validator_factory=ReferenceModel().create_one_vs_one_validators,
    )
    yield create_model_workload(
        "tool/impute",
        DatasetSpec("diamonds", 20_000, 9, 1, "float64", transforms.add_missing_values),
        wrap_estimator("knnfast:KNNImputer", "transform"),
        {"scikit-learn": wrap_estimator("sklearn.impute:KNNImputer", "transform")},
        target_speedup=30,
        validator_factory=tools.create_imputation_validators,
    )
    create_eliminator = partial(
        _create_meta_estimator, "knnfast:FeatureEliminator", "knnfast:KNeighborsClassifier"
    )
    backward_selection = _create_meta_baseline(
        "feature_selection:SequentialFeatureSelector",
        method="transform",
        direction="backward",
        tol=0,
        cv=5,
        n_jobs=-1,
    )
    for size, row_count in [("small", 1_000), ("large", 10_000)]:
        yield create_model_workload(
            f"tool/eliminate-{size}",
            DatasetSpec(make_gaussian, row_count, 8, 100, transform=add_labels),
            wrap_estimator(create_eliminator, "transform", cv=5),
            backward_selection,
            target_speedup=2,
            validator_factory=tools.create_elimination_validators,
        )
    for size, row_count, query_count in [("small", 1_000, 1_000), ("large", 200_000, 5_000)]:
        spec = DatasetSpec(synthetic.make_mixed_frame, row_count, 12, query_count, None, add_labels)
        yield Workload(
            f"tool/gower-{size}",
            spec,
            wrap_classifier(metric="gower"),
            validator_factory=_create_class_validator_factory(iter_gower_distances),
        )
        yield Workload(
            f"tool/diagnose-{size}", spec, _fit_diagnosis, validator_factory=tools.create_diagnosis_validators
        )
    yield create_model_workload(
        "tool/grid-search-regressor",
        DatasetSpec(make_gaussian, 2_000, 8, 100, transform=add_labels),
        wrap_estimator("knnfast:KNeighborsRegressorCV", cv=5, n_neighbors=n_neighbors, weights=weights),
        _create_grid_search_baseline("KNeighborsRegressor", param_grid),
        target_speedup=2,
        validator_factory=partial(
            tools.create_grid_search_validators, k_candidates=n_neighbors, is_classifier=False
        ),
    )
    yield create_model_workload(
        "tool/shrunken-centroids",
        DatasetSpec(make_gaussian, 200, 5_000, 100, transform=add_labels),
        wrap_estimator("knnfast:NearestShrunkenCentroid"),
        _create_grid_search_baseline("NearestCentroid", {"shrink_threshold": np.linspace(0.1, 3, 30)}),
        target_speedup=2,
        validator_factory=tools.create_shrunken_centroid_validators,
    )


def generate_transformer_workloads() -> Iterator[Workload]:
    spec = DatasetSpec(make_clustered, 50_000, 16, 5_000)
    for class_name, params, task in [
        # In distance mode, the graph has one entry more than the default n_neighbors=5.
        ("KNeighborsTransformer", {}, SearchTask(k=6)),
        ("RadiusNeighborsTransformer", {"radius": 2.5}, SearchTask(radius=2.5)),
    ]:
        yield Workload(
            f"graph/{class_name}",
            spec,
            wrap_estimator(f"knnfast:{class_name}", "transform", **params),
            task.select_adapted_baselines(spec.column_count, "graph"),
            target_speedup=2,
            validator_factory=create_validator_factory(task),
        )


def _create_class_validator_factory(iter_distances: DistanceFunction) -> ValidatorFactory:
    return ReferenceModel(iter_distances=iter_distances).create_class_validators


def _create_predictor_workload(
    name: str,
    spec: DatasetSpec,
    validator_factory: ValidatorFactory,
    baselines: Mapping[str, Implementation],
    class_name: str = "KNeighborsClassifier",
    method: str = "predict",
    **params: object,
) -> Workload:
    """Compare a knnfast estimator with `baselines`, and with the estimators that accept its parameters."""
    if class_name != "NearestCentroid" and params.keys().isdisjoint(["scale", "multiclass"]):
        baselines = dict(baselines)
        for library, module in [("scikit-learn", "sklearn"), ("intelex", "sklearnex")]:
            if library != "intelex" or class_name.startswith("KNeighbors"):
                path = f"{module}.neighbors:{class_name}"
                baselines[f"{library} estimator"] = wrap_estimator(path, method, n_jobs=-1, **params)
    implementation = wrap_estimator(f"knnfast:{class_name}", method, **params)
    return create_model_workload(
        f"model/{name}",
        spec,
        implementation,
        baselines,
        target_speedup=2,
        validator_factory=validator_factory,
    )


def _fit_faiss_centroids(dataset: Dataset) -> QueryFunction:
    classes, codes, counts = np.unique(np.asarray(dataset.y), return_inverse=True, return_counts=True)
    averaging = csr_matrix(((1 / counts).astype(np.float32)[codes], (codes, np.arange(len(codes)))))
    search = SearchTask(k=1).fit_faiss(dataset._replace(X=averaging @ np.asarray(dataset.X)))
    return lambda Q: classes[cast(tuple, search(Q))[1].ravel()]


def _create_meta_estimator(meta_path: str, estimator_path: str, **params: object) -> BaseEstimator:
    return resolve_name(meta_path)(resolve_name(estimator_path)(), **params)


def _create_meta_baseline(
    meta_path: str, class_name: str = "KNeighborsClassifier", method: str = "predict", **params: object
) -> dict[str, Implementation]:
    """Return scikit-learn's estimator `class_name` inside its meta-estimator `sklearn.<meta_path>`."""
    factory = partial(_create_meta_estimator, f"sklearn.{meta_path}", f"sklearn.neighbors:{class_name}")
    return {"scikit-learn": wrap_estimator(factory, method, **params)}


def _create_grid_search_baseline(
    class_name: str, param_grid: Mapping[str, object]
) -> dict[str, Implementation]:
    return _create_meta_baseline(
        "model_selection:GridSearchCV", class_name, param_grid=param_grid, cv=5, n_jobs=-1
    )


def _fit_mutual_information_baseline(dataset: Dataset) -> QueryFunction:
    scales = np.sqrt(mutual_info_classif(dataset.X, dataset.y, n_jobs=-1))
    predict = wrap_estimator("sklearn.neighbors:KNeighborsClassifier")(dataset._replace(X=dataset.X * scales))
    return lambda Q: predict(Q * scales)


def _fit_diagnosis(dataset: Dataset) -> QueryFunction:
    diagnosis = knnfast.diagnose(dataset.X, dataset.y)
    return lambda Q: diagnosis
