"""The measurements of one run, and the JSON file that stores them."""

import dataclasses
import json
import math
import typing
from pathlib import Path
from typing import Any

from knnfast.bench._environment import Environment
from knnfast.bench._sampling import TIME_RULES, Timing

FORMAT_VERSION = 1
_VERSION_KEY = "knnfast_bench_format"


@dataclasses.dataclass(frozen=True)
class Work:
    """The fields of `Index.last_search`, combined over the searches of a batch."""

    strategy: str
    counters: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Record:
    input: dict[str, str]  # the options, and the shapes and digests of the data
    environment: Environment
    timings: dict[str, Timing]
    peak_mb: float
    work: Work
    portable_work: Work  # for a sample, with the portable kernels on one thread, so equal on every machine
    digests: dict[str, str]  # of the outputs


def write_record(record: Record, path: Path) -> None:
    path.write_text(json.dumps({_VERSION_KEY: FORMAT_VERSION, **dataclasses.asdict(record)}, indent=2) + "\n")


def read_record(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
        if (version := content[_VERSION_KEY]) != FORMAT_VERSION:
            raise ValueError(f"its format is {version!r}, and this version reads format {FORMAT_VERSION}")
        record = _convert_value(content, Record)
        if not all(
            record.timings[name].relative_time * record.timings[name].calibration_seconds
            for name in TIME_RULES
        ):
            raise ValueError("a time is 0")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{str(path)!r} is not a saved run of knnfast.bench: {cause}") from error
    return record


def _convert_value(value: Any, expected_type: Any) -> Any:
    """Convert parsed JSON to `expected_type`, which consists of dataclasses, dicts, strings and numbers."""
    if dataclasses.is_dataclass(expected_type) and isinstance(expected_type, type):
        fields = dataclasses.fields(expected_type)
        return expected_type(*(_convert_value(value[field.name], field.type) for field in fields))
    if typing.get_origin(expected_type) is dict and isinstance(value, dict):
        return {key: _convert_value(item, typing.get_args(expected_type)[1]) for key, item in value.items()}
    is_number = isinstance(value, int | float) and 0 <= value < math.inf
    if (expected_type in (int, float) and is_number) or (expected_type is str and isinstance(value, str)):
        return value
    raise ValueError(f"{value!r:.60} is not a valid {expected_type.__name__}")
