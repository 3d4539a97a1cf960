"""Which tensors lie on the pretend GPU.

Every tensor is really on the CPU. One on the pretend GPU has a mark on its storage, so that its views, its `.data` and
a parameter that is made from it are there too. The mark means nothing outside `pretend_gpu`.
"""

import torch

GPU = torch.device("cuda", 0)


def storage_of(tensor):
    """The storage, seen through `vmap`, or None for a sparse or a lazy tensor."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        inner = torch.func.debug_unwrap(tensor)
        return None if inner is tensor else storage_of(inner)


def on_gpu(tensor):
    return hasattr(storage_of(tensor), "on_pretend_gpu")


def mark(tensor):
    if (storage := storage_of(tensor)) is not None:
        storage.on_pretend_gpu = True
    return tensor


def tensors_in(values):
    """The tensors among the values, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
