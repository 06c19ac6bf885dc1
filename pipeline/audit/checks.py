"""The outcome of an audit."""

import math
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    note: str
    measured: float | None = None
    allowed: float | None = None

    @classmethod
    def within(cls, name: str, measured: float, allowed: float, note: str) -> "Check":
        """NaN fails."""
        return cls(name, "ok" if measured <= allowed else "failed", note, float(measured), float(allowed))

    @classmethod
    def that(cls, name: str, holds: object, note: str) -> "Check":
        return cls(name, "ok" if holds else "failed", note)


@dataclass(frozen=True)
class Audit:
    """What `verify` returns. It is true if no check failed, and prints as a table."""

    checks: tuple[Check, ...]

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(check.name for check in self.checks if check.status == "failed")

    @property
    def passed(self) -> bool:
        return not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def as_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            return None if isinstance(value, float) and not math.isfinite(value) else value

        checks = [{name: plain(value) for name, value in vars(check).items()} for check in self.checks]
        return {"passed": self.passed, "checks": checks}

    def __repr__(self) -> str:
        def number(value: float | None) -> str:
            return "" if value is None else f"{value:.2g}"

        rows = [("check", "result", "measured", "allowed", "")]
        for check in self.checks:
            status = "FAILED" if check.status == "failed" else check.status
            rows.append((check.name, status, number(check.measured), number(check.allowed), check.note))
        lines = ["{:<17} {:<7} {:>8} {:>8}  {}".format(*row).rstrip() for row in rows]
        skipped = sum(check.status == "skipped" for check in self.checks)
        verdict = f"Passed{f', with {skipped} skipped' if skipped else ''}."
        return "\n".join([*lines, "", verdict if self.passed else f"FAILED: {', '.join(self.failed)}."])
