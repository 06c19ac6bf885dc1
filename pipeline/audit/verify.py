"""`verify`: a result, checked against its input by code that shares no arithmetic with the fit."""

import warnings
from collections.abc import Iterator

import numpy as np

from pipeline.analysis.inputs import arranged, has_changed, is_updated, open_fitted, same_labels
from pipeline.audit.checks import Audit, Check
from pipeline.audit.matrix import Prepared
from pipeline.audit.modes import check_modes
from pipeline.audit.preparation import check_preparation
from pipeline.core.names import MODE
from pipeline.errors import listing, require
from pipeline.labels.layout import Data
from pipeline.labels.sample_labels import FROM_TABLE
from pipeline.settings import Settings
from pipeline.store.result import Result


def verify(result: Result, settings: Settings) -> Audit:
    require("sklearn", "ml")  # before the long work; dask-ml itself is loaded only if it is needed
    source = open_fitted(result, settings)
    changed = has_changed(result, source)
    if changed is None:
        fingerprint = Check("fingerprint", "skipped", "not the files that the result names; judged by its values")
    else:
        fingerprint = Check.that("fingerprint", not changed, "the files have the same names, sizes, and ETags or times")
    data = arranged(source, result, settings)
    prepared = Prepared(result, data)
    with prepared.computing(settings, "The audit") as runtime, warnings.catch_warnings():
        # Damage shows as NaN or infinity, which fails its check.
        warnings.filterwarnings("ignore", "invalid value|overflow|divide by zero", RuntimeWarning)
        runtime.check_visible(data.source.files, {})
        spare = runtime.budget.memory_bytes - prepared.footprint.peak(1, bool(runtime.budget.workers))
        prepared.take_first_steps()
        preparation, sizes = check_preparation(prepared)
        return Audit((fingerprint, _check_labels(result, data), *preparation, *check_modes(prepared, sizes, spare)))


def _check_labels(result: Result, data: Data) -> Check:
    def differing() -> Iterator[str]:
        if not np.array_equal(result.dataset[MODE], np.arange(1, result.dataset.sizes[MODE] + 1)):
            yield MODE
        if is_updated(result):  # its features were matched by label, and its samples are those of one batch
            return
        for name, stored in result.dataset.coords.variables.items():
            is_gone = FROM_TABLE in stored.attrs and name not in data.source.coords  # its table is not at hand
            if name != MODE and not is_gone and not same_labels(stored, data.source.coords.get(str(name))):
                yield str(name)

    names = list(differing())
    return Check.that("labels", not names, f"differ: {listing(names)}" if names else "those of the input")
