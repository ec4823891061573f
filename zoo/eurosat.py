"""Convert the DEIC benchmark's split of EuroSAT to an .npz file.

python -m zoo.eurosat EuroSAT_RGB deic/datasets/eurosat DIRECTORY/eurosat.npz
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from coshkeras.data import read_images

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.eurosat", description=__doc__)
    parser.add_argument("images", type=Path, help="EuroSAT's class directories")
    parser.add_argument("lists", type=Path, help="the directory of trainval.txt and test.txt")
    parser.add_argument("out", type=Path, help="the .npz file to write")
    options = parser.parse_args()
    arrays: dict[str, Any] = {}
    for split, list_name in (("train", "trainval.txt"), ("test", "test.txt")):
        names, labels = np.loadtxt(options.lists / list_name, str, unpack=True)
        files = [options.images / f"{name}.jpg" for name in names]
        arrays[f"x_{split}"] = read_images(files, size=64, channels=3)
        arrays[f"y_{split}"] = labels.astype(int)
    np.savez(options.out, **arrays)
