"""What `device: cuda` does that can be checked without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import pipeline
from pipeline.core.boxes import Grid
from pipeline.core.memory import Card
from pipeline.errors import PipelineError, ResourceError, SettingsError
from pipeline.linalg.glancing import Glancing
from pipeline.runtime import cards
from pipeline.runtime.jobs import Feed, Gathering, Part, Scan
from pipeline.runtime.threads import ThreadRuntime
from pipeline.settings import parse
from pipeline.sources import open_input
from tests.reference import low_rank


def offer_card(monkeypatch, size):
    monkeypatch.setattr(cards, "_own_card", lambda: ("the only one", Card("Test GPU", int(size))))


def unread(samples, features):
    return np.broadcast_to(np.float32(0), (samples, features))


@pytest.mark.parametrize("command", [pipeline.fit, pipeline.plan])
def test_without_cupy_the_extra_is_named(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(PipelineError, match=r"needs cupy.*\[cuda\]"):
        command(low_rank(20, 6), device="cuda", output=tmp_path / "out.zarr")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_without_a_gpu_the_command_fails_plainly(tmp_path):
    (tmp_path / "in.csv").write_text("a,b\n1,2\n3,5\n4,4\n")
    command = [sys.executable, "-m", "pipeline", "fit", tmp_path / "in.csv", tmp_path / "out.zarr", "--device", "cuda"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode and "Traceback" not in done.stderr
    assert "needs cupy" in done.stderr or "needs an NVIDIA GPU" in done.stderr


def test_commands_without_a_gpu_path_refuse_it():
    values = low_rank(20, 6)
    model = pipeline.fit(values)
    for command in (lambda **given: model.transform(values, **given), model.reconstruct):
        with pytest.raises(SettingsError, match="'device' does not apply"):
            command(device="cuda")


def test_the_plan_counts_the_cards_memory(monkeypatch):
    data = unread(24_000, 20_000)
    on_cpu = pipeline.plan(data)
    assert on_cpu.device == "cpu" and on_cpu.passes > 3

    offer_card(monkeypatch, 80e9)
    plan = pipeline.plan(data, device="cuda")
    assert (plan.solver, plan.precision, plan.passes) == ("krylov", "float64", 1)
    assert "cuda (Test GPU, 80 GB" in str(plan)
    assert "20 GB" in pipeline.plan(data, device="cuda", workers=4, memory_limit="4GB").device

    offer_card(monkeypatch, 0.7e9)
    plan = pipeline.plan(data, device="cuda")
    assert plan.threads == 1 and plan.passes > 3

    offer_card(monkeypatch, 0.1e9)
    with pytest.raises(ResourceError, match="more memory on the GPU than the 100 MB"):
        pipeline.plan(data, device="cuda")


def test_kept_blocks_stay_within_their_room_and_their_fit():
    kept, block = cards.KeptBlocks(), np.zeros(10, np.uint8)
    for number in range(4):
        kept.offer("first", number, block, room=35)
    assert [kept.get("first", number) is block for number in range(4)] == [True, True, True, False]
    assert kept.get("second", 0) is None
    kept.make_room(15)
    assert kept.get("first", 0) is block and kept.get("first", 1) is None
    kept.offer("second", 1, block, room=35)
    assert kept.get("second", 0) is None and kept.get("first", 0) is None


def test_gap_codes_are_seen_before_a_feed_takes_the_blocks_away():
    class Away(Feed):
        def segments(self, scan, partial_bytes):
            return [range(scan.count)]

        def fold(self, job, segment, read, check):
            return job.fold((number, [read(number)[1][0]._replace(values="away")]) for number in segment)

    class Listing(Gathering):
        def each(self, blocks):
            return [blocks[0].values]

    values, job = low_rank(40, 6), Listing()
    values[3, 4] = -999
    (field,) = open_input(parse({"input": values})).fields.values()
    job.scan, job.feed = Scan((Part(field, Grid.regular(values.shape, (20, 6))),)), Away()
    folded, (doubt,) = ThreadRuntime(None).run(Glancing(job), "Listing", "listing")
    assert folded == ("away", "away") and "holds -999" in doubt
