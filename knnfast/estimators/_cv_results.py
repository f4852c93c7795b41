"""Cross-validated scores and times, in the layout of GridSearchCV's `cv_results_`."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata


class CVResults:
    """`scores` has shape (candidates, splits), and is NaN where no score was recorded."""

    def __init__(self, candidates: list[dict[str, Any]], split_count: int) -> None:
        self.candidates = candidates
        self.scores = np.full((len(candidates), split_count), np.nan)
        self._seconds = {stage: np.zeros_like(self.scores) for stage in ("fit_time", "score_time")}

    @contextlib.contextmanager
    def record_time(
        self, stage: str, split_index: int, candidate_indices: Sequence[int] | slice = slice(None)
    ) -> Iterator[None]:
        """Divide the duration of the block evenly among these candidates."""
        start, seconds = time.perf_counter(), self._seconds[stage][:, split_index]
        yield
        seconds[candidate_indices] = (time.perf_counter() - start) / len(seconds[candidate_indices])

    def to_dict(self) -> dict[str, Any]:
        """Return `cv_results_`. A candidate with a NaN score is ranked last."""
        results: dict[str, Any] = {}
        for name, table in (self._seconds | {"test_score": self.scores}).items():
            results |= {f"mean_{name}": table.mean(axis=1), f"std_{name}": table.std(axis=1)}
        for name in self.candidates[0]:
            values = [candidate[name] for candidate in self.candidates]
            is_numeric = all(isinstance(value, int | float | np.number) for value in values)
            results[f"param_{name}"] = np.array(values) if is_numeric else np.fromiter(values, object)
        results["params"] = self.candidates
        results |= {f"split{index}_test_score": scores for index, scores in enumerate(self.scores.T)}
        means = results["mean_test_score"]
        ranks = rankdata(np.where(np.isnan(means), np.inf, -means), method="min")
        return results | {"rank_test_score": ranks.astype(np.int32)}
