"""Describes the machine, and the libraries of each interpreter."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from benchmarks.results import Machine, list_baseline_versions
from benchmarks.worker import Worker
from knnfast.bench._environment import describe_environment


def describe_machine(interpreters: Iterable[Path] = ()) -> Machine:
    """The libraries of `interpreters` are listed unless this interpreter has them too."""
    environment, versions = describe_environment(), list_baseline_versions()
    for interpreter in interpreters:
        with closing(Worker(interpreter=interpreter)) as worker:
            versions = worker.call(list_baseline_versions) | versions
    return {
        "version": environment.version,
        "isa": environment.isa,
        "threads": environment.thread_count,
        "cpu": environment.cpu,
        "baseline_versions": [f"{name} {version}" for name, version in sorted(versions.items())],
    }
