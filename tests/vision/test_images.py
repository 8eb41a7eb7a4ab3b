"""Decoding of image files."""

import shutil
import struct
import zlib
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from mtl import MtlError
from mtl.vision import load, split
from mtl.vision.images import read_images

GREY = np.add.outer(np.arange(32) * 6, np.arange(32) * 2).astype(np.uint8)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], axis=2)


def read_pixels(path):
    return read_images([path], 32)[0].permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize(
    ("file_name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), GREY),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("palette.gif", Image.fromarray(GREY).convert("P"), GREY),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("16.tiff", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("16-big-endian.tiff", Image.fromarray((GREY * np.uint16(257)).astype(">u2")), GREY),
        ("16.pgm", Image.fromarray(GREY.astype(np.uint16) * 257), GREY),
        ("float.tiff", Image.fromarray(GREY.astype(np.float32) / 255), GREY),
        ("alpha.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("cmyk.tiff", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("cmyk.JPG", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
    ],
)
def test_every_pixel_format_decodes_to_the_same_pixels(tmp_path, file_name, image, expected):
    path, is_lossy = tmp_path / file_name, file_name.endswith(".JPG")
    image.save(path, **({"quality": 100} if is_lossy else {}))
    assert abs(read_pixels(path) - np.atleast_3d(expected)).max() <= (3 if is_lossy else 0)


def write_16_bit_colour_png(path, values):
    """Write the PNG chunks directly, because Pillow cannot write 16-bit colour."""
    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", 32, 32, 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in [(b"IHDR", header), (b"IDAT", zlib.compress(scanlines)), (b"IEND", b"")]:
            PngImagePlugin.putchunk(file, *chunk)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_bit_depth_of_a_16_bit_file_is_inferred(tmp_path, bit_depth):
    grey, colour = (
        (pixels / 255 * (2**bit_depth - 1)).round().astype(np.uint16) for pixels in (GREY, COLOUR)
    )
    Image.fromarray(grey).save(tmp_path / "grey.tiff")
    write_16_bit_colour_png(tmp_path / "colour.png", colour)
    write_16_bit_colour_png(tmp_path / "opaque.png", np.dstack([colour, np.full_like(grey, 65535)]))
    assert (read_pixels(tmp_path / "grey.tiff") == GREY[..., None]).all()
    assert (read_pixels(tmp_path / "colour.png") == COLOUR).all()
    assert (read_pixels(tmp_path / "opaque.png") == COLOUR).all()


def test_dark_12_bit_images_use_the_task_bit_depth_in_training_and_prediction(fit_tiny, tmp_path):
    rng = np.random.default_rng(0)
    for class_name, index in product(["dark", "bright"], range(4)):
        values = rng.integers(0, 1024 if class_name == "dark" else 4096, (32, 32), np.uint16)
        (tmp_path / "task" / class_name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(tmp_path / "task" / class_name / f"{index}.png")
    fit_tiny({"task": tmp_path / "task"}).save(tmp_path / "model.mtl")
    [(label, probability)] = load(tmp_path / "model.mtl").predict(tmp_path / "task/dark/0.png")
    assert label == "dark"
    assert probability > 0.99


def test_16_bit_white_is_zero_tiff_is_inverted(tmp_path):
    Image.fromarray((255 - GREY) * np.uint16(257)).save(path := tmp_path / "a.tiff")
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    assert (read_pixels(path) == GREY[..., None]).all()


@pytest.mark.parametrize("exif", [b"not EXIF at all", b"II*\0"])
def test_corrupt_exif_is_ignored(tmp_path, exif):
    Image.fromarray(COLOUR).save(tmp_path / "a.png", exif=exif)
    assert (read_pixels(tmp_path / "a.png") == COLOUR).all()


def test_transparent_pixels_become_white(tmp_path):
    Image.new("RGBA", (9, 9), (200, 0, 0, 0)).save(tmp_path / "transparent.png")
    assert (read_pixels(tmp_path / "transparent.png") == 255).all()


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(COLOUR)).save(
        tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0
    )
    assert abs(read_pixels(tmp_path / "a.jpg") - COLOUR).max() <= 4


@pytest.mark.parametrize("side_length", [11_000, 60_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, side_length):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side_length, side_length)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(MtlError, match=r"huge\.png: image exceeds the limit of 120,000,000 pixels"):
        read_images([path], 32)


@pytest.mark.parametrize("use_split", [False, True])
def test_all_unreadable_images_are_reported_before_training(fit_tiny, tasks, tmp_path, use_split):
    directory = shutil.copytree(tasks["small"], tmp_path / "task")
    (directory / "blue/empty.jpg").touch()
    (directory / "yellow/truncated.png").write_bytes((directory / "blue/0.png").read_bytes()[:200])
    function, activities = split if use_split else fit_tiny, set()
    with pytest.raises(MtlError, match=r"(?s)empty\.jpg.*truncated\.png"):
        function({"task": directory}, progress=lambda activity, *_: activities.add(activity))
    assert activities == {"reading images"}
