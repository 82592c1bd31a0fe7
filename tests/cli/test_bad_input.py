import json
import os
import pickle
import struct

import pytest
from checkpoints import entry, random_file, raw_file, write_shards
from conftest import MPIRUN, REPLIQ, only_message, replicate, run

GOOD = random_file({"a": ("F32", [1000])})
BYTE = entry("U8", [1], 0, 1)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"

BAD_FILES = {
    "no bytes": (b"", "it has only 0 bytes"),
    "cut in the header": (GOOD[:20], "truncated"),
    "cut in the data": (GOOD[:-1], "truncated"),
    "bytes at the end": (GOOD + b"\n", "1 stray bytes"),
    "LFS pointer": (LFS_POINTER, "git lfs pull"),
    "pickle": (pickle.dumps({"weights": [1.0] * 99}), "pickle"),
    "zipped pickle": (b"PK\x03\x04\0\0\x08\x08" + bytes(99), "pickle"),
    "web page": (b"<!DOCTYPE html><html>Not found</html>", "web page"),
    "header past the limit": (struct.pack("<Q", 100_000_001) + b"{}", "limit of 100000000"),
    "not JSON": (raw_file('{"a": '), "not valid JSON"),
    "not UTF-8": (raw_file(b'{"\xff": 1}'), "not valid JSON"),
    "half a character": (raw_file('{"\\udc00": 1}'), "not valid Unicode"),
    "not an object": (raw_file("[]"), "not a JSON object"),
    "deep nesting": (raw_file('{"a": ' + "[" * 10**6 + "]" * 10**6 + "}"), 'no "dtype"'),
    "duplicate name": (
        raw_file(f'{{"a": {json.dumps(BYTE)}, "a": 0}}', b"x"),
        '"a" is a duplicate',
    ),
    "unknown dtype": (raw_file({"a": entry("F7", [1], 0, 1)}, b"x"), '"F7" is unknown'),
    "negative extent": (raw_file({"a": entry("U8", [-1], 0, 1)}, b"x"), "whole numbers"),
    "count overflows": (raw_file({"a": entry("U8", [2**32, 2**32], 0, 0)}), "overflows"),
    "size overflows": (raw_file({"a": entry("F64", [2**61], 0, 0)}), "overflows"),
    "offset overflows": (raw_file({"a": entry("U8", [1], 2**64, 2**64 + 1)}), "overflows"),
    "half a byte": (raw_file({"a": entry("F4", [1], 0, 1)}, b"x"), "whole number of bytes"),
    "wrong size": (raw_file({"a": entry("F32", [1], 0, 1)}, b"x"), "takes 4 bytes"),
    "overlap": (raw_file({"a": BYTE, "b": BYTE}, b"x"), "overlaps"),
    "gap": (raw_file({"a": entry("U8", [1], 1, 2)}, b"xx"), "gap"),
    "metadata": (raw_file({"__metadata__": {"step": 1}}), '"step" is not a string'),
}


def refusal_of(checkpoint, folder):
    """The message, after a check that an existing output has stayed as it was."""
    out = folder / "out" / "old.safetensors"
    out.parent.mkdir()
    out.write_bytes(GOOD)
    message = only_message(replicate(checkpoint, "--save", out, ranks=3))
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == GOOD
    return message


@pytest.mark.parametrize("data, cause", BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(tmp_path, data, cause):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(data)
    assert cause in refusal_of(path, tmp_path).partition(f'"{path}": ')[2]


def test_a_missing_file(tmp_path):
    path = tmp_path / "absent.safetensors"
    assert f'"{path}": cannot open it: No such file' in refusal_of(path, tmp_path)
    assert "No such file" in only_message(run(REPLIQ, "inspect", path))


def test_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal_of(tmp_path / "pipe", tmp_path)


def test_a_folder_of_pickles(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    assert 'only a pickle such as "pytorch_model.bin"' in refusal_of(tmp_path, tmp_path)


SECOND = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "name, data, cause",
    [
        (SECOND, None, f'{SECOND}": cannot open it'),
        (SECOND, GOOD[:-1], f'{SECOND}": it is truncated'),
        (SECOND, LFS_POINTER, f'{SECOND}": it is a Git LFS pointer'),
        (INDEX, None, "their index is missing"),
        (INDEX, b"{}", 'no "weight_map"'),
        (INDEX, b'{"weight_map": {"a": "../x"}}', "not inside the index's folder"),
    ],
    ids="missing truncated pointer no-index not-an-index outside".split(),
)
def test_a_bad_part_of_a_sharded_set(tmp_path, name, data, cause):
    write_shards(tmp_path, [{"a": ("U8", [4])}, {"b": ("U8", [4])}])
    (tmp_path / name).unlink()
    if data is not None:
        (tmp_path / name).write_bytes(data)
    assert cause in refusal_of(tmp_path, tmp_path)


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(random_file({"a": ("U8", [3_000_000])}))
    return path


def test_a_full_disk_keeps_the_old_output(model, in_namespace):
    disk = model.parent / "disk"
    disk.mkdir()
    script = """disk=$1; shift; mount -t tmpfs -o size=1m tmpfs "$disk"; echo old >"$disk/out"
        "$@" || { test "$(ls -A "$disk") $(cat "$disk/out")" = "out old" && exit 1; exit 9; }"""
    command = [MPIRUN, "-np", 2, REPLIQ, "replicate", model, "--save", disk / "out"]
    message = only_message(in_namespace(script, disk, *command))
    assert f'"{disk}/out": cannot write it: No space left on device' in message


def test_too_little_memory(model):
    message = only_message(replicate(model, env={"REPLIQ_MEMORY_LIMIT": "2MiB"}))
    assert "out of memory" in message
    assert "limit 2.0 MiB" in message


def test_cuda_without_a_gpu(model):
    result = replicate(model, "--devices", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "there is no GPU" in only_message(result)


def test_a_gpu_that_is_not_there(model, simulator):
    result = replicate(model, "--devices", "cuda:0,9", env=simulator)
    assert "there is no device cuda:9" in only_message(result)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--devices", "tpu"], 'unknown device "tpu"'),
        (["--devices", "host:0"], 'unknown device "host:0"'),
        (["--save", "x", "--shard-bytes", "big"], '"big" is not a size'),
        (["--frobnicate"], "--frobnicate"),
    ],
)
def test_bad_usage(model, arguments, cause):
    assert cause in only_message(replicate(model, *arguments), status=2)


def test_an_index_without_shards_is_refused(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {}}')
    assert "names no shard" in refusal_of(index, tmp_path)


def test_a_message_stays_short_whatever_the_shape(tmp_path):
    path = tmp_path / "bad.safetensors"
    path.write_bytes(raw_file({"a": entry("F32", [1] * 200_000, 0, 1)}, b"x"))
    message = refusal_of(path, tmp_path)
    assert "takes 4 bytes" in message
    assert len(message) < 3000


def test_inspect_fails_on_every_rank(tmp_path):
    script = '"$0" inspect "$1"; echo "status $?"'
    result = run(MPIRUN, "-np", 2, "sh", "-c", script, REPLIQ, tmp_path / "absent")
    assert result.stdout.splitlines() == ["status 1", "status 1"]
