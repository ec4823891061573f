"""Wavelet layers against PyWavelets, and WavPool's steps against NumPy."""

import numpy as np
import pytest
import pywt
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import compute_pyramid
from support import assert_close, random_normal, randomize_weights

from coshkeras import layers

sides = st.integers(2, 45)
# The discrete Meyer filters are a truncation, and do not invert exactly even in PyWavelets.
wavelets = st.sampled_from([name for name in pywt.wavelist(kind="discrete") if name != "dmey"])


@given(sides, sides, st.integers(1, 3))
def test_haar_matches_pywavelets(height, width, channels):
    x = random_normal(2, height, width, channels)
    assert_close(layers.HaarMRD()(x), compute_pyramid(x, "haar", None))


@settings(max_examples=25)
@given(sides, sides, wavelets, st.sampled_from(["symmetric", "periodization", "zero", "reflect"]))
@pytest.mark.filterwarnings("ignore:Level value")
def test_any_wavelet_matches_pywavelets_and_inverts(height, width, wavelet, mode):
    x, layer = random_normal(2, height, width, 2), layers.WaveletMRD(wavelet, mode=mode)
    pyramid = layer(x)
    assert_close(pyramid, compute_pyramid(x, wavelet, len(pyramid) - 1, mode))
    assert_close(layer.inverse(pyramid), x, 1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize("shape", [(1, 25, 31, 1), (3, 160, 64, 3)])
@pytest.mark.parametrize("wavelet", ["haar", "bior4.4"])
def test_round_trip_keeps_sizes_and_channels(shape, wavelet):
    x, layer = random_normal(*shape), layers.WaveletMRD(wavelet)
    pyramid = layer(x)
    assert_close(pyramid, compute_pyramid(x, wavelet, None))
    assert_close(layer.inverse(pyramid), x)


def test_maximum_level_works_and_one_more_raises():
    x = random_normal(1, 28, 28, 1)
    assert [level.shape[1] for level in layers.HaarMRD(4)(x)] == [2, 2, 4, 7, 14]
    with pytest.raises(ValueError, match="at most 4 for haar on a 28x28"):
        layers.HaarMRD(5)(x)


@pytest.mark.every_backend
def test_microwav_is_three_dense_layers():
    x, layer = random_normal(2, 3, 4, 6), layers.MicroWav(5)
    layer.build(x.shape)
    kernel, bias = randomize_weights(layer).get_weights()
    expected = [x[..., 2 * o : 2 * o + 2].reshape(2, -1) @ kernel[o] + bias[o] for o in range(3)]
    assert_close(layer(x), np.stack(expected, axis=1))


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from(["max", "average"]),
)
def test_pooling_matches_numpy(widths, size, stride, mode):
    levels = [random_normal(2, 3, width, seed=seed) for seed, width in enumerate(widths)]
    padded = [np.pad(x, ((0, 0), (0, 0), (max(widths) - x.shape[2], 0))) for x in levels]
    block = np.stack(padded, axis=-1).swapaxes(1, 2)
    window = np.minimum(block.shape[1:], size)
    cubes = np.lib.stride_tricks.sliding_window_view(block, window, axis=(1, 2, 3))
    expected = (np.max if mode == "max" else np.mean)(cubes, axis=(4, 5, 6))
    pooled = layers.WavPool3D(size, stride, mode)(levels)
    assert_close(pooled, expected[:, ::stride, ::stride, ::stride])
