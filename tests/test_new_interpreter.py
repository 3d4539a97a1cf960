"""What only a new interpreter can show. Importing torch takes seconds, so one interpreter answers every question."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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
"""


@pytest.fixture(scope="module")
def found():
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1]))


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
