"""Applies the `class_weight` parameter to the labels that the voting kernels read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from knnfast._core.arrays import Array, FloatArray
from knnfast._core.exceptions import format_items
from knnfast._core.metrics import MAX_WEIGHT
from knnfast._core.voting import VoteLabels
from knnfast._preprocessing.targets import LabelTargets, MultilabelTargets, check_output_count

# The `class_weight` parameter: "balanced", a weight by class, or one such dict for each output.
type ClassWeight = str | Mapping[Any, float] | Sequence[Mapping[Any, float]] | None


def create_weighted_labels(
    targets: LabelTargets,
    class_weight: ClassWeight,
    sample_weight: FloatArray | None = None,
    is_one_vs_rest: bool = False,
) -> list[VoteLabels]:
    """Return `targets.create_vote_labels()` with the weights that `class_weight` specifies."""
    unweighted = targets.create_vote_labels()
    if class_weight is None:
        return unweighted
    if class_weight == "balanced" and sample_weight is not None:  # rescale exactly, so that no sum overflows
        sample_weight = np.ldexp(sample_weight, -np.frexp(sample_weight.max())[1])
    if isinstance(targets, MultilabelTargets):
        absent_weights, present_weights = _get_multilabel_weights(targets, class_weight, sample_weight)
        return [unweighted[0]._replace(class_weights=present_weights, rest_weights=absent_weights)]
    if class_weight == "balanced":
        return [
            labels._replace(
                class_weights=_compute_balanced_weights(totals, totals.sum(), len(totals)),
                rest_weights=_compute_balanced_weights(totals.sum() - totals, totals.sum(), len(totals))
                if is_one_vs_rest
                else None,
            )
            for labels, totals in zip(unweighted, targets.sum_class_weights(sample_weight), strict=True)
        ]
    options = _expand_by_output(class_weight, targets.output_count)
    return [
        labels._replace(class_weights=_look_up_weights(option, classes))
        for labels, option, classes in zip(unweighted, options, targets.classes, strict=True)
    ]


def _get_multilabel_weights(
    targets: MultilabelTargets, class_weight: ClassWeight, sample_weight: FloatArray | None
) -> FloatArray:
    """Return the weights of a vote against and for each label, shape (2, labels)."""
    if class_weight == "balanced":
        totals = targets.sum_class_weights(sample_weight).T.copy()
        return _compute_balanced_weights(totals, totals.sum(axis=0), 2)
    if targets.names is not None and isinstance(class_weight, Mapping):
        return np.stack([np.ones(targets.output_count), _look_up_weights(class_weight, targets.names)])
    options = _expand_by_output(class_weight, targets.output_count)
    return np.stack([_look_up_weights(option, np.arange(2)) for option in options], axis=1)


def _expand_by_output(class_weight: Any, output_count: int) -> list[Mapping[Any, float]]:
    options = class_weight if isinstance(class_weight, list) else [class_weight] * output_count
    check_output_count(output_count, len(options), "class_weight")
    return options


def _compute_balanced_weights(class_totals: Array, total: float | Array, class_count: int) -> FloatArray:
    return np.divide(
        total, class_count * class_totals, out=np.ones(class_totals.shape), where=class_totals > 0
    )


def _look_up_weights(class_weight: Mapping[Any, float], classes: Array) -> FloatArray:
    labels = classes.tolist()
    # As in scikit-learn, a fold may lack a listed class, provided that all of its own classes are listed.
    if (unknown := class_weight.keys() - labels) and set(labels) - class_weight.keys():
        raise ValueError(
            f"class_weight names {format_items(list(unknown))}, but the classes are {format_items(labels)}. "
            "If later batches add classes, pass them to partial_fit as classes."
        )
    weights = np.array([class_weight.get(label, 1) for label in labels], np.float64)
    if not (weights.min() >= 0 and 0 < weights.max() <= MAX_WEIGHT):
        raise ValueError(f"class_weight must be from 0 to {MAX_WEIGHT}, and not all 0; got {class_weight}")
    return weights
