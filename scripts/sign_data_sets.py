"""Write the signatures by which the library recognises the data that its defaults were tuned on.

Usage: python scripts/sign_data_sets.py [FOLDER OF CIFAR-10]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from wide_stoch_pac.data import known_sets
from wide_stoch_pac.data.datasets import load_dataset

if __name__ == "__main__":
    sets = {"MNIST": load_dataset("mnist"), "Fashion-MNIST": load_dataset("fashion-mnist")}
    sets["CIFAR-10"] = load_dataset("cifar-10", data_dir=sys.argv[1] if len(sys.argv) > 1 else None)
    signatures = {name: known_sets.kept_signatures(torch.from_numpy(data.x)) for name, data in sets.items()}
    np.savez(Path(known_sets.__file__).with_name("signatures.npz"), **signatures)
