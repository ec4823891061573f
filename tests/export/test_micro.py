"""Files for TFLite Micro, in its real interpreter, and their C source in a real compiler."""

import subprocess

import numpy as np
import pytest

from coshkeras import zoo
from coshkeras.data import load_dataset
from coshkeras.export import export, load_exported
from coshkeras.export.flatbuffer import read_graph
from coshkeras.export.formats.micro import find_minimum_arena

Interpreter = pytest.importorskip("tflite_micro.python.tflite_micro.runtime").Interpreter

NAMES = ['say "hi"\\', "??/ */ // é1", "line\nbreak", "猫"]
PROGRAM = """
#include <cstdio>
#include "2 cats-v1.h"
struct Resolver {
  void AddFullyConnected() { std::printf("dense,"); }
  void AddReshape() { std::printf("reshape,"); }
  void AddSoftmax() { std::printf("softmax,"); }
};
int main() {
  Resolver resolver;
  model_2_cats_v1_add_ops(resolver);
  std::printf("%d,%d|", MODEL_2_CATS_V1_OP_COUNT, MODEL_2_CATS_V1_ARENA_SIZE);
  for (int i = 0; i < MODEL_2_CATS_V1_CLASSES; ++i)
    std::printf("%s|", model_2_cats_v1_class_name(i));
  std::fwrite(model_2_cats_v1_tflite, 1, model_2_cats_v1_tflite_len, stdout);
  return reinterpret_cast<unsigned long long>(model_2_cats_v1_tflite) % 16;
}
"""


@pytest.mark.parametrize(
    "preset",
    [preset for preset in zoo.list_presets() if preset.class_names],
    ids=lambda p: f"{p.model}:{p.name}",
)
def test_every_classifier_preset_runs_in_256_kb(preset, tmp_path):
    model, path = zoo.build_model(preset.model, weights=preset.name), tmp_path / "m.tflite"
    *size, channels = model.input_shape[1:]
    images = load_dataset("sample", image_size=tuple(size), channels=channels).train.images[:24]
    report = export(model, path, "micro", calibration_images=images, check_images=images[:8])
    assert report.arena_bytes <= 256_000
    assert report.agreement >= 7 / 8
    interpreter = Interpreter.from_file(str(path), arena_size=report.arena_bytes)
    assert interpreter.get_input_details(0)["dtype"] == np.int8
    interpreter.set_input((images[:1] - 128.0).astype("int8"), 0)
    interpreter.invoke()
    in_litert = load_exported(path)(images[:1])
    np.testing.assert_allclose((interpreter.get_output(0) + 128.0) / 256, in_litert, atol=0.1)


def test_the_minimum_arena_is_exact(tmp_path):
    model, path = zoo.mlp((28, 28, 1), hidden_size=4), tmp_path / "m.tflite"
    report = export(model, path, "micro", calibration_images=load_dataset().train.images[:8])
    minimum = find_minimum_arena(path.read_bytes())
    assert minimum < report.arena_bytes < minimum + 512
    with pytest.raises(RuntimeError):
        Interpreter.from_file(str(path), arena_size=minimum - 16)


def test_a_longer_wavelet_runs_in_micro(tmp_path):
    model, images = zoo.wavpool(wavelet="db2", hidden_size=8), load_dataset().train.images[:20]
    assert export(model, tmp_path / "m.tflite", "micro", calibration_images=images).agreement > 0.8


def test_the_source_compiles_and_holds_the_file_and_the_names(tmp_path):
    model, path = zoo.mlp((4, 4, 1), len(NAMES), hidden_size=4), tmp_path / "2 cats-v1.tflite"
    model.class_names = NAMES
    model.layers[-1].kernel.assign(0 * model.layers[-1].kernel)
    model.layers[-1].bias.assign([-4.0, 0, 1, 4])  # Far from any tie, which would add ops.
    images = load_dataset("sample", image_size=4).train.images[:20]
    report = export(model, path, "micro", calibration_images=images)
    (tmp_path / "main.cc").write_text(PROGRAM)
    strict = "-Wall", "-Wextra", "-Werror", "-pedantic"
    for command in (
        ["cc", "-std=c99", *strict, "-c", "-include", "2 cats-v1.h", "2 cats-v1.c"],
        ["c++", "-std=c++11", *strict, "-x", "c++", "2 cats-v1.c", "main.cc", "-o", "main"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    output = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    constants, *names, content = output.split(b"|", len(NAMES) + 1)
    assert constants.decode() == f"dense,reshape,softmax,3,{report.arena_bytes}"
    assert [name.decode() for name in names] == NAMES
    assert content == path.read_bytes()[: report.flash_bytes]
    assert len(read_graph(content).ops) == 4  # The pixel scaling has been folded away.

    (tmp_path / "sdkconfig.h").write_text("#define CONFIG_IDF_TARGET_ESP32S3 1")
    command = ["cc", "-E", "-dM", "-DESP_PLATFORM", "2 cats-v1.h"]
    macros = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert f"ARENA_SIZE {report.chip_arena_bytes['ESP32S3']}\n" in macros

    path.unlink()
    with pytest.raises(FileExistsError, match=r"cats-v1\.c, .*cats-v1\.h"):
        export(model, path, "micro", calibration_images=images)
