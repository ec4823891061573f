"""Run every experiment behind docs/results.md: `python -m zoo.reproduce [PATTERN ...]`."""

from harness.experiments import run_experiments
from zoo import coshnet_paper, presets, resnets, shearnet

MODULE = "zoo.reproduce"
EXPERIMENTS = (
    coshnet_paper.EXPERIMENTS | resnets.EXPERIMENTS | shearnet.EXPERIMENTS | presets.EXPERIMENTS
)

if __name__ == "__main__":
    run_experiments(MODULE, EXPERIMENTS)
