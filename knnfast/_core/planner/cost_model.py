"""The constants of the cost model, which converts the expected work of a strategy to CPU cycles.

Costs are approximate cycles on one core. They only rank strategies and determine thread counts, so their
ratios matter more than their absolute values. `strategies` contains the formulas.

The defaults of `CostTable` were fitted on AVX2 CPUs (AMD Zen 2 and Zen 3). The tables of the other
instruction sets are estimates: they change the throughput of the quantized scan and of the comparisons with
centroids, and reuse every other AVX2 value.
"""

from typing import NamedTuple

from knnfast._kernels import dispatch


class CostTable(NamedTuple):
    """The costs of the operations of a search, on one instruction set.

    Most operations cost a constant plus a term that is linear in the number of dimensions. The linear
    term is given either as a cost (`*_cycles_per_dimension`) or as a throughput (`*_per_cycle`).
    """

    # Scanning one row with 8-bit codes. The arithmetic that converts its score to a bound costs as much
    # as `quantized_overhead_dimensions` additional dimensions.
    quantized_dimensions_per_cycle: float = 33
    quantized_overhead_dimensions: float = 16
    # Scanning one row in float32.
    float32_dimensions_per_cycle: float = 5
    float32_row_cycles: float = 1
    # Computing one exact distance in the "exact" strategy.
    exact_dimensions_per_cycle: float = 1.7
    exact_row_cycles: float = 7
    # Selecting among all exact distances, per row: by insertion, or at most by quickselect.
    selection_cycles_per_neighbor: float = 4
    selection_row_cycles: float = 38
    # Quantizing a query and tracking its threshold.
    quantized_setup_cycles: float = 1200
    # Scanning one wide row with float32 dot products, and converting it once for a block of queries.
    product_dimensions_per_cycle: float = 7.5
    conversion_cycles_per_dimension: float = 3
    # Preparing a wide query for that scan, in buffers that exceed the cache.
    wide_query_cycles_per_dimension: float = 25
    # Refining the bound of one wide row, which is rarely in the cache.
    wide_refine_cycles_per_dimension: float = 2
    # Searching one row that was added after the plan was built.
    unindexed_cycles_per_dimension: float = 1
    unindexed_row_cycles: float = 3

    # Visiting one tree leaf: testing bounding boxes, and quantizing the query for that leaf.
    leaf_cycles_per_dimension: float = 5
    leaf_cycles: float = 160
    # The cost of scanning a row in a tree leaf, relative to a sequential scan.
    tree_scan_factor: float = 1.1

    # A symmetric scan: its cost relative to an ordinary scan, and that of keeping one row's candidates.
    symmetric_scan_factor: float = 0.62
    store_cycles_per_dimension: float = 40
    store_cycles_per_neighbor: float = 600
    store_row_cycles: float = 10_000

    # Comparing a vector with one k-means centroid, in float32.
    centroid_dimensions_per_cycle: float = 14
    centroid_cycles: float = 0.5
    # Visiting one cell whose rows are sorted, and sorting one of them for a group of queries.
    cell_visit_cycles: float = 120
    sort_cycles_per_dimension: float = 0.4
    sort_row_cycles: float = 15
    # The scanned fraction of other cells falls as this power of the cell count.
    cell_count_exponent: float = 0.33
    # It grows as a power of k: the first value, plus the second divided by the dimension count.
    cell_fraction_k_exponent: float = 0.17
    cell_fraction_k_dimensions: float = 2.5

    # Projecting one query: the product with the components, and the quantization of the full vector.
    query_projection_multiply_adds_per_cycle: float = 10
    query_projection_cycles_per_dimension: float = 6
    query_projection_cycles: float = 1500
    # Refining the bound of one candidate of a projection with its full-dimensional codes.
    refine_cycles_per_dimension: float = 0.12
    refine_row_cycles: float = 75

    # Re-ranking one candidate and writing the result. A query has `k + rerank_extra_rows` candidates.
    rerank_cycles_per_dimension: float = 1
    rerank_row_cycles: float = 100
    rerank_extra_rows: float = 10

    # An inverted index over dense rows: reading an element, indexing a nonzero one, a row in a search, a
    # nonzero column that it shares with the query, and the fixed cost of a query.
    sparse_conversion_cycles: float = 2
    sparse_build_cycles: float = 60
    sparse_row_cycles: float = 1
    sparse_product_cycles: float = 4
    sparse_query_cycles: float = 10_000

    # The scanned fraction and the number of refined rows grow as these powers of k.
    scanned_fraction_k_exponent: float = 0.3
    refined_rows_k_exponent: float = 0.7

    # The serial part of building any structure.
    build_overhead_cycles: float = 300_000
    # Encoding one row for a scan.
    encode_cycles_per_dimension: float = 3
    encode_row_cycles: float = 30
    # Adding one row to a tree: a multiple of the cost of encoding it, plus a constant.
    tree_build_factor: float = 2.5
    tree_build_row_cycles: float = 30
    # Projecting one training row, with the same two steps as for a query.
    row_projection_multiply_adds_per_cycle: float = 10
    row_projection_cycles_per_dimension: float = 4

    # The trial search of a tree. An element is one coordinate of one sampled row.
    tree_trial_cycles: float = 1e6
    tree_trial_cycles_per_element: float = 20
    # The trial search of k-means cells, per sampled row.
    cell_trial_cycles_per_dimension: float = 60
    cell_trial_row_cycles: float = 4000
    # The trial searches of all projection widths, in addition to the cost of a tree trial.
    projection_trial_cycles: float = 14e6
    # PCA of a sample, per dimension and pair of components, since the sample grows with their number.
    pca_cycles_per_element: float = 8
    # The matrix products of PCA. This value determines only their thread count.
    pca_multiply_adds_per_cycle: float = 16

    # The simplified query cost that determines the thread count of each call. It charges one exact
    # distance per unindexed row, and `threading_rows_per_neighbor` of them per requested neighbour.
    threading_cycles_per_dimension: float = 1
    threading_row_cycles: float = 8
    threading_rows_per_neighbor: float = 3


AVX2_COSTS = CostTable()
PORTABLE_COSTS = CostTable(quantized_dimensions_per_cycle=3, centroid_dimensions_per_cycle=4)
NEON_COSTS = CostTable(quantized_dimensions_per_cycle=24)
AVX512_COSTS = CostTable(quantized_dimensions_per_cycle=80, centroid_dimensions_per_cycle=24)

COST_TABLES = frozendict(portable=PORTABLE_COSTS, neon=NEON_COSTS, avx2=AVX2_COSTS, avx512=AVX512_COSTS)


def get_cost_table() -> CostTable:
    """Return the cost table of the instruction set whose kernels are loaded."""
    return COST_TABLES[dispatch.get_instruction_set(dispatch.build)]
