import pytest

from knnfast.estimators import _batches, _queries


@pytest.fixture
def small_batches(monkeypatch):
    """Lower the memory budget of a query batch, so that small inputs are split. Return it, in bytes."""
    batch_bytes = 20_000
    for module in (_batches, _queries):
        monkeypatch.setattr(module, "BATCH_BYTES", batch_bytes)
    return batch_bytes
