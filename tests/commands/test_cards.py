"""What `device: cuda` does that can be checked without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import zarr

import pipeline
from pipeline.core.memory import Card
from pipeline.errors import PipelineError, ResourceError, SettingsError
from pipeline.kernels.cuda import card
from tests.reference import low_rank


def offer_card(monkeypatch, size):
    monkeypatch.setattr(card, "own_card", lambda: ("the only one", Card("Test GPU", int(size))))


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


@pytest.mark.parametrize(("samples", "is_kept"), [(10**6, True), (10**8, False)])
def test_one_long_pass_is_streamed_for_its_checkpoints(samples, is_kept, monkeypatch, tmp_path):
    offer_card(monkeypatch, 1e12)
    zarr.create_array(tmp_path / "in.zarr", shape=(samples, 512), chunks=(32_768, 512), dtype="f4")[0] = 1
    assert ("kept on the GPU" in str(pipeline.plan(tmp_path / "in.zarr", scores=False, device="cuda"))) == is_kept


def test_the_plan_counts_the_cards_memory(monkeypatch):
    data = np.broadcast_to(np.float32(0), (24_000, 20_000))
    assert pipeline.plan(data).device == "cpu"

    offer_card(monkeypatch, 80e9)
    plan = pipeline.plan(data, device="cuda")
    assert (plan.solver, plan.precision, plan.passes) == ("krylov", "float64", 1)
    assert "of the 80 GB on Test GPU" in str(plan) and "kept on the GPU" in str(plan)
    assert "of the 19.3 GB" in pipeline.plan(data, device="cuda", workers=4, memory_limit="4GB").device

    offer_card(monkeypatch, 1.5e9)
    assert "kept on the GPU" not in str(pipeline.plan(data, device="cuda"))

    offer_card(monkeypatch, 0.05e9)
    with pytest.raises(ResourceError, match="more memory on the GPU than the 50 MB"):
        pipeline.plan(data, device="cuda")
