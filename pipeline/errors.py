"""Errors that a user can mend, and warnings that a user should read."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class PipelineError(Exception):
    """The message says what is wrong, where, and what to do."""


class SettingsError(PipelineError, ValueError):
    """A setting is unknown or invalid, or does not suit the input."""


class InputError(PipelineError, ValueError):
    """The data cannot be used as it is. A rerun would fail the same way."""


class GapError(InputError):
    """The data has gaps, and the setting `missing` does not say what to do about them."""


class StorageError(PipelineError):
    """A store is unreachable, full, taken or locked."""


class ResourceError(PipelineError):
    """The work does not fit the memory, the disk or the cluster."""


class PipelineWarning(UserWarning):
    """The work went on, but perhaps not as the user meant."""


class AccuracyWarning(PipelineWarning):
    """A result missed its tolerance."""


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = [str(each) for each in known]
    by_lower_case = {each.lower(): each for each in names}
    if close := get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {listing(names)}." if names else "There are none."


def listing(items: Iterable[object], most: int = 12) -> str:
    names = [str(each) for each in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise PipelineError(
            f"This needs {module}, which is not installed. In the pca-pipeline checkout, run: pip install '.[{extra}]'"
        ) from error
