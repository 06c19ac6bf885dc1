"""A result's prepared matrix, written out again in plain `dask.array`.

None of the fit's own arithmetic is used, so the audit can rest on this. Samples and features that take no
part are rows and columns of zeros.
"""

from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import compute

from pipeline.analysis.inputs import is_updated
from pipeline.applying.lazy_scores import lazy_scores
from pipeline.applying.projection import prepare, unmixing_of
from pipeline.audit.blocks import Blocks
from pipeline.core import memory
from pipeline.core.boxes import Array
from pipeline.core.names import MODE, STATE
from pipeline.errors import InputError
from pipeline.labels.design import Dates, as_fitted, dates_of
from pipeline.labels.layout import Data
from pipeline.labels.selection import labels_for, positions_of
from pipeline.runtime.threads import ThreadRuntime
from pipeline.settings import Settings
from pipeline.sources.arrays import field_of
from pipeline.sources.cf import time_dim
from pipeline.store.result import Result

SPARE_COLUMNS = 12  # of the audit's search for a missed mode
_SMALL_BYTES = 32_000_000
_CALENDAR_DAYS = {"360_day": 360, "noleap": 365, "365_day": 365, "all_leap": 366, "366_day": 366, "julian": 365.25}


class Prepared:
    def __init__(self, result: Result, data: Data) -> None:
        self.result, self.data, self.settings = result, as_fitted(data, result.info("regression")), result.settings
        self.groups = len(result.info("regression")["groups"]) if self.settings.anomalies else 1
        self.width = max(result.dataset.sizes[MODE], SPARE_COLUMNS)
        self.blocks = Blocks(data.layout, max(self.width, self.groups))
        raw = self.blocks.data()
        self.raw = da.where(raw < 0, np.nan, raw) if self.settings.scale == "binomial" else raw
        self.live_features = ~da.isnan(self.stored("feature_mean")[0])
        self.mean, self.factor = (da.nan_to_num(self.stored(name)[0]) for name in ("feature_mean", f"{STATE}/factor"))
        self.unmixing = unmixing_of(result)
        components = da.nan_to_num(self.stored("components")).T
        self.components = components if self.unmixing is None else components @ self.unmixing  # the principal ones

    def stored(self, name: str) -> Any:
        """One of the result's variables, as something × features."""
        return self.blocks.over_features(lambda variable: self.result.field(name, variable))

    def by_rows(self, values: Array) -> Any:
        return da.from_array(values, chunks=(self.raw.chunks[0],), name=False)

    @property
    def phase(self) -> memory.Phase:
        """Blocks pass through, but what lies along the features or the samples alone may stay."""
        samples, features = self.raw.shape
        regressed = bool(self.settings.anomalies or self.settings.detrend)
        along_features = 8 * features * (3 * self.width + 4 * self.groups + 12)
        along_samples = samples * (4 + 40 * regressed) + 2 * min(8 * samples * self.width, _SMALL_BYTES)
        waiting = min(self._panel_bytes, 16 * samples * self.width)
        resident = max(field.reader.cost.resident_bytes for field in self.data.layout.fields)
        return memory.Phase(self.blocks.task_bytes + waiting, shared=along_features + resident, client=along_samples)

    @property
    def _panel_bytes(self) -> int:
        return int(8 * self.raw.chunksize[0] * self.raw.shape[1])

    @cached_property
    def census(self) -> tuple[Array, int]:
        """The samples in use, and the count of scattered gaps."""
        present = (~da.isnan(self.raw) & self.live_features).sum(axis=1)
        absent = self.live_features.sum() - present
        live = absent == 0 if self.settings.missing == "drop" else present > 0
        used, gaps = compute(live, da.where(live, absent, 0).sum())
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

    @cached_property
    def group(self) -> Array:
        """Of each sample, for anomalies."""
        key = self.settings.anomalies
        if not key:
            return np.broadcast_to(0, len(self.raw))
        own = self.data.labels(self.data.layout.sample_dims)
        if key not in own and "." not in key and self._dates:
            labels = getattr(xr.DataArray(self._dates[1]).dt, key).variable
        else:
            labels = labels_for(self.data.source, key, "anomalies")
        values = labels.to_numpy()
        found, numbers = np.unique(values if values.dtype.kind in "biuf" else values.astype(str), return_inverse=True)
        known = self.result.info("regression")["groups"]
        if found.tolist() != known:
            raise InputError(f"The input's groups of {key!r} are not those of the fit. Give the same input.")
        return self.blocks.sample_values(xr.Variable(labels.dims, numbers.reshape(labels.shape)))

    @cached_property
    def in_base(self) -> Array:
        if not (self.settings.base_period and self._dates):
            return np.broadcast_to(True, len(self.raw))
        (name, dates), (start, stop) = self._dates, self.settings.base_period
        inside = positions_of(name, xr.Variable("_", dates.values.ravel()), {"start": start, "stop": stop})
        return self.blocks.sample_values(dates.copy(data=np.isin(np.arange(dates.size), inside).reshape(dates.shape)))

    @cached_property
    def time(self) -> Array:
        """Of each sample, for the trend: in years if there are dates."""
        if not self.settings.detrend:
            return np.broadcast_to(0.0, len(self.raw))
        layout, coords = self.data.layout, self.data.source.coords
        if self._dates:
            dims, dates = self._dates[1].dims, self._dates[1].to_numpy()
            if dates.dtype.kind == "M":
                time = (dates - np.datetime64(0, "s")) / np.timedelta64(1, "D") / 365.2425
            else:
                epoch = dates.flat[0].replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
                days = np.array([(each - epoch).total_seconds() / 86400 for each in dates.flat]).reshape(dates.shape)
                time = days / _CALENDAR_DAYS.get(epoch.calendar, 365.2425)
        else:
            dim = time_dim(layout.sample_dims, coords) or layout.sample_dims[0]
            dims = (dim,)
            numeric = dim in coords and coords[dim].dtype.kind in "iuf"
            time = coords[dim].to_numpy().astype(float) if numeric else np.arange(float(layout.fields[0].sizes[dim]))
        return self.blocks.sample_values(xr.Variable(dims, time - self.result.info("regression")["time_origin"]))

    @cached_property
    def _dates(self) -> Dates | None:
        return dates_of(self.data, self.result.info("regression"))

    @cached_property
    def _removed(self) -> Any:
        """The stored baseline and trend at each cell, less the mean, so that a large mean rounds nothing."""
        level = da.nan_to_num(self.stored(f"{STATE}/baseline")) - self.mean
        if self.settings.anomalies:
            group = self.by_rows(self.group)
            level = da.blockwise(_take, "ij", level, "gj", group, "i", concatenate=True, dtype=float)
        if self.settings.detrend:
            level = level + self.by_rows(self.time)[:, None] * da.nan_to_num(self.stored(f"{STATE}/slope"))
        return level

    def _masked(self, values: Any) -> Any:
        return da.where(self.live_samples[:, None] & self.live_features, values, 0)

    @cached_property
    def centred(self) -> Any:
        """The data less the stored mean, with its gaps filled."""
        fill = 0
        if self.settings.missing == "iterate" and self.census[1]:
            shrinkage = np.append(self.result.info("shrinkage"), np.zeros(self.width))[: self.components.shape[1]]
            patterns = self.components.T / da.where(self.factor == 0, np.inf, self.factor)
            fill = self._removed + (self._fitted_scores() * shrinkage) @ patterns
        return self._masked(da.where(da.isnan(self.raw), fill, self.raw - self.mean))

    @cached_property
    def anomalies(self) -> Any:
        """What the regression leaves, in the input's units."""
        return self._masked(self.centred - self._removed)

    @cached_property
    def matrix(self) -> Any:
        return self.anomalies * self.factor

    @property
    def has_scores(self) -> bool:
        """For all its samples: an update keeps only those of its last batch."""
        return "scores" in self.result.dataset and not is_updated(self.result)

    def _fitted_scores(self) -> Any:
        if self.has_scores:
            field = self.result.field("scores")
        else:
            projection = prepare(self.data.source, self.result, Settings())
            scores = lazy_scores(projection, ThreadRuntime(None).budget)
            field = field_of("scores", xr.Variable(projection.dims, scores).transpose(*self.result.sample_dims, MODE))
        scores = da.nan_to_num(self.blocks.over_samples(field))
        return scores if self.unmixing is None else scores @ np.linalg.inv(self.unmixing).T

    def projected(self, matrix: Any, directions: Any) -> Any:
        """`matrix @ directions`, fit to be multiplied by the matrix again.

        Within one graph, a row of blocks waits in memory for its share of the product. Where that is more than
        the whole product, the product is computed first, at the price of a second read.
        """
        product = matrix @ directions
        return product.persist() if product.nbytes <= max(self._panel_bytes, _SMALL_BYTES) else product


def _take(table: Array, rows: Array) -> Array:
    taken: Array = table[rows]
    return taken
