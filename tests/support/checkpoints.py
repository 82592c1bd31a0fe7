"""Makes safetensors files by hand, and reads them with the reference reader."""

import json
import math
import random
import struct

import safetensors

BITS = {
    **{"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6},
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["I16", "U16", "F16", "BF16"], 16),
    **dict.fromkeys(["I32", "U32", "F32"], 32),
    **dict.fromkeys(["C64", "F64", "I64", "U64"], 64),
}


def raw_file(header, data=b""):
    if not isinstance(header, bytes):
        header = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(header)) + header + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def random_file(arrays, metadata=None):
    """Random bits for {name: (dtype, shape)}, in that order, and so not aligned."""
    header = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in arrays.items():
        begin, end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = entry(dtype, shape, begin, end)
    return raw_file(header, random.Random(end).randbytes(end))


def write_shards(folder, shards):
    weight_map = {}
    for number, arrays in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        (folder / name).write_bytes(random_file(arrays, {"format": "pt"}))
        weight_map.update(dict.fromkeys(arrays, name))
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"metadata": {"loss": math.nan}, "weight_map": weight_map}, indent=2)
    )
    return index


def contents(*paths):
    return {
        name: (array["dtype"], array["shape"], array["data"])
        for path in paths
        for name, array in safetensors.deserialize(path.read_bytes())
    }


def metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata() or {}


def digest(data):
    """As docs/architecture.md defines it."""
    mask, low = 2**64 - 1, 2**32 - 1
    total = 0
    for position, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(-len(data) % 8))):
        x = (word + (position + 1) * 0x9E3779B97F4A7C15) & mask
        for shift, factor in [(31, 0x85EBCA6A), (32, 0xC2B2AE34), (29, 0x27D4EB2E)]:
            x ^= x >> shift
            x = (x + (x & low) * factor) & mask
        total += x ^ (x >> 32)
    return total & mask


def store_digest(arrays):
    lines = (
        f"{name} {dtype}{shape} {digest(bytes(data)):016x}"
        for name, (dtype, shape, data) in arrays.items()
    )
    return f"{sum(digest(line.encode()) for line in lines) % 2**64:016x}"
