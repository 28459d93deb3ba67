import io
import os
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from mstrain.data.images import decoders
from mstrain.data.images.decoders import decode, sizes
from mstrain.data.images.decoding import Frame
from mstrain.errors import RunError, UsageError

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]
ROWS, COLUMNS = np.mgrid[:240, :320]
SMOOTH = np.dstack([ROWS, COLUMNS * 0.75, (ROWS + COLUMNS) * 0.4]).astype(np.uint8)


@pytest.fixture
def decoded(tmp_path):
    def decoded(image, name, frame=None, **options):
        image.save(tmp_path / name, **options)
        return decode([str(tmp_path / name)], frame or Frame(3, 6, 8))[0].transpose(1, 2, 0)

    return decoded


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.tiff", "a.ppm", "a.webp", "a.gif"])
def test_lossless_formats_give_their_pixels(decoded, name):
    assert_array_equal(decoded(Image.fromarray(RGB), name, lossless=True), RGB)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GREY, "grey.png"),
        (GREY.astype(np.uint16) * 257, "deep.png"),
        (GREY.astype(np.uint16) * 257, "deep.pgm"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "deep.tiff"),
        (GREY.astype(np.float32) / 255, "float.tiff"),
    ],
)
def test_grey_of_any_depth_fills_all_channels(decoded, values, name):
    assert_array_equal(decoded(Image.fromarray(values), name), np.dstack([GREY] * 3))


def test_colour_becomes_luma_in_one_channel(decoded):
    found = decoded(Image.fromarray(RGB), "a.png", Frame(1, 6, 8))
    assert_allclose(found[..., 0], RGB @ [0.299, 0.587, 0.114], atol=0.51)


def test_transparency_is_laid_over_white(decoded):
    alpha = RGB[..., 1:2] / 255
    expected = RGB * alpha + 255 * (1 - alpha)
    assert_allclose(decoded(Image.fromarray(RGB[..., [0, 1, 2, 1]]), "a.png"), expected, atol=1)
    assert_allclose(
        decoded(Image.fromarray(RGB[..., :2]), "a.png")[..., 2], expected[..., 0], atol=1
    )
    palette = Image.fromarray(GREY % 2).convert("P")
    palette.putpalette([9, 9, 9, 200, 0, 0])
    expected = np.where(GREY[..., None] % 2, [200, 0, 0], 255)
    assert_array_equal(decoded(palette, "a.png", transparency=0), expected)


def test_a_cmyk_jpeg_keeps_its_colours(decoded):
    found = decoded(Image.new("CMYK", (8, 6), (55, 255, 155, 0)), "a.jpg", quality=100)
    assert_allclose(found, np.broadcast_to([200, 0, 100], found.shape), atol=2)


STORED_AS = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright.swapaxes(0, 1), 2),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_photos_are_turned_upright_and_shrunk(decoded, tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo = Image.fromarray(STORED_AS[orientation](SMOOTH))
    found = decoded(photo, name, Frame(3, 24, 24), exif=exif)
    expected = SMOOTH[:, 40:280].reshape(24, 10, 24, 10, 3).mean((1, 3))
    assert_allclose(found, expected, atol=4)
    assert sizes([str(tmp_path / name)]) == [(240, 320)]


def test_crop_fraction_keeps_the_middle(decoded):
    found = decoded(Image.fromarray(SMOOTH), "a.png", Frame(3, 120, 120, 0.5))
    assert_array_equal(found, SMOOTH[60:180, 100:220])


def png(width, height):
    """A PNG whose header claims this size."""
    Image.fromarray(RGB).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 6\n", "not an image"),
        (png(8, 6)[:80], "truncated"),
        (png(9000, 9000), "more than 80,000,000 pixels"),
        (png(10**6, 10**6), "more than 80,000,000 pixels"),
    ],
)
def test_a_broken_image_is_named_and_the_next_is_read(tmp_path, content, message):
    (tmp_path / "good.png").write_bytes(png(8, 6))
    (tmp_path / "bad.png").write_bytes(content)
    good = [str(tmp_path / "good.png")] * 3
    with pytest.raises(UsageError, match=rf"bad\.png.*{message}"):
        decode([*good, str(tmp_path / "bad.png"), *good], Frame(3, 6, 8))
    assert_array_equal(decode(good, Frame(3, 6, 8))[2].transpose(1, 2, 0), RGB)


def test_a_dead_decoder_is_reported_and_replaced(decoded):
    decoded(Image.fromarray(RGB), "a.png")
    process = decoders._decoders(os.getpid()).processes._idle[-1]
    process.kill()
    process.wait()
    with pytest.raises(RunError, match=r"stopped while it read .*a\.png"):
        decoded(Image.fromarray(RGB), "a.png")
    assert_array_equal(decoded(Image.fromarray(RGB), "a.png"), RGB)
