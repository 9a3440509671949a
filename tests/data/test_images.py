"""Any ordinary photo or scan becomes the right upright 8-bit pixels."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import dlcore as dl
from dlcore.data import fit_image, images, load_inputs, read_image
from tests.data.helpers import RED, half_jpeg, noise, picture, pixels, write

WHITE = (255, 255, 255)


def palette(colour):
    image = Image.new("P", (6, 4), 1)
    image.putpalette([9, 9, 9, *colour])
    return image


def filled(value, dtype):
    return Image.fromarray(np.full((4, 6), value, dtype))


def new(mode, colour):
    return Image.new(mode, (6, 4), colour)


MODES = {
    "cmyk.jpg": (new("CMYK", (0, 255, 255, 0)), {}, RED),
    "cmyk.tif": (new("CMYK", (0, 255, 255, 0)), {}, RED),
    "grey.jpg": (new("L", 77), {}, (77, 77, 77)),
    "progressive.jpg": (new("RGB", RED), {"progressive": True}, RED),
    "bilevel.tif": (new("1", 1), {"compression": "group4"}, WHITE),
    "palette.png": (palette((10, 20, 30)), {}, (10, 20, 30)),
    "palette.gif": (palette((10, 20, 30)), {}, (10, 20, 30)),
    "clear-palette.png": (palette((0, 0, 0)), {"transparency": 1}, WHITE),
    "clear-colour.png": (new("RGB", (1, 2, 3)), {"transparency": (1, 2, 3)}, WHITE),
    "opaque.png": (new("RGBA", (10, 20, 30, 255)), {}, (10, 20, 30)),
    "clear.png": (new("RGBA", (0, 0, 0, 0)), {}, WHITE),
    "half-clear.png": (new("LA", (0, 128)), {}, (127, 127, 127)),
    "16-bit.png": (filled(100 * 257, "<u2"), {}, (100, 100, 100)),
    "dark-16-bit.png": (filled(257, "<u2"), {}, (1, 1, 1)),
    "16-bit.pgm": (filled(100 * 257, "<u2"), {}, (100, 100, 100)),
    "big-endian.tif": (filled(100 * 257, ">u2"), {}, (100, 100, 100)),
    "32-bit.tif": (filled(100 * 257, "<i4"), {}, (100, 100, 100)),
    "unit-float.tif": (filled(0.4, "<f4"), {}, (102, 102, 102)),
    "byte-float.tif": (filled(200, "<f4"), {}, (200, 200, 200)),
    "lab.tif": (new("RGB", (200, 100, 50)).convert("LAB"), {}, (200, 100, 50)),
    "plain.bmp": (new("RGB", RED), {}, RED),
    "lossless.webp": (new("RGB", RED), {"lossless": True}, RED),
    "animated.gif": (new("RGB", RED), {"save_all": True, "append_images": [new("L", 0)]}, RED),
    "png-named.JPEG": (new("RGB", RED), {"format": "PNG"}, RED),
}


@pytest.mark.parametrize("name", MODES)
def test_every_mode_and_depth_gives_the_right_rgb(tmp_path, name):
    image, options, colour = MODES[name]
    image.save(tmp_path / name, **options)
    whole = read_image(tmp_path / name)
    assert (whole.shape, whole.dtype) == ((4, 6, 3), np.uint8)
    for result in (whole, pixels(load_inputs(tmp_path))):
        np.testing.assert_allclose(result, np.broadcast_to(colour, result.shape), atol=2)
    grey = np.dot(colour, (0.299, 0.587, 0.114))
    np.testing.assert_allclose(
        fit_image(tmp_path / name, (2, 3), 1), np.full((2, 3, 1), grey), atol=2
    )


def save_turned(path, array, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(array).save(path, exif=exif)
    return path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_as_pillow_would(tmp_path, suffix, orientation):
    path = save_turned(tmp_path / f"a{suffix}", noise(8, 16, 3), orientation)
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_a_sideways_photo_is_upright_in_training_and_prediction(tmp_path, suffix):
    array = np.zeros((8, 16, 3), np.uint8)
    array[:, :8] = 255  # its left is the scene's top
    (tmp_path / "cat").mkdir()
    path = save_turned(tmp_path / "cat" / f"a{suffix}", array, 6)
    upright = read_image(path)
    assert upright.shape == (16, 8, 3) and upright[:8].min() > 250 and upright[8:].max() < 5
    for split in (dl.data.load(tmp_path).train, load_inputs(path)):
        np.testing.assert_array_equal(pixels(split, (16, 8))[0], upright)


def test_damaged_metadata_does_not_cost_the_image(tmp_path):
    Image.new("RGB", (6, 4), RED).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert tuple(read_image(tmp_path / "a.png")[0, 0]) == RED


@pytest.mark.parametrize("shape", [(300, 500), (500, 300), (901, 1403), (30, 50), (64, 700)])
@pytest.mark.parametrize("size", [(64, 64), (40, 90)])
def test_fit_is_a_centre_crop_of_the_scaled_image(tmp_path, shape, size):
    smooth = Image.fromarray(noise(4, 5, 3)).resize(shape[::-1], Image.Resampling.BICUBIC)
    smooth.save(tmp_path / "a.jpg", quality=95, subsampling=0)
    wanted = np.asarray(ImageOps.fit(smooth, size[::-1], Image.Resampling.BILINEAR), int)
    fitted = fit_image(tmp_path / "a.jpg", size, 3)
    assert np.abs(fitted - wanted).mean() < 1.5
    np.testing.assert_array_equal(pixels(load_inputs(tmp_path), size)[0], fitted)


@settings(max_examples=50)
@given(st.tuples(*[st.integers(1, 300)] * 4), st.sampled_from([1, 3]))
def test_the_simd_resizer_agrees_with_pillow(tmp_path, monkeypatch, sides, channels):
    if images._simd_resizer() is None:
        pytest.skip("the SIMD resizer is not used on this platform or with this Pillow")
    Image.fromarray(noise(*sides[:2], 3)).save(tmp_path / "a.bmp")
    fast = fit_image(tmp_path / "a.bmp", sides[2:], channels)
    with monkeypatch.context() as patch:
        patch.setattr(images, "_simd_resizer", lambda: None)
        plain = fit_image(tmp_path / "a.bmp", sides[2:], channels)
    np.testing.assert_allclose(fast.astype(int), plain, atol=2)  # each of two passes rounds


def test_shrinking_averages_fine_detail(tmp_path):
    stripes = np.tile(np.uint8([0, 255]), (600, 300))
    Image.fromarray(stripes).save(tmp_path / "a.png")
    np.testing.assert_allclose(fit_image(tmp_path / "a.png", (28, 28), 1), 127, atol=6)


def png_claiming(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(b"")) + chunk(b"IEND")
    )


def jpeg_claiming(path, width, height):
    content = picture(path, format="JPEG").read_bytes()
    at = content.index(b"\xff\xc0") + 5
    return content[:at] + struct.pack(">HH", height, width) + content[at + 4 :]


@pytest.mark.parametrize(
    "make, cause",
    [
        (half_jpeg, "truncated"),
        (lambda path: write(path, b""), "empty"),
        (lambda path: None, "No such file"),
        (lambda path: write(path, "<html>404</html>"), "not an image"),
        (lambda path: write(path, b"\0\0\0\x18ftypheic" + bytes(40)), "HEIC.*save it as JPEG"),
        (lambda path: picture(path, format="EPS"), "not an image"),
        (lambda path: write(path, png_claiming(100_000, 100_000)), "limit"),
        (lambda path: write(path, jpeg_claiming(path, 60_000, 60_000)), "limit of 250,000,000"),
    ],
)
def test_an_unreadable_image_is_named_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "bad.jpg")
    with pytest.raises(dl.InputError, match=f"bad.jpg.*{cause}"):
        read_image(tmp_path / "bad.jpg")


def test_a_photo_of_200_megapixels_is_within_the_limit(tmp_path):
    path = write(tmp_path / "a.jpg", jpeg_claiming(tmp_path / "a.jpg", 16320, 12240))
    assert fit_image(path, (8, 8), 3).shape == (8, 8, 3)
    with pytest.raises(Image.DecompressionBombError):  # Pillow's own limit is as it was
        Image.open(path)


@pytest.mark.parametrize("size, channels", [((4, 4), 2), ((0, 4), 3), (4, 3), ((10**5, 10**5), 3)])
def test_an_impossible_format_is_refused(tmp_path, size, channels):
    with pytest.raises(dl.InputError, match=r"channels|height, width"):
        fit_image(picture(tmp_path / "a.png"), size, channels)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_clear_background_stays_visible(tmp_path, ink, paper):
    drawing = Image.new("LA", (3, 1), (ink, 0))
    drawing.putpixel((1, 0), (ink, 255))
    drawing.save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0, :, 0].tolist() == [paper, ink, paper]


@pytest.mark.parametrize(("white", "is_noted"), [(4095, True), (65535, False)])
def test_16_bit_files_that_use_few_bits_get_a_note(tmp_path, white, is_noted):
    Image.fromarray(np.full((4, 5), white, np.uint16)).save(tmp_path / "a.png")
    split = load_inputs(tmp_path)
    pixels(split)
    assert any("nearly black" in note for note in split.notes) == is_noted
