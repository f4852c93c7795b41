"""Classify the 10,000 test images of Fashion-MNIST using its 60,000 training images.

The data set is by Xiao, Rasul and Vollgraf (Zalando, 2017; MIT licence). On Debian and Ubuntu, install it
with `apt install dataset-fashion-mnist`.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

from knnfast import KNeighborsClassifier

IMAGE_HEADER_BYTES = 16
LABEL_HEADER_BYTES = 8
PIXEL_COUNT = 28 * 28


def read_idx_file(path: Path, header_bytes: int) -> np.ndarray:
    """Return the contents of a gzipped IDX file, without its header, as a flat uint8 array."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def read_split(data_directory: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of `split`, which is "train" or "t10k"."""
    pixels = read_idx_file(data_directory / f"{split}-images-idx3-ubyte.gz", IMAGE_HEADER_BYTES)
    labels = read_idx_file(data_directory / f"{split}-labels-idx1-ubyte.gz", LABEL_HEADER_BYTES)
    return pixels.reshape(-1, PIXEL_COUNT), labels


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "data_directory",
    nargs="?",
    type=Path,
    default="/usr/share/datasets/fashion-mnist",
    help="the directory that contains the four .gz files (default: %(default)s)",
)
data_directory = parser.parse_args().data_directory
try:
    X_train, y_train = read_split(data_directory, "train")
    X_test, y_test = read_split(data_directory, "t10k")
except FileNotFoundError as error:
    parser.error(f"{error.filename} does not exist. Install dataset-fashion-mnist, or pass data_directory.")

for metric_name, p in [("Euclidean", 2), ("Manhattan", 1)]:
    start_time = time.perf_counter()
    model = KNeighborsClassifier(5, weights="distance", scale="standard", p=p).fit(X_train, y_train)
    accuracy = model.score(X_test, y_test)
    elapsed_seconds = time.perf_counter() - start_time
    print(f"{metric_name} (p={p}): accuracy {accuracy:.4f} in {elapsed_seconds:.2f} s, fit included")
