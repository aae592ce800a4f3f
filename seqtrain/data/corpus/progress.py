"""Progress bars that count pairs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    shown: bool

    @contextmanager
    def bar(self, label: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
        """Gives the function that advances the bar."""
        if not self.shown:
            yield lambda count: None
            return
        from tqdm import tqdm

        with tqdm(desc=label, total=total, unit=" pairs", unit_scale=True, leave=False) as bar:
            yield bar.update
