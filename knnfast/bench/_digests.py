"""Digests, by which two processes check that their arrays are bit-identical."""

import hashlib

import numpy as np

_CHUNK_ELEMENTS = 1 << 20


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a digest of the dtypes, shapes and values. All NaNs are equal, but 0.0 and -0.0 differ."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.name} {array.shape}".encode())
        array = np.atleast_1d(array)
        step = max(1, _CHUNK_ELEMENTS * len(array) // max(1, array.size))
        for start in range(0, len(array), step):
            digest.update(_serialize_values(array[start : start + step]))
    return digest.hexdigest()[:16]


def _serialize_values(array: np.ndarray) -> bytes:
    if array.dtype.kind in "OT":  # the buffer contains pointers
        return repr(array.tolist()).encode()
    if array.dtype.kind == "f":  # the sign and payload of a NaN depend on the instruction that produced it
        array = np.where(np.isnan(array), array.dtype.type(np.nan), array)
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
