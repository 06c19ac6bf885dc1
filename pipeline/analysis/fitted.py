"""A result beside the data that it was fitted on, both as Dask matrices. Nothing is prepared here."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import compute

from pipeline.analysis.blocks import Blocks
from pipeline.analysis.inputs import is_updated
from pipeline.commands.lazy_scores import lazy_scores
from pipeline.commands.scoring import scoring_of
from pipeline.core import memory
from pipeline.core.boxes import Array
from pipeline.core.location import storage_errors
from pipeline.core.names import BASELINE, MEAN, MODE, SLOPES, WEIGHT
from pipeline.errors import InputError
from pipeline.labels.layout import Data
from pipeline.runtime import machine, open_runtime
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import Settings
from pipeline.sources.arrays import field_of
from pipeline.store.result import Result

SPARE_COLUMNS = 12  # of the audit's search for a missed mode
_SMALL_BYTES = 32_000_000


class Fitted:
    def __init__(self, result: Result, data: Data) -> None:
        self.result, self.data, self.settings = result, data, result.settings
        first = next(iter(result.variables))
        self.groups = result.field(BASELINE, first).shape[0]
        self.slopes = result.field(SLOPES, first).shape[0] if result.holds(SLOPES, first) else 0
        self.width = max(result.dataset.sizes[MODE], SPARE_COLUMNS)
        self.blocks = Blocks(data.layout, max(self.width, self.groups, self.slopes))
        raw = self.blocks.data()
        self.raw = da.where(raw < 0, np.nan, raw) if self.settings.scale == "binomial" else raw
        self.live_features = ~da.isnan(self.stored(MEAN)[0])
        components = da.nan_to_num(self.stored("components")).T
        self.components = components if result.unmixing is None else components @ result.unmixing  # the principal ones
        self.scheduler: dict[str, Any] = {}  # arguments of Dask's compute and persist

    def stored(self, name: str) -> Any:
        """One of the result's variables, as something × features."""
        return self.blocks.over_features(lambda variable: self.result.field(name, variable))

    def by_rows(self, values: Array) -> Any:
        return da.from_array(values, chunks=(self.raw.chunks[0], *values.shape[1:]), name=False)

    def compute(self, *arrays: Any) -> Any:
        return compute(*arrays, **self.scheduler)

    @contextmanager
    def computing(self, settings: Settings, work: str) -> Iterator[Runtime]:
        """Within this, `scheduler` is where the settings say, with no more threads than the memory allows."""
        with open_runtime(settings) as runtime, storage_errors():
            threads = memory.threads_or_refuse([self.footprint], runtime.budget, work)
            client = getattr(runtime, "client", None)
            self.scheduler = {"scheduler": client.get} if client else {"scheduler": "threads", "num_workers": threads}
            with machine.blas_threads(max(1, runtime.budget.threads // threads)):
                yield runtime

    @property
    def footprint(self) -> memory.Footprint:
        """Blocks pass through, but what lies along the features or the samples alone may stay."""
        samples, features = self.raw.shape
        regressed = bool(self.result.info("regression"))
        along_features = 8 * features * (3 * self.width + 4 * (self.groups + self.slopes) + 12)
        along_samples = samples * (
            4 + 24 * bool(self.settings.normalize) + 40 * regressed + 48 * self.slopes
        ) + 2 * min(8 * samples * self.width, _SMALL_BYTES)
        waiting = min(self._panel_bytes, 16 * samples * self.width)
        resident = max(field.reader.cost.resident_bytes for field in self.data.layout.fields)
        return memory.Footprint(self.blocks.task_bytes + waiting, 0, along_features, along_samples, resident)

    @property
    def _panel_bytes(self) -> int:
        return int(8 * self.raw.chunksize[0] * self.raw.shape[1])

    @cached_property
    def sizes(self) -> Array:
        """What `normalize` divides each sample by: its total, or the sum of its squares."""
        sizes: Array = self.compute(da.nansum(self.raw**2 if self.settings.normalize == "l2" else self.raw, axis=1))[0]
        return sizes

    @cached_property
    def census(self) -> tuple[Array, int]:
        """The samples in use, and the count of scattered gaps. Features of weight 0 count for neither."""
        needed = self.live_features & (self.stored(WEIGHT)[0] != 0)
        present = (~da.isnan(self.raw) & needed).sum(axis=1)
        absent = needed.sum() - present
        live = absent == 0 if self.settings.missing == "drop" else present > 0
        live = live & self.by_rows(self.sizes > 0) if self.settings.normalize else live
        used, gaps = self.compute(live, da.where(live, absent, 0).sum())
        return used, int(gaps)

    @cached_property
    def live_samples(self) -> Any:
        return self.by_rows(self.census[0])

    @property
    def n_samples(self) -> int:
        return int(self.census[0].sum())

    def require_fitted_samples(self) -> None:
        if self.n_samples != (fitted := self.result.dataset.attrs["n_samples"]):
            raise InputError(f"The fit had {fitted:,} samples, but the input has {self.n_samples:,}. Give the same.")

    @property
    def has_scores(self) -> bool:
        """For all its samples: an update keeps only those of its last batch."""
        return "scores" in self.result.dataset and not is_updated(self.result)

    @cached_property
    def fill(self) -> Any:
        """What `missing: iterate` put in the gaps of the prepared matrix, or None if it filled none."""
        if self.settings.missing != "iterate" or not self.census[1]:
            return None
        if self.has_scores:
            field = self.result.field("scores")
        else:
            scoring = scoring_of(self.data.source, self.result, Settings())
            lazy = xr.Variable(scoring.dims, lazy_scores(scoring))
            field = field_of("scores", lazy.transpose(*self.result.sample_dims, MODE))
        scores, unmixing = da.nan_to_num(self.blocks.over_samples(field)), self.result.unmixing
        scores = scores if unmixing is None else scores @ np.linalg.inv(unmixing).T
        shrinkage = np.append(self.result.info("shrinkage"), np.zeros(self.width))[: self.components.shape[1]]
        return (scores * shrinkage) @ self.components.T

    def projected(self, matrix: Any, directions: Any) -> Any:
        """`matrix @ directions`, fit to be multiplied by the matrix again.

        Within one graph, a row of blocks waits in memory for its share of the product. Where that is more than
        the whole product, the product is computed first, at the price of a second read.
        """
        product = matrix @ directions
        return product.persist(**self.scheduler) if product.nbytes <= max(self._panel_bytes, _SMALL_BYTES) else product
