"""The built wheel, outside the checkout and without network access."""

import json
import zipfile

from support import ROOT, run_python

from coshkeras import zoo


def test_wheel_is_small_and_trains_the_default_model(tmp_path):
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 10_000_000
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"coshkeras"}

    script = """
import socket, sys
socket.socket.connect = None
import coshkeras.cli
assert coshkeras.__file__.startswith(sys.argv[1])
from coshkeras import zoo
print("presets:", len([zoo.build_model(p.model, weights=p.name) for p in zoo.list_presets()]))
sys.exit(coshkeras.cli.main(["train", "--train-size", "400", "--epochs", "4"]))
"""
    site = str(tmp_path / "site")
    output = run_python("-c", script, site, cwd=tmp_path, PYTHONPATH=site).stdout
    assert f"presets: {len(zoo.list_presets())}" in output
    record = json.loads((tmp_path / "runs/shearlite/metrics.json").read_text())
    assert record["test_accuracy"] > 0.6
