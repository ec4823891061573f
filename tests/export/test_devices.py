"""The generated C in a real compiler, Ethos-U files in Vela, and LiteRT files in MediaPipe."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.tools import flatbuffer_utils
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import load_dataset
from coshkeras.export import export, load_exported
from harness.vela import estimate_with_vela

Interpreter = pytest.importorskip("tflite_micro.python.tflite_micro.runtime").Interpreter

GREY, RGB888, BGR888, RGB565_LE, RGB565_BE = range(5)
COMPILER = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC"]
GARMENTS = load_dataset("sample").train.images
PHOTOS = np.moveaxis(GARMENTS[:48].reshape(16, 3, 28, 28), 1, 3).copy()
RESNET8_CYCLES = 201_887  # MLPerf Tiny's model, with the same Vela options.
MEDIAPIPE_SCRIPT = """
import sys, mediapipe, numpy
classifier = mediapipe.tasks.vision.ImageClassifier.create_from_model_path(sys.argv[1])
for pixels in numpy.load(sys.argv[2]):
    result = classifier.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels))
    top = result.classifications[0].categories[0]
    print(top.category_name, top.score)
classifier.close()
"""


@pytest.fixture(scope="module", params=[1, 3], ids=["grey", "colour"])
def firmware(request, tmp_path_factory):
    """The directory and compiled library of a 10x14 model whose training images were 3:2."""
    directory, shape = tmp_path_factory.mktemp("firmware"), (10, 14, request.param)
    model = zoo.mlp(shape, 4, hidden_size=8)
    preprocessing = replace(model.metadata.preprocessing, aspect_ratio=1.5)
    model.metadata = replace(model.metadata, preprocessing=preprocessing)
    images = PHOTOS[:, 9:19, 7:21, : request.param]
    export(model, directory / "net.tflite", "micro", calibration_images=images)
    subprocess.run(
        [*COMPILER, "-include", "net.h", "net.c", "-o", "net.so"], cwd=directory, check=True
    )
    return directory, ctypes.CDLL(directory / "net.so"), shape


def fill_input(firmware, frame, format, width=None):
    """Return the status and the pixels of `net_fill_input`. `width` may omit a row's padding."""
    _, library, shape = firmware
    frame, result = np.ascontiguousarray(frame), np.zeros(shape, "int8")
    row_bytes = ctypes.c_long(frame.strides[0] if width else 0)
    size = width or frame.shape[1], len(frame)
    return library.net_fill_input(
        frame.ctypes, *size, row_bytes, format, result.ctypes
    ), result + 128.0


def encode_frame(rgb, format):
    """Return the frame, and the RGB pixels that it represents."""
    if format == GREY:
        return rgb[..., 0], rgb[..., [0, 0, 0]]
    if format in (RGB888, BGR888):
        return rgb[..., :: 1 if format == RGB888 else -1], rgb
    fields = rgb >> [3, 2, 3]
    words = (fields << [11, 5, 0]).sum(axis=2).astype("<u2" if format == RGB565_LE else ">u2")
    return words, np.rint(fields * 255 / [31, 63, 31]).astype("uint8")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(width=st.integers(3, 330), height=st.integers(2, 250), format=st.integers(0, 4))
def test_a_frame_is_cropped_and_resized_as_pillow_does(firmware, width, height, format):
    # Mid-range values avoid clipping, which depends on the order of the two passes.
    photo = np.asarray(Image.fromarray(PHOTOS[width % 16]).resize((width + 3, height))) // 2
    noise = np.random.default_rng(0).integers(50, 80, photo.shape, dtype="uint8")
    frame, rgb = encode_frame(photo + noise, format)
    status, actual = fill_input(firmware, frame, format, width)

    columns = min(width, int(1.5 * height + 0.5))
    rows = height if columns < width else min(height, round(width / 1.5))
    crop = rgb[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns]
    image = Image.fromarray(crop).convert("L" if actual.shape[2] == 1 else "RGB")
    expected = np.reshape(image.resize((14, 10), Image.Resampling.BICUBIC), actual.shape)
    assert status == 0
    assert abs(actual - expected).max() <= 3
    assert abs(actual - expected).mean() < 0.7


def test_a_white_frame_stays_white_and_bad_arguments_are_rejected(firmware):
    frame = np.full((10, 15), 255, "uint8")
    assert (fill_input(firmware, frame, GREY)[1] == 255).all()
    assert fill_input(firmware, frame, 5)[0] == -1
    assert fill_input(firmware, frame[:0], GREY)[0] == -1
    assert fill_input(firmware, frame, RGB888, width=15)[0] == -1


def test_the_self_test_and_the_output_scale_match_the_interpreter(firmware):
    directory, library, shape = firmware
    pixels = np.array((ctypes.c_int8 * np.prod(shape)).in_dll(library, "net_self_test_input"))
    interpreter = Interpreter.from_file(str(directory / "net.tflite"))
    interpreter.set_input(pixels.reshape(1, *shape), 0)
    interpreter.invoke()
    output = interpreter.get_output(0)
    assert library.net_get_self_test_error(output.ctypes) == 0
    assert library.net_get_self_test_error((output ^ 1).ctypes) == 1

    header = (directory / "net.h").read_text()
    scale, zero_point = re.findall(r"OUTPUT_(?:SCALE|ZERO_POINT) \(?([-+.\de]+)", header)
    assert ((output - float(zero_point)) * float(scale)).sum() == pytest.approx(1, abs=0.02)
    command = [*COMPILER, "-DNET_NO_SELF_TEST", "net.c", "-o", "small.so"]
    subprocess.run(command, cwd=directory, check=True)
    assert not hasattr(ctypes.CDLL(directory / "small.so"), "net_self_test_input")


@pytest.mark.parametrize(
    "name",
    {
        preset.model: preset.full_name
        for preset in zoo.list_presets()
        if preset.model in ("shearlite", "shearlite_medium")
    }.values(),
)
def test_shearlite_runs_entirely_on_ethos_u(name, tmp_path):
    model = zoo.load_model(name)
    images = load_dataset("sample", image_size=model.input_shape[1:3], channels=3).train.images[:4]
    export(model, tmp_path / "m.tflite", "micro", target="ethos-u", calibration_images=images)
    assert estimate_with_vela(tmp_path / "m.tflite").cpu_operator_count == 0


def test_a_preset_exports_without_a_download_and_beats_resnet8_on_ethos_u(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    options = ["--format", "micro", "--target", "ethos-u", "--out", str(tmp_path / "m.tflite")]
    assert main(["export", "shearlite:cifar10", *options]) == 0
    output = capsys.readouterr().out
    assert "128 synthetic images" in output
    assert "on this computer" in output
    estimate = estimate_with_vela(tmp_path / "m.tflite")
    assert estimate.cpu_operator_count == 0
    assert estimate.cycle_count < RESNET8_CYCLES


@pytest.mark.parametrize("int8", [False, True])
def test_mediapipe_gives_the_class_names_of_a_colour_file(int8, tmp_path):
    model, path = zoo.mlp((28, 28, 3), 3, hidden_size=8, value_range=(-1, 1)), tmp_path / "m.tflite"
    model.class_names = ["cat", "dog", "bird"]
    export(model, path, int8=int8, calibration_images=PHOTOS)
    stored = flatbuffer_utils.read_model(path)
    (entry,) = (entry for entry in stored.metadata if entry.name == b"TFLITE_METADATA")
    assert stored.buffers[entry.buffer].data[4:8].tobytes() == b"M001"

    # MediaPipe reports usage to Google, so it runs only in a namespace without a network.
    isolation = ["unshare", "--map-root-user", "--net"]
    if not (importlib.util.find_spec("mediapipe") and shutil.which("unshare")):
        pytest.skip("the metadata is there; opening it needs `mediapipe` and `unshare`")
    np.save(tmp_path / "images.npy", PHOTOS)
    command = [*isolation, sys.executable, "-c", MEDIAPIPE_SCRIPT, path, tmp_path / "images.npy"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    expected = load_exported(path)(PHOTOS)
    assert output[::2] == [model.class_names[index] for index in expected.argmax(axis=1)]
    np.testing.assert_allclose(np.float32(output[1::2]), expected.max(axis=1), atol=0.005)
