"""Real checkpoints, against what transformers makes of them."""

import warnings

import huggingface_hub
import pytest
import repliq
import repliq.torch
import torch
import transformers

TOKENS = torch.arange(100, 108)[None]
TEXT = {"input_ids": TOKENS}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 224 * 224).reshape(1, 3, 224, 224)}


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "inputs"),
    [
        # No base-model prefix, a tied head that is stored once, and masks that are left over.
        ("openai-community/gpt2", "AutoModelForCausalLM", torch.float32, TEXT),
        # A Llama in bf16, whose rotary frequencies no checkpoint has.
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", torch.float32, TEXT),
        ("microsoft/resnet-50", "AutoModelForImageClassification", torch.float32, IMAGE),
        # An extra prefix, a head that is left over, and old names for the norms.
        ("google-bert/bert-base-cased", "AutoModel", torch.bfloat16, TEXT),
        (
            "google-t5/t5-small",
            "AutoModelForSeq2SeqLM",
            torch.float32,
            {**TEXT, "decoder_input_ids": TOKENS},
        ),
        ("facebook/dinov2-small", "AutoModel", torch.float32, IMAGE),
    ],
)
@torch.no_grad()
def test_a_cold_start_gives_the_outputs_of_from_pretrained(name, kind, dtype, inputs):
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    compare(getattr(transformers, kind), folder, dtype, inputs)


@pytest.mark.parametrize("kind", ["mixtral", "t5"])
@torch.no_grad()
def test_experts_are_fused_and_delicate_weights_stay_wide(kind, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 200}
    if kind == "mixtral":
        config = transformers.MixtralConfig(intermediate_size=8, num_local_experts=12, **sizes)
        auto, dtype, inputs = transformers.AutoModelForCausalLM, torch.float32, TEXT
    else:
        config = transformers.T5Config(d_model=16, d_ff=8, num_layers=1, vocab_size=200)
        auto, dtype, inputs = transformers.AutoModelForTextEncoding, torch.float16, TEXT
    auto.from_config(config).save_pretrained(tmp_path, max_shard_size="20KB")
    compare(auto, tmp_path, dtype, inputs)


def compare(auto, folder, dtype, inputs):
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    with repliq.Context(alone=True, devices="host") as context, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the module has no place for")
        repliq.torch.materialize(context, model, folder)
    expected = auto.from_pretrained(folder, dtype=dtype)
    assert torch.equal(model.eval()(**inputs)[0], expected(**inputs)[0])
    assert [p.dtype for p in model.parameters()] == [p.dtype for p in expected.parameters()]
