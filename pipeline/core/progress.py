"""How the work reports on itself: messages go to the `pipeline` logger, steps to a display."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

log = logging.getLogger("pipeline")

# Given a title and a number of steps, yields a function to call after each step.
Display = Callable[[str, int], AbstractContextManager[Callable[[], None]]]

display: ContextVar[Display] = ContextVar("display", default=lambda title, steps: nullcontext(lambda: None))
