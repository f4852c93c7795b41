"""Converts an estimator's `X` and `y` to the rows, the metric and the targets that the search layer reads."""
