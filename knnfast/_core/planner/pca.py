"""Approximate principal component analysis (PCA) of a sample of embedded vectors.

The embedding centres the vectors. A projection gives valid lower bounds for any orthonormal basis, so
the accuracy of the components affects only speed. Matrix products use the kernels instead of BLAS, whose
thread pool `n_jobs` does not control.
"""

import numpy as np

from knnfast._core.arrays import Array
from knnfast._kernels import dispatch

_SUBSPACE_ITERATIONS = 2
# The leading components are not rotated, so that the tree can split on coordinates of high variance.
_UNROTATED_COMPONENTS = 8
# A rotation is applied only if more than this many components remain.
_ROTATION_THRESHOLD = 32


def compute_squared_norms(vectors: Array) -> Array:
    return np.einsum("ij,ij->i", vectors, vectors)


def estimate_effective_rank(vectors: Array) -> float:
    """Estimate the number of dimensions that `vectors` span, from the inner products of disjoint pairs.

    Isotropic random vectors in r dimensions have a mean squared cosine of 1 / r.
    """
    clipped = _clip_norms(vectors)
    inner_products = dispatch.dense.multiply_matrices(clipped[0::2], clipped[1::2].T, 1)
    mean_squared_norm = float(np.mean(clipped * clipped) * clipped.shape[1])
    return mean_squared_norm**2 / (float(np.mean(inner_products**2)) or 1)


def compute_principal_components(vectors: Array, component_count: int, thread_count: int) -> Array:
    """Approximate the leading principal components by subspace iteration, starting from rows of `vectors`.

    Returns an array of shape (dimension_count, component_count) with orthonormal columns. Columns beyond
    the rank of `vectors` are zero.
    """
    kernels = dispatch.dense
    clipped = _clip_norms(vectors)
    components = clipped[np.arange(component_count) * len(clipped) // component_count].T
    for _ in range(_SUBSPACE_ITERATIONS):
        scores = kernels.multiply_matrices(clipped, components, thread_count)
        basis = kernels.multiply_matrices(clipped.T, scores, thread_count)
        components = kernels.orthonormalize_columns(basis, pass_count=1)
    return components


def rotate_components(components: Array) -> Array:
    """Replace the trailing components with random linear combinations that span the same subspace.

    `PcaProjection` orthonormalizes them, which completes a random rotation. The rotation
    equalizes the variances of the coordinates, and so reduces the error of scalar quantization.
    """
    leading, trailing = np.hsplit(components, [_UNROTATED_COMPONENTS])
    trailing_count = trailing.shape[1]
    if trailing_count <= _ROTATION_THRESHOLD:
        return components
    coefficients = np.random.default_rng(0).standard_normal((trailing_count, trailing_count))
    return np.hstack([leading, dispatch.dense.multiply_matrices(trailing, coefficients, 1)])


def _clip_norms(vectors: Array) -> Array:
    """Scale the median norm to 1 and clip larger norms, so that outliers cannot dominate the components."""
    norms = np.sqrt(compute_squared_norms(vectors))
    return vectors / np.maximum(norms, np.median(norms) or 1)[:, None]
