"""From an image file to pixels, in the decoding processes.

This module imports neither mstrain nor NumPy, so that those processes start at once.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from math import ceil, sqrt
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

if TYPE_CHECKING:
    from PIL.Image import Image

Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom."""

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
"""Pillow knows more, some of which it hands to other programs."""

_MODES = {1: "L", 3: "RGB"}
_LUMA = 0.299, 0.587, 0.114
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class Crop(NamedTuple):
    """A random crop, chosen before the size of the image is known."""

    least_area: float
    most_area: float
    aspect: float
    """Width over height."""
    area_draw: float
    left_draw: float
    top_draw: float

    def box(self, width: int, height: int) -> Box:
        """Each area that fits at this aspect is as likely."""
        largest = min(width**2 / self.aspect, height**2 * self.aspect) / (width * height)
        least, most = min(self.least_area, largest), min(self.most_area, largest)
        area = (least + self.area_draw * (most - least)) * width * height
        across, down = min(width, sqrt(area * self.aspect)), min(height, sqrt(area / self.aspect))
        left, top = self.left_draw * (width - across), self.top_draw * (height - down)
        return left, top, min(width, left + across), min(height, top + down)


class Frame(NamedTuple):
    """What images are made into."""

    channels: int
    height: int
    width: int
    crop_fraction: float | None = 1.0
    """None stretches the whole image over the frame."""
    deep: bool = False
    """Whether pixels keep the file's own values, as float32, and are not made bytes."""
    bicubic: bool = False

    def box(self, width: int, height: int) -> Box:
        """The middle of such an image, in this frame's proportions."""
        if self.crop_fraction is None:
            return 0, 0, width, height
        scale = self.crop_fraction * min(width / self.width, height / self.height)
        left = max(0, (width - scale * self.width) / 2)
        top = max(0, (height - scale * self.height) / 2)
        return left, top, width - left, height - top


class Header(NamedTuple):
    height: int
    width: int
    deep: bool
    """Whether the file has more than 8 bits a value."""


class Decoded(NamedTuple):
    headers: list[Header]
    planes: bytes


def read_images(paths: list[str], frame: Frame | None, crops: list[Crop] | None) -> Decoded | str:
    """Return the images' planes, or only their headers without a frame, or an error message."""
    import PIL.Image

    PIL.Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # it also guards the parts within a file
    headers, planes = [], []
    for index, path in enumerate(paths):
        try:
            with opened(path) as image:
                if frame is None:
                    headers.append(Header(*_upright_size(image)[::-1], _is_deep(image)))
                else:
                    channels = framed(image, frame, crops[index] if crops else None)
                    planes += [plane.tobytes() for plane in channels]
        except PIL.Image.DecompressionBombError:
            return f"{path} has more than {MAX_PIXELS:,} pixels; shrink it"
        except Exception as error:  # decoders raise whatever a broken file leads them to
            unknown = isinstance(error, PIL.UnidentifiedImageError)
            reason = "not an image, or of an unknown format" if unknown else error
            return f"cannot read the image {path} ({reason}); replace or remove it"
    return Decoded(headers, b"".join(planes))


def opened(path: str) -> Image:
    import PIL.Image

    if not os.path.isfile(path):  # a pipe would never answer
        raise OSError("no such file")
    image = PIL.Image.open(path, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise PIL.Image.DecompressionBombError
    return image


def _upright_size(image: Image) -> tuple[int, int]:
    # Asking a PNG for EXIF data that is not in its header would decode it all.
    turned = "exif" in image.info and image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS
    return (image.height, image.width) if turned else image.size


def framed(image: Image, frame: Frame, crop: Crop | None) -> Sequence[Image]:
    """Return the image in the frame, as one plane for each channel."""
    from PIL import ImageOps
    from PIL.Image import Resampling

    size, box_in = (frame.width, frame.height), (crop or frame).box
    left, top, right, bottom = box_in(*_upright_size(image))
    scale = max(frame.width / (right - left), frame.height / (bottom - top))
    if scale <= 0.5:  # a JPEG can be decoded at a half, a quarter or an eighth of its size
        image.draft(None, (ceil(image.width * scale), ceil(image.height * scale)))
    resampling = Resampling.BICUBIC if frame.bicubic else Resampling.BILINEAR
    if frame.deep:
        planes = _deep_planes(image, frame.channels)
        return [each.resize(size, resampling, box_in(*each.size)) for each in planes]
    ImageOps.exif_transpose(image, in_place=True)
    image = _plain(image).resize(size, resampling, box_in(*image.size))
    fits = len(image.mode) == frame.channels
    return (image if fits else image.convert(_MODES[frame.channels])).split()


def _is_deep(image: Image) -> bool:
    return image.mode[0] in "IF" or _has_deep_colours(image)


def _has_deep_colours(image: Image) -> bool:
    """Pillow opens these as 8-bit images, and keeps the high byte of each value."""
    tiles = getattr(image, "tile", ())
    return image.mode in ("RGB", "RGBA") and any(";16" in str(each.args) for each in tiles)


def _deep_planes(image: Image, channels: int) -> list[Image]:
    from PIL import ImageMath, ImageOps

    def upright(each: Image) -> Image:
        return ImageOps.exif_transpose(each) or each

    def weighted(planes: Sequence[Image], weights: Sequence[float]) -> Image:
        terms = {f"p{number}": each.convert("F") for number, each in enumerate(planes)}
        total: Image = ImageMath.lambda_eval(
            lambda named: sum(named[key] * each for key, each in zip(terms, weights, strict=True)),
            **terms,
        )
        return total

    if not _is_deep(image):
        raise OSError("it has 8 bits a value, and the training's images have more")
    if not _has_deep_colours(image):
        return [upright(image).convert("F")] * channels
    with _low_bytes(image) as low:
        pairs = zip(upright(image).split()[:3], upright(low).split(), strict=False)
        colours = [weighted(pair, (256, 1)) for pair in pairs]
    return colours if channels == 3 else [weighted(colours, _LUMA)]


def _low_bytes(image: Any) -> Image:
    """The file again, decoded in the other byte order, in which Pillow keeps the other byte."""

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return swapped(args[0]), *args[1:]
        return re.sub("(?<=;16)[BLN]", lambda order: _OTHER_BYTE[order[0]], args)

    again: Any = opened(image.filename)
    again.tile = [each._replace(args=swapped(each.args)) for each in again.tile]
    return cast("Image", again)


def _plain(image: Image) -> Image:
    """The image in 8-bit grey or RGB, with white behind whatever is transparent."""
    import PIL.Image

    if image.mode.startswith("I"):
        return image.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    if image.mode == "F":
        if not all(0 <= each <= 1 for each in cast("tuple[float, float]", image.getextrema())):
            raise OSError(
                "its values are not from 0 to 1, and the training's images are not like it"
            )
        return image.point(lambda value: value * 255 + 0.5).convert("L")
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in _MODES.values() else image.convert("RGB")
