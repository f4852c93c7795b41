import pytest
from hypothesis import HealthCheck, settings

from knnfast._core import threads
from knnfast._core.planner.strategies import kd_tree
from knnfast._kernels import dispatch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("short", settings.get_profile("seeded"), max_examples=20)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=1500)
settings.load_profile("seeded")


@pytest.fixture(params=dispatch.get_available_builds())
def instruction_set(request):
    """Run the test with the kernels of each instruction set that this CPU supports."""
    with dispatch.use_build(request.param):
        yield


@pytest.fixture
def small_leaves(monkeypatch):
    """Lower the leaf sizes and the work per thread, so that small inputs use deep trees and threads."""
    monkeypatch.setattr(kd_tree, "FLOAT32_LEAF_SIZE", 12)
    monkeypatch.setattr(kd_tree, "get_quantized_leaf_size", lambda _: 70)
    monkeypatch.setattr(threads, "CYCLES_PER_THREAD", 1)
