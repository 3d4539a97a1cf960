"""`nbdev_test`, with its flags, after the work that each worker or notebook would otherwise repeat."""

import copy
import gc
import importlib

from nbdev.test import nbdev_test

SLOW_TO_IMPORT = "torch._dynamo", "scipy.stats", "matplotlib.pyplot", "sklearn.ensemble", "wide_stoch_pac.cli.commands"


def prepare() -> None:
    """Import the large libraries and read MNIST, once. The workers are forked from this process, and inherit both."""
    gc.set_threshold(50_000)  # torch brings a million objects, and Python's default walks them again and again
    for name in SLOW_TO_IMPORT:
        importlib.import_module(name)
    from wide_stoch_pac.base.runtime import keep_freed_memory
    from wide_stoch_pac.data import datasets

    mnist = datasets._packaged_mnist()
    datasets._packaged_mnist = lambda: copy.deepcopy(mnist)
    keep_freed_memory()
    gc.freeze()


if __name__ == "__main__":
    prepare()
    nbdev_test()
