"""What was understood of an input, in a few lines, so that a user sees at once if it is not what they meant."""

from collections.abc import Sequence

from pipeline.errors import listing
from pipeline.labels.layout import Data
from pipeline.labels.selection import label_text

Statement = list[tuple[str, str]]  # a heading and its text

_NAMED = 8  # labels that are listed, where there are no more
_LONGEST_LABEL = 40


def statement(data: Data, selected: Sequence[str]) -> Statement:
    """`selected` has the keys of `select`. No more than a few labels are read."""
    layout, source = data.layout, data.source
    names = [f"{f.name} ({f.attrs['units']})" if f.attrs.get("units") else f.name for f in layout.fields]
    features = dict.fromkeys(dim for field in layout.fields for dim in layout.feature_dims(field))
    dims = {*layout.sample_dims, *features}
    return [
        ("variables", listing(names)),
        ("samples", " × ".join(_extent(data, dim) for dim in layout.sample_dims)),
        ("features", " × ".join(_extent(data, dim) for dim in features) or "one for each variable"),
        *(
            ("selected", line.removeprefix("Selected "))
            for line in data.extents([k for k in selected if k not in dims])
        ),
        *(("note", note) for note in source.notes),
    ]


def as_text(lines: Statement) -> str:
    return "\n".join(f"{heading:<10} {text}" for heading, text in lines)


def _extent(data: Data, dim: str) -> str:
    size = next(field.sizes[dim] for field in data.layout.fields if dim in field.dims)
    labels = data.source.coords.get(dim)
    if data.source.stage and dim in data.layout.sample_dims:  # its rows have not been read yet
        return f"{dim} (about {size:,})"
    if labels is None or labels.dims != (dim,):
        return f"{dim} ({size:,})"
    listed = size <= 2 or (size <= _NAMED and labels.dtype.kind not in "iufmM")
    some = labels[: size if listed else 1].compute(), labels[size if listed else -1 :].compute()
    texts = [" ".join(label_text(each).split())[:_LONGEST_LABEL] for part in some for each in part]
    return f"{dim} ({size:,}: {(', ' if listed else ' to ').join(texts)})"
