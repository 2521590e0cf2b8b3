import warnings
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import relayq
from relayq.cli.arguments import parser
from relayq.cli.data import Data
from relayq.ir import ops

pytestmark = pytest.mark.relax_is_enough

ROWS = np.arange(24, dtype="float32").reshape(12, 2)


def data(path, *flags, stored=None, dtype="float32", **shapes):
    inputs = [ops.var(name, shape, dtype) for name, shape in shapes.items()]
    return Data(Path(path), inputs, parser().parse_args(["run", "model", path, *flags]), stored)


def fed(source):
    """What `run` gives the model."""
    return [source.as_feed(sample) for _, sample in source.named(source.files)]


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("shape", [(12, 2), (12, 1, 2), (6, 2, 2), (2, 6, 2), (1, 12, 2)], ids=str)
def test_no_sample_is_dropped(shape, batch):
    stack = ROWS.reshape(shape)
    Path("parts").mkdir()
    np.save("a.npy", stack), np.savez("a.npz", x=stack, y=-stack)
    for number, part in enumerate(np.array_split(stack, min(2, len(stack)))):
        np.save(f"parts/{number}.npy", part)
    sources = [data(path, x=(batch, 2)) for path in ("a.npy", "parts")] + [data("a.npz", x=(batch, 2), y=(batch, 2))]
    for source in sources:
        np.testing.assert_array_equal(np.unique(np.concatenate([feed["x"] for feed in fed(source)]), axis=0), ROWS)
        np.testing.assert_array_equal(np.concatenate([sample["x"] for sample in source.samples(256)]), ROWS)
    assert all(np.array_equal(feed["y"], -feed["x"]) for feed in fed(sources[-1]))


def test_inputs_with_no_batch_axis_stay_whole():
    np.save("vector.npy", ROWS[0]), np.savez("pair.npz", a=ROWS, b=ROWS.T)
    assert [feed["x"].tolist() for feed in fed(data("vector.npy", x=(2,)))] == [[0, 1]]
    [feed] = fed(data("pair.npz", a=(12, 2), b=(2, 12)))
    np.testing.assert_array_equal(feed["b"], ROWS.T)


def test_a_few_samples_are_spread_over_files_and_within_them():
    Path("parts").mkdir()
    np.save("parts/a.npy", ROWS[:6]), np.save("parts/b.npy", ROWS[6:])
    source = data("parts", x=(1, 2))
    np.testing.assert_array_equal(np.concatenate([sample["x"] for sample in source.samples(4)]), ROWS[::3])
    assert (source.count(4), source.count(99)) == (4, 12)


def test_run_shows_every_sample_and_quantize_says_what_it_leaves(relayq_command):
    np.save("a.npy", np.random.default_rng(0).normal(size=(2, 2, 3, 16, 16)))
    alone = [line.partition(": ")[2] for line in relayq_command("run net.onnx a.npy").out.splitlines()]
    paired = relayq_command("run net.onnx a.npy --shape 2,3,16,16").out
    assert len(set(alone)) == 4
    assert paired == f"a.npy[0]: {alone[0]} | {alone[1]}\na.npy[1]: {alone[2]} | {alone[3]}\n"
    assert "Using 3 of the samples" in relayq_command("quantize net.onnx --calibration a.npy --samples 3 -o a.rq").err


class MakesAFolder:
    def __reduce__(self):
        return Path("unpickled").mkdir, ()


@pytest.mark.parametrize("names", [np.array(["a.jpg", MakesAFolder()], object), np.array(["a.jpg"])], ids=["O", "U"])
def test_file_names_beside_the_inputs(names):
    np.savez("named.npz", names=names, x=ROWS), np.savez("other.npz", names=names, images=ROWS)
    np.savez_compressed("bare.npz", ROWS, names), np.savez("wrong.npz", x=names, labels=ROWS)
    for path in ("named.npz", "other.npz", "bare.npz"):
        np.testing.assert_array_equal(np.concatenate([feed["x"] for feed in fed(data(path, x=(1, 2)))]), ROWS)
    with pytest.raises(relayq.QuantizationError, match=r"'x' in wrong\.npz holds text or Python objects"):
        fed(data("wrong.npz", x=(1, 2)))
    assert not Path("unpickled").exists()


PHOTO = np.random.default_rng(0).integers(0, 256, (20, 30, 3))
GREY = PHOTO[..., 0]


def photo(array, *flags, **options):
    tifffile.imwrite("a.tif", array, photometric="rgb" if array.ndim == 3 else "minisblack")
    [feed] = fed(data("a.tif", *flags, x=(1, 3, 8, 8), **options))
    return feed["x"].astype("float32")


@pytest.mark.parametrize(("dtype", "step"), [("float32", 0.02), ("uint8", 1)])
def test_white_is_the_top_of_the_dtype(dtype, step):
    for pixels, same in (
        (PHOTO, np.uint16(PHOTO * 257)),
        (GREY, np.uint16(GREY * 257)),
        (GREY, np.float32(GREY / 255)),
    ):
        np.testing.assert_allclose(photo(same, dtype=dtype), photo(pixels.astype("uint8"), dtype=dtype), atol=step)


def test_scale_is_in_the_images_own_units():
    expected, twelve = photo(GREY.astype("uint8")), np.uint16(np.rint(GREY * 4095 / 255))
    with warnings.catch_warnings():
        warnings.simplefilter("error", relayq.RelayqWarning)
        results = [
            photo(twelve, "--scale", "4095"),
            photo(twelve, stored={"scale": 4095}),
            photo(np.uint16(GREY), "--scale", "255"),
            photo(np.float32(GREY), "--scale", "255"),
            photo(np.float32(GREY / 255), "--scale", "1"),
        ]
    np.testing.assert_allclose(results, [expected] * 5, atol=0.02)


def test_a_dark_16_bit_image_stays_dark_with_a_warning():
    with pytest.warns(relayq.RelayqWarning, match="dark.*4095 for 12 bits"):
        dark = photo(np.uint16(GREY // 16 * 257))
    np.testing.assert_allclose(dark, photo(np.uint8(GREY // 16)), atol=0.02)


@pytest.mark.parametrize(("flags", "dtype"), [(["--scale", "4095"], "float32"), ([], "uint16")])
def test_16_bit_colour_is_refused_in_its_own_units(flags, dtype):
    with pytest.raises(relayq.QuantizationError, match="only the top 8 bits"):
        photo(np.uint16(PHOTO * 16), *flags, dtype=dtype)


@pytest.mark.parametrize("pixels", [np.float32(GREY), np.float32(GREY / 255 - 0.5), np.int32(GREY << 9)])
def test_values_beyond_white_are_an_error_even_in_a_folder(pixels):
    tifffile.imwrite("photos/deep.tif", pixels, photometric="minisblack")
    Path("photos/broken.jpg").unlink()
    with pytest.raises(relayq.QuantizationError, match=r"deep\.tif has more than 8 bits.*--scale"):
        fed(data("photos", x=(1, 3, 8, 8)))


def test_a_scale_that_suits_another_depth():
    Image.fromarray(np.uint8(PHOTO)).save("a.png")
    with pytest.warns(relayq.RelayqWarning, match="8 bits, so --scale 4095 leaves them dark"):
        fed(data("a.png", "--scale", "4095", x=(1, 3, 8, 8)))
    with pytest.warns(relayq.RelayqWarning, match="give --scale 257"):
        photo(np.uint16(GREY * 257), "--scale", "1")
    with pytest.raises(relayq.QuantizationError, match="add --scale 1"):
        data("a.png", "--mean", "123.7,116.3,103.5", x=(1, 3, 8, 8))
