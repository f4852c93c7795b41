"""Regression benchmarks on your own data. `python -m knnfast.bench --help` describes the command."""

from knnfast.bench._result import BenchmarkResult
from knnfast.bench._runner import run_benchmark

__all__ = ["BenchmarkResult", "run_benchmark"]
