"""A vLLM worker for GPT-2 that needs none of the CPU kernels, which the CUDA wheel lacks."""

import torch
from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker


def map_slots(query_starts, positions, block_table, slots, block_size):
    """Each new token's place in the paged cache."""
    for request in range(len(query_starts) - 1):
        tokens = slice(int(query_starts[request]), int(query_starts[request + 1]))
        blocks = block_table[request][positions[tokens] // block_size].long()
        slots[tokens] = blocks * block_size + positions[tokens] % block_size


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache has the shape (blocks, heads, tokens in a block, head size)."""
    size = key_cache.shape[2]
    for token, slot in enumerate(slots.tolist()):
        key_cache[slot // size, :, slot % size] = keys[token]
        value_cache[slot // size, :, slot % size] = values[token]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, **named):
    for request, length in enumerate(seq_lens.tolist()):
        tokens = slice(int(query_start_loc[request]), int(query_start_loc[request + 1]))
        used = range(0, length, key_cache.shape[2])
        blocks = named["block_table"][request].tolist()[: len(used)]
        keys, values = (
            torch.cat([cache[block] for block in blocks], dim=1)[:, :length]
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,hkd->hqk", query[tokens], keys) * named["scale"]
        own = torch.arange(length - scores.shape[1], length)
        scores.masked_fill_(torch.arange(length) > own[:, None], -torch.inf)
        output[tokens] = torch.einsum("hqk,hkd->qhd", scores.softmax(-1), values)


_custom_ops.cpu_attention_with_kv_cache = attend
_custom_ops.cpu_attn_reshape_and_cache = store
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
torch.ops._C.init_cpu_memory_env = lambda _: None
torch.ops._C.gelu_new = None  # vLLM looks it up, and then uses torch's own


class Worker(CPUWorker):
    """Naming it with --worker-cls makes each worker import this module."""
