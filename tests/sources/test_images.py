import fsspec
import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.errors import InputError
from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.reference import assert_matches, low_rank, reference, shared


def pictures(shape=(6, 8), dtype="u1"):
    values = low_rank(12, np.prod(shape), mean=0).reshape(12, *shape)
    return np.round((values / np.abs(values).max() + 1) / 2 * np.iinfo(dtype).max).astype(dtype)


def save(folder, stack, ending="png"):
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(stack):
        Image.fromarray(pixels).save(folder / f"{number}.{ending}")
    return folder


def pixels(path):
    return open_source(path, Request()).fields["image"].read()


@pytest.mark.slow
def test_the_faces():
    dataset = pipeline.fit(shared("faces") / "s*" / "*.pgm", n_components=3).dataset
    np.testing.assert_allclose(dataset.explained_variance_ratio, [0.17609550, 0.12906636, 0.06841043], atol=1e-8)
    assert dataset.components.shape == (3, 112, 92)
    assert (dataset["sample"].values[19], dataset.folder.values[19]) == ("s2/10.pgm", "s2")


@pytest.mark.parametrize(
    ("ending", "shape", "dtype"),
    [
        ("png", (6, 8), "u1"),
        ("png", (6, 8), "u2"),
        ("tif", (6, 8), "u2"),
        ("pgm", (6, 8), "u2"),
        ("ppm", (6, 8, 3), "u1"),
        ("BMP", (6, 8, 3), "u1"),
    ],
)
def test_pixels_are_read_exactly(tmp_path, ending, shape, dtype):
    stack = pictures(shape, dtype)
    np.testing.assert_array_equal(pixels(save(tmp_path, stack, ending)), stack)


@pytest.mark.slow
def test_fit_plan_and_transform_on_a_cluster(tmp_path):
    stack = pictures((6, 8, 3))
    folder = save(tmp_path / "in", stack)
    assert pipeline.plan(folder).n_features == 144
    model = pipeline.fit(folder, n_components=2, workers=1)
    np.testing.assert_allclose(model.dataset.explained_variance, reference(stack, 2).variance, rtol=1e-6)
    np.testing.assert_allclose(model.transform(folder / "3.png"), model.dataset.scores[3:4], atol=1e-3)
    with pytest.raises(InputError, match="fit is of colour images"):
        model.transform(save(tmp_path / "grey", stack[..., 0]))


def test_one_channel_of_a_part(tmp_path):
    stack = pictures((6, 8, 3))
    model = pipeline.fit(
        save(tmp_path, stack), select={"channel": "green", "x": [1, 4, 5], "y": [0, 2]}, n_components=2
    )
    expected = reference(stack[:, [0, 2]][:, :, [1, 4, 5], 1], 2)
    np.testing.assert_allclose(model.dataset.explained_variance, expected.variance, rtol=1e-6)
    np.testing.assert_allclose(model.transform(tmp_path), model.dataset.scores, atol=1e-3)


def test_grey_palette_alpha_and_turned_images_among_colour(tmp_path):
    stack = pictures((6, 8, 3))[:4]
    Image.fromarray(stack[0, ..., 0]).save(tmp_path / "0.png")
    Image.fromarray(stack[1]).quantize().save(tmp_path / "1.png")
    Image.fromarray(stack[2]).convert("RGBA").save(tmp_path / "2.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("3.png", "4.tif"):
        Image.fromarray(np.rot90(stack[3])).save(tmp_path / name, exif=exif)
    stack[0] = stack[0, ..., :1]
    np.testing.assert_array_equal(pixels(tmp_path), stack[[0, 1, 2, 3, 3]])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "0.png",
            lambda path: Image.new("L", (9, 6)).save(path),
            r"0\.png has 9 × 6 .* 11 of the 12 images have 8 × 6",
        ),
        ("4.png", lambda path: Image.new("I;16", (8, 6)).save(path), r"4\.png has 8 × 6 pixels of uint16"),
        ("4.png", lambda path: path.write_text("Not found"), r"4\.png: it is in no known format"),
        ("4.pgm", lambda path: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")), r"4\.pgm is longer"),
        (
            "4.tif",
            lambda path: Image.new("L", (8, 6)).save(path, save_all=True, append_images=[Image.new("L", (8, 6))]),
            r"4\.tif holds several frames",
        ),
    ],
)
def test_an_odd_file_is_named_by_the_plan(tmp_path, name, damage, message):
    damage(save(tmp_path, pictures(), name[-3:]) / name)
    with pytest.raises(InputError, match=message):
        pipeline.plan(tmp_path)


@pytest.mark.parametrize("ending", ["png", "jpg", "pgm"])
def test_a_truncated_file_passes_the_plan_and_stops_the_fit(tmp_path, ending):
    file = save(tmp_path, pictures((40, 40)), ending) / f"5.{ending}"
    file.write_bytes(file.read_bytes()[:-100])
    assert pipeline.plan(tmp_path).n_samples == 12
    with pytest.raises(InputError, match=rf"5\.{ending}"):
        pipeline.fit(tmp_path)


def test_a_folder_that_is_not_local(tmp_path):
    stack, store = pictures((1, 30)), fsspec.filesystem("memory")
    store.put(str(save(tmp_path / "in", stack)), "/pictures", recursive=True)
    try:
        assert_matches(pipeline.fit("memory:///pictures", n_components=2), reference(stack, 2))
        with store.open("/pictures/7.png", "wb") as file:
            Image.new("L", (9, 6)).save(file, "PNG")
        with pytest.raises(InputError, match=r"7\.png has 9 × 6"):
            pipeline.fit("memory:///pictures/*.png")
    finally:
        store.rm("/pictures", recursive=True)
