"""The record of the searches under a patch."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self


class SearchRecord(NamedTuple):
    """The calls of one method that had the same outcome."""

    method: str  # such as "NearestNeighbors.kneighbors"
    fallback_reason: str | None  # None if knnfast ran the searches
    call_count: int


class PatchReport:
    """The searches of all threads since a call of `patch_sklearn`. Printing it gives a summary.

    As a context manager, it ends that call's patch on exit.

    Attributes
    ----------
    accelerated : list of SearchRecord
        The searches that knnfast ran. Each record has a `method` and a `call_count`.
    fallbacks : list of SearchRecord
        The searches that fell back to scikit-learn. Each record also has a `fallback_reason`.
    incompatibility : str or None
        The reason why scikit-learn could not be patched at all, if there is one.
    """

    def __init__(self, end_patch: Callable[[PatchReport], None], incompatibility: str | None) -> None:
        self.incompatibility, self._end_patch = incompatibility, end_patch
        self._call_counts: dict[tuple[str, str | None], int] = {}

    @property
    def accelerated(self) -> list[SearchRecord]:
        return [record for record in self._list_records() if record.fallback_reason is None]

    @property
    def fallbacks(self) -> list[SearchRecord]:
        return [record for record in self._list_records() if record.fallback_reason is not None]

    def _list_records(self) -> list[SearchRecord]:
        return [SearchRecord(*key, count) for key, count in self._call_counts.copy().items()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_patch(self)

    def __repr__(self) -> str:
        if self.incompatibility:
            return f"Every search falls back to scikit-learn: {self.incompatibility}."
        lines = []
        for title, records in (
            ("knnfast ran", self.accelerated),
            ("Fell back to scikit-learn", self.fallbacks),
        ):
            lines += [f"{title}:"] if records else []
            for method, reason, count in records:
                calls = f"{count:,} call{'s' * (count != 1)}"
                lines.append(f"  {method}, {calls}" + (f": {reason}" if reason else ""))
        return "\n".join(lines) or "No neighbor search was run."


class ActiveReports:
    """The reports that record searches. Its lock also guards the installation of the patch."""

    def __init__(self) -> None:
        self.reports: weakref.WeakSet[PatchReport] = weakref.WeakSet()
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self.lock = threading.RLock()

    def record_search(self, estimator: object, method: str, fallback_reason: str | None) -> None:
        key = f"{type(estimator).__name__}.{method}", fallback_reason
        with self.lock:
            for report in self.reports:
                report._call_counts[key] = report._call_counts.get(key, 0) + 1


ACTIVE_REPORTS = ActiveReports()
