import pytest

from knnfast.bench import _sampling


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    for name in (
        "_BATCH_SECONDS",
        "_LATENCY_SECONDS",
        "_CALIBRATION_SECONDS",
        "_IDLE_POLL_SECONDS",
        "_MAX_SPIN_SECONDS",
    ):
        monkeypatch.setattr(_sampling, name, 1e-6)
