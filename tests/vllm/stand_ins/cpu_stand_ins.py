"""vLLM's wheel is built for GPUs. With these in place of its C++ attention, it runs on a CPU.

A cache of keys or values is indexed by block, head, position in the block, and feature.
"""

import os

import torch


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, position = divmod(slot, key_cache.shape[2])
            key_cache[block, :, position] = key[token]
            value_cache[block, :, position] = value[token]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    bounds = query_start_loc.tolist()
    for first, end, length, blocks in zip(
        bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False
    ):
        positions = torch.arange(length)
        block, within = (
            blocks[positions // key_cache.shape[2]].long(),
            positions % key_cache.shape[2],
        )
        keys, values = (
            cache[block, :, within].repeat_interleave(query.shape[1] // cache.shape[1], dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhf,khf->hqk", query[first:end], keys)
        is_future = positions > positions[length - (end - first) :, None]
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        output[first:end] = torch.einsum("hqk,khf->qhf", weights, values)


def load_norms_by_arithmetic():
    """As some models do. No load plan can see through that."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    plain = RMSNorm.__init__

    def initialize(self, *arguments, **keywords):
        plain(self, *arguments, **keywords)
        self.weight.weight_loader = lambda target, values: target.data.copy_(values * 2 / 2)

    RMSNorm.__init__ = initialize


def install():
    from vllm import _cpu_ops

    if os.environ.get("COMPUTED_NORMS"):
        load_norms_by_arithmetic()
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    torch.ops._C.init_cpu_memory_env = lambda _: None
