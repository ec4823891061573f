"""Archive every kind of file that users can store: `python tests/saved/write.py RELEASE.zip`.

Run it once for each release, with that release installed. An archive is never changed.
"""

import contextlib
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from PIL import Image

import coshkeras
from coshkeras import training, zoo
from coshkeras.cli import main
from coshkeras.training.checkpoints import CheckpointCallback

CHECKOUT = Path(coshkeras.__file__).parent.parent
COMMANDS = {
    "run": "train --data photos --image-size 12 --model small_cnn --epochs 4 --batch-size 8",
    "tuned": "train --data photos --weights run --epochs 4 --batch-size 8 --augment",
    "smoothed": "train --data photos --model mlp --set hidden_size=4 --recipe thorough --epochs 4",
    "default": "train --data photos --epochs 3",
    "folds": "train --data photos --model mlp --set hidden_size=4 --epochs 3 --folds 2",
    "search": "tune --data photos --image-size 12 --model cnn --trials 2 --epochs 1",
}
EXPORTS = {
    "float.tflite": "",
    "unfamiliar.tflite": "--unfamiliar",
    "int8.tflite": "--int8",
    "micro.tflite": "--format micro",
    "float.onnx": "--format onnx",
    "saved_model": "--format saved_model",
}
generator = np.random.default_rng(0)


def save_with_outputs(model, name, inputs):
    """Save `model` with its outputs. Its weights repeat a pattern, to keep the archive small."""
    for weight in model.trainable_weights:
        pattern = generator.normal(0, np.std(weight.numpy()) or 0.1, 101)
        weight.assign(np.resize(pattern, weight.shape))
    Path(name).parent.mkdir(exist_ok=True)
    model.save(f"{name}.keras")
    outputs = keras.tree.flatten(model.predict_on_batch(inputs))
    np.savez(f"{name}.inputs.npz", *keras.tree.flatten(inputs))
    np.savez(f"{name}.outputs.npz", *outputs)


def write_models():
    images = generator.integers(90, size=(3, 12, 14, 3), dtype="uint8")
    for name in zoo.list_models():
        model = zoo.build_model(name, input_shape=images.shape[1:], classes=3)
        save_with_outputs(model, f"models/{name}", images)
        model.save_weights(f"models/{name}.weights.h5")


def write_layers():
    sys.path[:0] = [str(CHECKOUT / "tests"), str(CHECKOUT / "tests/layers")]
    from test_layer_contract import CASES

    for index, case in enumerate(CASES):
        name = f"layers/{case.layer_class.__name__}-{index}"
        save_with_outputs(case.make_model(), name, case.make_data())


def write_compiled_model():
    from coshkeras.data import load_dataset
    from coshkeras.training import Recipe, fit

    data = load_dataset("photos", image_size=12)
    model = zoo.mlp(data.input_shape, 3, hidden_size=4)
    fit(model, data.train, Recipe(epochs=1, batch_size=8, schedule="cosine", label_smoothing=0.2))
    model.save("compiled.keras")
    images, labels = data.test.images, data.test.labels
    np.savez("compiled.npz", images, labels, model.evaluate(images, labels, verbose=0)[0])


def write_runs():
    for index in range(45):
        pixels = generator.integers(60, size=(17, 19, 3), dtype="uint8")
        pixels[5 * (index % 3) : 5 * (index % 3) + 3] += np.uint8(20 + index)
        Path("photos", "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{'abc'[index % 3]}/{index:02}.png")
    save_checkpoint = CheckpointCallback.on_epoch_end

    def save_and_interrupt(self, epoch, logs):
        save_checkpoint(self, epoch, logs)
        if epoch == 1:
            raise KeyboardInterrupt

    for name, command in COMMANDS.items():
        assert main([*command.split(), "--out", name]) == 0
        with mock.patch.object(CheckpointCallback, "on_epoch_end", save_and_interrupt):
            assert main([*command.split(), "--out", f"interrupted-{name}"]) == 130
        record = json.loads(Path(name, "metrics.json").read_text())
        record["source"] = "photos"  # Instead of this machine's path.
        Path(name, "metrics.json").write_text(json.dumps(record, indent=1))
    Path("commands.json").write_text(json.dumps(COMMANDS))


def write_exports():
    from coshkeras.export import load_exported

    Path("exports").mkdir()
    images = generator.integers(90, size=(3, 12, 12, 3), dtype="uint8")
    for name, options in EXPORTS.items():
        arguments = ["export", "run", "--data", "photos", "--out", f"exports/{name}"]
        assert main([*arguments, *options.split()]) == 0
        scores = training.predict(load_exported(f"exports/{name}"), images)
        np.savez(f"exports/{name}.expected.npz", images=images, scores=scores)


def write_manual():
    Path("manual").mkdir()
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        if blocks := re.findall(
            r"^```(?:python|console|sh)\n.*?^```", page.read_text(), re.S | re.M
        ):
            Path("manual", page.name).write_text("\n".join(blocks))


if __name__ == "__main__":
    with (
        zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_LZMA) as archive,
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
    ):
        keras.utils.set_random_seed(0)
        write_models()
        write_layers()
        write_runs()
        write_compiled_model()
        write_exports()
        write_manual()
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            archive.write(path)
