"""Every way of storing a Llama checkpoint gives the logits of transformers, and a broken one a clear error."""

import json
import re

import kernel_cookbook as kc
from kernel_cookbook.models import families, llama, llama_peers
from kernel_cookbook.models.checkpoint import Checkpoint

import pytest
import safetensors.torch
import torch
from models.tiny import save, write_checkpoint
from models.tiny_llama import KINDS, LLAMA_3, TINY, edit_config, transformers_logits, write_llama

pytestmark = pytest.mark.recipe("14")
IDS = [5, 256, 0, 17, 17, 99, *range(100, 130)]
SCALING = {key: value for key, value in LLAMA_3.items() if key not in ("rope_type", "rope_theta")}


def load(folder):
    return llama.read_weights(Checkpoint(folder))


def check(folder, expected=None):
    expected = transformers_logits(folder, IDS) if expected is None else expected
    torch.testing.assert_close(llama.forward(load(folder), IDS, torch.float32), expected, atol=1e-4, rtol=0)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save(change(safetensors.torch.load(path.read_bytes())), path)


@pytest.mark.parametrize("kind", KINDS)
def test_plain_forward_is_that_of_transformers(tmp_path, kind):
    check(write_llama(tmp_path, **KINDS[kind]))
    weights = load(tmp_path)
    assert (weights.head is weights.tokens) == (kind == "tied")
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == ("shards" in kind)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_files(tmp_path, dtype):
    check(write_llama(tmp_path, dtype=dtype))
    assert load(tmp_path).tokens.dtype == dtype


@pytest.mark.parametrize(
    ("spelling", "scaled"),
    [
        ({"rope_parameters": LLAMA_3}, True),
        ({"rope_theta": 50, "rope_scaling": {"rope_type": "llama3", **SCALING}}, True),
        ({"rope_theta": 50, "rope_scaling": {"type": "llama3", **SCALING}}, True),
        ({"rope_theta": 50, "rope_scaling": None}, False),
        ({"rope_theta": 7, "rope_parameters": {"rope_type": "default", "rope_theta": 50}}, False),
    ],
)
def test_each_spelling_of_rope(tmp_path, spelling, scaled):
    check(edit_config(write_llama(tmp_path), **{"rope_parameters": None, **spelling}))
    config = load(tmp_path).config
    assert (config.theta, config.scaling) == (50, llama.Scaling(**SCALING) if scaled else None)


LAYOUTS = {
    "head stored twice": lambda tensors: {**tensors, llama.HEAD: tensors[llama.EMBEDDING]},
    "only the head": lambda tensors: {llama.HEAD: tensors.pop(llama.EMBEDDING), **tensors},
    "no prefix": lambda tensors: {key.removeprefix("model."): x for key, x in tensors.items()},
    "buffers": lambda tensors: {**tensors, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(12)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_tied_model(tmp_path, layout):
    expected = transformers_logits(write_llama(tmp_path, **KINDS["tied"]), IDS)
    edit_tensors(tmp_path, LAYOUTS[layout])
    check(tmp_path, expected)
    weights = load(tmp_path)
    assert weights.head is weights.tokens


def test_several_end_tokens_only_in_generation_config(tmp_path):
    (write_llama(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 258]}))
    assert Checkpoint(tmp_path).special_tokens("eos_token_id", 259) == (257, 258)


def test_random_weights_load_into_transformers():
    pytest.importorskip("transformers")
    weights = llama.random_weights(TINY)
    model = llama_peers.load_transformers(weights, None, torch.device("cpu"), torch.float32)
    expected = model(torch.tensor([IDS[2:]])).logits[0, -3:]
    torch.testing.assert_close(llama.forward(weights, IDS[2:], last=3), expected, atol=1e-4, rtol=0)


def test_the_shapes_have_their_published_sizes():
    def total(config):
        embedding = 0 if config.tied else config.vocabulary * config.width
        return config.parameters + embedding + (2 * config.layers + 1) * config.width

    shapes = llama.Config(), llama.LLAMA_3_2_1B, llama.LLAMA_3_8B
    assert list(map(total, shapes)) == [134_515_008, 1_235_814_400, 8_030_261_248]


def test_the_family_comes_from_the_config(tmp_path):
    assert families.family_of(Checkpoint(write_checkpoint(tmp_path / "a"))) is families.GPT2
    assert families.family_of(Checkpoint(write_llama(tmp_path / "b", "qwen2"))) is families.LLAMA


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type in config.json is 'gemma', and must be one of 'gpt2', 'llama'"),
        ({"model_type": ["llama"]}, "model_type in config.json"),
        ({"hidden_act": "gelu"}, "hidden_act in config.json is 'gelu'"),
        ({"attention_bias": True}, "attention_bias in config.json is True"),
        ({"mlp_bias": True}, "mlp_bias in config.json is True"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen2"}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"quantization_config": {"bits": 4}}, "use the unquantised model"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type in config.json is 'yarn'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type in config.json is 'dynamic'"),
        ({"rope_scaling": "llama3"}, "must be an object"),
        ({"rope_parameters": {**LLAMA_3, "factor": None}}, "rope_parameters.factor in config.json is None"),
        ({"rope_parameters": {**LLAMA_3, "high_freq_factor": 1}}, "above low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_theta": -1}}, "a positive number"),
        ({"rope_parameters": {"rope_theta": 10**400}}, "a positive number"),
        ({"num_key_value_heads": 3}, "a divisor of the 4 heads"),
        ({"head_dim": 7}, "must be even"),
        ({"head_dim": 12}, "head_dim is 12, and the kernels need a multiple of 8"),
        ({"intermediate_size": 40000}, "intermediate_size is 40000"),
        ({"head_dim": 32}, "q_proj.weight has shape [96, 96], but config.json implies [128, 96]"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2.input_layernorm.weight"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        kc.from_pretrained(edit_config(write_llama(tmp_path), **changes))


def test_a_missing_head_or_shard_is_named(tmp_path):
    untied = edit_config(write_llama(tmp_path / "a", **KINDS["tied"]), tie_word_embeddings=False)
    with pytest.raises(ValueError, match="lacks the tensor lm_head"):
        load(untied)
    shard = min(write_llama(tmp_path / "b", **KINDS["llama 3 in shards"]).glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ValueError, match=f"lacks the shard {shard.name}"):
        load(shard.parent)
