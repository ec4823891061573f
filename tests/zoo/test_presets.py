"""The trained weights in the package."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from support import to_numpy

from coshkeras import zoo
from coshkeras.data import load_dataset
from coshkeras.data.images.resize import resize_arrays
from coshkeras.export import export, load_exported
from coshkeras.training import Recipe, train
from coshkeras.zoo.presets import find_model

# Each preset's first ten outputs for the first three test images of the sample. Those of a backbone
# are its mean maps.
PINNED = json.loads(Path(__file__).with_name("preset_outputs.json").read_text())
TEST = load_dataset().test


def test_every_preset_is_pinned():
    assert set(PINNED) == {f"{preset.model}:{preset.name}" for preset in zoo.list_presets()}


@pytest.mark.every_backend
@pytest.mark.parametrize("name", PINNED)
def test_outputs_are_pinned(name):
    preset = find_model(name)
    arguments = {} if preset.class_names else {"include_top": False, "pooling": "avg"}
    model = zoo.build_model(preset.model, weights=preset.name, **arguments)
    images = resize_arrays(TEST.images[:3], model.input_shape[1:3], model.input_shape[3])
    np.testing.assert_allclose(to_numpy(model(images))[:, :10], PINNED[name], atol=1e-4)


@pytest.mark.parametrize("builder", ["tiny_coshnet", "shearnet", "wavpool"])
def test_int8_keeps_the_accuracy(builder, tmp_path):
    model = zoo.build_model(builder, weights="fashion_mnist")
    export(model, tmp_path / "file", int8=True, calibration_images=load_dataset().train.images)
    float_accuracy, int8_accuracy = (
        np.mean(scores.argmax(axis=1) == TEST.labels)
        for scores in (
            model.predict(TEST.images, verbose=0),
            load_exported(tmp_path / "file", "litert")(TEST.images),
        )
    )
    assert float_accuracy > 0.89
    assert int8_accuracy > float_accuracy - 0.01  # The resolution of 1,000 test images.


def test_preset_rejects_conflicting_arguments():
    with pytest.raises(ValueError, match="needs classes=10"):
        zoo.shearnet(classes=3, weights="mnist")
    assert zoo.shearnet(classes=3, weights="mnist", include_top=False).output_shape == (None, 1600)


def test_checksum_mismatch_raises():
    with pytest.raises(ValueError, match="checksum"):
        dataclasses.replace(zoo.list_presets()[0], sha256="0").get_weights_path()


def test_fine_tuning_keeps_the_value_range_of_a_preset():
    data = load_dataset().with_train_size(20)
    run = train("wavpool", data, Recipe(epochs=1), arguments={"weights": "mnist"})
    assert run.model.get_layer("scaling").value_range == "peak"
