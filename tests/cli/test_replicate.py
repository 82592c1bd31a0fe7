import json
import os
import pty
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from checkpoints import (
    BITS,
    contents,
    entry,
    metadata,
    random_file,
    raw_file,
    store_digest,
    write_shards,
)
from conftest import MPIRUN, REPLIQ, on_ranks, on_request, replicate, run, succeeded

AWKWARD_NAMES = ["", "a b", 'q"\\', "line\nbreak", "\x1b[2J", "\0", "{}", "$(id)", "权重", "🙂"]
BYTE = json.dumps(entry("U8", [1], 0, 1))


@pytest.fixture
def model(tmp_path):
    arrays = {dtype: (dtype, [3, 4]) for dtype in BITS}
    arrays |= {name: ("BF16", [3]) for name in AWKWARD_NAMES}
    arrays |= {"scalar": ("F64", []), "empty": ("F32", [0, 5]), "deep": ("I8", [1, 2] * 6)}
    arrays |= {"large": ("F32", [300_001])}
    path = tmp_path / "model.safetensors"
    path.write_bytes(random_file(arrays, {"format": "pt", "ключ": 'a "value"\n'}))
    return path


@on_request
def test_every_rank_saves_gpt2_as_it_was(tmp_path):
    try:
        source = Path(huggingface_hub.hf_hub_download("openai-community/gpt2", "model.safetensors"))
    except Exception as error:
        pytest.skip(f"cannot download GPT-2: {error!r}")
    out = tmp_path / "out-{rank}.safetensors"
    report = json.loads(succeeded(replicate(source.parent, "--json", "--save", out, ranks=4)))
    assert (report["arrays"], report["replicas"]) == (160, 4)
    expected = contents(source)
    for rank in range(4):
        saved = tmp_path / f"out-{rank}.safetensors"
        same = contents(saved) == expected  # A failed comparison is too long to print.
        assert same
        assert metadata(saved) == metadata(source)
        saved.unlink()


def check_round_trip(model, ranks, transports, *flags, **options):
    out = model.parent / "out-{rank}.safetensors"
    report = json.loads(
        succeeded(replicate(model, *flags, "--json", "--save", out, ranks=ranks, **options))
    )
    expected = contents(model)
    assert report["transports"] == transports
    assert report["bytes"] == sum(len(data) for _, _, data in expected.values())
    assert report["digest"] == store_digest(expected)
    for rank in range(ranks):
        assert contents(model.parent / f"out-{rank}.safetensors") == expected
        assert metadata(model.parent / f"out-{rank}.safetensors") == metadata(model)


def test_every_dtype_and_name_survives_on_the_host(model):
    check_round_trip(model, 3, ["shared memory"])


def test_every_dtype_and_name_survives_on_simulated_gpus(model, simulator):
    check_round_trip(model, 2, ["NCCL"], env=simulator)


def test_lazy_replication_gives_the_same_on_the_host(model):
    check_round_trip(model, 3, ["shared memory"], "--lazy")


def test_lazy_replication_gives_the_same_on_simulated_gpus(model, simulator):
    check_round_trip(model, 2, ["NCCL", "MPI", "exported GPU memory"], "--lazy", env=simulator)


@pytest.mark.parametrize("flags", [[], ["--lazy"]])
def test_host_and_gpu_ranks_can_share_a_job(model, simulator, flags):
    command = [REPLIQ, "replicate", model, *flags, "--json", "--devices"]
    result = on_ranks(1, *command, "cuda", ":", "-np", 2, *command, "host", env=simulator)
    report = json.loads(succeeded(result))
    assert (report["replicas"], report["digest"]) == (6, store_digest(contents(model)))
    assert "NCCL cannot serve: rank 2 has no GPU" in result.stderr


def test_runs_alone_and_reports_in_text(model):
    text = succeeded(run(REPLIQ, "replicate", model, "--devices", "host:3"))
    assert "1 rank on 1 node, 3 devices (host)" in text
    assert "GB/s" in text
    assert f"digest {store_digest(contents(model))}" in text


@pytest.mark.parametrize(
    "file",
    [
        raw_file("{}"),
        raw_file(f' \r\n\t{{"a": {BYTE}}} \n ', b"x"),
        raw_file(f'{{"__metadata__": null, "a": {BYTE}}}', b"x"),
        raw_file(f'{{"\\ud83d\\ude42\\/": {BYTE}}}', b"x"),
        raw_file({"a": {**entry("U8", [1], 0, 1), "other": [{"field": 1.5}]}}, b"x"),
        raw_file({"a": ["U8", [1], [0, 1]]}, b"x"),
        raw_file({"b": entry("F32", [1], 1, 5), "a": entry("U8", [1], 0, 1)}, b"12345"),
        raw_file({"a": entry("F32", [0, 2**40, 2**40], 0, 0), "b": entry("U8", [0], 0, 0)}),
    ],
    ids="empty whitespace null-metadata escapes extra-field list unordered empty-arrays".split(),
)
def test_what_the_reference_reader_accepts_loads(tmp_path, file):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    source.write_bytes(file)
    succeeded(replicate(source, "--save", out))
    assert contents(out) == contents(source)


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_shards_are_read_and_written(tmp_path, encoding, newline):
    index = write_shards(tmp_path, [{"a": ("F32", [999])}, {"é": ("I8", [9]), "c": ("F16", [900])}])
    index.write_text(index.read_text(), encoding, newline=newline)
    succeeded(replicate(tmp_path, "--save", f"{tmp_path}/out/", "--shard-bytes", "2KiB"))

    saved = json.loads((tmp_path / "out" / index.name).read_text())
    assert saved["metadata"]["total_size"] == 4 * 999 + 9 + 2 * 900
    shards = {tmp_path / "out" / name for name in saved["weight_map"].values()}
    assert len(shards) == 2
    assert contents(*shards) == contents(*tmp_path.glob("*.safetensors"))
    assert all(metadata(shard) == {"format": "pt"} for shard in shards)


def test_more_shards_than_descriptors_load_and_a_whole_file_replaces_them(tmp_path):
    index = write_shards(tmp_path, [{f"a{i}": ("F32", [3])} for i in range(400)])
    expected = contents(*tmp_path.glob("*.safetensors"))
    script = 'ulimit -n 256; exec "$0" replicate "$1" --save "$2"'
    succeeded(run("sh", "-c", script, REPLIQ, index, tmp_path))
    assert list(tmp_path.iterdir()) == [tmp_path / "model.safetensors"]
    assert contents(tmp_path / "model.safetensors") == expected


def test_a_checkpoint_can_be_saved_over_itself(model):
    expected = contents(model)
    succeeded(replicate(model, "--save", model))
    assert contents(model) == expected
    assert list(model.parent.iterdir()) == [model]


def test_200000_arrays(tmp_path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    source.write_bytes(random_file({f"layer.{i}": ("F16", [i % 7]) for i in range(200_000)}))
    succeeded(replicate(source, "--save", out))
    same = contents(out) == contents(source)
    assert same


@on_request
def test_a_file_past_4_gibibytes(tmp_path):
    size = 2**32 + 8
    source = tmp_path / "in.safetensors"
    digests = set()
    for last_bytes in (b"AB", b"Ab", b"aB"):
        with source.open("wb") as file:
            file.write(
                raw_file({"a": entry("U8", [size], 0, size), "b": ["U8", [], [size, size + 1]]})
            )
            file.seek(size - 1, os.SEEK_CUR)
            file.write(last_bytes)
        report = json.loads(succeeded(replicate(source, "--json")))
        assert report["bytes"] == size + 1
        digests.add(report["digest"])
    assert len(digests) == 3


@pytest.mark.parametrize("launcher", [[], [MPIRUN, "-np", "2"]], ids=["alone", "mpirun"])
def test_progress_shows_on_a_terminal_only(model, launcher):
    command = [*launcher, REPLIQ, "replicate", model, "--devices", "host"]
    assert run(*command).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, timeout=60, check=True)
    os.set_blocking(screen, False)
    assert b"replicating [" in os.read(screen, 4096)


def test_inspect_lists_every_array_as_text(model):
    listing = json.loads(succeeded(on_ranks(2, REPLIQ, "inspect", model, "--json")))
    assert {a["name"]: (a["dtype"], a["shape"], a["bytes"]) for a in listing["arrays"]} == {
        name: (dtype, shape, len(data)) for name, (dtype, shape, data) in contents(model).items()
    }
    assert listing["metadata"] == metadata(model)
    table = succeeded(run(REPLIQ, "inspect", model))
    assert "\x1b" not in table
    assert len(table.splitlines()) == len(listing["arrays"]) + len(listing["metadata"]) + 1


def test_paths_stay_text(model):
    path = model.rename(model.with_name(os.fsdecode(b'-{0} "$x" \xff\n.safetensors')))
    report = json.loads(succeeded(replicate("--json", "--", path.name, cwd=path.parent)))
    assert report["checkpoint"] == '-{0} "$x" \ufffd\n.safetensors'
