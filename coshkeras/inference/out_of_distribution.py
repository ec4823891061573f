"""Out-of-distribution detection: the Mahalanobis distance from an image's features to each class.

The features are fixed statistics of tone, colour and texture, and the mean maps of the model's
early layers if it has any. Its last maps are left out: they fit the training images better than
new ones, so a threshold set on them would flag too many. The statistics have no cheap integer
form, so an integer export uses a second detector, of the maps alone.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from coshkeras.data.dataset import Split
from coshkeras.utils.validation import InvalidArgumentError, check_settings
from coshkeras.utils.value_range import infer_max_value, infer_value_range

FALSE_POSITIVE_RATE = 0.05
MEAN_OFFSET = 0.01  # Limits the slope of the root, which would amplify an integer file's rounding.
_FEATURE_SHRINKAGE = 0.05
_PERCENTILES = np.arange(101)
_MAX_IMAGES, _FOLD_COUNT = 2000, 10
_SCALE_COUNT, _CENTRE_SCALE_COUNT = 5, 2
_VALUES_PER_CHUNK = 2**18
_EPSILON = 1e-3  # A quarter of an 8-bit grey level.


@dataclass(frozen=True, eq=False)
class OutOfDistributionDetector:
    """A Gaussian model of each class's features, with a shared covariance.

    Attributes:
        white: The value of a white pixel, or `None` in a format-2 file that infers it per image.
        mean: The mean of the training images' features.
        whitening: Maps centred features to a space in which the threshold is a distance of 1.
        centres: Each class's mean in that space.
        overlap: The fraction of held-out training images that are nearest to another class.
        layers: The layers whose mean maps follow `compute_statistics` in the features.
        radii: The divisor of the distance to each class, which evens out their false positives.
        percentiles: The percentiles 0 to 100 of held-out training images' scores.
        has_statistics: Whether the features begin with `compute_statistics`.
        maps_only: The config of a detector of the same `layers` without the statistics.
    """

    white: float | None
    mean: np.ndarray
    whitening: np.ndarray
    centres: np.ndarray
    overlap: float = 0.0
    layers: list[str] = field(default_factory=list)
    radii: np.ndarray | None = None
    percentiles: np.ndarray | None = None
    has_statistics: bool = True
    maps_only: dict[str, Any] | None = None

    @classmethod
    def fit(
        cls,
        train: Split,
        layers: Sequence[str] = (),
        compute_features: Callable[[np.ndarray], np.ndarray] | None = None,
        *,
        has_statistics: bool = True,
    ) -> Self | None:
        """Fit a detector, or return `None` if `train` is all duplicates or all one group.

        Args:
            train: The training images.
            layers: The names of the model's layers to use, if any.
            compute_features: A function from images to `pool_maps` of those layers.
            has_statistics: Whether to use the fixed statistics too.
        """
        indices = np.random.default_rng(0).permutation(len(train))[:_MAX_IMAGES]
        group_ids = np.unique(train.units()[indices], return_inverse=True)[1]
        if not group_ids.any():
            return None
        sample, max_value = train.take(indices), max(map(abs, infer_value_range(train.images)))
        labels = np.unique(sample.labels, return_inverse=True)[1]
        blocks = [compute_features(sample.images)] if compute_features else []
        features = (
            _prepend_statistics(sample.images, max_value, blocks) if has_statistics else blocks[0]
        )
        shrinkage = _FEATURE_SHRINKAGE if compute_features else 0.0

        # The threshold is cross-validated, since it applies to images that were not fitted.
        folds = np.random.default_rng(0).permutation(group_ids.max() + 1)[group_ids] % _FOLD_COUNT
        distances = np.full((len(labels), labels.max() + 1), np.inf)
        for is_held_out in (folds == fold for fold in np.unique(folds)):
            fitted = cls._fit_gaussians(features[~is_held_out], labels[~is_held_out], shrinkage)
            cells = np.ix_(is_held_out, np.unique(labels[~is_held_out]))
            distances[cells] = fitted._compute_distances(features[is_held_out])
        radii = _estimate_radii(distances, labels)
        scores = (distances / radii).min(axis=1)
        threshold = max(float(np.quantile(scores, 1 - FALSE_POSITIVE_RATE, method="weibull")), 1)

        detector = cls._fit_gaussians(features, labels, shrinkage)
        detector = replace(
            detector,
            white=max_value,
            whitening=detector.whitening / threshold,
            centres=detector.centres / threshold,
            overlap=float(np.mean(distances.argmin(axis=1) != labels)),
            layers=list(layers),
            has_statistics=has_statistics,
            radii=radii,
            percentiles=np.percentile(scores, _PERCENTILES, method="weibull") / threshold,
        )
        return cls.from_config(detector.get_config())  # Rounded, as it will be once saved.

    @classmethod
    def _fit_gaussians(cls, features: np.ndarray, labels: np.ndarray, shrinkage: float) -> Self:
        """Fit class means and the within-class covariance, with a prior worth one image.

        `shrinkage` is the fraction of the mean variance that is added to every direction.
        """
        features = features.astype("float64")
        mean, deviation = features.mean(axis=0), features.std(axis=0) + 0.01
        standardized = (features - mean) / deviation
        classes, class_indices = np.unique(labels, return_inverse=True)
        centres = np.stack([standardized[labels == label].mean(axis=0) for label in classes])
        residuals = standardized - centres[class_indices]
        ridge = 1 / len(features) + shrinkage * np.mean(residuals**2)
        covariance = residuals.T @ residuals / len(features) + ridge * np.eye(len(mean))
        whitening = np.linalg.cholesky(np.linalg.inv(covariance))
        return cls(None, mean, whitening / deviation[:, None], centres @ whitening)

    def score_features(self, features: Any, xp: Any = np) -> Any:
        """Return each image's distance to the nearest class. Above 1 is out of distribution.

        `xp` is NumPy or `keras.ops`, and `features` is a float32 array of that library.
        """
        distances = self._compute_distances(features, xp)
        return xp.min(distances if self.radii is None else distances / self.radii, axis=1)

    def compute_scores(self, images: Any, xp: Any = np, maps: Sequence[Any] = ()) -> Any:
        """Apply `score_features` to float32 `images`, given the `maps` of `layers` for them."""
        blocks = [compute_statistics(images, self.white, xp)] if self.has_statistics else []
        blocks += [pool_maps(maps, xp)] if maps else []
        return self.score_features(xp.concatenate(blocks, axis=1), xp)

    def score_images(self, images: np.ndarray, *pooled_maps: np.ndarray) -> np.ndarray:
        """Score any number of images of any type, given the `pool_maps` of any `layers`."""
        if not len(images):
            return np.zeros(0)
        if not self.has_statistics:
            return np.asarray(self.score_features(*pooled_maps))
        max_value = self.white or (255 if images.dtype == "uint8" else None)
        return np.asarray(self.score_features(_prepend_statistics(images, max_value, pooled_maps)))

    def get_threshold(self, false_positive_rate: float | None = None) -> float:
        """Return the score above which this fraction of in-distribution images lies."""
        if false_positive_rate is None or false_positive_rate == FALSE_POSITIVE_RATE:
            return 1.0
        check_settings(false_positive_rate=false_positive_rate)
        if self.percentiles is None:
            requirement = "cannot be set for a model from 0.2.0, which must be trained again"
            raise InvalidArgumentError("false_positive_rate", requirement, false_positive_rate)
        return float(np.interp(100 * (1 - false_positive_rate), _PERCENTILES, self.percentiles))

    def _compute_distances(self, features: Any, xp: Any = np) -> Any:
        points = xp.matmul(features - self.mean, self.whitening)
        # The expanded square needs no array of shape (image, class, feature).
        norms = xp.sum(points * points, axis=1, keepdims=True) + np.sum(self.centres**2, axis=1)
        return xp.sqrt(xp.maximum(norms - 2 * xp.matmul(points, self.centres.T), 0.0))

    def get_config(self) -> dict[str, Any]:
        """Return the fields as JSON values, with arrays rounded to six decimals."""
        return {
            name: value.astype("float64").round(6).tolist()
            if isinstance(value, np.ndarray)
            else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        names = "mean", "whitening", "centres", "radii", "percentiles"
        arrays = {name: np.array(config[name], "float32") for name in names if config.get(name)}
        return cls(**{**config, **arrays})


def _estimate_radii(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each class's RMS distance to its own images, relative to that of all classes."""
    squares = distances[np.arange(len(labels)), labels] ** 2
    is_scored = np.isfinite(squares)  # Not so for a class that lies wholly in one fold.
    squares, labels = squares[is_scored] + _EPSILON, labels[is_scored]
    relative = squares / squares.mean() if len(squares) else squares
    sums, counts = (np.bincount(labels, x, distances.shape[1]) for x in (relative, None))
    return np.asarray(np.sqrt((sums + 1) / (counts + 1)))  # With a prior worth one image.


def pool_maps(maps: Sequence[Any], xp: Any = np) -> Any:
    """Return the features of several layers' `maps`: the square roots of their means."""
    means = xp.concatenate([xp.mean(x, axis=(1, 2)) for x in maps], axis=1)
    return xp.sqrt(xp.maximum(means, 0.0) + MEAN_OFFSET)


def compute_statistics(images: Any, max_value: float | None, xp: Any = np) -> Any:
    """Return a few dozen statistics of each image: its tones, and its edges at each scale."""

    def compute_mean(x: Any) -> Any:
        return xp.mean(x, axis=(1, 2))

    def compute_log_mean(x: Any) -> Any:
        return xp.log(compute_mean(x) + _EPSILON)

    def crop_centre(x: Any) -> Any:
        height, width = x.shape[1:3]
        return x[:, height // 4 : height - height // 4, width // 4 : width - width // 4]

    x = images / (
        max_value or infer_max_value(xp.max(xp.abs(images), (1, 2, 3), keepdims=True), xp)
    )
    channels = [x[..., index : index + 1] for index in range(min(x.shape[3], 3))]
    colours = [first - second for first, second in itertools.pairwise(channels)]
    planes = xp.concatenate([xp.mean(x, axis=3, keepdims=True), *colours], axis=3)
    contrast = compute_log_mean(xp.abs(planes - xp.mean(planes, axis=(1, 2), keepdims=True)))
    means = compute_mean(planes)
    statistics = [means, compute_mean(crop_centre(planes)) - means, contrast]
    for scale in range(_SCALE_COUNT):
        if min(planes.shape[1:3]) < 2:
            break
        # The four corners of each 2x2 window, and its Haar details.
        a, b, c, d = planes[:, :-1, :-1], planes[:, :-1, 1:], planes[:, 1:, :-1], planes[:, 1:, 1:]
        horizontal, vertical, diagonal = map(xp.abs, (a + b - c - d, a - b + c - d, a - b - c + d))
        edges, planes = horizontal + vertical + diagonal, ((a + b + c + d) / 4)[:, ::2, ::2]
        statistics.append(compute_log_mean(edges) - contrast)
        contrast = compute_log_mean(edges)
        # For the grey plane only: the edges' orientation, sparsity and position.
        texture = [compute_log_mean(horizontal[..., :1]), compute_log_mean(diagonal[..., :1])]
        texture.append(compute_mean(xp.log(edges[..., :1] + 8 * _EPSILON)))
        if scale < _CENTRE_SCALE_COUNT:
            texture.append(compute_log_mean(crop_centre(edges[..., :1])))
        statistics += [statistic - contrast[:, :1] for statistic in texture]
    return xp.concatenate(statistics, axis=1)


def _prepend_statistics(
    images: np.ndarray, max_value: float | None, features: Sequence[np.ndarray]
) -> np.ndarray:
    step = max(1, _VALUES_PER_CHUNK // math.prod(images.shape[1:]))
    chunks = (images[i : i + step].astype("float32") for i in range(0, len(images), step))
    return np.hstack([np.vstack([compute_statistics(x, max_value) for x in chunks]), *features])
