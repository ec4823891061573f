"""Attribution maps: which regions of an image support its predicted class."""

import itertools

import numpy as np

from coshkeras.inference.predictor import ArrayFunction, Model, Predictor, as_predictor
from coshkeras.utils.validation import InvalidArgumentError

_PATCH_FRACTION, _POSITIONS_PER_AXIS = 0.25, 9
_SHIFTS_PER_AXIS, _MAX_CELLS_PER_AXIS = 4, 8


def explain(model: Model, image: np.ndarray) -> np.ndarray:
    """Return a (height, width) attribution map for the class that `model` predicts for `image`.

    Values are in log-odds, and are negative where a region counts against the class. For a Keras
    model with feature maps, this is a class activation map. For any other model or an opened
    export, it is an occlusion map, which can mistake the occluding patch for a defect.
    """
    image = np.atleast_3d(image)
    predictor = as_predictor(model, image.shape)
    if len(predictor.class_names) == 1:
        requirement = "must have at least 2 classes to explain"
        raise InvalidArgumentError("model", requirement, predictor.class_names)
    image = predictor.prepare_images(image[None])[0]
    if stages := predictor.feature_stages:
        return compute_activation_map(*stages, image)
    return compute_occlusion_map(predictor, image)


def compute_activation_map(
    compute_maps: ArrayFunction, classify_maps: ArrayFunction, image: np.ndarray
) -> np.ndarray:
    """Return the drop in log-odds when each cell of the feature maps is replaced by their mean.

    For a head that averages the maps, this is the class activation map of Zhou et al. (2016), less
    its mean. It also holds for any other head. The maps are coarse, so the result is averaged over
    shifts of the image by fractions of a cell.

    Args:
        compute_maps: A function from images to the last feature maps.
        classify_maps: A function from those maps to class probabilities.
        image: One image.
    """
    maps = compute_maps(image[None])
    label, (height, width) = classify_maps(maps)[0].argmax(), image.shape[:2]
    row_cells, column_cells = (np.eye(min(size, _MAX_CELLS_PER_AXIS)) for size in maps.shape[1:3])
    grid_shape = len(row_cells), len(column_cells)
    cell_rows, cell_columns = (
        cells[:, np.arange(size) * len(cells) // size]
        for cells, size in zip((row_cells, column_cells), maps.shape[1:3], strict=True)
    )
    masks = np.einsum("ih,jw->ijhw", cell_rows, cell_columns).reshape(-1, *maps.shape[1:3], 1)
    masks = np.concatenate([0 * masks[:1], masks]).astype(bool)

    row_shifts, column_shifts = (
        _get_shifts(height, grid_shape[0]),
        _get_shifts(width, grid_shape[1]),
    )
    shifts = list(itertools.product(row_shifts, column_shifts))
    shifted = np.stack([image[rows][:, columns] for (rows, _), (columns, _) in shifts])
    attribution = np.zeros((height, width))
    for maps, ((_, row_weights), (_, column_weights)) in zip(
        compute_maps(shifted), shifts, strict=True
    ):
        probabilities = classify_maps(np.where(masks, maps.mean(axis=(0, 1)), maps))
        log_odds = _compute_log_odds(probabilities, label)
        attribution += (
            row_weights @ (log_odds[0] - log_odds[1:]).reshape(grid_shape) @ column_weights.T
        )
    return attribution / len(shifts)


def _get_shifts(size: int, cell_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each shift along one axis, its source indices and its (pixel, cell) weights.

    The weights interpolate linearly between the cells' centres, and undo the shift.
    """
    pixels, cell_size = np.arange(size), size / cell_count
    fractions = np.arange(_SHIFTS_PER_AXIS) / _SHIFTS_PER_AXIS - 0.5
    shifts = []
    for offset in np.unique(np.rint(fractions * cell_size).astype(int)):
        reflected = size - 1 - abs(size - 1 - abs(pixels + offset))
        positions = (pixels - offset + 0.5) / cell_size - 0.5
        weights = (1 - abs(positions[:, None] - np.arange(cell_count))).clip(0)
        shifts.append((reflected, weights))
    return shifts


def compute_occlusion_map(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """Return the drop in log-odds when each region is covered with the image's mean colour."""
    axis_masks = itertools.product(*map(_get_axis_masks, image.shape[:2]))
    masks = np.stack([np.outer(rows, columns) for rows, columns in axis_masks])
    occluded = np.where(masks[..., None], image.mean(axis=(0, 1)).astype(image.dtype), image)
    probabilities = predictor.probabilities(np.concatenate([image[None], occluded]))
    log_odds = _compute_log_odds(probabilities, probabilities[0].argmax())
    return np.asarray(np.tensordot(log_odds[0] - log_odds[1:], masks, 1) / masks.sum(axis=0))


def _get_axis_masks(size: int) -> list[np.ndarray]:
    """Return masks of overlapping intervals that together cover an axis of `size` pixels."""
    length, indices = max(1, int(np.ceil(_PATCH_FRACTION * size))), np.arange(size)
    starts = np.unique(np.linspace(0, size - length, _POSITIONS_PER_AXIS).round())
    return [(indices >= start) & (indices < start + length) for start in starts]


def _compute_log_odds(probabilities: np.ndarray, label: np.integer) -> np.ndarray:
    others = np.delete(probabilities, label, axis=1).sum(axis=1)
    return np.asarray(np.log(probabilities[:, label].clip(1e-38)) - np.log(others.clip(1e-38)))
