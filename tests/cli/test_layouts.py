"""Which files a path leads to, in folders as other libraries leave them."""

import json
import struct

import pytest
from checkpoints import contents, entry, random_file, raw_file
from conftest import REPLIQ, only_message, run, succeeded


def write(folder, name, *arrays):
    (folder / name).write_bytes(random_file({array: ("U8", [4]) for array in arrays}))


def write_set(folder, index, pattern, *arrays):
    files = {array: pattern % f"{i:05}-of-{len(arrays):05}" for i, array in enumerate(arrays, 1)}
    for array, file in files.items():
        write(folder, file, array)
    (folder / index).write_text(json.dumps({"weight_map": files}))


def names_at(path):
    listing = json.loads(succeeded(run(REPLIQ, "inspect", path, "--json")))
    return "".join(array["name"] for array in listing["arrays"])


@pytest.mark.parametrize("winner", ["1.safetensors", "2.safetensors"])
def test_the_index_decides_between_shards(tmp_path, winner):
    for value, own in [(1, "a"), (2, "b")]:
        header = {"w": entry("U8", [1], 0, 1), own: entry("U8", [1], 1, 2)}
        (tmp_path / f"{value}.safetensors").write_bytes(raw_file(header, bytes([value, 0])))
    index = tmp_path / "x.safetensors.index.json"
    files = {"a": "1.safetensors", "b": "2.safetensors", "w": f"./{winner}"}
    index.write_text(json.dumps({"weight_map": files}))
    succeeded(run(REPLIQ, "replicate", ".", "--save", "out", cwd=tmp_path))
    assert contents(tmp_path / "out")["w"] == contents(tmp_path / winner)["w"]

    del files["w"]
    index.write_text(json.dumps({"weight_map": files}))
    assert '"w" is a duplicate' in only_message(run(REPLIQ, "inspect", index))


@pytest.mark.parametrize("pattern", ["unet.fp16-%s.safetensors", "unet-%s.fp16.safetensors"])
def test_a_variant_is_found_and_can_be_saved_over(tmp_path, pattern):
    write_set(tmp_path, "unet.safetensors.index.fp16.json", pattern, "a", "b")
    whole = tmp_path / "unet.fp16.safetensors"
    assert names_at(tmp_path) == names_at(whole) == "ab"
    succeeded(run(REPLIQ, "replicate", tmp_path, "--save", whole, "--shard-bytes", 4))
    assert len(list(tmp_path.iterdir())) == 3
    succeeded(run(REPLIQ, "replicate", tmp_path, "--save", whole))
    assert list(tmp_path.iterdir()) == [whole]


def test_a_checkpoint_is_preferred_to_its_sharded_variants(tmp_path):
    write_set(tmp_path, "unet.safetensors.index.fp16.json", "unet.fp16-%s.safetensors", "a", "b")
    write_set(tmp_path, "unet.safetensors.index.json", "unet-%s.safetensors", "c", "d")
    assert names_at(tmp_path) == "cd"


def test_an_index_of_any_name_counts_unless_it_is_of_pickles(tmp_path):
    write_set(tmp_path, "ckpt.1000.index.json", "ckpt-%s.safetensors", "a", "b")
    write_set(tmp_path, "pytorch_model.bin.index.json", "pytorch_model-%s.bin", "c", "d")
    assert names_at(tmp_path) == "ab"
    write(tmp_path, "ckpt.2000", "e")
    assert '"ckpt.1000.index.json", "ckpt.2000"' in only_message(run(REPLIQ, "inspect", tmp_path))


def test_the_usual_file_may_be_only_one_of_its_indexs_shards(tmp_path):
    files = {"a": "model.safetensors", "b": "extra.safetensors"}
    for array, file in files.items():
        write(tmp_path, file, array)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert names_at(tmp_path) == "ab"


def test_an_ambiguous_folder_lists_every_choice(tmp_path):
    indexes = [f"unet.safetensors.index.{variant}.json" for variant in ("bf16", "fp16")]
    write_set(tmp_path, indexes[0], "unet.bf16-%s.safetensors", "a", "b")
    write_set(tmp_path, indexes[1], "unet.fp16-%s.safetensors", "c", "d")
    write(tmp_path, "vae.safetensors", "e")
    message = only_message(run(REPLIQ, "inspect", tmp_path))
    assert message.endswith(f'one of "{indexes[0]}", "{indexes[1]}", "vae.safetensors"')


def test_a_whole_file_does_not_hide_shards_that_lost_their_index(tmp_path):
    write(tmp_path, "adapter.safetensors", "a")
    write(tmp_path, "unet-00001-of-00002.safetensors", "b")
    assert "their index is missing" in only_message(run(REPLIQ, "inspect", tmp_path))


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize("mebibytes", [60, 120, 180])
def test_lack_of_memory_for_a_header_is_an_error(tmp_path, name, mebibytes):
    text = b'{"weight_map": [' + b"0," * 20_000_000 + b"0]}"
    prefix = b"" if name.endswith("json") else struct.pack("<Q", len(text))
    (tmp_path / name).write_bytes(prefix + text)
    result = run("prlimit", f"--data={mebibytes << 20}", REPLIQ, "inspect", tmp_path)
    assert "out of memory while reading its headers" in only_message(result)
