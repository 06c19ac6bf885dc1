"""A large chunk is decoded in the memory that it was read into."""

import numcodecs
import numpy as np
import pytest
import zarr
import zstandard
from zarr.codecs import ZstdCodec

from pipeline.core.buffers import buffer, hold_buffers
from pipeline.errors import InputError
from pipeline.sources import zarr_chunks
from pipeline.sources.compressed import decode_in_place
from pipeline.sources.packing import Packing

SIZE = 3_000_000
NOISE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
KINDS = {
    "noise": NOISE,
    "few values": NOISE % 7,
    "zeros, then noise": NOISE * (np.arange(SIZE) > SIZE // 3),
    "noise, then zeros": NOISE * (np.arange(SIZE) < SIZE // 3),
    "zeros, then what hardly shrinks": NOISE % 230 * (np.arange(SIZE) > SIZE // 3),
    "far repeats": np.tile(NOISE[: SIZE // 3], 3),
}


@pytest.fixture(autouse=True)
def held():
    hold_buffers()
    yield
    hold_buffers(False)


@pytest.mark.parametrize("level", [-5, 3, pytest.param(19, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_chunk_is_whole_and_its_neighbours_stay(kind, level, tmp_path):
    (path := tmp_path / "chunk").write_bytes(numcodecs.Zstd(level).encode(KINDS[kind]))
    block = buffer("block", (3, SIZE), np.uint8)
    block[:] = NOISE[::-1]
    assert decode_in_place(path, block[1])
    assert np.array_equal(block, [NOISE[::-1], KINDS[kind], NOISE[::-1]])


def read(folder, rows=slice(1000, 2000)):
    reader = zarr_chunks.ZarrReader(zarr.open_array(folder), Packing(np.dtype("u1"), {}), "large")
    return reader.read((rows, slice(0, 1500)), buffer("block", (1000, 1500), np.uint8))


@pytest.fixture
def table(tmp_path):
    values = (NOISE % 7).reshape(2000, 1500)
    zarr.create_array(tmp_path, data=values, chunks=(1000, 1500), compressors=ZstdCodec(checksum=True), fill_value=9)
    return values


def test_a_reader_takes_this_way_for_whole_chunks_alone(table, tmp_path, monkeypatch):
    assert np.array_equal(read(tmp_path, slice(1, 1001)), table[1:1001])
    assert np.array_equal(read(tmp_path, np.arange(1000)[::-1]), table[999::-1])
    monkeypatch.setattr(zarr_chunks, "_read_file", None)
    assert np.array_equal(read(tmp_path), table[1000:])


def test_an_absent_chunk_holds_the_fill_value(table, tmp_path):
    (tmp_path / "c/1/0").unlink()
    assert (read(tmp_path) == 9).all()


@pytest.mark.parametrize("zeros", [0, 1_000_000])
def test_a_frame_that_needs_a_wider_margin_is_read_the_usual_way(zeros, table, tmp_path):
    """Each of its last blocks has one byte, and a header of three."""
    values = NOISE[: SIZE // 2] * (np.arange(SIZE // 2) >= zeros)
    encoder, last = zstandard.ZstdCompressor().compressobj(len(values)), 60_000
    parts = [values[:-last], *values[-last:, None]]
    frame = b"".join(encoder.compress(part) + encoder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for part in parts)
    (path := tmp_path / "c/1/0").write_bytes(frame + encoder.flush())
    assert not decode_in_place(path, buffer("block", values.shape, np.uint8))
    assert np.array_equal(read(tmp_path).ravel(), values)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-1],
        lambda b: b"",
        lambda b: b + b[:20],
        lambda b: b + b,
        lambda b: b[:9000] + bytes(8) + b[9008:],
        lambda b: numcodecs.Zstd().encode(bytes(400_000)),
    ],
)
def test_damage_is_named(damage, table, tmp_path):
    chunk = tmp_path / "c/1/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(InputError, match="c/1/0 is damaged"):
        read(tmp_path)
