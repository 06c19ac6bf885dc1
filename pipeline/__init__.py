"""Principal component analysis for data that does not fit in memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.errors import AccuracyWarning, PipelineError, PipelineWarning

if TYPE_CHECKING:
    from pipeline.api import convert, cross, fit, load, plan, run, submit, verify
    from pipeline.commands.plan import Plan
    from pipeline.estimator import PCA as PCA
    from pipeline.model import Model
    from pipeline.plots.arrays import draw as draw

__version__ = "0.2.4"
__all__ = [
    "AccuracyWarning",
    "Model",
    "PipelineError",
    "PipelineWarning",
    "Plan",
    "convert",
    "cross",
    "fit",
    "load",
    "plan",
    "run",
    "submit",
    "verify",
]

# PCA and draw are not in __all__, since they need scikit-learn and matplotlib, and `import *` must work without.
_HOMES = {"Model": "model", "PCA": "estimator", "Plan": "commands.plan", "draw": "plots"}


def __getattr__(name: str) -> Any:
    # The numerical stack takes a second to import, and `pca --help` needs none of it.
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES})
