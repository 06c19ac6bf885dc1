"""A client is killed for real, at a chosen step of its work on files, and the same command runs again."""

import glob
import os
import random
import shutil
import signal

import numpy as np
import psutil
import pytest
import xarray as xr

import pipeline
from pipeline.errors import PipelineError
from pipeline.linalg import routes
from pipeline.linalg.operator import Operator
from pipeline.store import checkpoints
from pipeline.store.checkpoints import Checkpoints
from tests.reference import SOLVERS, assert_matches, low_rank, reference, store
from tests.runtime.processes import RESTAGING, THOROUGH, Cluster, Command, is_chunk, lines, wait_until

TALL, WIDE = low_rank(6000, 100), low_rank(100, 6000)
CHUNKS = 20


def fit(folder, *flags, **options):
    return Command(folder, "fit", folder / "in.zarr", folder / "out.zarr", "--n-components", 3, *flags, **options)


def stored(folder, solver="covariance"):
    data, chunks = (WIDE, (100, 300)) if solver == "gram" else (TALL, (300, 100))
    store(data, folder / "in.zarr", chunks)
    return data


def kill_points(steps, seed, count):
    """Half anywhere, and half from the start of publishing on."""
    publishing = next(i for i, step in enumerate(steps) if "/publishing." in step)
    chooser, count = random.Random(seed), count * (3 if THOROUGH else 1)
    return chooser.sample(range(publishing), count) + chooser.sample(range(publishing, len(steps)), count)


def opened(path):
    """What plain xarray finds there, if anything."""
    try:
        with xr.open_zarr(path) as dataset:
            return dataset.load()
    except FileNotFoundError:
        return None


def survives_kills(folder, arguments, old, points, patches=None):
    """After each kill the output is the old result, the new one or absent. The rerun gives the new one."""
    output = folder / "out.zarr"

    def run(**options):
        return Command(folder, *arguments, "--overwrite", patches=patches, **options)

    def reset():
        shutil.rmtree(output, ignore_errors=True)
        shutil.copytree(old, output)

    reset()
    steps, new = run().ended().steps, opened(output)
    assert not new.equals(opened(old))
    for point in points(steps):
        reset()
        killed = run(kill_at=point).ended(None)
        assert killed.process.exitcode == -signal.SIGKILL or point > len(steps) - 20  # threads vary the count
        found = opened(output)
        assert found is None or found.equals(opened(old)) or found.equals(new), point
        assert found is not None or list(folder.glob("out.zarr.partial/*/*/replaced/zarr.json")), point
        run().ended()
        xr.testing.assert_equal(opened(output), new)
        assert [each.name for each in folder.glob("out*")] == ["out.zarr"]
        assert not [each for each in output.rglob("*") if each.suffix in (".partial", ".draft")]
    return new


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    path = tmp_path_factory.mktemp("old") / "old.zarr"
    pipeline.fit(low_rank(50, 100, seed=1), output=path, n_components=2, updatable=True)
    return path


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_a_fit_survives_kills_at_random_points(tmp_path, old, solver):
    data = stored(tmp_path, solver)
    arguments = ("fit", tmp_path / "in.zarr", tmp_path / "out.zarr", "--n-components", 3, "--solver", solver)
    survives_kills(tmp_path, arguments, old, lambda steps: kill_points(steps, solver, 1))
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(data, 3))


@pytest.mark.slow
def test_a_kill_before_a_note_is_renamed_leaves_no_litter(tmp_path, old):
    stored(tmp_path)
    arguments = ("fit", tmp_path / "in.zarr", tmp_path / "out.zarr", "--n-components", 3)
    partial = tmp_path / "out.zarr.partial"
    survives_kills(tmp_path, arguments, old, lambda steps: [f".draft {partial}/publishing"])


@pytest.mark.slow
def test_a_restaged_fit_survives_kills_and_the_loss_of_its_spools(tmp_path, old):
    store(WIDE[:, :2000], tmp_path / "in.zarr", (10, 2000))
    arguments = ("fit", tmp_path / "in.zarr", tmp_path / "out.zarr", "--n-components", 3, "--solver", "gram")

    def at_spools(steps):
        return random.Random(0).sample([i for i, step in enumerate(steps) if "/spools/" in step], 6 if THOROUGH else 1)

    survives_kills(tmp_path, arguments, old, at_spools, RESTAGING)
    Command(tmp_path, *arguments, "--overwrite", patches=RESTAGING, kill_at="/spools/table").ended(-9)
    os.truncate(next(tmp_path.glob("out.zarr.partial/**/spools/input/0/*")), 10)
    assert "cut short" in Command(tmp_path, *arguments, "--overwrite", patches=RESTAGING).ended(1).stderr
    Command(tmp_path, *arguments, "--overwrite", patches=RESTAGING).ended()
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(WIDE[:, :2000], 3))


@pytest.mark.parametrize("command", ["transform", "update", "convert"])
@pytest.mark.slow
def test_other_commands_survive_kills_and_go_on_inside_a_pass(tmp_path, old, command):
    stored(tmp_path)
    arguments = (command, *[old] * (command != "convert"), tmp_path / "in.zarr", tmp_path / "out.zarr")
    new = survives_kills(tmp_path, arguments, old, lambda steps: kill_points(steps, command, 1))
    if command == "convert":
        np.testing.assert_array_equal(new["data"], TALL)
    elif command == "transform":
        model = opened(old)
        np.testing.assert_allclose(
            new.scores, (TALL - model.feature_mean.values) @ model.components.values.T, atol=1e-9
        )
    else:
        both = reference(np.vstack([low_rank(50, 100, seed=1), TALL]), 2)
        np.testing.assert_allclose(new.explained_variance, both.variance, rtol=1e-6)

    whole = len(Command(tmp_path, *arguments, "--overwrite", only="in.zarr").ended().steps)
    Command(tmp_path, *arguments, "--overwrite", only="in.zarr", kill_at=int(0.8 * whole)).ended(-9)
    assert len(Command(tmp_path, *arguments, "--overwrite", only="in.zarr").ended().steps) < 0.4 * whole
    xr.testing.assert_equal(opened(tmp_path / "out.zarr"), new)


@pytest.mark.slow
def test_survives_a_kill_at_each_step_of_the_swap(tmp_path, old):
    store(TALL[:200], tmp_path / "in.zarr", (200, 100))
    arguments = ("fit", tmp_path / "in.zarr", tmp_path / "out.zarr")

    def around_the_swap(steps):
        swap = next(i for i, step in enumerate(steps) if step.endswith("/replaced") and "rename" in step)
        return range(swap, swap + 3)

    survives_kills(tmp_path, arguments, old, around_the_swap)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_after_a_kill_at_80_percent_the_rerun_reads_under_40(tmp_path, solver):
    data = stored(tmp_path, solver)
    flags = ("--solver", solver, "--overwrite")
    whole = len(fit(tmp_path, *flags, only="in.zarr").ended().steps)
    fit(tmp_path, *flags, only="in.zarr", kill_at=int(0.8 * whole)).ended(-9)
    again = fit(tmp_path, *flags, only="in.zarr").ended()
    assert "Resuming" in again.stderr
    assert 0 < len(again.steps) < 0.4 * whole
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(data, 3))


def test_a_rewrite_in_place_is_noticed(tmp_path):
    stored(tmp_path)
    fit(tmp_path, only="in.zarr", kill_at=CHUNKS + 5).ended(-9)
    first, last = tmp_path / "in.zarr/c/0/0", tmp_path / "in.zarr/c/19/0"
    first.write_bytes(last.read_bytes())
    model = pipeline.fit(tmp_path / "in.zarr", output=tmp_path / "out.zarr", n_components=3)
    assert_matches(model, reference(np.vstack([TALL[-300:], TALL[300:]]), 3))


@pytest.mark.slow
def test_other_mathematics_starts_afresh_but_a_mistyped_command_costs_nothing(tmp_path):
    stored(tmp_path)
    settings = {"output": tmp_path / "out.zarr", "n_components": 3}
    fit(tmp_path, only="in.zarr", kill_at=CHUNKS + 5).ended(-9)
    for typo in ({"variables": "nope"}, {"memory_limit": "1MB"}):
        with pytest.raises(PipelineError):
            pipeline.fit(tmp_path / "in.zarr", **settings, **typo)
    assert "Resuming" in fit(tmp_path, only="in.zarr", kill_at=2).ended(-9).stderr
    assert_matches(pipeline.fit(tmp_path / "in.zarr", **settings, scale="std"), reference(TALL, 3, scale=True))


@pytest.mark.slow
def test_checkpoints_in_scratch_do_not_vouch_for_a_removed_output(tmp_path):
    stored(tmp_path)
    fit(tmp_path, "--scratch", tmp_path / "fast", only="in.zarr", kill_at=2 * CHUNKS - 3).ended(-9)
    shutil.rmtree(tmp_path / "out.zarr.partial")
    fit(tmp_path, "--scratch", tmp_path / "fast").ended()
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(TALL, 3))
    assert not list((tmp_path / "fast").iterdir())


@pytest.mark.parametrize(
    ("kill_at", "files", "message"),
    [
        (CHUNKS - 3, "segments/*/*[0-9]-*[0-9]", "so {count} of the segments of 'Products' ran again"),
        (CHUNKS + 5, "checkpoints/*", "so the step '{name}' is done again"),
        (CHUNKS + 5, "effort", "so the work starts again"),
    ],
)
@pytest.mark.mostly_slow(quick=1)
def test_torn_checkpoints_are_reported_and_done_again(tmp_path, kill_at, files, message):
    stored(tmp_path)
    fit(tmp_path, only="in.zarr", kill_at=kill_at).ended(-9)
    torn = [each for each in tmp_path.glob(f"out.zarr.partial/**/{files}") if each.is_file() and not each.suffix][::2]
    for file in torn:
        os.truncate(file, file.stat().st_size // 2)
    said = fit(tmp_path).ended().stderr
    assert said.count("Warning:") == 1
    assert message.format(count=len(torn), name=torn[0].name) in said
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(TALL, 3))


def another_boot():
    return "another boot"


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.slow
def test_after_a_power_cut_only_what_was_flushed_is_trusted(tmp_path, snapshot):
    stored(tmp_path)
    partial = tmp_path / "out.zarr.partial"
    if snapshot:
        patches = {"pipeline.store.durability.SNAPSHOT_SECONDS": 0.05}
        first = fit(tmp_path, only="in.zarr", delay=0.1, patches=patches)
        # Unlike Path.glob, this bears folders that vanish.
        wait_until(lambda: len(glob.glob("*/scratch/*/snapshot/segments/*/*", root_dir=partial)) > 5)  # noqa: PTH207
        first.send(signal.SIGKILL)
        first.ended(-9)
    flushed = set(partial.rglob("*"))
    fit(tmp_path, only="in.zarr", kill_at="/c/19/0").ended(-9)
    fit(tmp_path, kill_at="scores/c/17").ended(-9)
    unflushed = [each for each in partial.glob("*/*/result/scores/c/*/*") if each not in flushed]
    for file in unflushed:  # their checkpoints reached the disk, and they did not
        file.write_bytes(bytes(file.stat().st_size))
    assert unflushed
    (unflushed[0].parents[3] / "zarr.json").write_bytes(b"")
    again = fit(tmp_path, only="in.zarr", patches={"pipeline.store.durability.boot": another_boot}).ended()
    assert ("Resuming" in again.stderr) == snapshot
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(TALL, 3))


@pytest.mark.slow
def test_a_task_that_outlives_its_client_cannot_spoil_a_run_with_another_selection(tmp_path):
    field = xr.DataArray(TALL, {"sample": np.arange(len(TALL))}, ("sample", "feature"), name="x")
    store(field, tmp_path / "in.zarr", {"sample": 300})
    keep = tmp_path / "keep.txt"
    flags = ("--select", f"{{sample: {{file: {keep}}}}}")
    cluster = Cluster(tmp_path)
    try:
        np.savetxt(keep, np.arange(3000), "%d")
        watching = {"folder": tmp_path, "journal": tmp_path / "zombie", "kill_at": "scores/c/0", "freeze": True}
        zombie = cluster.add(watching)
        first = fit(tmp_path, *flags, "--scheduler", cluster.address)
        wait_until(lambda: psutil.Process(zombie.pid).status() == psutil.STATUS_STOPPED)
        first.send(signal.SIGKILL)
        first.ended(-9)

        np.savetxt(keep, np.arange(3000, 6000), "%d")
        second = fit(tmp_path, *flags, kill_at="/publishing.", freeze=True)
        second.wait_until_frozen()
        os.kill(zombie.pid, signal.SIGCONT)
        wait_until(lambda: any("rename" in step and "scores/c/0" in step for step in lines(tmp_path / "zombie")))
        second.send(signal.SIGCONT)
        second.ended()
    finally:
        cluster.close()
    assert_matches(pipeline.load(tmp_path / "out.zarr"), reference(TALL[3000:], 3))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.slow
def test_a_signal_stops_the_threads_and_keeps_their_work(tmp_path, number, status):
    stored(tmp_path)
    command = fit(tmp_path, only="in.zarr", delay=0.2)
    wait_until(lambda: list(tmp_path.glob("out.zarr.partial/**/segments/*/*[0-9]-*[0-9]")))
    command.send(number)
    assert "Stopped" in command.ended(status).stderr
    assert sum(map(is_chunk, command.steps)) < CHUNKS
    assert "Resuming" in fit(tmp_path).ended().stderr


def test_a_rerun_keeps_the_solver_that_it_began(small_blocks, tmp_path, monkeypatch):
    values, steps, product = low_rank(500, 450, noise=1), [], Operator.product
    store(values, tmp_path / "in.zarr", (50, 450))

    def interrupted(self, block, last):
        steps.append(self._matrix.known.passes)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return product(self, block, last)

    def run():
        return pipeline.fit(tmp_path / "in.zarr", n_components=4, output=tmp_path / "out.zarr")

    monkeypatch.setattr(Operator, "product", interrupted)
    with monkeypatch.context() as other_costs, pytest.raises(KeyboardInterrupt):
        other_costs.setattr(routes, "_ITERATION_DOUBT", 1e-6)
        run()
    assert pipeline.plan(tmp_path / "in.zarr", n_components=4).solver != "krylov"
    assert_matches(run(), reference(values, 4))
    assert steps[:4] == [0, 1, 2, 2]


def test_a_large_basis_is_saved_only_after_slow_steps(tmp_path, monkeypatch):
    values, saved, save = low_rank(500, 450, noise=1), [], Checkpoints.save
    path = store(values, tmp_path / "in.zarr", (50, 450))
    monkeypatch.setattr(Checkpoints, "save", lambda self, name, value: (saved.append(name), save(self, name, value)))
    monkeypatch.setattr(checkpoints, "_ALWAYS_SAVED_BYTES", 0)
    for seconds_per_byte in (1, 0):
        monkeypatch.setattr(checkpoints, "_WORK_SECONDS_PER_BYTE", seconds_per_byte)
        model = pipeline.fit(path, n_components=4, solver="krylov", output=tmp_path / f"{seconds_per_byte}.zarr")
        assert_matches(model, reference(values, 4))
        assert any(name.endswith("state") for name in saved) == (not seconds_per_byte)
