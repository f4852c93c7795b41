"""Validation of each workload's output against a slow reference that does not use knnfast."""
