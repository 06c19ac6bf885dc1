from pathlib import Path

import pytest

import pipeline
from pipeline.cli.options import given
from pipeline.core.config import read_config
from pipeline.settings import parse
from tests.reference import assert_matches, reference, sea, store

CLEAN = "input: in.zarr\nn_components: 3\ntolerance: 1e-7\nselect: {time: {start: 2001-01-01}}\n"


def test_paths_are_relative_to_the_file(tmp_path):
    store(sea(), tmp_path / "in.zarr", {"time": 10})
    (tmp_path / "job.yaml").write_text(f"{CLEAN}output: out/result.zarr\n")
    assert_matches(pipeline.run(tmp_path / "job.yaml", n_components=2), reference(sea()[12:].values, 2))
    assert (tmp_path / "out/result.zarr/zarr.json").exists()
    assert pipeline.plan(tmp_path / "job.yaml").n_samples == 48


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}\n\n".encode(),
    ],
)
def test_as_editors_save_it(saved, tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert read_config(tmp_path / "saved.yaml") == read_config(tmp_path / "clean.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("seed: 1\nseed: 2", "line 2: found duplicate key"),
        ("input: a\n\tseed: 2", "line 2"),
        ("input: !!python/object/apply:os.getcwd []", "constructor"),
        ("storage_options: {secret: hunter2", "line 1"),
        ("n_components: 3", "no input"),
        ("a: &a [x, x]\nselect: {b: [*a, *a]}", "alias"),
        pytest.param("select: " + "[" * 20_000 + "]" * 20_000, "limit of 32 levels", id="nested lists"),
        pytest.param("select:\n" + "- " * 20_000 + "x", "limit of 32 levels", id="nested blocks"),
        ("center: !!bool maybe", "tag, key or directive"),
    ],
)
def test_faults_are_named(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(pipeline.PipelineError, match=message) as error:
        pipeline.run(tmp_path / "job.yaml")
    assert "hunter2" not in str(error.value)


def test_flags_and_keywords_are_held_to_a_depth_too():
    with pytest.raises(pipeline.PipelineError, match=r"--select.*limit of 32 levels"):
        given({"select": "{a: " * 20_000})
    nested = []
    for _ in range(20_000):
        nested = [nested]
    with pytest.raises(pipeline.PipelineError, match="nested too deeply"):
        parse({"select": {"a": nested}})


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    assert parse(read_config(path)).input
