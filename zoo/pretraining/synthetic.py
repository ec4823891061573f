"""Procedural images: dead leaves of random shapes, filled with random textures."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.pretraining.teacher import IMAGE_SIZE

_OVERSAMPLING = 2
_MAX_SHAPE_COUNT = 40
_TEXTURE_COUNT = _PALETTE_SIZE = _PROTOTYPE_COUNT = 4

type Sampler = Callable[..., Any]


def generate_images(count: int, batch_size: int = 20) -> np.ndarray:
    """Return `count` seeded uint8 images of shape (64, 64, 3)."""
    keys = jax.random.split(jax.random.key(0), count)
    generate = jax.jit(jax.vmap(_generate_image))
    return np.concatenate([generate(keys[i : i + batch_size]) for i in range(0, count, batch_size)])


def _create_sampler(key: Any) -> Sampler:
    """Return a function that takes consecutive slices of one draw, which compiles quickly."""
    values = jax.lax.optimization_barrier(jax.random.uniform(key, (4096,)))
    offset = 0

    def sample_uniform(low: Any = 0.0, high: Any = 1.0, count: int | None = None) -> Any:
        nonlocal offset
        start, offset = offset, offset + (count or 1)
        return low + (high - low) * (values[start:offset] if count else values[start])

    return sample_uniform


def _generate_image(key: Any) -> Any:
    noise_key, uniform_key = jax.random.split(key)
    sample = _create_sampler(uniform_key)
    noise = jax.random.normal(noise_key, (_TEXTURE_COUNT + 3, IMAGE_SIZE, IMAGE_SIZE))
    textures = _generate_textures(noise[:_TEXTURE_COUNT], sample)
    frequencies = jnp.hypot(*_get_frequencies())
    smooth = _filter_noise(noise[_TEXTURE_COUNT:], (frequencies + 0.02) ** -sample(1.7, 3))
    size = IMAGE_SIZE * _OVERSAMPLING
    # Smooth noise displaces the coordinates, which makes the outlines irregular.
    warp = jax.image.resize(smooth[:2], (2, size, size), "linear") * 0.05 * sample() ** 2
    y, x = jnp.mgrid[:size, :size] / size + warp
    image, depth = _draw_shapes(y, x, textures, sample)
    image, depth = (
        maps.reshape(IMAGE_SIZE, _OVERSAMPLING, IMAGE_SIZE, _OVERSAMPLING, -1).mean(axis=(1, 3))
        for maps in (image, depth)
    )
    # Shapes cast shadows on those behind them, and the distant ones may be out of focus.
    shadow = (_blur_maps(jnp.roll(depth, 1, axis=0), sample(0.7, 2.5)) - depth).clip(0, 0.3)
    image *= (1 - sample(0, 2.5) * shadow) * jnp.exp(0.3 * sample() * smooth[2, ..., None])
    is_defocused = _blur_maps(1.0 * (depth < sample(-0.6, 0.7)), 1.0)
    image += is_defocused * (_blur_maps(image, sample(0.6, 2)) - image)
    return jnp.rint(255 * image.clip(0, 1)).astype("uint8")


def _get_frequencies() -> tuple[Any, Any]:
    return jnp.fft.fftfreq(IMAGE_SIZE)[:, None], jnp.fft.rfftfreq(IMAGE_SIZE)


def _filter_noise(noise: Any, gain: Any) -> Any:
    """Filter (field, row, column) noise, and standardize each field."""
    fields = jnp.fft.irfft2(jnp.fft.rfft2(noise) * gain)
    return jax.nn.standardize(fields, axis=(1, 2), epsilon=1e-12)


def _blur_maps(maps: Any, sigma: Any) -> Any:
    pixels = jnp.arange(IMAGE_SIZE)
    weights = jax.nn.softmax(-0.5 * ((pixels[:, None] - pixels) / sigma) ** 2)
    return jnp.einsum("ih,hwc,jw->ijc", weights, maps, weights)


def _generate_textures(noise: Any, sample: Sampler) -> Any:
    """Return (texture, row, column) fields: clouds, fibres, weaves, cells, spots or veins."""

    def sample_per_texture(low: float = 0.0, high: float = 1.0) -> Any:
        return sample(low, high, len(noise))[:, None, None]

    rows, columns = _get_frequencies()
    angle = sample_per_texture(0, jnp.pi) * (sample_per_texture() < 0.7)
    u = columns * jnp.cos(angle) + rows * jnp.sin(angle)
    v = rows * jnp.cos(angle) - columns * jnp.sin(angle)
    radius = jnp.hypot(u, v * jnp.exp(2.5 * sample_per_texture() ** 2)) + 0.005
    peak, bandwidth = jnp.exp(sample_per_texture(-3, -1)), jnp.exp(sample_per_texture(-2, 0))
    ring = jnp.exp(-0.5 * (jnp.log(radius / peak) / bandwidth) ** 2)
    lattice = sum(
        jnp.exp(
            -0.5 * (jnp.hypot(abs(along) - peak, across) / sample_per_texture(0.008, 0.03)) ** 2
        )
        for along, across in ((u, v), (v, u))
    )
    kind = sample_per_texture()
    power_law = radius ** -sample_per_texture(0.5, 2)
    x = _filter_noise(noise, jnp.where(kind < 0.5, power_law, jnp.where(kind < 0.8, ring, lattice)))
    shaped = [x, jnp.tanh(4 * x), abs(x), jnp.sin(3 * x), jax.nn.relu(x - 1), jnp.exp(-30 * x * x)]
    choice = sample_per_texture(-2, len(shaped))
    x = jnp.select([choice < index + 1 for index in range(len(shaped))], shaped)
    return jax.nn.standardize(x, axis=(1, 2)) * jnp.sign(sample_per_texture(-1, 1))


def _draw_shapes(y: Any, x: Any, textures: Any, sample: Sampler) -> tuple[Any, Any]:
    """Return the colour and depth of each pixel. Shapes are variations of a few prototypes."""
    count, index = _MAX_SHAPE_COUNT, jnp.arange(_MAX_SHAPE_COUNT)
    prototype = sample(0, sample(1, _PROTOTYPE_COUNT), count).astype("int32") + 1
    prototype = prototype.at[0].set(0)  # The background.

    def sample_by_prototype(low: float = 0.0, high: float = 1.0) -> Any:
        return sample(low, high, _PROTOTYPE_COUNT + 1)[prototype]

    shape_count = count ** sample(-0.1, 1.2)
    radius = (shape_count + 2) ** -0.35 * sample_by_prototype(0.15, 0.7)
    radius *= jnp.exp(sample(-1, 1, count) * sample(0.1, 1))
    elongation = jnp.exp(2 * sample_by_prototype() ** 3)
    angle = sample_by_prototype(0, jnp.pi) * (sample() < 0.6)
    angle += sample(-jnp.pi, jnp.pi, count) * sample(-0.5, 1.5).clip(0, 1)
    margin = 0.35 / shape_count.clip(1) ** 0.5
    geometry = {
        "y": sample(margin, 1 - margin, count),
        "x": sample(margin, 1 - margin, count),
        "cos": jnp.cos(angle) / radius,
        "sin": jnp.sin(angle) / radius,
        "elongation": elongation,
        "squareness": sample_by_prototype(-1.5, 2).clip(0, 1),
        "lobe_count": jnp.floor(2 * 12 ** sample_by_prototype()),
        "lobe_depth": sample_by_prototype(-0.6, 0.6).clip(0),
    }
    geometry = jax.lax.optimization_barrier(geometry)

    def compute_coordinates(y: Any, x: Any, shape: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Return a shape's own axes, and a distance from its centre that is 1 at its outline."""
        dy, dx = y - shape["y"], x - shape["x"]
        u = (dx * shape["cos"] + dy * shape["sin"]) / shape["elongation"]
        v = (dy * shape["cos"] - dx * shape["sin"]) * shape["elongation"]
        distance = jnp.sqrt(u * u + v * v)
        distance += shape["squareness"] * (jnp.maximum(abs(u), abs(v)) - distance)
        lobes = shape["lobe_depth"] * jnp.cos(shape["lobe_count"] * jnp.arctan2(v, u))
        return u, v, distance / (1 + lobes)

    # (shape, row, column), reduced at once to the index of the nearest shape at each pixel.
    distances = compute_coordinates(y, x, jax.tree.map(lambda g: g[:, None, None], geometry))[2]
    visible = jnp.where(index < shape_count, index, 0)[:, None, None]
    top = jnp.max(jnp.where(distances < 1, visible, 0), axis=0)
    u, v, distance = compute_coordinates(y, x, jax.tree.map(lambda g: g[top], geometry))

    palette = sample(0.08, 0.92, _PALETTE_SIZE + 1)[:, None] + sample() ** 1.5 * (
        sample(-0.5, 0.5, 3 * _PALETTE_SIZE + 3).reshape(-1, 3) + sample(-0.15, 0.15, 3)
    )
    jitter = (
        0.3
        * sample()
        * (sample(-1, 1, count)[:, None] + sample(-0.4, 0.4, 3 * count).reshape(-1, 3))
    )
    colours = palette[prototype] + jitter
    core_colours = jnp.roll(palette, 2, axis=0)[prototype] + jitter
    is_core = distance < sample_by_prototype(-1.2, 0.9)[top]
    image = jnp.where(is_core[..., None], core_colours[top], colours[top])
    rows, columns = (
        (axis * IMAGE_SIZE + sample(0, IMAGE_SIZE, count)[top]).astype("int32") % IMAGE_SIZE
        for axis in (y, x)
    )
    texture = textures[(prototype[top] + is_core) % _TEXTURE_COUNT, rows, columns]
    texture *= (0.2 * sample_by_prototype() ** 2 + 0.01)[top]
    shading = sample(-0.15, 0.15) * u + sample(-0.15, 0.15) * v + sample(-0.5, 0.2) * distance**2
    image += texture[..., None] * sample(0.6, 1.4, 3)
    image *= 1 + jnp.where(top > 0, shading, 0)[..., None]
    return image, (top / shape_count.clip(1, count))[..., None]
