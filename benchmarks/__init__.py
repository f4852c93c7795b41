"""Benchmarks against other libraries and against earlier revisions. See docs/benchmarking.md.

knnfast and the baseline libraries are imported lazily throughout. A worker process therefore loads only the
library that it times, and `compare` can choose the directory from which knnfast is loaded. The timers and the
comparison rules are those of `knnfast.bench`, which a worker loads from this checkout without knnfast itself.
"""
