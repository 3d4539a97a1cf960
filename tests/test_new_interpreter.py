"""What only a new interpreter can show. Importing torch takes seconds, so one interpreter answers every question."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from wide_stoch_pac import fit
from wide_stoch_pac.data.datasets import toy_clusters

SCRIPT = """
import json, resource, sys
sys.modules.update(onnx=None, onnxruntime=None, onnxscript=None)
import torch
import wide_stoch_pac.training.objectives
from wide_stoch_pac.base.precision import full_precision
from wide_stoch_pac.base.runtime import keep_freed_memory
found = {"matplotlib": "matplotlib" in sys.modules, "switches": []}

torch.cuda.is_available = lambda: False
b = torch.backends
for _ in range(2):
    for b.fp32_precision in ("ieee", "tf32", "none"):
        switches = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul
        found["switches"].append([switch.fp32_precision for switch in switches])
    with full_precision():
        pass

def page_faults():
    bytearray(64 << 20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        bytearray(64 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
found["faults"] = page_faults(), page_faults() if keep_freed_memory() else None

try:
    import wide_stoch_pac.cli.commands
    found["import error"] = None
except ImportError as error:
    found["import error"] = str(error)
print(json.dumps(found))

from wide_stoch_pac.cli import main
sys.exit(main())
"""
LABELS = ["猫", "犬", "鳥"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """The script's answers, and what it printed as the command `predict`, where the locale cannot spell the labels."""
    folder, (x, y) = tmp_path_factory.mktemp("predict"), toy_clusters(30)
    fit(x, np.array(LABELS)[y], prior="learnt", width=4, prior_epochs=2, epochs=1, draws=40).save(folder / "run")
    np.savez(folder / "new.npz", x=x)
    command = [sys.executable, "-c", SCRIPT, "predict", folder / "run", folder / "new.npz"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE)
    answers, _, printed = done.stdout.partition(b"\n")
    return json.loads(answers) | {"predict": (done.returncode, printed)}


def test_the_network_and_its_loss_do_not_import_matplotlib(found):
    assert found["matplotlib"] is False


def test_the_library_imports_without_the_onnx_extra(found):
    assert found["import error"] is None


def test_switches_that_were_never_set_still_follow_their_parent(found):
    assert len(found["switches"]) == 6 and found["switches"][:3] == found["switches"][3:]


def test_freed_arrays_come_back_without_page_faults(found):
    plain, kept = found["faults"]
    if kept is None:
        pytest.skip("the setting needs a recent glibc")
    assert kept < plain / 10


def test_predictions_are_written_in_utf_8_whatever_the_locale(found):
    status, printed = found["predict"]
    header, *labels = printed.decode("utf-8").split()
    assert status == 0 and header == "label" and len(labels) == 30 and set(labels) <= set(LABELS)
