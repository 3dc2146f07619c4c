"""Notes and progress bars on standard error. The bars are silent off a terminal."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from acclimate.support.errors import printable


def note(text: str) -> None:
    console.print(printable(text))


# Markup is off because file and class names may hold square brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
console.quiet = "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0"  # one process speaks for all


@contextmanager
def bar(description: str, total: int, done: int = 0, counted: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note=None)`. Unless `counted`, the bar shows a percentage."""
    if not console.is_terminal:
        yield lambda amount=1, note=None: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn() if counted else TaskProgressColumn(),
        TextColumn("ETA"),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # a study advances minutes apart
    ) as progress:
        task = progress.add_task(printable(description), total=total, completed=done, note="")

        def advance(amount: float = 1, note: str | None = None) -> None:
            progress.advance(task, amount)
            if note is not None:
                progress.update(task, note=note)

        yield advance
