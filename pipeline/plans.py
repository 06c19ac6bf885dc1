"""The frozen records that planning takes and gives."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from pipeline.core.memory import format_bytes


@dataclass(frozen=True)
class Plan:
    """How a fit would run, from metadata alone."""

    solver: str
    n_samples: int
    n_features: int
    passes: int  # reads of the input
    bytes_read: int  # of decoded input
    scratch_bytes: int
    peak_memory_bytes: int  # of one process
    memory_limit_bytes: int
    tasks: int
    threads: int  # tasks at once in one process
    workers: int
    precision: str  # of the first attempt's products
    restaged: bool
    block_bytes: int
    tile_shape: tuple[int, int]
    passed_over: Mapping[str, str] = field(default_factory=dict)  # solver -> why
    estimate: bool = False  # the input's size is itself a guess, as for CSV
    notes: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        about = "about " if self.estimate else ""
        where = f"in each of {self.workers:,} workers" if self.workers else "in this process"
        limit = format_bytes(self.memory_limit_bytes)
        restaged = ", with the input restaged once" if self.restaged else ""
        return [
            ("matrix", f"{about}{self.n_samples:,} samples × {self.n_features:,} features"),
            ("solver", f"{self.solver}, starting with {self.precision} products"),
            *((f"not {solver}", reason) for solver, reason in self.passed_over.items()),
            ("reads of the input", f"{self.passes} ({about}{format_bytes(self.bytes_read)} decoded)"),
            ("scratch space", f"{about}{format_bytes(self.scratch_bytes)}{restaged}"),
            ("peak memory", f"{format_bytes(self.peak_memory_bytes)} a process, of {limit}"),
            (
                "blocks",
                "{}, in tiles of {:,} × {:,}".format(format_bytes(self.block_bytes), *self.tile_shape),
            ),
            ("tasks", f"{self.tasks:,}, {self.threads} at once {where}"),
            *(("note", note) for note in self.notes),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{name:<19} {value}" for name, value in self.rows())

    def _repr_html_(self) -> str:
        cell = "style='text-align:left'"
        rows = (f"<tr><th {cell}>{escape(a)}</th><td {cell}>{escape(b)}</td></tr>" for a, b in self.rows())
        return f"<table>{''.join(rows)}</table>"
