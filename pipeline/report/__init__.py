"""One self-contained HTML page about a result."""

from pipeline.report.page import write_report

__all__ = ["write_report"]
