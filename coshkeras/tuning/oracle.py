"""Running trials under KerasTuner's Bayesian oracle, as one process, a chief or a worker."""

import gc
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from itertools import chain
from typing import Any

import keras
import keras_tuner
import numpy as np
import sklearn
from keras_tuner.engine.hyperparameters import Fixed
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from threadpoolctl import threadpool_limits

from coshkeras.data import Split
from coshkeras.tuning.hypermodels import OBJECTIVE, ZooHyperModel
from coshkeras.tuning.supernet import get_supernet
from coshkeras.tuning.trial_log import Trial, TrialLog
from coshkeras.utils.io import summarize_error

# If this many random samples have all been tried already, the space counts as exhausted.
_MAX_RANDOM_SAMPLES = 2000
_START_POINT_COUNT = 50
_FINITE_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class SearchJob:
    """Everything that a process needs to run the trials of a search."""

    hypermodel: ZooHyperModel
    train: Split
    validation: Split
    trial_log: TrialLog
    trial_count: int
    random_trial_count: int
    epochs: int
    seed: int
    verbose: bool

    def run_trials(self) -> None:
        """Run the trials that are missing from the log or, as a chief, assign them to workers."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            oracle = _Oracle(self)
            tuner = _Tuner(oracle, self.hypermodel, directory=temporary_directory)
            if not is_worker():
                oracle.replay_trials(self.trial_log.read_trials())
            # Garbage collection after each trial then skips the libraries' long-lived objects.
            gc.freeze()
            try:
                with warnings.catch_warnings():
                    # A pooling stride may drop whole levels, as in the published networks.
                    warnings.filterwarnings(
                        "ignore", "Gradients do not exist for variables .'level"
                    )
                    tuner.search(self, verbose=0)
            finally:
                gc.unfreeze()
                get_supernet.cache_clear()


def is_worker() -> bool:
    """Return whether KerasTuner's environment variables make this process a worker."""
    role = os.environ.get("KERASTUNER_TUNER_ID", "")
    return "KERASTUNER_ORACLE_IP" in os.environ and "chief" not in role


class _Oracle(keras_tuner.oracles.BayesianOptimizationOracle):
    """Bayesian optimization that never repeats a trial and logs each finished one."""

    def __init__(self, job: SearchJob) -> None:
        # KerasTuner takes a seed of 0 to mean no seed.
        super().__init__(OBJECTIVE, job.trial_count, job.random_trial_count, seed=job.seed + 1)
        self.job, self.verbose = job, 0
        self._replaying: Trial | None = None

    def replay_trials(self, finished: list[Trial]) -> None:
        for entry in finished[: self.max_trials]:
            self._replaying = entry
            trial = self.create_trial("replay")
            self.update_trial(trial.trial_id, {OBJECTIVE.name: entry["score"]})
            trial.status = "COMPLETED"
            super().end_trial(trial)
        self._replaying = None
        self.tuner_ids.discard("replay")  # A chief would wait for it to finish.

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        if self._replaying:
            return {"status": "RUNNING", "values": dict(self._replaying["values"])}
        tried = [trial.hyperparameters.values for trial in self.trials.values()]
        rng = np.random.default_rng([self.job.seed, len(tried)])
        space = self.hyperparameters.space
        samples = (
            {hp.name: hp.prob_to_value(rng.random()) for hp in space}
            for _ in range(_MAX_RANDOM_SAMPLES)
        )
        if len(self.end_order) < self.num_initial_points:
            proposal = super().populate_space(trial_id)["values"]
        else:
            proposal = self._propose_values(rng)
        for values in chain([proposal] if proposal else [], samples):
            if (active := self._drop_inactive_values(values)) not in tried:
                return {"status": "RUNNING", "values": active}
        return {"status": "STOPPED", "values": None}

    def _propose_values(self, rng: np.random.Generator) -> dict[str, Any]:
        space = [hp for hp in self.hyperparameters.space if not isinstance(hp, Fixed)]

        def encode_trial(trial: Any) -> list[float]:
            values = trial.hyperparameters.values
            return [hp.value_to_prob(values.get(hp.name, hp.default)) for hp in space]

        completed = [trial for trial in self.trials.values() if trial.status == "COMPLETED"]
        points, scores = [*map(encode_trial, completed)], [trial.score for trial in completed]
        # The process is queried hundreds of times, and holds only a few dozen points.
        skip_validation = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
        with warnings.catch_warnings(), skip_validation, threadpool_limits(1):
            warnings.simplefilter("ignore", ConvergenceWarning)
            self.gpr.fit(points, scores)
            if running := [*map(encode_trial, self.ongoing_trials.values())]:
                # A pessimistic score for running trials keeps workers from proposing one point.
                mean, std = self.gpr.predict(running, return_std=True)
                self.gpr.fit(points + running, [*scores, *(mean - std)])
            best = maximize_upper_confidence_bound(self.gpr, self.beta, rng)
        return {hp.name: hp.prob_to_value(x) for hp, x in zip(space, best, strict=True)}

    def _drop_inactive_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return `values` without the hyperparameters whose conditions they do not meet."""
        hp = self.hyperparameters.copy()
        hp.values = dict(values)
        hp.ensure_active_values()
        return dict(hp.values)

    def end_trial(self, trial: Any) -> None:
        workers = {ongoing.trial_id: worker for worker, ongoing in self.ongoing_trials.items()}
        super().end_trial(trial)
        get_metric = self.trials[trial.trial_id].metrics.get_last_value
        status = (
            "diverged" if get_metric("diverged") else "ok" if get_metric("epochs") else "failed"
        )
        entry = self.job.trial_log.append_trial(
            {
                "score": float(get_metric(OBJECTIVE.name)),
                "status": status,
                "epochs": int(get_metric("epochs")),
                "seconds": round(float(get_metric("seconds")), 2),
                "worker": workers[trial.trial_id],
                "values": {
                    k: np.asarray(v).item() for k, v in trial.hyperparameters.values.items()
                },
            }
        )
        if self.job.verbose:
            outcome = f"macro F1 {entry['score']:.4f}" if status == "ok" else status
            print(f"Trial {entry['trial']}/{self.max_trials}: {outcome}", flush=True)


class _Tuner(keras_tuner.Tuner):
    def run_trial(self, trial: Any, job: SearchJob, verbose: int) -> dict[str, float]:
        """Score one trial. No weights are kept, since the best trial is retrained."""
        start, hp = time.perf_counter(), trial.hyperparameters
        keras.utils.set_random_seed(job.seed)
        try:
            result = job.hypermodel.fit(
                hp,
                job.hypermodel.build(hp),
                job.train.images,
                job.train.labels,
                validation_data=(job.validation.images, job.validation.labels),
                epochs=job.epochs,
                seed=job.seed,
            )
        except Exception as error:
            print(f"A trial failed with {hp.values}: {summarize_error(error)}", file=sys.stderr)
            result = {OBJECTIVE.name: 0.0, "diverged": 0.0, "epochs": 0}
        if not job.hypermodel.shares_networks:
            _release_compiled_code()
        return {**result, "seconds": time.perf_counter() - start}


def maximize_upper_confidence_bound(
    process: GaussianProcessRegressor, beta: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the point of the unit cube at which `process` has the highest mean + `beta`·std.

    KerasTuner optimizes from each start point in turn, which takes longer than a small model's
    trial. Here one optimization covers all start points.
    """
    rank = process.n_features_in_
    offsets = _FINITE_DIFFERENCE_STEP * np.eye(rank + 1, rank, k=-1)  # Zero, then one per axis.

    def compute_bound(points: np.ndarray) -> np.ndarray:
        mean, std = process.predict(points.reshape(-1, rank), return_std=True)
        return np.asarray(mean + beta * std)

    def compute_loss_and_gradient(points: np.ndarray) -> tuple[float, np.ndarray]:
        losses = -compute_bound(points.reshape(-1, 1, rank) + offsets).reshape(-1, rank + 1)
        return losses[:, 0].sum(), (losses[:, 1:] - losses[:, :1]).ravel() / _FINITE_DIFFERENCE_STEP

    starts = rng.random(_START_POINT_COUNT * rank)
    optima = minimize(compute_loss_and_gradient, starts, jac=True, bounds=[(0, 1)] * len(starts)).x
    return np.asarray(optima.reshape(-1, rank)[compute_bound(optima).argmax()])


def _release_compiled_code() -> None:
    keras.backend.clear_session(free_memory=False)
    if keras.backend.backend() == "jax":
        sys.modules["jax"].clear_caches()
    gc.collect()
