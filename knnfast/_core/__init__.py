"""The search layer above the kernels. It never imports scikit-learn, and SciPy only for sparse input."""
