"""The scripts in examples/ reach their results, with fewer steps or smaller images."""

from support import assert_close

from coshkeras import zoo
from coshkeras.data import load_dataset
from examples import denoising, encoder_decoder, iq_signals, wavpool_by_hand


def test_modulations_are_classified():
    assert iq_signals.main(steps=150) > 0.8  # Chance accuracy is 0.25.


def test_the_u_net_halves_the_phase_error():
    before, after = encoder_decoder.main(steps=80)
    assert after < before / 2


def test_thresholding_removes_noise():
    before, after = denoising.main(image_size=64)
    assert after > before + 8


def test_wavpool_by_hand_equals_the_zoo_model():
    model = wavpool_by_hand.build_wavpool((28, 28, 1), 10)
    reference = zoo.wavpool(value_range=(0, 255))
    model.set_weights(reference.get_weights())
    images = load_dataset("sample").test.images[:4]
    assert_close(model(images), reference(images))


def test_wavpool_by_hand_learns():
    assert wavpool_by_hand.main(epochs=1) > 0.4  # Chance accuracy is 0.1.
