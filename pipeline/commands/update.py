"""`update`: new samples join the moments that a result kept."""

import warnings
from dataclasses import dataclass, replace

from pipeline.commands.command import OnResult
from pipeline.commands.fit import Fit, fit_data
from pipeline.commands.history import is_over
from pipeline.commands.session import Session
from pipeline.core import records
from pipeline.core.location import Location
from pipeline.errors import InputError, PipelineWarning, SettingsError, listing
from pipeline.labels.conforming import conform, open_like
from pipeline.runtime.datasets import Output
from pipeline.settings import NARROWING, Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result
from pipeline.store.workspace import Workspace


@dataclass(frozen=True)
class Update(OnResult, Fit):
    def source(self) -> Source:
        if "seen" not in self.result.dataset.attrs:
            raise SettingsError("This result keeps no moments, so it cannot be updated. Fit it with updatable: true.")
        return open_like(self.result, self.settings)

    def also_read(self) -> list[Location]:
        """The result may be replaced in place, since it is read before anything is published."""
        place, parent = Workspace(self.settings).output, self.result.location
        return [] if parent is None or (place and place.holds(parent) and parent.holds(place)) else [parent]

    def digest(self) -> str | None:
        """An update in place that was killed while publishing finds its own result in place of the parent. So that it
        knows its work, the parent is not in its key. It is in its route, which guards the checkpoints."""
        in_place = self.result.location and not self.also_read()
        return (
            records.digest((Fit(self.settings).digest(), "scores" in self.settings.model_fields_set))
            if in_place
            else super().digest()
        )

    def write(self, session: Session) -> Output:
        parent, given = self.result, _with_fitted_seasons(self.settings, self.result, session.source)
        conformed = conform(session.source, parent, given)
        data = conformed.data
        if conformed.present or conformed.flipped is not None:
            raise InputError("An update needs the fit's own features, all of them and coded alike.")
        if (dims := data.layout.sample_dims) != parent.sample_dims:
            raise InputError(
                f"An update needs the fit's sample dimensions ({listing(parent.sample_dims)}), and the new data has "
                f"({listing(dims)}). Give a single sample as a list of one, and select from any further dimension."
            )
        # The new data matched the parent's labels of features, but may spell them otherwise.
        coords = data.labels(dims)
        for variable in parent.variables:
            coords |= parent.labels(parent.feature_dims(variable))
        # The solver must be the one whose kind of moments was kept.
        own = {name: getattr(given, name) for name in given.model_fields_set}
        settings = Settings(
            **{**dict(parent.settings), **dict.fromkeys(NARROWING), "solver": parent.dataset.attrs["solver"], **own}
        )
        return fit_data(session, replace(data, source=replace(data.source, coords=coords)), settings, parent)


def _with_fitted_seasons(given: Settings, parent: Result, source: Source) -> Settings:
    """A fit of winters stays one of winters. A period or a list of labels would shut new samples out."""
    labels = {name for name, each in parent.labels(parent.sample_dims).items() if each.ndim}

    def is_of_samples(key: str) -> bool:
        return key in labels or is_over(key, source, parent.sample_dims)

    for name in ("select", "exclude"):
        own, fitted = getattr(given, name) or {}, getattr(parent.settings, name) or {}
        rules = [key for key in fitted if key not in own and is_of_samples(key)]
        recurring = [key for key in rules if "." in key and key not in {*source.coords, *labels}]
        recurring = [key for key in recurring if not key.endswith(".year")]
        ignored = [key for key in rules if key not in recurring]
        if ignored and not any(map(is_of_samples, own)):
            message = (
                f"The fit's {name} on {ignored[0]!r} does not apply to the new samples. Give {name} to leave some out."
            )
            warnings.warn(message, PipelineWarning, stacklevel=4)
        if recurring:
            given = given.model_copy(update={name: {**own, **{key: fitted[key] for key in recurring}}})
    return given
