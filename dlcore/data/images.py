"""Decoding an image file of any mode or depth into upright 8-bit pixels."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from dlcore.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 250_000_000  # a phone's largest photo has 200 million
MAX_FILE_BYTES = 2 << 30
# A file with such a name is meant as an image, so it is named if it cannot be read.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".jp2", ".jxl", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
PNG_START, PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"
ORIENTATION, BITS_PER_SAMPLE = 274, 258  # EXIF and TIFF tags
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_limit_lock = threading.Lock()


class UnreadableError(InputError):
    def __init__(self, path: str | Path, cause: Exception) -> None:
        self.reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        super().__init__(f"cannot read the image {path}: {self.reason}")


def read_image(path: str | Path) -> np.ndarray:
    """Upright 8-bit RGB, (height, width, 3). What is transparent becomes white."""
    return np.array(_decode(path, 3))


def pillow_pixels(image: "Image") -> np.ndarray:
    """As `read_image`, for an image that Pillow has opened."""
    return np.array(_upright(_to_8_bits(image, "RGB"), image))


def fit_image(path: str | Path, size: tuple[int, int], channels: int) -> np.ndarray:
    """(height, width, channels) as training sees it: scaled to cover `size` and centre-cropped."""
    check_format(size, channels)
    return np.frombuffer(bytearray(fit_bytes(path, size, channels)), np.uint8).reshape(*size, -1)


def check_format(size: tuple[int, int], channels: int) -> None:
    if channels not in (1, 3):
        raise InputError(f"image files give 1 or 3 channels, but {channels} were asked for")
    if np.shape(size) != (2,) or min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"size must be (height, width), up to {MAX_PIXELS:,} pixels; got {size}")


def fit_bytes(path: str | Path, size: tuple[int, int], channels: int) -> bytes:
    from PIL import Image, ImageOps

    image = _decode(path, channels, at_least=max(size))
    if (simd := _simd_resizer()) is None:
        return ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BILINEAR).tobytes()
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    fitted = Image.new(image.mode, (size[1], size[0]), None)
    simd.Resizer().resize_pil(
        image, fitted, simd.ResizeOptions(bilinear, fit_into_destination=True)
    )
    return fitted.tobytes()


@cache
def _simd_resizer() -> ModuleType | None:
    """Pillow's filter at several times its speed, where it is installed and safe.

    It reads Pillow's C structures, so it is kept to the releases of Pillow that it is tested with.
    """
    import PIL

    known = int(PIL.__version__.partition(".")[0]) in (11, 12, 13)
    return import_module("cykooz_resizer") if known and find_spec("cykooz_resizer") else None


def is_image(path: str) -> bool:
    """By its name, or failing that by its content."""
    if path.lower().endswith(SUFFIXES):
        return True
    if path.lower().endswith((".txt", ".csv", ".xml", ".json")):  # annotations, often one an image
        return False
    try:
        with Path(path).open("rb") as file:
            return bool(_open(file))
    except Exception:
        return False


def screened_bytes(path: str) -> bytes:
    """A file's content, unless it is empty, cut off or no image. A sound file is not decoded."""
    with _blaming(path):
        content = _read(path)
        if content.startswith((JPEG_START, PNG_START)) and content.endswith((JPEG_END, PNG_END)):
            return content
        image = _open(io.BytesIO(content))
        if image.format in ("JPEG", "PNG"):  # cut off, or with a trailer, as some cameras add
            image.draft(None, (1, 1))
            image.load()
        return content


def _decode(path: str | Path, channels: int, at_least: int | None = None) -> "Image":
    with _blaming(path):
        content = _read(path)
        image = _open(io.BytesIO(content))
        image.decodermaxblock = len(content)  # in one call, which frees other threads the longest
        if at_least:  # a JPEG decodes faster at a half, a quarter or an eighth of its size
            image.draft(None, (at_least, at_least))
        image.load()
        return _upright(_to_8_bits(image, "RGB" if channels == 3 else "L"), image)


@contextmanager
def _blaming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise UnreadableError(path, error) from None


def _read(path: str | Path) -> bytes:
    with Path(path).open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB; scale it down")
        content = file.read()
    if not content:
        raise ValueError("the file is empty")
    return content


def _open(file: BinaryIO) -> "ImageFile":
    """Read the header alone."""
    from PIL import Image

    start = file.read(12)
    file.seek(0)
    try:
        is_jpeg = start.startswith(JPEG_START)
        image = _open_jpeg(file) if is_jpeg else Image.open(file, formats=_formats())
    except Image.UnidentifiedImageError:
        kind = "a HEIC photo" if start[4:11] == b"ftyphei" else "not an image that Pillow opens"
        raise ValueError(f"it is {kind}; save it as JPEG or PNG") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"its {image.width:,} x {image.height:,} pixels are over the limit of {MAX_PIXELS:,}; "
            "scale it down"
        )
    return image


def _open_jpeg(file: BinaryIO) -> "ImageFile":
    """Pillow's limit would refuse a 200-megapixel photo, so ours takes its place for the header."""
    from PIL import Image, JpegImagePlugin

    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return JpegImagePlugin.JpegImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@cache
def _formats() -> list[str]:
    """Pillow's formats, less the one that runs a program and those that it only recognises."""
    from PIL import Image

    Image.preinit()  # the common ones come first
    Image.init()
    return [name for name in Image.ID if name not in ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")]


def _to_8_bits(image: "Image", mode: str) -> "Image":
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        scaled = np.rint(values * (255 / _white(image, values.max()))).clip(0, 255)
        image = Image.fromarray(scaled.astype(np.uint8))
    elif image.has_transparency_data:
        image = _on_paper(image.convert("RGBA"))
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _on_paper(image: "Image") -> "Image":
    """Over white, unless it is a white drawing, of which that would leave nothing."""
    from PIL import Image

    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    least, most = image.getchannel("A").getextrema()
    if least != most and flat.getextrema() == ((255, 255),) * 4:
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return flat


def _white(image: "Image", brightest: float) -> float:
    """The value of white in a deep grey image."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return 4095 if getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE) == (12,) else 65535
    # Floats and 32-bit integers have no stated range: take the first usual one that fits, with
    # some room for the overshoot that filters leave.
    usual = (1, 255, 65535) if image.mode == "F" else (255, 65535, 2**31 - 1)
    return next((white for white in usual if brightest <= 1.5 * white), brightest)


def _upright(pixels: "Image", original: "Image") -> "Image":
    from PIL import Image

    try:
        turn = TURNS.get(original.getexif().get(ORIENTATION, 1))
    except Exception:  # damaged metadata leaves the pixels good, as it does in a viewer
        turn = None
    return pixels.transpose(Image.Transpose[turn]) if turn else pixels
