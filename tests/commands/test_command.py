"""A command is a frozen value: it can be sent as JSON, and its digest names what it would write."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import pytest
import xarray as xr

import pipeline
from pipeline.commands.command import _HOMES, from_json
from pipeline.commands.convert import Convert
from pipeline.commands.export import Export
from pipeline.commands.fit import Fit
from pipeline.commands.reconstruct import Reconstruct
from pipeline.commands.regress import Regress
from pipeline.commands.save import Save
from pipeline.commands.transform import Transform
from pipeline.commands.update import Update
from pipeline.exports.command import ExportDataset, ExportFile
from pipeline.methods.bootstrap import Bootstrap
from pipeline.methods.cross import Cross
from pipeline.methods.extended import Extended
from pipeline.methods.flip import Flip
from pipeline.methods.hilbert import Hilbert
from pipeline.methods.rotation import Rotation
from pipeline.settings import Mathematics, Resources, parse
from tests.reference import assert_matches, coslat, reference, sea, store

TROPICS = {"lat": slice(-45, np.float64(45))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    store(sea()[:40], folder / "old.zarr", {"time": 10})
    store(sea()[40:], folder / "new.zarr", {"time": 10})
    return folder


@pytest.fixture(scope="module")
def result(folder):
    return pipeline.fit(folder / "old.zarr", output=folder / "result", n_components=4, updatable=True)._result


@pytest.fixture(params=sorted(_HOMES))
def build(request, folder, result):
    """Makes each kind of command that JSON can name, with arguments other than its defaults."""
    old, new = {"input": folder / "old.zarr"}, {"input": folder / "new.zarr"}
    kind, own, *arguments = {
        "Fit": (Fit, old | {"n_components": 0.9, "select": TROPICS, "log1p": True, "clip": 0.002, "weights": "coslat"}),
        "Convert": (Convert, old | {"select": TROPICS, "variables": "sst"}),
        "Transform": (Transform, new | {"anomalies": "season", "base_period": [2003, 2004]}, result),
        "Update": (Update, new | {"scores": False}, result),
        "Reconstruct": (Reconstruct, {}, result, (1, np.int64(3))),
        "Rotation": (Rotation, {}, result, "promax", 3, 2.5, False),
        "Export": (Export, {}, result, "loadings"),
        "ExportFile": (ExportFile, {}, result),
        "ExportDataset": (ExportDataset, {"input": folder / "waves.zarr"}),
        "Save": (Save, {}, result),
        "Flip": (Flip, {}, result, [1, 3]),
        "Regress": (Regress, old | {"select": TROPICS}, result, -1, [2], True),
        "Cross": (Cross, {}, result, result, "cca", 2, 3, 1),
        "Hilbert": (Hilbert, {}, result, 2, "exp"),
        "Extended": (Extended, {}, result, 3, 2),
        "Bootstrap": (Bootstrap, {}, result, 20, 3, 1, 2),
    }[request.param]

    def build(output=folder / "unwritten", **settings):
        output = output.with_suffix({Export: ".csv", ExportFile: ".nc", ExportDataset: ".nc"}.get(kind, ".zarr"))
        return kind(parse({**own, "output": output, **settings}, writes=None), *arguments)

    return build


def test_json_gives_back_the_same_command(build):
    command = build(memory_limit="1GB")
    received = from_json(command.to_json())
    assert type(received) is type(command) and received.settings.memory_limit == 10**9
    assert received.digest() == command.digest() is not None
    assert received.to_json() == command.to_json()


@pytest.mark.mostly_slow(quick=1)
def test_a_received_command_writes_the_same_output(build, result, tmp_path):
    direct, received = build(tmp_path / "direct"), from_json(build(tmp_path / "received").to_json())
    if isinstance(direct, ExportDataset):
        pipeline.Model(result).hilbert(output=direct.settings.input)
    direct.run()
    received.run()
    paths = [command.settings.output for command in (direct, received)]
    if isinstance(direct, Export):
        pd.testing.assert_frame_equal(*map(pd.read_csv, paths))
    elif isinstance(direct, ExportFile | ExportDataset):
        xr.testing.assert_equal(*map(xr.load_dataset, paths))
    else:
        xr.testing.assert_equal(*(xr.open_datatree(path, engine="zarr") for path in paths))


def test_a_fit_runs_from_json_alone(folder):
    settings = {"input": str(folder / "old.zarr"), "n_components": 3, "weights": "coslat"}
    found = from_json(json.dumps({"command": "Fit", "settings": settings})).run()
    assert_matches(pipeline.Model(found), reference(sea()[:40].values, 3, weights=coslat(sea())))


def test_the_receiver_brings_its_own_storage_options(build):
    text = build(storage_options={"secret": "hunter2"}).to_json()
    assert "hunter2" not in text and "storage_options" not in text
    assert from_json(text).settings.storage_options == {}
    assert from_json(text, {"auto_mkdir": True}).settings.storage_options == {"auto_mkdir": True}


IN_MEMORY = {
    "array": lambda result: Fit(parse({"input": sea().values})),
    "labelled array": lambda result: Transform(parse({"input": sea()}), result),
    "data frame": lambda result: Fit(parse({"input": pd.DataFrame(np.eye(3))})),
    "weights": lambda result: Fit(parse({"input": "in.zarr", "weights": sea().lat + 90})),
    "scores": lambda result: Reconstruct(parse({}), result, scores=np.ones((2, 4))),
    "result": lambda result: Save(parse({"output": "copy"}), pipeline.fit(sea())._result),
}


@pytest.mark.parametrize("held", IN_MEMORY)
def test_data_in_memory_cannot_be_sent(held, result):
    with pytest.raises(pipeline.PipelineError, match="data in memory, which cannot be sent"):
        IN_MEMORY[held](result).to_json()


OTHER_MATHEMATICS = {
    "variables": "sst",
    "sample_dims": "lat",
    "select": TROPICS,
    "n_components": 3,
    "exclude": TROPICS,
    "log1p": True,
    "prune": {"window": 9, "r2": 0.5},
    "center": False,
    "scale": "std",
    "clip": 3,
    "weights": "coslat",
    "missing": "mean",
    "anomalies": "season",
    "base_period": [2000, 2001],
    "detrend": True,
    "solver": "gram",
    "tolerance": 1e-4,
    "scores": False,
    "updatable": True,
    "seed": 1,
}
OTHER_RESOURCES = {
    "device": "cuda",
    "memory_limit": "1GB",
    "scheduler": "scheduler.json",
    "workers": 3,
    "scratch": "elsewhere",
    "overwrite": True,
    "storage_options": {"anon": True},
}


@pytest.mark.parametrize("name", Mathematics.model_fields)
def test_each_mathematical_setting_changes_the_digest(name):
    plain = parse({})
    # Copied without validation, so that each setting changes alone. One that is not listed still has to count.
    changed = plain.model_copy(update={name: OTHER_MATHEMATICS.get(name, "another value")})
    assert Fit(plain).digest() != Fit(changed).digest()


def test_no_resource_changes_the_digest(build, tmp_path):
    assert OTHER_RESOURCES.keys() == Resources.model_fields.keys()
    others = [build(tmp_path / "other"), *(build(**{name: value}) for name, value in OTHER_RESOURCES.items())]
    assert {command.digest() for command in others} == {build().digest()}


def test_each_argument_changes_the_digest(folder, result):
    settings, table = parse({}), parse({"output": "table.csv"}, writes=None)
    refitted = pipeline.fit(folder / "old.zarr", n_components=4, updatable=True)._result
    commands = [
        Fit(settings),
        Convert(settings),
        *(
            kind(settings, each)
            for kind in (Transform, Update, Save, Reconstruct, Rotation)
            for each in (result, refitted)
        ),
        *(Reconstruct(settings, result, modes) for modes in (2, [2], [1, 2])),
        *(Export(table, result, what) for what in ("scores", "loadings")),
        Rotation(settings, result, method="promax"),
        Rotation(settings, result, method="promax", power=3),
        Rotation(settings, result, modes=2),
        Rotation(settings, result, normalize=False),
    ]
    assert len({command.digest() for command in commands} - {None}) == len(commands)


def test_a_default_that_is_spelt_out_counts_only_where_it_overrules_the_fit(result):
    silent, spelt_out = parse({}), parse({"missing": "error"})
    assert Fit(silent).digest() == Fit(spelt_out).digest()
    assert Transform(silent, result).digest() != Transform(spelt_out, result).digest()


def test_weights_count_by_their_values_and_labels():
    weights = xr.DataArray([1.0, 2, 3], {"lat": [0, 10, 20]})
    others = [weights * 2, weights.assign_coords(lat=[20, 10, 0]), weights.rename(lat="lon")]
    first, copy, *rest = (Fit(parse({"weights": each})).digest() for each in (weights, weights.copy(), *others))
    assert first == copy and len({first, *rest}) == 4


def test_scores_given_as_an_array_leave_nothing_to_resume_by(result):
    assert Reconstruct(parse({}), result, scores=np.ones((2, 4))).digest() is None


def test_commands_are_frozen(build):
    command = build()
    for field in dataclasses.fields(command):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(command, field.name, None)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        command.settings.seed = 1


def test_json_holds_whole_paths_and_no_password():
    sent = json.loads(Fit(parse({"input": "s3://me:hunter2@bucket/x.zarr", "output": "out.zarr"})).to_json())
    assert sent["settings"] == {"input": "s3://bucket/x.zarr", "output": str(Path.cwd() / "out.zarr")}
