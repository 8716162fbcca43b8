"""Prints messages and progress bars to stderr. Text is never interpreted as rich markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

from robustkit.runtime.sanitizing import escape_control_characters


class _ThroughputColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.speed or 0
        return Text(f"{speed:,.0f} images/s" if speed >= 10 else f"{speed:.2f} images/s")


class Reporter:
    """Writes to stderr, unless `quiet` is set."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def log_message(self, message: str) -> None:
        """Print `message`, with its control characters escaped."""
        self._console.print(escape_control_characters(message))

    @contextmanager
    def track_progress(self, description: str, image_count: int | None) -> Iterator[Callable[[float], None]]:
        """Show a progress bar with the throughput and the remaining time, if stderr is a terminal.

        Args:
            description: The label of the bar.
            image_count: The total number of images, or None if it is unknown.

        Yields:
            A function that advances the bar by a number of images.
        """
        columns = (TextColumn("{task.description}"), BarColumn(), _ThroughputColumn(), TimeRemainingColumn())
        with Progress(
            *columns,
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=300,
        ) as progress:
            task = progress.add_task(description, total=image_count)
            yield lambda completed_count: progress.advance(task, completed_count)
