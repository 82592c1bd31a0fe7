import os
import re
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from conftest import ROOT, on_hosts, on_ranks, succeeded

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def gpt2(tmp_path):
    """Tiny, unless GPT2 names another, such as openai-community/gpt2."""
    if "GPT2" in os.environ:
        return os.environ["GPT2"]
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    config = transformers.GPT2Config(
        vocab_size=257,
        n_positions=64,
        n_embd=64,
        n_layer=2,
        n_head=2,
        bos_token_id=256,
        eos_token_id=256,
    )
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tiny")
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def test_generators_have_the_logits_of_the_trainers_checkpoints(gpt2, tmp_path):
    example = [sys.executable, ROOT / "examples/08_generate.py", "--model", gpt2, "--steps", 3]
    output = succeeded(on_ranks(3, *example, "--prompt", "The", "--keep", tmp_path, env=ONE_THREAD))
    shares = re.findall(r"^version (\d): .* ([\d.]+)% changed; .* MB sent", output, re.M)
    assert [version for version, share in shares if 0 < float(share) < 100] == ["2", "3", "4"]

    torch.set_num_threads(1)
    prompt = transformers.AutoTokenizer.from_pretrained(gpt2)("The", return_tensors="pt")
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2).to(torch.bfloat16).eval()
    untrained = model(**prompt).logits
    paths = list(tmp_path.glob("logits-*"))
    assert {"logits-4-1.pt", "logits-4-2.pt"} <= {path.name for path in paths}
    for path in paths:
        checkpoint = tmp_path / f"version-{path.name.split('-')[1]}.safetensors"
        model.load_state_dict(safetensors.torch.load_file(checkpoint))
        with torch.inference_mode():
            logits = model(**prompt).logits
        assert torch.equal(torch.load(path).view(torch.int16), logits.view(torch.int16))
        assert not torch.equal(logits, untrained)


def test_data_parallel_training_learns():
    output = succeeded(
        on_ranks(2, sys.executable, ROOT / "examples/07_data_parallel.py", env=ONE_THREAD)
    )
    accuracy = re.search(r"accuracy ([\d.]+)%; 0 tensors differ among 2 ranks", output)
    assert accuracy and float(accuracy[1]) > 95, output


@pytest.mark.parametrize(
    ("script", "cases"),
    [
        (
            "against_gloo.py",
            ["torch.broadcast.gpt2", "torch.average.gpt2.lent", "torch.average.gpt2"],
        ),
        ("against_ddp.py", ["train.mlp.2ranks"]),
        ("against_shared_memory.py", ["python.window.2ranks", "load.mmap.2ranks"]),
    ],
)
def test_the_benchmarks_check_their_results(script, cases, tmp_path):
    benchmark = [sys.executable, ROOT / "benchmarks" / script, tmp_path / "gloo"]
    variables = {**ONE_THREAD, "BENCH_CHECK_ONLY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = succeeded(on_ranks(2, *benchmark, env=variables))
    assert output.splitlines() == [f"{case}: checked" for case in cases]


def test_the_benchmark_of_shards_checks_its_results(tmp_path):
    benchmark = [sys.executable, ROOT / "benchmarks/against_gather.py", tmp_path / "gloo", "hosts"]
    variables = {**ONE_THREAD, "BENCH_CHECK_ONLY": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    output = succeeded(on_hosts(2, 2, *benchmark, env=variables))
    assert output.splitlines() == ["shards.step.2hosts: checked", "shards.sliced.bytes: checked"]
