"""The query planner, which selects and builds the search strategy of a dense index.

A strategy determines only which rows are discarded by a lower bound. The remaining candidates are always
re-ranked with the same exact distance and ordered by (distance, row index), so every strategy returns
the same bits. A poor estimate therefore costs time and never accuracy. The planner uses seeded samples
and work counters instead of timers, so its decisions are reproducible.

Each module imports only those below it:

planner     `Planner` counts queries, and builds another strategy once they would have amortized it.
selector    `StrategySelector` returns the cheapest strategy, and decides which trial searches to run.
strategies  One class per strategy: its parameters, build cost, query cost and build method.
base        `Strategy` and its subclasses, the interface of those classes, and `Workload`.
clustering  k-means cells: their construction, and a trial search.
sampling    `SampleCostEstimator` measures pruning rates with trial searches on a sample of the rows.
trees       The leaf sizes, memory limits and construction of the k-d trees that the kernels search.
pca         The principal components for the projection strategy.
dataset     `Dataset`, the input of the planner.
cost_model  `CostTable`, the CPU cycles of each operation, per instruction set.
"""
