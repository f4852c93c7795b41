"""Progress bars."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

lazy from tqdm.auto import tqdm


@contextlib.contextmanager
def show_progress(
    title: str | None, total: int | None, unit: str = "row"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar by a number of units. There is no bar if `title` is None."""
    if title is None:  # even a disabled tqdm bar starts a thread
        yield lambda count: None
        return
    with tqdm(total=total, desc=title, unit=unit, unit_scale=unit == "row") as bar:
        yield bar.update


def iter_with_progress[T](items: Sequence[T], title: str | None, unit: str) -> Iterator[T]:
    with show_progress(title, len(items), unit) as advance:
        for item in items:
            yield item
            advance(1)
