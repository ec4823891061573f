"""Running a search in worker processes, which are restarted periodically to bound their memory."""

import os
import socket
import tempfile
import threading
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
from joblib.externals.loky.backend import get_context

from coshkeras.tuning.oracle import SearchJob

# The chief's gRPC service has no authentication, so it listens on loopback alone.
_LOOPBACK = "127.0.0.1"
# A backend keeps some of what it compiled for each trial, up to 20 MB, until its process ends.
_TRIALS_PER_PROCESS = 30


def run_remaining_trials(job: SearchJob, workers: int) -> None:
    """Run the trials that are missing from the job's log."""
    finished_count = len(job.trial_log.read_trials())
    use_subprocesses = workers > 1 or job.trial_count - finished_count > _TRIALS_PER_PROCESS
    while (
        use_subprocesses
        and finished_count < job.trial_count
        and "KERASTUNER_ORACLE_IP" not in os.environ
    ):
        stage = replace(
            job, trial_count=min(job.trial_count, finished_count + workers * _TRIALS_PER_PROCESS)
        )
        # Through a pipe, a job would block its sender forever if the process died unread.
        with tempfile.TemporaryDirectory() as temporary_directory:
            file = Path(temporary_directory, "job")
            with file.open("wb") as stream:
                cloudpickle.dump(stage, stream)
            _run_processes(file, _create_environments(workers) if workers > 1 else [{}])
        previous_count, finished_count = finished_count, len(job.trial_log.read_trials())
        use_subprocesses = finished_count > previous_count  # Otherwise run here, to show the error.
    if finished_count < job.trial_count:
        job.run_trials()


def _create_environments(workers: int) -> list[dict[str, str]]:
    """Return KerasTuner's environment variables for the chief, then for each worker."""
    with socket.create_server((_LOOPBACK, 0)) as server:
        address = {
            "KERASTUNER_ORACLE_IP": _LOOPBACK,
            "KERASTUNER_ORACLE_PORT": str(server.getsockname()[1]),
            "no_grpc_proxy": _LOOPBACK,  # gRPC would send even this traffic to an HTTP proxy.
        }
    names = ["chief", *(f"tuner{index}" for index in range(workers))]
    return [{**address, "KERASTUNER_TUNER_ID": name} for name in names]


def _run_processes(job: Path, environments: list[dict[str, str]]) -> None:
    """Run until the first process has ended, or all the others have.

    Without this, a chief waits forever for a dead worker's trial, and a worker waits an hour
    for a dead chief. So the log may still lack trials afterwards.
    """
    # Unlike multiprocessing, loky does not run the user's script again in each process.
    context = get_context("loky")
    # The pipe closes when this process dies. On Windows, `os.getppid()` would never change.
    reader, writer = context.Pipe(duplex=False)
    first, *others = processes = [
        context.Process(target=_run_worker, args=(job, environment, reader))
        for environment in environments
    ]
    try:
        for process in processes:
            process.start()
        while first.is_alive() and (
            running := [p.sentinel for p in others or [first] if p.is_alive()]
        ):
            wait({first.sentinel, *running})
    finally:
        for process in processes:
            if process.is_alive():
                process.terminate()
                process.join()
        writer.close()


def _run_worker(job: Path, environment: dict[str, str], parent_pipe: Connection) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent_pipe,), daemon=True).start()
    os.environ.update(environment)
    # Each process would otherwise claim most of a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    with job.open("rb") as stream:
        cloudpickle.load(stream).run_trials()


def _exit_with_parent(parent_pipe: Connection) -> None:
    wait([parent_pipe])
    os._exit(1)
