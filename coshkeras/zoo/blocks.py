"""The parts that several models share: the input, convolutional blocks and the head."""

import random
from dataclasses import dataclass
from typing import Any

from coshkeras.utils.validation import InvalidArgumentError, check_integer, check_number
from coshkeras.zoo.lazy import Tensor, builtin_layers, keras, layers

# The prefix of each layer whose shape depends on the classes. Fine-tuning replaces these layers.
HEAD_PREFIX = "top"
_MAX_FILTERS = 4096


@dataclass(frozen=True)
class ModelIO:
    """A network's input and head, as set by the arguments that every builder takes."""

    images: Tensor
    classes: int
    include_top: bool
    classifier_activation: Any
    value_range: Any

    def scale_images(self, **standardization: Any) -> Tensor:
        """Return the input after `ImageScaling`, which gets the keyword arguments."""
        return layers.ImageScaling(self.value_range, name="scaling", **standardization)(self.images)

    def apply_head(self, features: Tensor, dropout: float = 0.0) -> Tensor:
        """Return the class scores, or `features` unchanged if `include_top` is false."""
        check_number("dropout", dropout, 0, 0.99)
        if not self.include_top:
            return features
        features = apply_dropout(features, dropout, f"{HEAD_PREFIX}_dropout")
        # Half-precision probabilities make the loss unstable, so the head uses the weights' dtype.
        dtype = keras.config.dtype_policy().variable_dtype
        activation = self.classifier_activation
        return keras.layers.Dense(self.classes, activation, dtype=dtype, name=HEAD_PREFIX)(features)


def apply_dropout(x: Tensor, rate: float, name: str, noise_shape: Any = None) -> Tensor:
    """Apply a seeded dropout layer, unless `rate` is 0."""
    if not check_number("dropout", rate, 0, 0.99):
        return x
    # Without a seed, PyTorch draws from a global state that no checkpoint holds.
    return builtin_layers.Dropout(rate, noise_shape, random.randint(1, 10**9), name=name)(x)


def create_image_input(
    input_shape: Any, input_tensor: Tensor, default_shape: tuple[int, ...]
) -> tuple[Any, Tensor]:
    """Return a model's inputs, and the image tensor that its first layer reads."""
    if input_tensor is not None and not keras.backend.is_keras_tensor(input_tensor):
        raise InvalidArgumentError("input_tensor", "must be a Keras tensor", type(input_tensor))
    tensor_shape = None if input_tensor is None else input_tensor.shape[1:]
    shape = tuple(input_shape or tensor_shape or default_shape)
    shape = (*shape, 1) if len(shape) == 2 else shape
    if len(shape) != 3 or None in shape:
        requirement = "must be (height, width, channels), all known, since the filters are fixed"
        raise InvalidArgumentError("input_shape", requirement, shape)
    if input_tensor is None:
        images = keras.Input([check_integer("input_shape", size) for size in shape], name="images")
        return images, images
    if tensor_shape != shape:
        raise InvalidArgumentError("input_tensor", f"must have image shape {shape}", tensor_shape)
    sources = keras.tree.flatten(keras.utils.get_source_inputs(input_tensor))
    return sources[0] if len(sources) == 1 else sources, input_tensor


def downscale_to_fit(x: Tensor, max_size: int | None, name: str) -> Tensor:
    """Downscale the height or width of `x` where it exceeds `max_size`."""
    shape = [min(size, max_size or size) for size in x.shape[1:3]]
    return x if shape == list(x.shape[1:3]) else layers.AreaResizing(*shape, name=name)(x)


def pad_to_size(x: Tensor, min_size: int) -> Tensor:
    """Zero-pad the height and width of `x` symmetrically, to at least `min_size`."""
    totals = [max(min_size - size, 0) for size in x.shape[1:3]]
    padding = [(total // 2, total - total // 2) for total in totals]
    return keras.layers.ZeroPadding2D(padding, name="padding")(x) if any(totals) else x


def create_batch_norm(name: str, epsilon: float = 1e-5, **options: Any) -> keras.layers.Layer:
    """Return a batch norm whose statistics converge within a small data set's few steps."""
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=epsilon, name=name, **options)


def apply_conv_block(
    x: Tensor, filters: int, kernel_size: int, padding: str, name: str, pool: bool = False
) -> Tensor:
    """Apply a bias-free convolution, a max pool if `pool` is set, batch norm and ReLU."""
    check_integer("filters", filters, maximum=_MAX_FILTERS)
    x = keras.layers.Conv2D(filters, kernel_size, padding=padding, use_bias=False, name=name)(x)
    if pool:
        x = keras.layers.MaxPooling2D(name=f"{name}_pool")(x)
    return keras.layers.ReLU(name=f"{name}_relu")(create_batch_norm(f"{name}_norm")(x))


def apply_global_pooling(maps: Tensor, pooling: str) -> Tensor:
    """Pool `maps` as a builder's `pooling` argument specifies. "maps" leaves them unchanged."""
    pools = {"avg": keras.layers.GlobalAveragePooling2D, "max": keras.layers.GlobalMaxPooling2D}
    return pools[pooling](name=f"{pooling}_pool")(maps) if pooling in pools else maps


def sample_dropout(hp: Any) -> float:
    """Draw a dropout rate from KerasTuner's `HyperParameters`."""
    return float(round(hp.Float("dropout", 0.0, 0.6, step=0.05), 2))


def sample_weight_decay(hp: Any) -> dict[str, Any]:
    """Draw a recipe's `weight_decay` from KerasTuner's `HyperParameters`."""
    return {"weight_decay": hp.Float("weight_decay", 1e-3, 0.3, sampling="log")}
