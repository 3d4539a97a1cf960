"""The pretend GPU's random generators."""

import torch
from gpu_memory import GPU

_CPUGenerator = torch.Generator


class GPUGenerator(_CPUGenerator):
    """Stands in for `torch.Generator`. Asked for the CPU's, it returns an ordinary one.

    A GPU's generator is another algorithm than the CPU's. So a seed gives other numbers on it, and neither accepts the
    other's state ("RNG state is wrong size").
    """

    device = GPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "cuda" else _CPUGenerator(device)

    def __init__(self, device):
        self.manual_seed(0)

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x5EED)

    def get_state(self):
        return torch.cat([super().get_state(), torch.zeros(1, dtype=torch.uint8)])

    def set_state(self, state):
        if len(state) != len(self.get_state()):
            raise RuntimeError("RNG state is wrong size")
        return super().set_state(state[:-1])
