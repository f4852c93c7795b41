"""Read queries from a Parquet file and write predictions to another, in bounded memory.

    python examples/batch_predict.py model.joblib queries.parquet predictions.parquet [--id-column NAME]

The output has the columns of the queries, or only those given by --id-column, and the column "prediction". A
model that was fitted without column names receives every column except those given by --id-column.

The model must be a single-output classifier, regressor or pipeline that was saved with joblib.dump. Loading
it can execute arbitrary code, so use only a file that you trust. Without arguments, the script runs on a
generated model and generated queries. Requires pyarrow and pandas.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import joblib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.base import BaseEstimator
from tqdm import tqdm

from knnfast import KNeighborsClassifier

BATCH_SIZE = 2**17
DEMO_QUERY_COUNT = 2_000_000


def predict_file(
    model_path: Path, queries_path: Path, predictions_path: Path, id_columns: Sequence[str] = ()
) -> None:
    """Write one row with a prediction to `predictions_path` for each row of `queries_path`."""
    model = joblib.load(model_path, mmap_mode="r")
    model.set_params(**{name: False for name in model.get_params() if name.split("__")[-1] == "progress"})
    # With the default pre_buffer=True, pyarrow keeps everything that it has read in memory.
    queries = pq.ParquetFile(queries_path, pre_buffer=False)
    input_schema = queries.schema_arrow
    feature_columns = select_feature_columns(model, input_schema, id_columns)
    copied_columns = list(id_columns) or input_schema.names
    read_columns = list(dict.fromkeys([*feature_columns, *copied_columns]))
    if absent_columns := [name for name in read_columns if name not in input_schema.names]:
        raise ValueError(f"{queries_path} lacks the columns {absent_columns}.")
    if "prediction" in copied_columns:
        raise ValueError(f'{queries_path} already has a column "prediction". Select others with --id-column.')
    prediction_field = pa.field("prediction", pa.array(getattr(model, "classes_", [0.0])).type)
    schema = input_schema.empty_table().select(copied_columns).schema.append(prediction_field)

    # Write a new file and rename it on success, so that a failure leaves predictions_path as it was.
    with tempfile.TemporaryDirectory(dir=Path(predictions_path).parent) as directory:
        temporary_path, first_row = Path(directory, "predictions.parquet"), 0
        progress_bar = tqdm(total=queries.metadata.num_rows, unit="row", unit_scale=True)
        with progress_bar, pq.ParquetWriter(temporary_path, schema) as writer:
            for batch in queries.iter_batches(BATCH_SIZE, columns=read_columns):
                try:
                    predictions = predict_batch(model, pa.table(batch.select(feature_columns)))
                except ValueError as error:
                    error.add_note(f"Row indices count from row {first_row} of {queries_path}.")
                    raise
                writer.write_table(
                    pa.table([*batch.select(copied_columns).columns, predictions], schema=schema)
                )
                first_row += len(batch)
                progress_bar.update(len(batch))
        temporary_path.replace(predictions_path)


def select_feature_columns(model: BaseEstimator, schema: pa.Schema, id_columns: Sequence[str]) -> list[str]:
    """Return the model's training columns or, if it has no names for them, all that are not identifiers."""
    if hasattr(model, "feature_names_in_"):
        return list(model.feature_names_in_)
    index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
    names = [name for name in schema.names if name not in [*id_columns, *index_columns]]
    if len(names) != getattr(model, "n_features_in_", len(names)):
        raise ValueError(
            f"The model has {model.n_features_in_} features, but the queries have the columns {names}. "
            "Pass --id-column for each column that is not a feature."
        )
    return names


def predict_batch(model: BaseEstimator, features: pa.Table) -> np.ndarray:
    if not hasattr(model, "feature_names_in_"):
        return model.predict(features.to_pandas(ignore_metadata=True).to_numpy())
    # knnfast reads Arrow data directly, but many scikit-learn transformers need a pandas frame.
    is_knnfast_model = hasattr(model, "predict_batches")
    return model.predict(features if is_knnfast_model else features.to_pandas(ignore_metadata=True))


def run_demo(output_directory: Path, query_count: int) -> None:
    """Generate a model and queries in `output_directory`, predict, and print the count of each class."""
    model_path = output_directory / "model.joblib"
    queries_path = output_directory / "queries.parquet"
    predictions_path = output_directory / "predictions.parquet"

    rng = np.random.default_rng(0)
    X = rng.normal(size=(query_count // 10, 3))
    y = np.where(np.linalg.norm(X, axis=1) < 1.5, "inside", "outside")
    # A process may have the old file mapped, so it is replaced rather than overwritten.
    partial_path = model_path.with_suffix(".partial")
    joblib.dump(KNeighborsClassifier().fit(X, y), partial_path)
    partial_path.replace(model_path)
    pq.write_table(pa.table(list(rng.normal(size=(3, query_count))), list("xyz")), queries_path)

    predict_file(model_path, queries_path, predictions_path)
    for class_count in pq.read_table(predictions_path)["prediction"].value_counts().to_pylist():
        print(f"{class_count['values']}: {class_count['counts']:,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, help="the model, query and prediction files")
    parser.add_argument(
        "--id-column", action="append", default=[], metavar="NAME", help="a column to copy; can be repeated"
    )
    options = parser.parse_args()
    paths = options.paths
    if not paths:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_demo(Path(temporary_directory), DEMO_QUERY_COUNT)
    elif len(paths) == 3 and paths[2].resolve() not in (paths[0].resolve(), paths[1].resolve()):
        predict_file(*paths, options.id_column)
    else:
        parser.error("expected no paths, or three paths of which the last differs from the first two")
