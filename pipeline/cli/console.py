"""The terminal: results go to stdout; progress, logs, warnings and errors go to stderr."""

import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from pipeline import progress
from pipeline.errors import PipelineError, PipelineWarning
from pipeline.location import redact


def say(message: str) -> None:
    print(redact(message), file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def _bar(title: str, steps: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    with Progress(
        *Progress.get_default_columns(), TimeElapsedColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(title, total=steps)
        yield lambda: bar.advance(task)


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: Any) -> None:
    raise _Terminated


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")


@contextmanager
def reporting() -> Iterator[None]:
    """Around a whole command. An error that a user can mend becomes a line, without a traceback."""
    handler, level = _Handler(), progress.log.level
    progress.log.addHandler(handler)
    progress.log.setLevel(logging.INFO)
    before = signal.signal(signal.SIGTERM, _terminate)
    shown = progress.display.set(_bar if sys.stderr.isatty() else progress.display.get())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", PipelineWarning)
            warnings.showwarning = _show_warning
            yield
    except PipelineError as error:
        say(f"Error: {error}")
        raise click.exceptions.Exit(1) from None
    except KeyboardInterrupt as interrupt:
        say("Stopped. The same command goes on from its last checkpoint.")
        raise click.exceptions.Exit(143 if isinstance(interrupt, _Terminated) else 130) from None
    finally:
        progress.display.reset(shown)
        signal.signal(signal.SIGTERM, before)
        progress.log.removeHandler(handler)
        progress.log.setLevel(level)
