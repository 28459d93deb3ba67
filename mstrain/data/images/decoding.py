"""From an image file to pixels, in the decoding processes.

This module imports neither mstrain nor NumPy, so that those processes start at once.
"""

from __future__ import annotations

import os
from math import ceil, sqrt
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from PIL.Image import Image

Box: TypeAlias = tuple[float, float, float, float]
"""Left, top, right and bottom."""

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
"""Pillow knows more, some of which it hands to other programs."""

_MODES = {1: "L", 3: "RGB"}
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

    def box(self, width: int, height: int) -> Box:
        """The middle of such an image, in this frame's proportions."""
        if self.crop_fraction is None:
            return 0, 0, width, height
        scale = self.crop_fraction * min(width / self.width, height / self.height)
        left = max(0, (width - scale * self.width) / 2)
        top = max(0, (height - scale * self.height) / 2)
        return left, top, width - left, height - top


class Decoded(NamedTuple):
    sizes: list[tuple[int, int]]
    planes: bytes


def read_images(paths: list[str], frame: Frame | None, crops: list[Crop] | None) -> Decoded | str:
    """Return the images' planes, or only their sizes if there is no frame, or an error message."""
    import PIL.Image

    PIL.Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # it also guards the parts within a file
    sizes, planes = [], []
    for index, path in enumerate(paths):
        try:
            with opened(path) as image:
                if frame is None:
                    sizes.append(_upright_size(image))
                else:
                    pixels = framed(image, frame, crops[index] if crops else None)
                    planes += [plane.tobytes() for plane in pixels.split()]
        except PIL.Image.DecompressionBombError:
            return f"{path} has more than {MAX_PIXELS:,} pixels; shrink it"
        except Exception as error:  # decoders raise whatever a broken file leads them to
            unknown = isinstance(error, PIL.UnidentifiedImageError)
            reason = "not an image, or of an unknown format" if unknown else error
            return f"cannot read the image {path} ({reason}); replace or remove it"
    return Decoded(sizes, b"".join(planes))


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


def framed(image: Image, frame: Frame, crop: Crop | None) -> Image:
    from PIL import ImageOps
    from PIL.Image import Resampling

    size, box_in = (frame.width, frame.height), (crop or frame).box
    left, top, right, bottom = box_in(*_upright_size(image))
    scale = max(frame.width / (right - left), frame.height / (bottom - top))
    if scale <= 0.5:  # a JPEG can be decoded at a half, a quarter or an eighth of its size
        image.draft(None, (ceil(image.width * scale), ceil(image.height * scale)))
    ImageOps.exif_transpose(image, in_place=True)
    image = _plain(image).resize(size, Resampling.BILINEAR, box_in(*image.size))
    return image if len(image.mode) == frame.channels else image.convert(_MODES[frame.channels])


def _plain(image: Image) -> Image:
    """The image in 8-bit grey or RGB, with white behind whatever is transparent."""
    import PIL.Image

    if image.mode.startswith("I"):
        return image.convert("I").point(lambda value: value * (1 / 257) + 0.5).convert("L")
    if image.mode == "F":
        return image.point(lambda value: value * 255 + 0.5).convert("L")
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        return PIL.Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in _MODES.values() else image.convert("RGB")
