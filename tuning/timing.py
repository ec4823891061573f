"""Time the tuned networks, as the WavPool paper does: `python -m tuning.timing`."""

from functools import partial

from coshkeras import zoo
from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_json
from harness import ROOT, Record
from harness.experiments import load_records
from harness.timing import make_random_images, time_interleaved
from tuning.reproduce import DATASET_NAMES, MODULE


def time_network(record: Record) -> dict[str, float]:
    """Return the seconds of one epoch and of one prediction, for the network of `record`."""
    model = zoo.build_model(record["model"], **record["arguments"])
    model.compile(record["recipe"]["optimizer"], "sparse_categorical_crossentropy")
    images, labels = make_random_images(10_000, model.input_shape[1:])
    epoch = {"epoch_seconds": partial(model.fit, images, labels, 640, verbose=0)}
    one_image = {"one_image_seconds": partial(model.predict_on_batch, images[:1])}
    return time_interleaved(epoch) | time_interleaved(one_image, rounds=51)


if __name__ == "__main__":
    networks = [
        {"network": network, "data": dataset_name, **time_network(record)}
        for network in ("wavpool", "mlp", "cnn")
        for dataset_name in DATASET_NAMES
        for record in load_records(MODULE, f"tuned-{network}-{dataset_name}*")[:1]
    ]
    results = {"command": "python -m tuning.timing", **describe_environment(), "networks": networks}
    write_json(ROOT / "tuning/records/timing.json", results)
