"""A linear probe that tests, on training images alone, whether an augmentation preserves labels.

A ridge classifier on the frozen features of `shearlite_medium:synthetic`, which any user may use,
is fitted to the images and their augmented copies. It is scored on each original image, with that
image and its copy left out. The margins fall if the augmentation turns one class into another, and
rise if it is a symmetry.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import keras
import numpy as np
from scipy.spatial import distance

from coshkeras import zoo
from coshkeras.data import Split
from coshkeras.data.images.reader import ImageReader, compute_default_size
from coshkeras.layers import AreaResizing
from coshkeras.ops.tensors import Tensor
from coshkeras.training.augmentation import Augmentation
from coshkeras.training.batches import cast_images
from coshkeras.utils.value_range import infer_value_range
from coshkeras.zoo.models.shearlite_family import DEFAULT_MEMBER

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _SAMPLE_FRACTION = 300, 1000, 1 / 20
_MIN_IMAGES_PER_CLASS = 10
_PRESET = "synthetic"
_MAX_PAIRS = 200
_SHIFT_FRACTION = 1 / 16
_THUMBNAIL_SIZE, _THUMBNAIL_GAIN = 8, 10  # So few features need much less regularization.
_BATCH_SIZE = 50
_RIDGE_PENALTY = 0.1  # For vectors with a mean squared norm of 1.
_MIN_STD = 0.01  # Keeps the rounding noise of a constant feature small.
_MAX_MARGIN_LOSS = 0.08  # A perfect classifier has a margin of 1.
_MAX_RELATIVE_PAIR_LOSS = 0.12
# A shift costs a linear classifier of aligned images up to 15%, and 80% if position is the class.
_MAX_RELATIVE_SHIFT_LOSS = 0.35
_SIGNIFICANT_Z_SCORE = 2


class AugmentationEffect(NamedTuple):
    """The effect of an augmentation on the probe.

    Attributes:
        gain: The increase of the mean margin, in standard errors.
        is_harmful: Whether the margin of any class or pair of classes falls significantly.
        discriminator_accuracy: How often a second ridge classifier ranks an augmented copy as
            more likely augmented than its original. It is 0.5 if both have one distribution.
    """

    gain: float
    is_harmful: bool
    discriminator_accuracy: float


class LinearProbe:
    """The ridge classifier, on a class-balanced sample of a split.

    Attributes:
        images: That sample.
        shift: The translation, in pixels, that is tested as an augmentation.
        separates_all_pairs: Whether it significantly separates each pair of classes. If not, it
            cannot detect harm to that pair.
        depends_on_sharpness: Whether sharpness alone separates a pair better than it does.
        prefers_fixed_features: Whether the fixed feature maps significantly beat the pretrained
            ones. The images are then spatially aligned.
    """

    def __init__(self, split: Split) -> None:
        sample = sample_balanced(split)
        self.images = cast_images(sample.images)
        self._labels = np.unique(sample.labels, return_inverse=True)[1]
        self.shift = round(_SHIFT_FRACTION * min(self.images.shape[1:3]))
        self._extractor = _build_feature_extractor(self.images)
        self._features = _extract_features(self._extractor, self.images)
        blocks = _standardize_features(self._features, self._features)
        self._vectors = np.hstack(blocks) / math.sqrt(len(blocks))
        kernel = compute_kernel(self._vectors)
        self._margins = compute_leave_one_out_margins(kernel, self._labels)
        fixed, pretrained = (
            compute_leave_one_out_margins(compute_kernel(x), self._labels) for x in blocks[:2]
        )
        self.prefers_fixed_features = _is_positive(fixed - pretrained)
        self._pair_masks = _select_pairs(self._vectors, self._labels)
        self._pair_margins = self._compute_pair_margins(kernel)
        self.separates_all_pairs = all(map(_is_positive, self._pair_margins))
        by_sharpness = self._compute_pair_margins(compute_kernel(_measure_sharpness(self.images)))
        self.depends_on_sharpness = any(
            _is_positive(margins) and margins.mean() > reference.mean()
            for margins, reference in zip(by_sharpness, self._pair_margins, strict=True)
        )

    @cached_property
    def depends_on_position(self) -> bool:
        """Whether shifts do harm, and a thumbnail separates the classes about as well."""
        size = [min(side, _THUMBNAIL_SIZE) for side in self.images.shape[1:3]]
        grey = self.images.mean(axis=3, keepdims=True, dtype="float32")
        thumbnails = [
            ImageReader((size[0], size[1]), 1).convert_arrays(grey).reshape(len(grey), -1, 1)
        ]
        (vectors,) = _standardize_features(thumbnails, thumbnails)
        margins = compute_leave_one_out_margins(
            compute_kernel(_THUMBNAIL_GAIN * vectors), self._labels
        )
        return not (
            _is_positive(self._margins - margins) or self.allows_augmentation(shift=self.shift)
        )

    def is_as_good_on(self, copies: np.ndarray) -> bool:
        """Return whether `copies` of `images`, of any size, separate every class as well."""
        other = LinearProbe(Split(copies, self._labels))
        gains = other._margins - self._margins
        is_worse = _is_positive(-gains) or self._is_harmful(gains)
        return other.separates_all_pairs and not is_worse

    def allows_augmentation(self, **fields: Any) -> bool:
        """Return whether the `Augmentation` with these fields does no harm."""
        augmentation = Augmentation(**fields)
        parameters = augmentation.sample_parameters(np.random.default_rng(0), len(self.images))
        augmented = augmentation.transform_images(self.images.copy(), parameters)
        max_loss = _MAX_RELATIVE_SHIFT_LOSS if augmentation.shift else _MAX_RELATIVE_PAIR_LOSS
        return not self.measure_effect(augmented, max_loss).is_harmful

    def measure_effect(
        self, augmented: np.ndarray, max_pair_loss: float = _MAX_RELATIVE_PAIR_LOSS
    ) -> AugmentationEffect:
        """Measure the effect of also fitting `augmented`, which has a copy of each of `images`."""
        blocks = _standardize_features(
            _extract_features(self._extractor, augmented), self._features
        )
        kernel = compute_kernel(self._vectors, np.hstack(blocks) / math.sqrt(len(blocks)))
        gains = compute_leave_one_out_margins(kernel, self._labels) - self._margins
        pairs = zip(self._pair_margins, self._compute_pair_margins(kernel), strict=True)
        is_harmful = (
            self._is_harmful(gains)
            or self._is_harmful(self._compute_colour_gains(augmented))
            or any(_is_harmful_to_pair(before, after, max_pair_loss) for before, after in pairs)
        )
        is_copy = np.repeat([[-1.0], [1.0]], len(augmented), axis=0)
        scores = _compute_leave_one_out_scores(kernel, is_copy)
        accuracy = float(np.mean(scores[:, 1] > scores[:, 0]))
        return AugmentationEffect(compute_z_score(gains), is_harmful, accuracy)

    def _compute_pair_margins(self, kernel: np.ndarray) -> list[np.ndarray]:
        """Return the margins of a binary classifier for each pair of classes."""
        margins = []
        for mask in self._pair_masks:
            rows, labels = np.tile(mask, 2), self._labels[mask]
            pair_kernel = kernel[np.ix_(rows, rows)]
            margins.append(compute_leave_one_out_margins(pair_kernel, labels == labels.max()))
        return margins

    def _is_harmful(self, gains: np.ndarray) -> bool:
        by_class = (gains[self._labels == label] for label in np.unique(self._labels))
        return any(_is_positive(-x - _MAX_MARGIN_LOSS) for x in (gains, *by_class))

    def _compute_colour_gains(self, augmented: np.ndarray) -> np.ndarray:
        """Return the margin gains on mean colours alone, which the other features outweigh."""
        means = np.stack([x.mean(axis=(1, 2), dtype="float64") for x in (self.images, augmented)])
        colours, copies = (means - means[0].mean(axis=0)) / (means[0].std(axis=0) + 1e-12)
        before, after = (
            compute_leave_one_out_margins(compute_kernel(colours, x), self._labels)
            for x in (colours, copies)
        )
        return np.asarray(after - before)


_PROBES: WeakKeyDictionary[Split, LinearProbe] = WeakKeyDictionary()


def get_linear_probe(split: Split) -> LinearProbe:
    """Return the split's cached probe, which informs both the model and the recipe."""
    if split not in _PROBES:
        _PROBES[split] = LinearProbe(split)
    return _PROBES[split]


def measure_margins(images: np.ndarray, labels: np.ndarray, stem_strides: int) -> np.ndarray:
    """Return each image's leave-one-out margin on the pretrained maps' means and maxima."""
    images = cast_images(images)
    arguments = {"weights": _PRESET, "stem_strides": stem_strides, "pooling": "maps"}
    backbone = _build_backbone(keras.Input(images.shape[1:]), images, DEFAULT_MEMBER, **arguments)
    backbone.jit_compile = False  # Compiling would take longer than these few batches.
    maps, means = _extract_features(backbone, images)
    pooled = [np.concatenate([means, maps.max(axis=1, keepdims=True)], axis=2)]
    (vectors,) = _standardize_features(pooled, pooled)
    labels = np.unique(labels, return_inverse=True)[1]
    return compute_leave_one_out_margins(compute_kernel(vectors), labels)


def _extract_features(extractor: keras.Model, images: np.ndarray) -> list[np.ndarray]:
    """Return the extractor's maps, then their means, as (image, position, channel)."""
    batches = np.array_split(images, math.ceil(len(images) / _BATCH_SIZE))
    outputs = zip(
        *(keras.tree.flatten(extractor.predict_on_batch(x)) for x in batches), strict=True
    )
    maps = [np.concatenate(x).reshape(len(images), -1, x[0].shape[-1]) for x in outputs]
    return [*maps, *(x.mean(axis=1, keepdims=True) for x in maps)]


def _standardize_features(
    features: list[np.ndarray], references: list[np.ndarray]
) -> list[np.ndarray]:
    """Flatten each block to vectors of about unit norm, with equal variance per channel."""
    blocks = []
    for block, reference in zip(features, references, strict=True):
        std = np.sqrt(reference.var(axis=0).mean(axis=0)) + _MIN_STD
        vectors = ((block - reference.mean(axis=0)) / std).reshape(len(block), -1)
        blocks.append(vectors / math.sqrt(vectors.shape[1]))
    return blocks


def compute_kernel(vectors: np.ndarray, copies: np.ndarray | None = None) -> np.ndarray:
    """Return the Gram matrix of `vectors` followed by their `copies`, or by themselves."""
    if copies is None:
        return np.tile(vectors @ vectors.T, (2, 2))
    stacked = np.vstack([vectors, copies])
    return np.asarray(stacked @ stacked.T)


def compute_leave_one_out_margins(kernel: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's true-class score minus its best other, with it and its copy left out."""
    is_true_class = labels[:, None] == np.arange(labels.max() + 1)
    targets = np.tile(is_true_class - is_true_class.mean(axis=0), (2, 1))
    scores = _compute_leave_one_out_scores(kernel, targets)[:, 0]
    return np.asarray(scores[is_true_class] - scores.max(axis=1, where=~is_true_class, initial=-1))


def _compute_leave_one_out_scores(kernel: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (image, original or copy, target) scores from ridge regression on all other images.

    One inverse G of the system gives every such fit: the residuals of a left-out image and its
    copy are their 2x2 block of G, solved against their rows of G·targets.
    """
    inverse = np.linalg.inv(kernel + 1 + _RIDGE_PENALTY * np.eye(len(kernel)))  # 1 fits a bias.
    rows = np.arange(len(kernel)).reshape(2, -1).T
    blocks = inverse[rows[..., None], rows[:, None]]
    return np.asarray(targets[rows] - np.linalg.solve(blocks, (inverse @ targets)[rows]))


def _is_harmful_to_pair(before: np.ndarray, after: np.ndarray, max_loss: float) -> bool:
    """Compare the loss of margin with the pair's own margin, which may be small to begin with."""
    is_large = after.mean() < (1 - max_loss) * before.mean()
    return bool(is_large and _is_positive(before) and _is_positive(before - after))


def _measure_sharpness(images: np.ndarray) -> np.ndarray:
    """Return standardized log ratios of the curvature at lags of 1 and 2 pixels, and of 2 and 4.

    The network's features are nearly invariant to a slight blur, which training can still detect.
    """
    grey = images.mean(axis=3, dtype="float32")
    curvatures = [
        sum(
            abs(np.roll(grey, lag, axis) + np.roll(grey, -lag, axis) - 2 * grey).mean(axis=(1, 2))
            for axis in (1, 2)
        )
        for lag in (1, 2, 4)
    ]
    ratios = np.diff(np.log(np.add(curvatures, 1e-12)), axis=0).T
    return np.asarray((ratios - ratios.mean(axis=0)) / (ratios.std(axis=0) + _MIN_STD))


def _select_pairs(vectors: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return an image mask for each pair of classes, or for the `_MAX_PAIRS` closest pairs."""
    means = np.stack([vectors[labels == label].mean(axis=0) for label in np.unique(labels)])
    pairs = np.transpose(np.triu_indices(len(means), k=1))
    return [np.isin(labels, pair) for pair in pairs[distance.pdist(means).argsort()[:_MAX_PAIRS]]]


def _is_positive(values: np.ndarray) -> bool:
    """Return whether the mean of `values` is significantly above zero."""
    return compute_z_score(values) > _SIGNIFICANT_Z_SCORE


def compute_z_score(values: np.ndarray) -> float:
    """Return the mean in units of its standard error, or 0 for a single value."""
    if len(values) < 2:
        return 0.0
    return float(values.mean() / (values.std(ddof=1) / np.sqrt(len(values)) + 1e-6))


def sample_balanced(split: Split) -> Split:
    """Return a seeded sample of 300 to 1,000 images, with equally many of each class."""
    shuffled = np.random.default_rng(0).permutation(len(split))
    members = [shuffled[split.labels[shuffled] == label] for label in np.unique(split.labels)]
    size = min(max(round(_SAMPLE_FRACTION * len(split)), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    count = max(size // len(members), _MIN_IMAGES_PER_CLASS)
    indices = np.concatenate([class_indices[:count] for class_indices in members])
    return split.take(np.sort(indices[:_MAX_SAMPLE_SIZE]))


def _build_backbone(
    inputs: Tensor, images: np.ndarray, model: str, **arguments: Any
) -> keras.Model:
    """Build a zoo model on `inputs`, converted to one or three channels, for these `images`."""
    x = inputs if inputs.shape[-1] in (1, 3) else keras.ops.mean(inputs, axis=-1, keepdims=True)
    arguments |= {"include_top": False, "value_range": infer_value_range(images)}
    return zoo.build_model(model, input_tensor=x, **arguments)


def _build_feature_extractor(images: np.ndarray) -> keras.Model:
    """Build a model from `images` to fixed and pretrained maps, of at most the default size."""
    inputs = keras.Input(images.shape[1:])
    size = compute_default_size([images.shape[1:3]])
    x = inputs if size == images.shape[1:3] else AreaResizing(*size)(inputs)
    # The stem of `shearlite` has coarser scales than the family's, which show alignment better.
    stem = _build_backbone(x, images, "shearlite").get_layer("features").output
    backbone = _build_backbone(x, images, DEFAULT_MEMBER, weights=_PRESET)
    extract_maps = keras.Model(inputs, zoo.feature_maps(backbone))  # Nested: layer names repeat.
    fixed = keras.layers.AveragePooling2D(4, padding="same")(stem)
    return keras.Model(inputs, [fixed, extract_maps(inputs)])
