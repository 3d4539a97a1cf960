"""`nbdev_test`, with its flags, after the work that each worker or notebook would otherwise repeat."""

import gc
import importlib

from IPython.core import pylabtools
from matplotlib.layout_engine import ConstrainedLayoutEngine
from nbdev.test import nbdev_test
from shared_data import shared

SLOW_TO_IMPORT = (
    *("torch._dynamo", "scipy.stats", "matplotlib.pyplot", "sklearn.ensemble"),
    *("wide_stoch_pac.cli.commands", "wide_stoch_pac.export.file"),
)


def draw_unseen(figure, *_, **__) -> None:
    """Draw each part of a figure once. Nobody sees it, so it is neither cropped nor made into a picture."""
    figure.draw_without_rendering()


def prepare() -> None:
    """Import the large libraries and read MNIST, once. The workers are forked from this process, and inherit both."""
    gc.set_threshold(50_000)  # torch brings a million objects, and Python's default walks them again and again
    for name in SLOW_TO_IMPORT:
        importlib.import_module(name)
    from wide_stoch_pac.base.runtime import keep_freed_memory
    from wide_stoch_pac.data import datasets

    datasets._packaged_mnist = shared(datasets._packaged_mnist)
    datasets._packaged_mnist()
    pylabtools.print_figure = draw_unseen
    ConstrainedLayoutEngine.execute = lambda *_: None  # nor is any figure laid out
    keep_freed_memory()
    gc.freeze()


if __name__ == "__main__":
    prepare()
    nbdev_test()
