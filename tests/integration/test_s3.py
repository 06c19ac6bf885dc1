import json
import random
import signal
import socket
import uuid

import numpy as np
import pytest
import xarray as xr
import zarr

import pipeline
from pipeline.core.location import Location
from pipeline.errors import PipelineError, SettingsError, StorageError
from pipeline.store import lock
from tests.integration.stack import KEY, SECRET
from tests.reference import assert_matches, low_rank, reference, sea
from tests.runtime.processes import RESTAGING, THOROUGH, Command

pytestmark = pytest.mark.slow

DATA = low_rank(1500, 100)


@pytest.fixture
def options(stack):
    return stack.storage_options


@pytest.fixture
def folder(options):
    folder = Location.of(f"s3://pca/{uuid.uuid4().hex}", options)
    put(folder, DATA, (300, 100))
    return folder


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)


def put(folder, data, chunks):
    zarr.create_array((folder / "in.zarr").zarr_store(read_only=False), data=data, chunks=chunks, overwrite=True)


def fit(folder, **settings):
    settings = {"output": f"{folder}/out.zarr", "storage_options": folder.options, "n_components": 3} | settings
    return pipeline.fit(f"{folder}/in.zarr", **settings)


def command(tmp_path, folder, **watching):
    flags = ("--n-components", 3, "--overwrite", "--storage-options", json.dumps(folder.options))
    return Command(tmp_path, "fit", f"{folder}/in.zarr", f"{folder}/out.zarr", *flags, **watching)


def opened(folder):
    try:
        return xr.open_zarr((folder / "out.zarr").zarr_store()).load()
    except FileNotFoundError:
        return None


def tops(folder):
    return {name.partition("/")[0] for name in folder.files()}


def test_wide_data_goes_through_scratch_on_s3(folder, tmp_path):
    data = low_rank(40, 2000)
    put(folder, data, (5, 2000))
    flags = ("--solver", "gram", "--scratch", f"{folder}/scratch", "--storage-options", json.dumps(folder.options))
    run = Command(
        tmp_path, "fit", f"{folder}/in.zarr", tmp_path / "out.zarr", "--n-components", 3, *flags, patches=RESTAGING
    )
    assert [step for step in run.ended().steps if step.startswith("PutObject") and "/spools/input/" in step]
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(data, 3))
    assert tops(folder) == {"in.zarr"}


def test_labels_in_several_chunks_are_written_to_s3(folder, options, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.datasets.CHUNK_BYTES", 200)
    field = sea()
    pipeline.fit(field, n_components=3, output=f"{folder}/out.zarr", storage_options=options)
    assert len([name for name in folder.files() if name.startswith("out.zarr/time/c/")]) > 1
    np.testing.assert_array_equal(opened(folder).time, field.time)


def test_overwrite_leaves_nothing_of_the_old_result_and_spares_the_rest(folder):
    (folder / "out.zarr.bak/notes").write(b"mine")
    fit(folder, updatable=True)
    with pytest.raises(StorageError, match="already exists"):
        fit(folder)
    assert_matches(fit(folder, overwrite=True, scores=False), reference(DATA, 3))
    assert not [name for name in folder.files() if "scores" in name or "scatter" in name]
    with pytest.raises(StorageError, match="never replaced"):
        fit(folder, output=f"{folder}/out.zarr.bak", overwrite=True)
    for output in (f"{folder}/out*", f"{folder}", f"{folder}/in.zarr/pca"):
        with pytest.raises(SettingsError):
            fit(folder, output=output, overwrite=True)
    assert tops(folder) == {"in.zarr", "out.zarr", "out.zarr.bak"}


def test_survives_kills_while_publishing(folder, tmp_path):
    old = fit(folder, n_components=2).dataset.load()
    steps, new = command(tmp_path, folder).ended().steps, opened(folder)
    start = next(i for i, step in enumerate(steps) if step.endswith("/publishing"))
    root = next(
        i for i, step in enumerate(steps) if step.startswith("CopyObject") and step.endswith("out.zarr/zarr.json")
    )
    points = [random.Random(0).randrange(start + 3, root), root + 1]
    if THOROUGH:
        points += [start + 2, root, root + 2, random.Random(1).randrange(start)]
    for point in points:
        fit(folder, n_components=2, overwrite=True)
        command(tmp_path, folder, kill_at=point).ended(-signal.SIGKILL)
        found = opened(folder)
        assert found is None or found.equals(old) or found.equals(new), point
        assert "Waiting" not in command(tmp_path, folder).ended().stderr  # its holder died on this machine
        xr.testing.assert_equal(opened(folder), new)
        assert tops(folder) == {"in.zarr", "out.zarr"}


def test_resumes_unless_the_input_was_rewritten(folder, tmp_path):
    command(tmp_path, folder, kill_at="scores/c/3").ended(-9)
    assert "Resuming" in command(tmp_path, folder, kill_at="result/zarr.json").ended(-9).stderr
    put(folder, np.flip(DATA, 0), (300, 100))
    assert_matches(fit(folder), reference(np.flip(DATA, 0), 3))


def test_a_living_lease_is_respected(folder, short_lease, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 60)
    with (
        lock.Lock.of(folder / "out.zarr.partial", folder / "out.zarr"),
        pytest.raises(StorageError, match="Another run"),
    ):
        fit(folder)
    assert tops(folder) == {"in.zarr"}


def test_of_two_claims_to_one_lease_the_second_fails(folder, monkeypatch):
    first, second = (lock.Lock.of(folder / "out.zarr.partial", folder / "out.zarr") for _ in range(2))
    answers = iter([0, 1])  # it looked just before the first claim
    monkeypatch.setattr(second, "_last_number", lambda: next(answers))
    with first:
        with pytest.raises(StorageError, match="Another run"), second:
            pass
        assert first.is_held()


def test_a_run_that_lost_its_lease_does_not_publish(folder, tmp_path, short_lease, caplog):
    paused = command(tmp_path, folder, kill_at="result/zarr.json", freeze=True)
    paused.wait_until_frozen()
    expected = reference(DATA, 3, scale=True)
    assert_matches(fit(folder, scale="std"), expected)
    assert "lease on" in caplog.text
    paused.send(signal.SIGCONT)
    assert "lost its lock" in paused.ended(1).stderr
    assert_matches(pipeline.load(f"{folder}/out.zarr", folder.options), expected)


def test_a_failed_write_leaves_the_object_as_it_was(folder):
    (folder / "object").write(b"whole")
    with pytest.raises(RuntimeError), (folder / "object").writing() as file:
        file.write(b"ha")
        raise RuntimeError
    assert (folder / "object").read() == b"whole"


def test_credentials_in_a_url_are_used_and_never_kept(folder, options, caplog):
    url = str(folder).replace("//", f"//{KEY}:{SECRET}@")
    with caplog.at_level("INFO", "pipeline"):
        pipeline.fit(
            f"{url}/in.zarr", output=f"{url}/out.zarr", storage_options={"endpoint_url": options["endpoint_url"]}
        )
    kept = (folder / "out.zarr/zarr.json").read().decode() + caplog.text
    assert str(folder) in kept
    assert KEY not in kept and SECRET not in kept


def test_the_login_of_a_mask_is_not_kept(folder, options, tmp_path):
    field = sea(land=False)
    mask = (field.isel(time=0, drop=True) > 280).rename("mask")
    mask.to_dataset().to_zarr((folder / "mask.zarr").zarr_store(read_only=False), consolidated=False)
    url, endpoint = str(folder).replace("//", f"//{KEY}:{SECRET}@"), {"endpoint_url": options["endpoint_url"]}
    model = pipeline.fit(field, mask=f"{url}/mask.zarr", output=tmp_path / "out.zarr", storage_options=endpoint)
    assert model.dataset.components.isel(mode=0).count() == mask.sum()
    kept = (tmp_path / "out.zarr/zarr.json").read_text()
    assert f"{folder}/mask.zarr" in kept and KEY not in kept and SECRET not in kept


@pytest.mark.parametrize("role", ["input", "output"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"secret": "wrong-secret"}, "credentials"),
        ({"key": "wrong-key\n"}, "Cannot"),
        ({"endpoint_url": "unused"}, "Could not connect.*endpoint"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_errors_of_the_store_are_short_and_hold_no_secret(folder, options, role, change, message):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        if "endpoint_url" in change:
            once = {"retries": {"total_max_attempts": 1}}
            change = {"endpoint_url": f"http://127.0.0.1:{unused.getsockname()[1]}", "config_kwargs": once}
        given = {"input": f"{folder}/in.zarr"} if role == "input" else {"input": DATA, "output": f"{folder}/out.zarr"}
        with pytest.raises(PipelineError, match=message) as caught:
            pipeline.fit(**given, storage_options=options | change)
    error = caught.value
    assert error.__cause__ is None and error.__context__ is None
    assert len(str(error)) < 500
    assert not [word for word in (KEY, SECRET, "wrong-") if word in str(error)]


def test_a_missing_bucket_is_named(options):
    with pytest.raises(PipelineError, match=r"s3://no-such-bucket/in\.zarr"):
        pipeline.fit("s3://no-such-bucket/in.zarr", storage_options=options)
