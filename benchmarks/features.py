"""Compare `PhaseCongruency` with pycoshrem on synthetic curves: `python -m benchmarks.features`.

pycoshrem is a black box. Each detector's settings are chosen on drawings that are not scored.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from coshrem.shearletsystem import EdgeSystem, RidgeSystem
from keras import ops
from scipy import ndimage, spatial

from coshkeras import layers
from harness import Record
from harness.timing import save_record

vars(np).update(complex_=np.complex128, float=float, int=int)  # pycoshrem uses these old names.

Detection = tuple[np.ndarray, np.ndarray]  # Each pixel's strength and orientation.

IMAGE_SIZE, TOLERANCE = 96, 2  # In pixels.
COORDINATES = np.moveaxis(np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE], 0, -1)
TUNING_SEEDS, TEST_SEEDS = range(3), range(3, 15)
CONDITIONS = {"clean": (0, 0), "blur 1, noise 7": (1, 7), "noise 20": (0, 20)}
THRESHOLDS = 0.02, 0.1, 0.2, 0.35, 0.5, 0.75


class Drawing(NamedTuple):
    image: np.ndarray
    curve: np.ndarray
    distance: np.ndarray
    tangent: np.ndarray


def draw_curve(feature: str, seed: int, blur_std: float, noise_std: float) -> Drawing:
    """Draw a closed curve with a contrast of 100: filled, or as a line 1.5 to 4 pixels wide."""
    generator = np.random.default_rng(seed)
    lobe_count, phase = generator.integers(2, 6), generator.uniform(0, 7)
    width, centre = generator.uniform(1.5, 4), IMAGE_SIZE / 2 + generator.uniform(-2, 2, 2)

    def compute_radii(angles: np.ndarray) -> np.ndarray:
        return 28 + 4 * np.sin(lobe_count * angles + phase)

    angles = np.linspace(0, 2 * np.pi, 2000, endpoint=False)
    directions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    curve = centre + compute_radii(angles)[:, None] * directions
    distance, nearest = spatial.KDTree(curve).query(COORDINATES)
    row_steps, column_steps = (np.roll(curve, -1, axis=0) - np.roll(curve, 1, axis=0)).T
    offsets = np.moveaxis(COORDINATES - centre, -1, 0)
    is_inside = np.hypot(*offsets) < compute_radii(np.arctan2(*offsets))
    depth = np.where(is_inside, distance, -distance) if feature == "edges" else width / 2 - distance
    image = ndimage.gaussian_filter(80 + 100 * np.clip(depth + 0.5, 0, 1), blur_std)
    image += generator.normal(0, noise_std, image.shape)
    return Drawing(image, curve, distance, np.arctan2(-row_steps, column_steps)[nearest])


def detect_with_layer(
    feature: str, image: np.ndarray, support: int, noise_threshold: float
) -> Detection:
    layer = layers.PhaseCongruency(
        noise_threshold, feature=feature, return_orientations=True, wavelet_support=support
    )
    strength, angles = map(ops.convert_to_numpy, layer(image[None, ..., None]))
    return strength[0, ..., 0], angles[0, ..., 0]


@cache
def get_pycoshrem_system(
    feature: str, support: int | None, length: int | None, octaves: float
) -> EdgeSystem | RidgeSystem:
    system_class = EdgeSystem if feature == "edges" else RidgeSystem
    return system_class(
        IMAGE_SIZE, IMAGE_SIZE, wavelet_eff_supp=support, gaussian_eff_supp=length, octaves=octaves
    )


def detect_with_pycoshrem(
    feature: str, image: np.ndarray, min_contrast: float, **bank_settings: Any
) -> Detection:
    strength, degrees = get_pycoshrem_system(feature, **bank_settings).detect(image, min_contrast)
    return strength, np.radians(degrees - 90)


# Each detector and its search grid. `None` is pycoshrem's own default.
DETECTORS: dict[str, tuple[Callable[..., Detection], dict[str, list[Any]]]] = {
    "ours": (detect_with_layer, {"support": [16, 24], "noise_threshold": [1, 2, 3]}),
    "pycoshrem": (
        detect_with_pycoshrem,
        {
            "support": [None, 24, 40, 70],
            "length": [None, 16],
            "octaves": [2, 3.5],
            "min_contrast": [2, 5, 10, 20],
        },
    ),
}


def score_detections(
    drawings: Sequence[Drawing], detections: Sequence[Detection], threshold: float
) -> dict[str, float]:
    """Return the F1 of pixels above `threshold`, and the true positives' median angle error."""
    is_correct, is_recalled, errors = [], [], []
    for drawing, (strength, angles) in zip(drawings, detections, strict=True):
        is_detected, is_near = strength > threshold, drawing.distance <= TOLERANCE
        is_correct += [*is_near[is_detected]]
        distances, _ = spatial.KDTree(COORDINATES[is_detected]).query(drawing.curve)
        is_recalled += [*(distances <= TOLERANCE)]
        angle_errors = abs(np.angle(np.exp(2j * (angles - drawing.tangent)))) / 2
        errors += [*angle_errors[is_detected & is_near]]
    if not errors:
        return {"f1": 0.0}
    f1 = 2 / (1 / np.mean(is_correct) + 1 / np.mean(is_recalled))
    return {"f1": float(f1), "degrees": float(np.degrees(np.median(errors)))}


def measure_case(feature: str, condition: str) -> Record:
    tuning, test = (
        [draw_curve(feature, seed, *CONDITIONS[condition]) for seed in seeds]
        for seeds in (TUNING_SEEDS, TEST_SEEDS)
    )
    case: Record = {"feature": feature, "condition": condition}
    for name, (detect, grid) in DETECTORS.items():
        trials = []
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            detections = [detect(feature, drawing.image, **settings) for drawing in tuning]
            for threshold in THRESHOLDS:
                trials.append(
                    (score_detections(tuning, detections, threshold), settings, threshold)
                )
        # Many settings have nearly the best F1, so the angle error selects among those.
        best = max(trials, key=lambda trial: trial[0]["f1"])
        near_best = [trial for trial in trials if trial[0]["f1"] >= 0.95 * best[0]["f1"]]
        selected = {"f1": best, "degrees": min(near_best, key=lambda trial: trial[0]["degrees"])}
        case[name] = {}
        for metric, (_, settings, threshold) in selected.items():
            detections = [detect(feature, drawing.image, **settings) for drawing in test]
            case[name][metric] = score_detections(test, detections, threshold)[metric]
            case[name][f"{metric}_settings"] = {**settings, "threshold": threshold}
    print(case, flush=True)
    return case


if __name__ == "__main__":
    cases = [measure_case(*case) for case in itertools.product(("edges", "ridges"), CONDITIONS)]
    save_record("features", "python -m benchmarks.features", cases=cases)
