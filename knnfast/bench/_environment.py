"""Describes the hardware and the build on which a run is measured."""

import dataclasses
import functools
import os

import numpy as np
lazy import cpuinfo

from knnfast._core.info import info
from knnfast._core.resource_limits import get_cpu_quota


@dataclasses.dataclass(frozen=True)
class Environment:
    # Times are comparable if these two are equal, so a build that loses OpenMP or AVX2 is a regression.
    cpu: str
    core_count: int
    # The work of a search and its memory depend on these two.
    isa: str
    thread_count: int
    version: str
    numpy_version: str  # the calibration loop runs in NumPy

    def __str__(self) -> str:
        threads = f"{self.thread_count} of {self.core_count} cores"
        return f"knnfast {self.version} with {self.isa} on {threads}, {self.cpu}"


def describe_environment() -> Environment:
    build, core_count = info(), int(min(os.process_cpu_count() or 1, get_cpu_quota()))
    return Environment(
        _get_cpu_name(), core_count, build["isa"], build["threads"], build["version"], np.__version__
    )


@functools.cache
def _get_cpu_name() -> str:
    """A virtual machine can report one brand for several generations, so the name includes the model."""
    cpu = cpuinfo.get_cpu_info()
    numbers = "".join(f", {key} {cpu[key]}" for key in ("family", "model") if key in cpu)
    return f"{cpu.get('brand_raw', cpu['arch'])}{numbers}"
