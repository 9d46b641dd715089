import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from llava_trt.errors import UserError
from llava_trt.vision.decode import FORMATS, decode_image, pack_image
from llava_trt.vision.pixels import ImageFile
from tests.support.tiny import picture

PHOTO = Image.open(io.BytesIO(picture())).convert("RGB")
GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def decoded(data, max_bytes=2**26, max_pixels=128 * 10**6):
    image = decode_image(data if isinstance(data, ImageFile) else ImageFile(data, "photo.x"), max_bytes, max_pixels)
    assert image.mode == "RGB"
    return np.asarray(image)


def png_claiming(width, height):
    data = bytearray(saved(Image.new("1", (8, 8))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape == ((48, 40, 3) if orientation > 4 else (40, 48, 3))
    assert np.array_equal(decoded(data), expected)
    assert np.array_equal(decoded(pack_image(Image.open(io.BytesIO(data)), "x")), expected)
    assert np.array_equal(ImageOps.exif_transpose(decode_image(ImageFile(data), 2**20, 10**6)), expected)


def test_damaged_exif_does_not_lose_the_picture():
    assert np.array_equal(decoded(saved(PHOTO, exif=b"Exif\0\0nonsense")), PHOTO)


def test_alpha_goes_on_white():
    colour = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [10, 20, 30, 255]]], np.uint8))
    for data in (saved(colour), saved(colour, "WEBP", lossless=True), saved(colour, "TIFF"), pack_image(colour, "x")):
        assert decoded(data).tolist() == [[[255] * 3, [127] * 3, [10, 20, 30]]]
    assert decoded(saved(colour.convert("LA")))[0, :2].tolist() == [[255] * 3, [127] * 3]


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [("P", "PNG", 0), ("P", "PNG", b"\0\x80"), ("P", "GIF", 0), ("L", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_goes_white(mode, format, key):
    image = Image.fromarray(np.array([[0, 90]], np.uint8)).convert(mode)
    assert decoded(saved(image, format, transparency=key)).tolist() == [[[255] * 3, [90] * 3]]


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("L", "PNG"), ("1", "PNG"), ("CMYK", "TIFF"), ("P", "BMP")])
def test_other_modes_keep_their_colours(mode, format):
    image = PHOTO.convert(mode)
    assert np.array_equal(decoded(saved(image, format)), image.convert("RGB"))


def test_a_cmyk_jpeg_is_not_inverted():
    assert np.abs(decoded(saved(PHOTO.convert("CMYK"), "JPEG", quality=98)) - np.asarray(PHOTO, int)).mean() < 2


@pytest.mark.parametrize(
    ("dtype", "format"), [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"), ("<u2", "PPM"), ("<i4", "TIFF")]
)
def test_sixteen_bits_are_scaled_not_clipped(dtype, format):
    deep = Image.fromarray((GREYS.astype(int) * 257).astype(dtype))
    assert np.array_equal(decoded(saved(deep, format))[..., 1], GREYS)


def test_a_dark_sixteen_bit_picture_stays_dark_and_its_transparent_level_goes_white():
    deep = Image.fromarray(np.array([[200, 201]], np.uint16))
    assert decoded(saved(deep, transparency=201))[0, :, 0].tolist() == [0, 255]


def test_floats_are_scaled_unless_their_range_is_ambiguous():
    assert np.array_equal(decoded(saved(Image.fromarray(GREYS / np.float32(255)), "TIFF"))[..., 0], GREYS)
    with pytest.raises(UserError, match="black and white are ambiguous"):
        decoded(saved(Image.fromarray(GREYS - np.float32(9)), "TIFF"))


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert np.array_equal(decoded(saved(red, format, save_all=True, append_images=[blue], lossless=True)), red)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused(format):
    data = saved(PHOTO, format)
    assert decoded(data).shape == (40, 48, 3)
    for length in (0, 5, 20, len(data) // 2):
        with pytest.raises(UserError, match=r"^Cannot read photo\.x: [^\n]*$"):
            decoded(data[:length])


@pytest.mark.parametrize("format", ["EPS", "PCX"])
def test_a_format_outside_the_list_is_refused(format):
    with pytest.raises(UserError, match="Use one of JPEG, PNG"):
        decoded(saved(PHOTO, format))


@pytest.mark.parametrize("format", FORMATS)
def test_limits_are_exact(format):
    data = saved(PHOTO, format)
    assert decoded(data, len(data), 48 * 40).shape == (40, 48, 3)
    with pytest.raises(UserError, match="--max-image-mib"):
        decoded(data, len(data) - 1)
    with pytest.raises(UserError, match=r"48x40.*--max-image-megapixels"):
        decoded(data, max_pixels=48 * 40 - 1)


def test_size_is_refused_from_the_header():
    with pytest.raises(UserError, match=r"60000x60000.*128 megapixels"):
        decoded(png_claiming(60000, 60000))
    with pytest.raises(UserError, match="a side over"):
        decoded(png_claiming(10**8, 1))


@pytest.mark.parametrize("format", FORMATS)
def test_pillows_own_limit_is_left_alone_and_named_where_it_applies(format, monkeypatch):
    data = saved(PHOTO, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    if format in ("TIFF", "WEBP"):
        with pytest.raises(UserError, match=r"only up to 0\.0002 megapixels.*PNG or JPEG"):
            decoded(data)
    else:
        assert decoded(data).shape == (40, 48, 3)
    with pytest.raises(UserError, match="--max-image-megapixels"):
        decoded(data, max_pixels=150)
    assert (Image.MAX_IMAGE_PIXELS, Image._decompression_bomb_check.__module__) == (100, "PIL.Image")


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC photo"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heix", "a HEIC photo"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "a video"),
        (b"%PDF-1.7", "a PDF document"),
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "an SVG drawing"),
    ],
)
def test_a_format_that_we_do_not_read_is_named(start, name):
    with pytest.raises(UserError, match=f"it is {name}. Convert it to one of JPEG"):
        decoded(start + bytes(100))


def test_a_png_with_megabytes_of_metadata_is_read_and_turned():
    assert np.array_equal(decoded(saved(PHOTO, icc_profile=bytes(2**21))), PHOTO)
    exif = Image.Exif()
    exif[0x0112] = 6
    texts = {
        "XML:com.adobe.xmp": PngImagePlugin.iTXt(" " * 2**21 + '<a tiff:Orientation="6"/>'),
        "Raw profile type exif": "\nexif\n0\n" + exif.tobytes().hex() + "00" * 2**20,
    }
    for keyword, text in texts.items():
        info = PngImagePlugin.PngInfo()
        info.add_text("Comment", "x" * 2**21, zip=True)
        if isinstance(text, PngImagePlugin.iTXt):
            info.add_itxt(keyword, str(text), zip=True)
        else:
            info.add_text(keyword, text, zip=True)
        assert np.array_equal(decoded(saved(PHOTO, pnginfo=info)), PHOTO.transpose(Image.Transpose.ROTATE_270))


def test_a_pillow_image_is_left_unchanged_and_has_no_file_size():
    image = PHOTO.copy()
    image.info["comment"] = "mine"
    assert np.array_equal(decoded(pack_image(image, "x"), max_bytes=1), PHOTO)
    assert image.info["comment"] == "mine"
