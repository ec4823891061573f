"""The supernet and the batched proposals give the results of the plain methods."""

import keras
import numpy as np
import pytest
from keras_tuner import HyperParameters
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from support import assert_close, make_stripes

from coshkeras import tuning
from coshkeras.tuning import supernet
from coshkeras.tuning.oracle import maximize_upper_confidence_bound


def train_trial(hypermodel, values, **options):
    split, hp = make_stripes(40), HyperParameters()
    hypermodel.declare_hyperparameters(hp)
    hp.values.update(values)
    keras.utils.set_random_seed(0)
    model = hypermodel.build(hp)
    result = hypermodel.fit(
        hp, model, split.images, split.labels, epochs=2, batch_size=8, **options
    )
    return result, model.get_weights()


@pytest.mark.every_backend
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="it compiles nothing")
@pytest.mark.parametrize(
    ("model", "optimizer", "rate"), [("wavpool", "sgd", 0.1), ("mlp", "adam", 0.001)]
)
def test_trial_in_the_supernet_equals_a_standalone_trial(model, optimizer, rate):
    hypermodel = tuning.ZooHyperModel((8, 8, 1), 3, model=model, space="paper")
    values = {"optimizer": optimizer, "hidden_size": 201, "learning_rate": rate}
    supernet.get_supernet.cache_clear()
    train_trial(
        hypermodel, values | {"hidden_size": 300, "hidden_scaling": False, "learning_rate": 0.8}
    )
    shared = train_trial(hypermodel, values)
    standalone = train_trial(hypermodel, values, callbacks=[keras.callbacks.Callback()])
    assert supernet.get_supernet.cache_info()[:2] == (1, 1)  # Hits and misses.
    assert shared[0] == pytest.approx(standalone[0])
    assert_close(shared[1], standalone[1], 1e-4)


def test_custom_spaces_do_not_use_the_supernet():
    class CustomHyperModel(tuning.WavPoolHyperModel):
        pass

    assert not CustomHyperModel(space="paper").shares_networks
    assert not tuning.WavPoolHyperModel().shares_networks
    assert not tuning.WavPoolHyperModel(space="paper", fixed={"dropout": 0.5}).shares_networks


@pytest.mark.parametrize("seed", range(3))
def test_proposal_has_a_higher_bound_than_random_points(seed):
    rng = np.random.default_rng(seed)
    points = rng.random((12, 3))
    process = GaussianProcessRegressor(kernels.Matern(0.4, "fixed", 2.5), normalize_y=True)
    process.fit(points, np.sin(5 * points).sum(axis=1))
    candidates = np.vstack(
        [maximize_upper_confidence_bound(process, 2.6, rng), rng.random((20_000, 3))]
    )
    mean, std = process.predict(candidates, return_std=True)
    assert (mean + 2.6 * std).argmax() == 0
