import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import relayq
from relayq.data.images import TRUNCATED, Preprocessing, open_image

pytestmark = pytest.mark.relax_is_enough


def pixels(path):
    return np.asarray(open_image(path))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    Image.fromarray(np.array([[0, 255]], "uint8")).save(tmp_path / "a.png", exif=exif)
    assert pixels(tmp_path / "a.png")[..., 0].tolist() == [[0], [255]]


@pytest.mark.parametrize(
    ("array", "expected"),
    [(np.uint8([[9]]), [9, 9, 9]), (np.uint8([[[1, 2, 3, 0]]]), [255] * 3)],
    ids=["grey", "transparent"],
)
def test_other_modes_become_rgb(array, expected, tmp_path):
    Image.fromarray(array).save(tmp_path / "a.png")
    assert pixels(tmp_path / "a.png").tolist() == [[expected]]


def test_cropping_normalization_and_layout():
    array = np.zeros((40, 80, 3), "uint8")
    array[5:35, 25:55] = [10, 20, 30]
    result = Preprocessing(4, 4, 3, True, 0.5, 10, [1], [1, 1, 2], True)(Image.fromarray(array))
    np.testing.assert_array_equal(result, np.broadcast_to([2, 1, 0], (1, 4, 4, 3)))


DEEP = np.random.default_rng(0).integers(0, 4096, (6, 5, 3)).astype("uint16")
GREY = DEEP[..., :1]


def write_png(path, array):
    """Pillow can't write 16-bit colour."""
    height, width, channels = array.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in array)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def opaque(array):
    return np.dstack([array, np.full_like(array[..., :1], 65535)])


def tiff(array, **options):
    return lambda path: tifffile.imwrite(path, array, photometric="rgb" if array.ndim == 3 else "minisblack", **options)


DEEP_FILES = {
    "grey.png": (GREY, lambda path: write_png(path, GREY)),
    "grey.tif": (GREY, tiff(GREY[..., 0], byteorder=">")),
    "signed.tif": (GREY - 99.0, tiff(GREY[..., 0].astype("int16") - 99)),
    "turned.tif": (np.rot90(GREY, -1), tiff(GREY[..., 0], extratags=[(274, "H", 1, 6)])),
    "float.tif": (GREY / 4096, tiff(GREY[..., 0] / np.float32(4096))),
    "grey.pgm": (GREY, lambda path: path.write_bytes(b"P5 5 6 65535\n" + GREY.astype(">u2").tobytes())),
}
COLOUR_FILES = {
    "rgb.png": lambda path: write_png(path, DEEP * 16),
    "rgba.png": lambda path: write_png(path, opaque(DEEP * 16)),
    "rgb.tif": tiff(DEEP * 16, rowsperstrip=2),
    "compressed.tif": tiff(DEEP * 16, byteorder=">", compression="zlib", predictor=True),
    "rgb.ppm": lambda path: path.write_bytes(b"P6 5 6 65535\n" + (DEEP * 16).astype(">u2").tobytes()),
}
REFUSED_FILES = {
    "planar.tif": ("planar", tiff(DEEP.transpose(2, 0, 1), planarconfig="separate")),
    "inverted.tif": ("inverted", lambda path: tifffile.imwrite(path, GREY[..., 0], photometric="miniswhite")),
    "double.tif": ("doubles", tiff(GREY[..., 0] / 4096)),
    "float rgb.tif": ("float colour", tiff(DEEP / np.float32(4096))),
    "nan.tif": ("NaN", tiff(np.float32([[0, np.nan]]))),
    "rgb.ppm": ("9 to 15 bits", lambda path: path.write_bytes(b"P6 5 6 4095\n" + DEEP.astype(">u2").tobytes())),
    "text.pgm": ("9 to 15 bits", lambda path: path.write_text("P2 5 6 4095\n" + " ".join(map(str, GREY.ravel())))),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", DEEP_FILES)
def test_more_than_8_bits_are_kept(name, tmp_path):
    expected, write = DEEP_FILES[name]
    write(path := tmp_path / name)
    as_it_is = Preprocessing(*expected.shape[:2], 3, True, 0, 1, [0], [1], False)
    np.testing.assert_array_equal(as_it_is(open_image(path))[0], np.broadcast_to(expected, (*expected.shape[:2], 3)))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(relayq.QuantizationError, match=f"{name} is .*damaged"):
        open_image(path)


@pytest.mark.parametrize("name", COLOUR_FILES)
def test_deep_colour_is_read_in_8_bits_and_marked(name, tmp_path):
    COLOUR_FILES[name](path := tmp_path / name)
    np.testing.assert_allclose(image := open_image(path), DEEP / 16, atol=1.5)
    assert image.info[TRUNCATED]


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_what_would_be_misread_is_refused_by_its_cause(name, tmp_path):
    cause, write = REFUSED_FILES[name]
    write(path := tmp_path / name)
    with pytest.raises(relayq.QuantizationError, match=f"{name} .*{cause}"):
        open_image(path)


@pytest.mark.parametrize(("mode", "suffix"), [("1", "ppm"), ("L", "pgm"), ("RGB", "ppm"), ("1", "tif"), ("P", "png")])
def test_8_bits_or_fewer_are_not_marked(mode, suffix, tmp_path):
    Image.new("RGB", (2, 2), "white").convert(mode).save(path := tmp_path / f"a.{suffix}")
    assert pixels(path).min() == 255 and not open_image(path).info[TRUNCATED]


def test_further_frames_are_not_lost_in_silence(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 5, 5), "uint8"), photometric="minisblack")
    with pytest.warns(relayq.RelayqWarning, match="a.tif has several frames"):
        open_image(tmp_path / "a.tif")
