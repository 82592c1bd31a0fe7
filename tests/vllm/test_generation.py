"""Real vLLM on the CPU follows a real FSDP2 trainer. launch/vllm-check.sh runs this."""

import json
import os
import signal
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers
from conftest import ROOT
from processes import TOKEN, Process, Python, eventually, on_all

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, COUNT = [1, 20, 31, 42, 53], 6
TRAINER, SERVER = "127.0.0.1:7000", "http://127.0.0.1:8000"
ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
FLAGS = [
    *["--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager", "--max-model-len", 64],
    *["--no-enable-prefix-caching", "--kv-cache-memory-bytes", 1 << 26],
    *["--compilation-config", '{"mode": 0, "custom_ops": ["none"]}'],
    *["--kernel-config", '{"enable_jit_warmup": false}'],
    *["--weight-transfer-config", '{"backend": "repliq"}'],
]
pytestmark = pytest.mark.timeout(900)


def post(route, **body):
    request = urllib.request.Request(
        f"{SERVER}/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=200) as response:
        return json.load(response)


def generate():
    options = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return post("v1/completions", prompt=PROMPT, **options)["choices"][0]["token_ids"]


def update(**info):
    post("start_weight_update")
    post("update_weights", update_info=info)
    post("finish_weight_update")


@pytest.fixture
def vllm(start):
    started = []

    def serve(model, *flags, **variables):
        command = [Path(os.environ["VLLM_ENVIRONMENT"], "bin/vllm"), "serve", model, *FLAGS, *flags]
        started.append(server := start(Process, *command, **ON_A_CPU, **variables))
        eventually(lambda: server.has_logged("startup complete") or not server.is_running(), 400)
        assert server.is_running(), "".join(server.log)
        return server

    yield serve
    for server in started:
        server.end(signal.SIGTERM)
        print("".join(server.log))
        assert not server.has_logged(TOKEN)


@pytest.fixture
def trainer(start, tmp_path):
    def train(model):
        ranks = [
            start(Python, RANK=str(rank), PYTHONPATH=str(Path(__file__).parent))
            for rank in range(2)
        ]
        on_all(ranks, f"from trainer import *; t = Trainer({str(model)!r}, '{tmp_path}/gloo'); 0")
        on_all(ranks, "t.commit()")
        ranks[0](f"t.store.serve({TRAINER!r})")
        return ranks

    return train


@pytest.fixture
def small_llama(tmp_path):
    """Its vocabulary is one that vLLM pads."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def follow_three_steps(ranks):
    """Returns the last tokens."""
    outputs = [generate()]
    for _ in range(3):
        version = on_all(ranks, f"t.step({PROMPT})")[0]
        eventually(
            lambda: ranks[0]("[each.lag for each in t.store.status().followers] in ([0], [0, 0])")
        )
        assert generate() == outputs[-1], "a version that is only fetched has been applied"
        update(version=version)
        outputs.append(generate())
        assert outputs[-1] == on_all(ranks, f"t.greedy({PROMPT}, {COUNT})")[0]
    assert len(set(map(tuple, outputs))) > 2, "the steps have changed too little to tell"
    return outputs[-1]


def test_smollm2_generates_what_transformers_does(trainer, vllm):
    ranks = trainer(SMOL)
    vllm(SMOL)
    post("init_weight_transfer_engine", init_info={"address": TRAINER})
    follow_three_steps(ranks)


def test_two_workers_take_their_halves_refuse_what_does_not_fit_and_restart(
    trainer, vllm, small_llama
):
    ranks = trainer(small_llama)
    options = [small_llama, "--tensor-parallel-size", 2]
    server = vllm(*options, REPLIQ_FOLLOW=TRAINER, REPLIQ_DELTAS="off", COMPUTED_NORMS="1")
    tokens = follow_three_steps(ranks)
    size = ranks[0]("t.store.status().bytes")
    for received in ranks[0]("[each.bytes_received for each in t.store.status().followers]"):
        assert 0.45 < received / (4 * size) < 0.525

    name = "model.layers.1.self_attn.k_proj.weight"
    other = "model.layers.0.mlp.down_proj.weight"
    on_all(ranks, f"t.step({PROMPT})")
    for change, cause in [
        (f"del t.store['{name}']", "only a part of parameter 'model.layers.1.self_attn.qkv_proj"),
        (f"t.store['{name}'] = torch.zeros(192, 256)", "has shape [192, 256]"),
        (f"t.store['{name}'] = torch.zeros(128, 255)", "does not take it"),
        (
            f"t.store['{name}'] = torch.zeros(128, 256); del t.store['{other}']",
            f"parameter '{other}'",
        ),
    ]:
        ranks[0](f"{change}; 0")
        with pytest.raises(urllib.error.HTTPError):
            update()
        eventually(lambda text=cause: server.has_logged(text))
        assert generate() == tokens
    on_all(ranks, "t.commit()")
    update()
    assert generate() == on_all(ranks, f"t.greedy({PROMPT}, {COUNT})")[0]

    server.end(signal.SIGTERM)
    on_all(ranks, f"t.step({PROMPT})")
    vllm(*options, "--load-format", "dummy", REPLIQ_FOLLOW=TRAINER)
    assert generate() == on_all(ranks, f"t.greedy({PROMPT}, {COUNT})")[0]


def test_the_example_keeps_a_server_up_to_date(start, vllm):
    server = vllm(SMOL)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
    ]
    example = start(
        Process, *torchrun, ROOT / "examples/10_shards.py", SMOL, "--steps", 2, "--vllm", SERVER
    )
    post("init_weight_transfer_engine", init_info={"address": TRAINER})
    example.line_with("version 3")
    assert example.end(None) == 0, "".join(example.log)
    assert server.has_logged("loaded version 3")
