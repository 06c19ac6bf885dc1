from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.settings import TRANSFORM, Settings, parse


@pytest.mark.parametrize(
    ("given", "expected"),
    [(3, 3), ("3", 3), (np.int64(3), 3), (20.0, 20), (0.9, 0.9), ("0.9", 0.9), ("95%", 0.95), (1, 1)],
)
def test_a_count_or_a_fraction(given, expected):
    value = parse({"n_components": given}).n_components
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("given", [0, -1, 1.0, 2.5, True, "many", "200%", float("nan"), float("inf")])
def test_neither_a_count_nor_a_fraction(given):
    with pytest.raises(pipeline.PipelineError, match=r"n_components.*count.*fraction"):
        parse({"n_components": given})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_component": 3}, "Did you mean 'n_components'"),
        ({"centre": False}, "Did you mean 'center'"),
        ({"solver": "krilov"}, "Did you mean 'krylov'"),
        ({"scale": True}, "Choose from: none, std, binomial"),
        ({"tolerance": 0}, "tolerance 0"),
        ({"memory_limit": "lots"}, "memory_limit 'lots'"),
        ({"base_period": [1981, 2010]}, "needs anomalies"),
        ({"anomalies": "month", "base_period": 1981}, "first and last date"),
        ({"variables": ["a", "a"]}, "each once"),
        ({"weights": [1, 2]}, "DataArray"),
        ({"scheduler": "tcp://127.0.0.1:1", "workers": 2}, "not both"),
    ],
)
def test_the_error_names_the_setting_and_the_remedy(values, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        parse(values)


def test_a_setting_of_another_command():
    with pytest.raises(pipeline.PipelineError, match="'scale' does not apply here"):
        parse({"scale": "std"}, TRANSFORM)


@pytest.mark.parametrize(
    ("text", "size"), [("768MB", 768e6), ("1 GB", 1e9), ("1.5gb", 1.5e9), ("2GiB", 2**31), (1e9, 1e9)]
)
def test_sizes(text, size):
    assert parse({"memory_limit": text}).memory_limit == size


def test_storage_options_are_neither_saved_nor_printed():
    settings = parse({"storage_options": {"secret": "hunter2"}, "input": "s3://me:hunter2@bucket/x"})
    assert "hunter2" not in f"{settings!r} {settings} {settings.saved()}"


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []
