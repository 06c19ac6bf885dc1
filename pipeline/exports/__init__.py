"""Scores and loadings as CSV, TSV or Parquet, for people who go on in R, SQL or a spreadsheet."""

import json

from pipeline.core import memory
from pipeline.core.names import MODE
from pipeline.errors import InputError, SettingsError
from pipeline.exports.sheets import Sheet
from pipeline.exports.writing import SUFFIXES, disk_bytes, is_table, write_table, writing_phase
from pipeline.session import open_session
from pipeline.settings import Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result

__all__ = ["export_loadings", "export_scores"]


def export_scores(result: Result, settings: Settings) -> str:
    """One row a sample: its labels, then PC1, PC2 and so on. Returns the path written."""
    if "scores" not in result.dataset:
        raise InputError("This result holds no scores, since it was fitted with scores: false. Use transform.")
    sheet = Sheet.of(result.field("scores"), result.labels((*result.sample_dims, MODE)))
    return _export([sheet], result, settings, "scores")


def export_loadings(result: Result, settings: Settings) -> str:
    """One row a feature: its labels, then its entry in each component. Returns the path written."""
    sheets = [
        Sheet.of(
            result.field("components", name),
            result.labels((*result.feature_dims(name), MODE)),
            name if len(result.variables) > 1 else None,
        )
        for name in result.variables
    ]
    return _export(sheets, result, settings, "loadings")


def _export(sheets: list[Sheet], result: Result, settings: Settings, what: str) -> str:
    if not is_table(settings.output):
        raise SettingsError(f"The {what} are written as a table. Give an output that ends in {', '.join(SUFFIXES)}.")
    source = Source("the result", {}, {}, files=(result.location,) if result.location else ())
    with open_session(source, settings, json.dumps(["export", what])) as session:
        runtime, workspace = session.runtime, session.workspace
        if not workspace.is_published:
            runtime.threads = memory.threads_or_refuse([writing_phase(sheets)], runtime.budget, "This export")
            session.start("", *disk_bytes(sheets, workspace))
            write_table(sheets, workspace, runtime)
            session.check_input_unchanged()
            workspace.publish()
        return str(workspace.output)
