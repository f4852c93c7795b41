"""Index.save and Index.load: round trips, invalid files, and atomic replacement."""

import datetime
import errno
import json
import multiprocessing
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal
from scipy import sparse
from support import reference

from knnfast import Index, _index_file
from knnfast._core import batching
from knnfast._core.arrays import is_read_only_memmap
from knnfast._core.metrics import Metric

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
# The format 1 files in DATA_DIRECTORY contain these rows and weights.
X = np.arange(120).reshape(30, 4) ** 3 % 7
FEATURE_WEIGHTS = [1, 0.5, 0, 2]

# The file layout: magic number and version, header length, JSON header, aligned arrays, CRC-32.
HEADER_LENGTH_OFFSET = 12
HEADER_OFFSET = 16
ARRAY_ALIGNMENT = 64


@pytest.fixture
def path(tmp_path):
    return tmp_path / "index"


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (
            X.astype(np.float32),
            {"p": 3, "feature_weights": FEATURE_WEIGHTS, "algorithm": "brute", "n_jobs": 1},
        ),
        (X.astype(np.float16), {"p": np.inf}),
        (X > 2, {"metric": "hamming"}),
        (np.where(X == 1, np.nan, X), {"metric": "nan_euclidean"}),
        (X[:, :2] / 7, {"metric": "haversine"}),
        (X.astype(np.uint8), {"metric": "jaccard", "packed": True}),
        (sparse.csr_array(X / 3), {"metric": "cosine", "feature_weights": FEATURE_WEIGHTS}),
        (sparse.csr_array((30, 4), dtype=np.int8), {"metric": "manhattan"}),
    ],
    ids=["float32", "float16", "bool", "with_missing", "haversine", "packed", "sparse", "sparse_zeros"],
)
def test_loaded_index_matches_the_saved_one(rows, options, mmap, path, monkeypatch):
    monkeypatch.setattr(batching, "_COPY_BYTES", 50)
    index = Index(rows[:20], **options)
    index.add(rows[20:])
    index.save(str(path))
    loaded = Index.load(path, mmap)
    assert (loaded.algorithm, loaded.n_jobs, loaded.rows.dtype) == (index.algorithm, index.n_jobs, rows.dtype)
    assert is_read_only_memmap(loaded.rows.indptr if sparse.issparse(rows) else loaded.rows) == mmap
    for _ in range(2):
        assert_equal(loaded.query(rows, 5), index.query(rows, 5))
        loaded.add(rows)
        index.add(rows)
    assert len(Index.load(path)) == len(X)  # Adding rows did not modify the file.


def test_packed_rows_are_loaded_without_padding(path):
    packed_rows = X[:, :3].astype(np.uint8)
    Index(packed_rows, "hamming", packed=True).save(path)
    assert_array_equal(Index.load(path).rows, packed_rows)


@pytest.mark.parametrize(
    "columns",
    [
        ["a", "é", 0, 2.5],
        [3, 2, 1, 0],
        pd.date_range("2020-01-01", periods=4),
        pd.MultiIndex.from_product([["a", "b"], [datetime.date.min, datetime.date.max]]),
    ],
    ids=["mixed", "integers", "timestamps", "multi_index"],
)
def test_save_and_pickle_preserve_column_names(columns, path):
    frame = pd.DataFrame(X, columns=columns)
    Index(frame).save(path)
    Index.load(path, mmap=False).save(path)
    loaded = pickle.loads(pickle.dumps(Index.load(path)))
    assert_equal(loaded.query(frame, 2), Index(X).query(X, 2))
    with pytest.raises(ValueError, match="same columns in the same order"):
        loaded.query(frame.iloc[:, ::-1], 2)


@pytest.mark.parametrize("file_name", ["dense-1.knnfast", "sparse-1.knnfast", "index-1.pickle"])
def test_format_1_file_can_be_loaded(file_name):
    path = DATA_DIRECTORY / file_name
    index = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else Index.load(path)
    distance_matrix = reference.compute_distances(X + 0.5, X, "manhattan", feature_weights=FEATURE_WEIGHTS)
    assert_equal(index.query(X + 0.5, 5), reference.select_nearest(distance_matrix, 5))
    assert index.columns == (None if "sparse" in file_name else tuple("abcd"))


def test_truncation_or_bit_flip_at_any_offset_raises(path):
    Index(X[:3].astype(np.uint8)).save(path)
    contents = path.read_bytes()
    for offset in range(len(contents)):
        flipped = bytearray(contents)
        flipped[offset] ^= 1
        for corrupted in (contents[:offset], flipped):
            path.write_bytes(corrupted)
            with pytest.raises(ValueError, match=r"index is not an index.*(truncated|start|Upgrade)"):
                Index.load(path)


def test_file_of_a_newer_format_raises(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_index_file, "FORMAT_VERSION", 3)
        Index(X).save(path)
    with pytest.raises(ValueError, match=r"version 3.*Upgrade knnfast"):
        Index.load(path)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"<f8", [30, 4]', '"<f8", [31, 4]', "does not contain the array 'rows'"),
        ('"<f8", [30, 4]', '"<f8", [-3, 4]', "does not contain the array 'rows'"),
        ('"<f8"', '"|O8"', "does not contain the array 'rows'|not understood"),
        ('"<f8"', '"<f4"', "contains more than"),
        ('"shape": [30, 4]', '"shape": [30, 5]', "do not have the shape"),
        ('"columns": null', '"columns": ["", 1]', "do not have the shape"),
        ('"euclidean"', '"haversine"', "needs 2 columns"),
        ('"metric"', '"matric"', "lacks 'metric'"),
        ("{", "[", "Expecting"),
        ('"<f8"', '"(1,,)f8"', "does not contain the array 'rows'"),
        ('"<f8"', '"f8,(2"', "does not contain the array 'rows'"),
        ('"<f8"', '{"names": 1}', "is not an index"),
        ('"<f8", [30, 4]', '"<f8", [-30, -4]', "does not contain the array 'rows'"),
        ('"<f8", [30, 4]', '"<f8", ["a", 4]', "does not contain the array 'rows'"),
        ('"shape": [30, 4]', '"shape": 30', "invalid shape"),
        ('"columns": null', '"columns": "abcd"', "invalid column names"),
        ('"columns": null', '"columns": [{}, 1, 2, 3]', "lacks 'printed'"),
        pytest.param("null", "[" * 200_000 + "]" * 200_000, "not valid JSON", id="nested_json"),
        pytest.param(
            '"columns": null',
            '"columns": [1, 2, 3, ' + "[" * 3000 + "]" * 3001,
            "recursion",
            id="nested_label",
        ),
    ],
)
def test_inconsistent_header_with_a_valid_checksum_raises(old_text, new_text, message, path):
    rows = X.astype("<f8")
    Index(rows).save(path)
    contents = path.read_bytes()
    (header_length,) = struct.unpack_from("<I", contents, HEADER_LENGTH_OFFSET)
    header = contents[HEADER_OFFSET : HEADER_OFFSET + header_length].decode()
    assert json.loads(header)["shape"] == [30, 4]

    edited_header = header.replace(old_text, new_text).encode()
    body = contents[:HEADER_LENGTH_OFFSET] + struct.pack("<I", len(edited_header)) + edited_header
    body += bytes(-len(body) % ARRAY_ALIGNMENT) + rows.tobytes()
    path.write_bytes(body + struct.pack("<I", zlib.crc32(body)))
    with pytest.raises(ValueError, match=message):
        Index.load(path)


@pytest.mark.parametrize(
    ("array_name", "value", "message"),
    [("data", np.nan, "NaN"), ("indices", 4, "not a valid sparse"), ("indptr", 999, "not a valid sparse")],
)
def test_invalid_csr_array_with_a_valid_checksum_raises(array_name, value, message, path):
    Index(sparse.csr_array(X.astype(float))).save(path)
    header, arrays = _index_file.read_file(path, mmap=False)
    arrays = {name: np.array(array) for name, array in arrays.items()}
    arrays[array_name][5] = value
    _index_file.write_file(path, header, arrays)
    with pytest.raises(ValueError, match=message):
        Index.load(path)


def test_failed_save_preserves_the_existing_file_and_leaves_no_temporary_file(path, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Index(X).save(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        Index(X[:5]).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert len(Index.load(path)) == len(X)


def exit_during_save(path):
    zlib.crc32 = lambda *_: os._exit(9)
    Index(X[:5]).save(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_process_exit_during_save_preserves_the_existing_file(path):
    Index(X).save(path)
    process = multiprocessing.get_context("fork").Process(target=exit_during_save, args=[path])
    process.start()
    process.join()
    assert process.exitcode == 9
    assert len(Index.load(path)) == len(X)


@pytest.mark.skipif(os.name != "posix", reason="needs symlinks, file modes, and replacement of a mapped file")
def test_overwriting_preserves_open_memory_maps_the_file_mode_and_symlinks(path):
    Index(X).save(path)
    path.chmod(0o600)
    symlink = path.with_name("symlink")
    symlink.symlink_to(path)
    mapped_index = Index.load(path, mmap=True)
    Index(X[:5] + 1).save(symlink)
    assert_array_equal(mapped_index.rows, X)
    assert len(Index.load(path)) == 5
    assert path.stat().st_mode & 0o777 == 0o600
    assert symlink.is_symlink()


def test_load_copies_the_rows_by_default(path):
    Index(X).save(path)
    loaded = Index.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_equal(loaded.query(X, 3), Index(X).query(X, 3))


@pytest.mark.skipif(os.name != "posix", reason="needs file ownership")
@pytest.mark.parametrize("may_set_owner", [True, False])
def test_overwriting_preserves_the_owner_and_group_where_permitted(may_set_owner, path, monkeypatch):
    def record_ownership(file_descriptor, owner, group):
        if owner != -1 and not may_set_owner:
            raise PermissionError
        ownership.update({key: value for key, value in [("owner", owner), ("group", group)] if value != -1})

    ownership = {}
    Index(X).save(path)
    status = path.stat()
    monkeypatch.setattr(os, "fchown", record_ownership)
    Index(X[:5]).save(path)
    assert ownership == {"group": status.st_gid} | ({"owner": status.st_uid} if may_set_owner else {})
    assert len(Index.load(path)) == 5


@pytest.mark.skipif(os.name != "posix", reason="needs a file descriptor for a directory")
def test_save_syncs_the_file_before_the_rename_and_the_directory_after_it(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    Index(X).save(path)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


def test_saving_to_a_directory_raises(tmp_path):
    with pytest.raises(ValueError, match="is a directory"):
        Index(X).save(tmp_path)


def test_saving_fitted_scaling_raises_and_creates_no_file(path):
    with pytest.raises(ValueError, match="Save the estimator"):
        Index(X, Metric("euclidean", divisor=np.ones(4))).save(path)
    with pytest.raises(FileNotFoundError):
        Index.load(path)
