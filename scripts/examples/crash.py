"""A tensor is used after its memory has been unmapped."""

import ctypes
import mmap

import torch


def load_offsets():
    with mmap.mmap(-1, 1 << 20) as shard:
        address = ctypes.addressof(ctypes.c_char.from_buffer(shard))
    return torch.frombuffer((ctypes.c_float * 64).from_address(address), dtype=torch.float32)


batch = torch.zeros(64)
batch += load_offsets()
