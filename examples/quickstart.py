"""Classify handwritten digits with scikit-learn and with knnfast, and compare the run times.

The data set is included in scikit-learn, so nothing is downloaded.
"""

import time

import numpy as np
from sklearn import neighbors
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import knnfast

REPEAT_COUNT = 3


def augment_with_shifts(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return nine copies of each 8 × 8 image, shifted by up to one pixel along each axis, with labels."""
    padded = np.pad(X.reshape(-1, 8, 8), ((0, 0), (1, 1), (1, 1)))
    shifted = [padded[:, i : i + 8, j : j + 8].reshape(-1, 64) for i in range(3) for j in range(3)]
    return np.vstack(shifted), np.tile(y, len(shifted))


X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
X_train, y_train = augment_with_shifts(X_train, y_train)
X_test, y_test = augment_with_shifts(X_test, y_test)
print(f"Classifying {len(X_test):,} images with k=3 and {len(X_train):,} training images")

best_seconds = {}
for library_name, library in [("scikit-learn", neighbors), ("knnfast", knnfast)]:
    model = library.KNeighborsClassifier(n_neighbors=3, weights="distance")
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        accuracy = model.fit(X_train, y_train).score(X_test, y_test)
        durations.append(time.perf_counter() - start_time)
    best_seconds[library_name] = min(durations)
    print(f"{library_name:>12}: accuracy {accuracy:.4f} in {1000 * min(durations):.0f} ms")
print(f"knnfast ran {best_seconds['scikit-learn'] / best_seconds['knnfast']:.1f} times as fast")
