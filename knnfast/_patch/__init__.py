"""`patch_sklearn`, which makes scikit-learn's own neighbour estimators search with knnfast."""
