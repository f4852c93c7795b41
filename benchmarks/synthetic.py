"""Generators of synthetic tables, for `DatasetSpec.source`."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
lazy import pandas as pd
lazy from scipy.sparse import csr_matrix
lazy from scipy.special import softmax
lazy from sklearn.datasets import load_sample_images
lazy from sklearn.feature_extraction.text import TfidfTransformer
lazy from sklearn.preprocessing import OneHotEncoder

CLUSTER_COUNT = 50
GENE_COUNT = 600
CELL_TYPE_COUNT = 24
CELL_FAMILY_COUNT = 6
GENE_PROGRAM_COUNT = 16
CELL_BATCH_SIZE = 10_000


def make_gaussian(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return rng.standard_normal((row_count, column_count))


def make_uniform(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return rng.random((row_count, column_count))


def make_clustered(rng: Generator, row_count: int, column_count: int, spread: float = 0.25) -> np.ndarray:
    """Return a Gaussian mixture with standard normal centers and standard deviation `spread`."""
    centers = make_gaussian(rng, CLUSTER_COUNT, column_count)
    cluster_indices = rng.integers(CLUSTER_COUNT, size=row_count)
    return centers[cluster_indices] + spread * make_gaussian(rng, row_count, column_count)


def make_tight_far_clusters(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return 1000 * make_clustered(rng, row_count, column_count, spread=1e-3)


def make_low_rank(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return a matrix of rank sqrt(`column_count`) plus a little Gaussian noise."""
    rank = max(1, round(column_count**0.5))
    signal = make_gaussian(rng, row_count, rank) @ make_gaussian(rng, rank, column_count)
    return signal + 0.05 * make_gaussian(rng, row_count, column_count)


def make_single_cells(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return the principal components of simulated single-cell gene expression, after standardization.

    Unlike the clusters of `make_clustered`, the cell types overlap and have unequal sizes.
    """
    expression = _simulate_log_expression(rng, row_count)
    expression -= expression.mean(axis=0, dtype=float)
    # Accumulating in float64 by batches avoids a float64 copy of the whole matrix.
    scatter = np.zeros((GENE_COUNT, GENE_COUNT))
    for start in range(0, row_count, CELL_BATCH_SIZE):
        batch = expression[start : start + CELL_BATCH_SIZE].astype(float)
        scatter += batch.T @ batch
    deviations = np.sqrt(scatter.diagonal() / row_count)
    deviations[deviations == 0] = 1
    eigenvectors = np.linalg.eigh(scatter / np.outer(deviations, deviations)).eigenvectors
    components = np.flip(eigenvectors[:, -column_count:], axis=1)
    return expression @ (components / deviations[:, None]).astype(np.float32)


def _simulate_log_expression(rng: Generator, cell_count: int) -> np.ndarray:
    """Return log(1 + counts per thousand) for each cell and gene, as float32.

    The counts are Poisson. A cell's log rates are the sum of a baseline, the effects of its family and type,
    and a random combination of the gene programs that are active in its type. The model parameters are drawn
    first, so they do not depend on `cell_count`.
    """

    def draw_sparse_effects(effect_count: int, deviation: float, density: float) -> np.ndarray:
        effects = deviation * make_gaussian(rng, effect_count, GENE_COUNT)
        return np.where(make_uniform(rng, effect_count, GENE_COUNT) < density, effects, 0)

    baseline = rng.normal(-1, 1.2, GENE_COUNT)
    programs = draw_sparse_effects(GENE_PROGRAM_COUNT, deviation=1, density=0.1)
    family_effects = draw_sparse_effects(CELL_FAMILY_COUNT, deviation=1.5, density=0.15)
    type_effects = draw_sparse_effects(CELL_TYPE_COUNT, deviation=1, density=0.08)
    type_log_rates = baseline + np.resize(family_effects, type_effects.shape) + type_effects
    type_frequencies = rng.dirichlet(np.ones(CELL_TYPE_COUNT))
    is_program_active = make_uniform(rng, CELL_TYPE_COUNT, GENE_PROGRAM_COUNT) < 0.35

    expression = np.empty((cell_count, GENE_COUNT), np.float32)
    for start in range(0, cell_count, CELL_BATCH_SIZE):
        batch = expression[start : start + CELL_BATCH_SIZE]
        types = rng.choice(CELL_TYPE_COUNT, len(batch), p=type_frequencies)
        activities = 0.6 * make_gaussian(rng, len(batch), GENE_PROGRAM_COUNT) * is_program_active[types]
        library_sizes = rng.lognormal(6.7, 0.3, (len(batch), 1))
        counts = rng.poisson(library_sizes * softmax(type_log_rates[types] + activities @ programs, axis=1))
        batch[:] = np.log1p(1000 * counts / counts.sum(axis=1, keepdims=True))
    return expression


def make_image_patches(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return square RGB patches from distinct positions in scikit-learn's two sample photographs."""
    side = math.isqrt(column_count // 3)
    patches = sliding_window_view(np.stack(load_sample_images().images), (side, side), axis=(1, 2))
    positions = rng.choice(math.prod(patches.shape[:3]), row_count, replace=False)
    return patches[np.unravel_index(positions, patches.shape[:3])].reshape(row_count, column_count)


def make_heavy_tailed(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return rng.standard_t(2, (row_count, column_count))


def make_gaussian_with_sentinels(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return Gaussian rows in which 0.2% of the elements are the missing-value sentinel -9999."""
    is_sentinel = make_uniform(rng, row_count, column_count) < 0.002
    return np.where(is_sentinel, -9999, make_gaussian(rng, row_count, column_count))


def make_random_bytes(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return rng.integers(256, size=(row_count, column_count))


def make_category_codes(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return rng.integers(5, size=(row_count, column_count))


def make_booleans(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    return make_uniform(rng, row_count, column_count) < 0.3


def make_one_hot(rng: Generator, row_count: int, feature_count: int) -> csr_matrix:
    """Return the sparse one-hot encoding of `feature_count` features with 2, 4, 8, ... categories."""
    codes = rng.integers(2 << np.arange(feature_count), size=(row_count, feature_count))
    return OneHotEncoder().fit_transform(codes)


def make_short_documents(rng: Generator, document_count: int, vocabulary_size: int) -> csr_matrix:
    """Return TF-IDF vectors of about 7 words, without the 30 most frequent ones."""
    return make_tfidf_documents(rng, document_count, vocabulary_size, (2, 13), stop_word_count=30)


def make_tfidf_documents(
    rng: Generator,
    document_count: int,
    vocabulary_size: int,
    length_range: tuple[int, int] = (20, 180),
    stop_word_count: int = 0,
) -> csr_matrix:
    """Return TF-IDF vectors of documents whose word frequencies follow Zipf's law."""
    frequencies = 1 / (np.arange(1, vocabulary_size + 1) + stop_word_count)
    document_indices = np.repeat(np.arange(document_count), rng.integers(*length_range, document_count))
    word_indices = rng.choice(vocabulary_size, len(document_indices), p=frequencies / frequencies.sum())
    word_counts = csr_matrix(
        (np.ones(len(word_indices)), (document_indices, word_indices)), (document_count, vocabulary_size)
    )
    return TfidfTransformer().fit_transform(word_counts)


def make_mixed_frame(rng: Generator, row_count: int, column_count: int) -> pd.DataFrame:
    """Return a data frame in which every third column is nominal and 5% of the values are missing."""
    frame = pd.DataFrame(make_clustered(rng, row_count, column_count)).add_prefix("column")
    for name in frame.columns[::3]:
        frame[name] = pd.cut(frame[name], 5, labels=list("abcde"), ordered=False)
    return frame.mask(make_uniform(rng, row_count, column_count) < 0.05)


def make_unit_embeddings(rng: Generator, row_count: int, column_count: int) -> np.ndarray:
    """Return unit vectors whose principal variances decay slowly, as those of sentence embeddings do."""
    rotation = np.linalg.qr(make_gaussian(rng, column_count, column_count)).Q
    table = make_gaussian(rng, row_count, column_count) / np.sqrt(np.arange(column_count) + 8) @ rotation
    return table / np.linalg.norm(table, axis=1, keepdims=True)
