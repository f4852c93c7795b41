"""Exceptions whose location is stored in fields, so that callers can translate it without editing text."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Self

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_LISTED_ITEMS = 10
_MAX_ITEM_LENGTH = 60


class ParameterError(ValueError, TypeError):
    """An invalid option. It has both base classes, as scikit-learn's `InvalidParameterError` does."""


class InputError(ValueError):
    """An invalid row, column or element of a table.

    Parameters
    ----------
    template : str
        A constant format string. It can use `{argument}`, `{location}` and the names in `values`. User data
        must be passed in `values`, never in the template.
    argument : str
        The name of the argument that contains the table, such as "X".
    row : int or None
        The row index.
    column : hashable or None
        The column's index, or its label in a data frame.
    partition : int or None
        The Dask partition that `row` is relative to, if the row's index in the whole table is unknown.
    """

    def __init__(
        self,
        template: str,
        argument: str,
        row: int | None = None,
        column: Hashable = None,
        partition: int | None = None,
        **values: str,
    ) -> None:
        self.template, self.values = template, values
        self.argument, self.row, self.column, self.partition = argument, row, column, partition
        location = []
        if row is not None:
            location.append(f"row {row}" if partition is None else f"row {row} of partition {partition}")
        if column is not None:
            location.append(f"column {column!r}")
        super().__init__(template.format(argument=argument, location=", ".join(location), **values))

    def relocate(self, row: int | None, column: Hashable, partition: int | None = None) -> Self:
        """Return the same error for another location."""
        error = type(self)(self.template, self.argument, row, column, partition, **self.values)
        return error.with_traceback(self.__traceback__)

    def with_column_label(self, names: Sequence[Hashable] | None) -> Self:
        """Return the same error with the column's name in place of its index, if it concerns X or Q."""
        if self.argument not in ("X", "Q") or not names or not all(isinstance(name, str) for name in names):
            return self  # among other labels, an integer could already be a label
        if not isinstance(self.column, int) or self.column >= len(names):
            return self
        return self.relocate(self.row, names[self.column], self.partition)

    def __reduce__(self) -> tuple[object, ...]:
        # joblib and Dask pickle the exceptions of their workers. The default would pass only the message.
        return type(self).__new__, (type(self), *self.args), vars(self)


class InputTypeError(InputError, TypeError):
    """An element whose type cannot be used."""


@contextlib.contextmanager
def offset_error_rows(first_row: int) -> Iterator[None]:
    """Make an `InputError` about a batch refer to the table in which the batch starts at `first_row`."""
    try:
        yield
    except InputError as error:
        if error.row is None or first_row == 0:
            raise
        raise error.relocate(first_row + error.row, error.column) from None


@contextlib.contextmanager
def set_error_column(column: Hashable) -> Iterator[None]:
    """Make an `InputError` about a single column refer to the column `column` of its table."""
    try:
        yield
    except InputError as error:
        raise error.relocate(error.row, column) from None


@contextlib.contextmanager
def label_error_columns(names: Sequence[Hashable] | None) -> Iterator[None]:
    """Make an `InputError` about converted rows refer to the column's name in the user's table."""
    try:
        yield
    except InputError as error:
        raise error.with_column_label(names) from None


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def format_items(items: Sequence[object]) -> str:
    """Format a list for a message, abbreviated so that its length is bounded."""
    texts = [repr(item) for item in items[:_MAX_LISTED_ITEMS]]
    listed = ", ".join(
        text if len(text) <= _MAX_ITEM_LENGTH else f"{text[:_MAX_ITEM_LENGTH]}..." for text in texts
    )
    return f"[{listed}]" if len(items) == len(texts) else f"[{listed} and {len(items) - len(texts):,} more]"
