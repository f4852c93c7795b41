"""The search strategies: their parameters, their costs in CPU cycles, and how each is built.

To add a strategy, subclass `Strategy` and list the class in `STRATEGY_TYPES`. That makes its name a valid
`algorithm`. For automatic selection, also derive it from `TrialStrategy` and list it in `TRIAL_TYPES`.
"""

from knnfast._core.planner.base import Strategy, TrialStrategy
from knnfast._core.planner.strategies.cells import CellStrategy
from knnfast._core.planner.strategies.float32_scan import Float32ScanStrategy
from knnfast._core.planner.strategies.inverted_index import InvertedIndexStrategy
from knnfast._core.planner.strategies.kd_tree import Float32TreeStrategy, QuantizedTreeStrategy
from knnfast._core.planner.strategies.projection import ProjectionStrategy, WideProjectionStrategy
from knnfast._core.planner.strategies.scan import ExactStrategy, ScanStrategy

STRATEGY_TYPES: frozendict[str, type[Strategy]] = frozendict(
    (strategy_type.name, strategy_type)
    for strategy_type in (
        ExactStrategy,
        ScanStrategy,
        Float32TreeStrategy,
        QuantizedTreeStrategy,
        CellStrategy,
        ProjectionStrategy,
    )
)
STRATEGY_NAMES = tuple(STRATEGY_TYPES)

# Trials run in this order. A cheap trial goes first, because its result can make a later one unnecessary.
TRIAL_TYPES: tuple[type[TrialStrategy], ...] = (
    InvertedIndexStrategy,
    Float32ScanStrategy,
    QuantizedTreeStrategy,
    CellStrategy,
    ProjectionStrategy,
    WideProjectionStrategy,
)
