"""`select`, `exclude` and `labels` together, as every command applies them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from pipeline.labels.exclusion import marked, without_marked
from pipeline.labels.sample_labels import LabelTable
from pipeline.labels.selection import select
from pipeline.settings import Mathematics
from pipeline.sources.source import Source

Request = TypeVar("Request", bound=Mathematics)
Labelling = Callable[[Source, Collection[str]], Source]


def narrow(
    source: Source,
    settings: Mathematics,
    sample_dims: Collection[str],
    replayed: Callable[[Source], Source] = lambda source: source,
    also_excluded: Mapping[str, Any] | None = None,
) -> tuple[Source, Labelling]:
    """What the rules leave, and a function that labels it once its sample dimensions are known.

    The table is joined last, so that it need not know samples that are left out, unless a rule uses a column of it.
    Then the samples are sought along `sample_dims`. `replayed` and `also_excluded` repeat rules of a fit.
    """
    table = None if settings.labels is None else LabelTable.of(settings.labels)
    keys = {*(settings.select or ()), *(settings.exclude or ())} - {*source.coords, *source.sizes, *source.fields}
    if table and keys & set(table.cells):
        source, table = table.join(source, sample_dims), None
    source = marked(source, {**(also_excluded or {}), **(settings.exclude or {})})
    source = without_marked(replayed(select(source, settings.select)))
    return source, table.join if table else lambda source, _: source


def rules_where(settings: Request, holds: Callable[[str], bool]) -> Request:
    """The settings with only those rules of `select` and `exclude` whose key passes."""
    both = {"select": settings.select, "exclude": settings.exclude}
    kept = {name: {key: rule for key, rule in rules.items() if holds(key)} for name, rules in both.items() if rules}
    return settings.model_copy(update=kept)
