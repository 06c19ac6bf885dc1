"""One open file for each thread, for libraries whose handles are slow to open and not safe to share."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_thread = threading.local()


def handle_of(owner: object, opener: Callable[[], Any]) -> Any:
    """It is dropped, and so closed, when this thread turns to another owner's file, or when the owner is gone."""
    if owner not in getattr(_thread, "held", ()):
        _thread.held = WeakKeyDictionary()
        _thread.held[owner] = opener()
    return _thread.held[owner]
