"""A fitted PCA."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import xarray as xr

from pipeline import memory
from pipeline import settings as declared
from pipeline.applying.reconstruct import reconstruct
from pipeline.applying.transform import transform
from pipeline.errors import SettingsError
from pipeline.fitting.run import update
from pipeline.outputs import StoreOutput, label_phase
from pipeline.result import MODE, STATE, Result, for_users, open_result
from pipeline.session import open_session
from pipeline.sources.base import Source

if TYPE_CHECKING:
    from pipeline.plots import Plots


class Model:
    """What `fit`, `run` and `load` return. A stored model stays in its store, and is read as needed."""

    def __init__(self, result: Result) -> None:
        self._result = result

    @cached_property
    def dataset(self) -> xr.Dataset:
        """Components, scores, variances and statistics, with the input's labels."""
        return for_users(self._result.dataset)

    def transform(self, new_data: Any, **settings: Any) -> xr.DataArray:
        """The scores of new samples: lazy, or written first if `output` is given.

        Takes `variables`, `select`, `missing`, `anomalies`, `base_period` and the resource settings.
        """
        return transform(self._result, declared.parse({**settings, "input": new_data}, declared.TRANSFORM))

    def reconstruct(
        self, scores: Any = None, modes: int | Sequence[int] | None = None, **settings: Any
    ) -> xr.DataArray | xr.Dataset:
        """The data that scores stand for, in the original units: lazy, or written first if `output` is given.

        `scores` defaults to the model's own. `modes` is a count of leading modes, or a list of their numbers.
        Returns a Dataset if the fit had several variables.
        """
        dataset = reconstruct(self._result, scores, modes, declared.parse(settings, declared.RESOURCES))
        variables = list(self._result.variables)
        return dataset if len(variables) > 1 else dataset[variables[0]]

    def update(self, new_data: Any, **settings: Any) -> "Model":
        """A new model of this one's samples and the new ones, reading only the new. Needs `updatable: true`.

        Takes `output`, `variables`, `select`, `scores` and the resource settings.
        """
        return Model(update(self._result, declared.parse({**settings, "input": new_data}, declared.UPDATE)))

    def save(self, path: str | os.PathLike[str], **settings: Any) -> "Model":
        """Write a copy, and return it. Takes `overwrite` and the other resource settings."""
        result, request = self._result, declared.parse({**settings, "output": path}, declared.RESOURCES)
        variables = {str(name): each for name, each in result.dataset.variables.items()}
        variables |= {f"{STATE}/{name}": each for name, each in result.state.variables.items()}
        source = Source("the result", {}, {}, files=(result.location,) if result.location else ())
        with open_session(source, request, "save", repeatable=False) as session:
            runtime = session.runtime
            runtime.threads = memory.threads_or_refuse([label_phase(variables, False)], runtime.budget, "Saving")
            output = session.start("", 0, result.dataset.nbytes + result.state.nbytes)
            assert isinstance(output, StoreOutput) and session.workspace.output is not None
            output.put(variables)
            output.publish(result.dataset.attrs, result.labels(map(str, result.dataset.dims)), groups=[STATE])
            return Model(open_result(session.workspace.output))

    def export(
        self, path: str | os.PathLike[str], what: Literal["scores", "loadings"] = "scores", **settings: Any
    ) -> None:
        """Write the scores or the loadings as a table: CSV, TSV or Parquet, by the path's suffix.

        Takes `overwrite` and the other resource settings.
        """
        from pipeline import exports

        if what not in ("scores", "loadings"):
            raise SettingsError(f"Cannot export {what!r}. Choose from: scores, loadings.")
        write = exports.export_scores if what == "scores" else exports.export_loadings
        write(self._result, declared.parse({**settings, "output": path}, declared.RESOURCES))

    @property
    def plot(self) -> "Plots":
        """Pictures of the result, as in `model.plot.scree()`."""
        from pipeline.plots import Plots

        return Plots(self._result)

    def _repr_html_(self) -> str:
        from pipeline.plots.notebook import summary_html

        return summary_html(self._result)

    def __repr__(self) -> str:
        dataset = self._result.dataset
        attrs, share = dataset.attrs, float(dataset["explained_variance_ratio"].sum())
        return (
            f"<Model: {dataset.sizes[MODE]} modes hold {share:.1%} of the variance of {attrs['n_samples']:,} samples × "
            f"{attrs['n_features']:,} features{'' if attrs['converged'] else '; tolerance missed'}>"
        )
