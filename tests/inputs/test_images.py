import sys

import numpy as np
import pytest
from PIL import Image

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.images import read_image
from pocketfed.inputs.local import LocalData
from tests.support.data import load, spec_for, write_photos

SHAPE = (8, 8, 3)


def quadrants(height, width):
    """Red, green, blue and black from the top left, which no turn or mirror leaves as it is."""
    corners = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    return corners.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


# What a camera stores for an upright scene, for each value of the EXIF orientation.
AS_STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_photo_comes_out_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(AS_STORED[orientation](quadrants(400, 300))).save(tmp_path / "a.jpg", exif=exif)
    corners = read_image(tmp_path / "a.jpg", SHAPE)[::7, ::7]
    np.testing.assert_allclose(corners.astype(int), quadrants(2, 2), atol=8)


def test_a_wide_photo_is_cropped_and_not_squashed(tmp_path):
    pixels = np.zeros((40, 200, 3), np.uint8)
    pixels[:, 70:130] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", SHAPE).min() == 255


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 90, "jpg", (90, 90, 90)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("1", 1, "bmp", (255, 255, 255)),
        ("RGBA", (200, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "png", (127, 127, 255)),
        ("LA", (90, 255), "png", (90, 90, 90)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("P", (10, 200, 30), "gif", (10, 200, 30)),
        ("RGB", (10, 200, 30), "webp", (10, 200, 30)),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (30, 17), colour).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(read_image(path, SHAPE).astype(int), np.full(SHAPE, expected), atol=6)


def test_a_photo_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    Image.fromarray(quadrants(200, 200)).save(whole := tmp_path / "whole.jpg")
    for name, content, message in (
        ("cut.jpg", whole.read_bytes()[:900], "truncated"),
        ("text.png", b"hello", "damaged, or not an image"),
        ("a.HEIC", b"\0\0\0\x18ftypheic", "export it as JPEG"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(PocketfedError, match=f"{name}: .*{message}"):
            read_image(tmp_path / name, SHAPE)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(PocketfedError, match="exceeds limit"):
        read_image(whole, SHAPE)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(PocketfedError, match=r"pip install .*\[images\]"):
        read_image(whole, SHAPE)


def test_a_device_maps_its_folders_to_the_plans_classes_and_passes_over_strays(tmp_path):
    federation = load(path=write_photos(tmp_path / "sample", 2), image_size=8, clients=1, holdout=0)
    plan = federation.schema, spec_for(federation)
    device = tmp_path / "device"
    (device / "RED" / "2024").mkdir(parents=True)
    Image.new("RGB", (9, 30), "red").save(device / "RED" / "2024" / "a.JPEG")
    for stray in ".DS_Store", "RED/Thumbs.db", "RED/._a.JPEG", "RED/IMG_1.MOV", "readme.txt":
        (device / stray).write_bytes(b"\0")
    train = LocalData(device).load(*plan).train
    assert train.y.tolist() == [2]
    np.testing.assert_allclose(train.x[0] / 255, np.full(SHAPE, (1, 0, 0)), atol=0.01)
    (device / "RED").rename(device / "pink")
    with pytest.raises(PocketfedError, match="pink is not among the classes"):
        LocalData(device).load(*plan)
    (device / "pink" / "2024" / "a.JPEG").rename(device / "a.jpg")
    with pytest.raises(PocketfedError, match=r"a\.jpg has no class"):
        LocalData(device).load(*plan)
