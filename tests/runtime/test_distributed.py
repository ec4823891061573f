"""Several devices and processes give the result of one, with a last batch of three images."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import run_python

SCRIPT = Path(__file__).with_name("distributed_run.py")
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "KERAS_BACKEND": "tensorflow"}


def test_data_parallel():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = run_python(SCRIPT, "data_parallel", KERAS_BACKEND="jax", **devices)
    assert result.stdout.count("is equal") == 3


def test_mirrored_strategy():
    assert run_python(SCRIPT, "mirrored", "cnn", "wavpool", **ON_CPU).stdout.count("is equal") == 2


def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}

    def run_worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return run_python(
            SCRIPT, "multi_worker", "cnn", "wavpool", TF_CONFIG=config, **ON_CPU
        ).stdout

    with ThreadPoolExecutor(2) as pool:
        assert [output.count("is equal") for output in pool.map(run_worker, (0, 1))] == [2, 2]


def test_two_torch_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    variables = ON_CPU | cluster | {"KERAS_BACKEND": "torch", "WORLD_SIZE": "2"}

    def run_worker(rank):
        arguments = "torch_processes", "tiny_coshnet", "cnn"
        return run_python(SCRIPT, *arguments, RANK=str(rank), **variables).stdout

    with ThreadPoolExecutor(2) as pool:
        assert [output.count("is equal") for output in pool.map(run_worker, (0, 1))] == [2, 2]
