"""kc.nn, and our attention inside transformers."""

import copy

import kernel_cookbook as kc

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

LAYERS = {
    "rms": (
        kc.nn.FusedRMSNormLinear,
        lambda m, x: F.linear(F.rms_norm(x, (32,), m.gamma, m.eps), m.weight, m.bias),
    ),
    "layer": (
        kc.nn.FusedLayerNormLinear,
        lambda m, x: F.linear(F.layer_norm(x, (32,), m.gamma, m.beta, m.eps), m.weight, m.bias),
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_fused_layer_is_a_norm_and_a_linear_layer(kind, device):
    make, reference = LAYERS[kind]
    original, layer = make(32, 5, eps=0.1), make(32, 5, eps=0.1)
    for parameter in original.parameters():
        parameter.detach().normal_(std=0.5)
    layer.load_state_dict(original.state_dict())
    x, original, layer = torch.randn(2, 3, 32, device=device), original.to(device), layer.to(device)
    for rows in (x, x[0, 0], x[:0]):
        assert_close(layer(rows), reference(original, rows), atol=1e-5, rtol=1e-5)
    with torch.autocast(device.type, torch.float16):
        y = layer(x.half())
    assert_close(y, reference(original, x).half(), atol=1e-2, rtol=1e-2)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_does_not_round_the_input_of_a_norm(kind, device):
    make, reference = LAYERS[kind]
    layer, x = make(32, 5, device=device), 1e5 + 1e3 * torch.randn(3, 32, device=device)  # infinite in fp16
    with torch.autocast(device.type, torch.float16):
        y = layer(x)
    assert_close(y, reference(layer, x).half(), atol=1e-2, rtol=1e-2)


def test_int8_linear_is_close_to_its_original_and_can_be_saved(device):
    linear, x = torch.nn.Linear(32, 5, device=device), torch.randn(2, 3, 32, device=device)
    layer, loaded = kc.nn.Int8Linear.from_linear(linear), kc.nn.Int8Linear(32, 5).to(device)
    assert_close(layer(x), linear(x), atol=0.03, rtol=0)
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(torch.compile(loaded, backend="aot_eager", fullgraph=True)(x), layer(x))
    with torch.autocast(device.type, torch.float16):
        y = layer(x)
    assert_close(y, layer(x).half())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        layer(x.requires_grad_()).sum().backward()


def test_int8_linear_refuses_a_weight_that_was_never_quantised():
    model = torch.nn.Sequential(kc.nn.Int8Linear(32, 5))
    with pytest.raises(TypeError, match=r"0\.weight is torch.float32, not int8"):
        model.load_state_dict(torch.nn.Sequential(torch.nn.Linear(32, 5)).state_dict(), strict=False)
    assert not model[0].bias.any()


def test_int8_scales_stay_fp32(device):
    layer = kc.nn.Int8Linear(32, 5)
    layer.weight_scale.uniform_(1e-9, 1e-8)  # zero in fp16
    moved = torch.nn.Sequential(copy.deepcopy(layer)).to(device, torch.float16)[0]
    assert_close(moved.weight_scale, layer.weight_scale.to(device), atol=0, rtol=0)
    assert (moved.weight.dtype, moved.bias.dtype) == (torch.int8, torch.float16)


@pytest.mark.parametrize("leading", [(), (2,), (2, 2)])
def test_attention_takes_any_leading_dimensions(leading, device):
    q, k, v = torch.randn(3, *leading, 2, 5, 32, device=device)
    layer, expected = kc.nn.FlashAttention(causal=True), F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(layer(q, k, v), expected, atol=1e-4, rtol=1e-4)
    with torch.autocast(device.type, torch.float16):
        assert_close(layer(q, k, v.half()), expected.half(), atol=1e-2, rtol=1e-2)


def test_key_ranges_have_the_leading_shape(device):
    layer, x = kc.nn.FlashAttention(), torch.randn(2, 3, 1, 6, 32, device=device)
    start = torch.arange(6, device=device).view(2, 3)
    out = layer(x, x, x, kv_start=start, kv_end=start + 1)  # one key each
    assert_close(out, x.take_along_dim(start.view(2, 3, 1, 1, 1), 3).expand_as(x))
    with pytest.raises(ValueError, match=r"kv_end must have q's leading shape \[2, 3\]"):
        layer(x, x, x, kv_end=start.T)
    with pytest.raises(ValueError, match="same leading dimensions"):
        layer(x[0, 0], x[0, 0, 0], x[0, 0, 0])


def models(kind, device):
    """The same random model with our attention and with SDPA."""
    transformers = pytest.importorskip("transformers")
    kc.register_with_transformers()
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= {"num_key_value_heads": 1, "intermediate_size": 32} if kind == "llama" else {}
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    for name in ("kernel_cookbook", "sdpa"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **tokens)
        yield transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name).to(device).eval()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("padding", "cache"), [(0, None), (3, None), (0, "static"), (3, "static")])
def test_transformers_generates_the_same_text(kind, padding, cache, device):
    ids = torch.randint(1, 99, (2, 7), device=device)
    ids[0, :padding] = 0
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, theirs = (
        model.generate(ids, attention_mask=ids > 0, output_logits=True, return_dict_in_generate=True, **options)
        for model in models(kind, device)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=1e-3)


def test_transformers_trains_through_it(device):
    ids = torch.randint(1, 99, (2, 7), device=device)
    ours, theirs = (
        torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
        for model in models("llama", device)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_what_the_kernel_cannot_express_is_an_error():
    model, ids = next(models("gpt2", "cpu")), torch.ones(1, 4, dtype=torch.int64)
    for mask in ([[1, 0, 1, 1]], [[1, 1, 0, 0]]):
        with pytest.raises(ValueError, match="cannot express this mask"):
            model(ids, attention_mask=torch.tensor(mask))
    with pytest.raises(ValueError, match="biases"):
        model(ids, attention_mask=torch.randn(1, 1, 4, 4))
    with pytest.raises(ValueError, match="dropout"):
        model.train()(ids)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (4, {"indices": torch.zeros(1)}, "this model's indices"),
        (4, {"sinks": torch.zeros(1)}, "this model's sinks"),
        (4, {"attention_mask": torch.ones(3, 1, 4, 4, dtype=torch.bool)}, r"shape \[2, 1, 4, 4\]"),
        (2, {}, "4 causal queries with fewer keys"),
    ],
)
def test_what_a_layer_may_ask_for_is_never_ignored(keys, options, message):
    pytest.importorskip("transformers")
    from kernel_cookbook.hf_attention import attention

    q = torch.zeros(2, 1, 4, 8)
    with pytest.raises(ValueError, match=message):
        attention(torch.nn.Module(), q, q[:, :, :keys], q[:, :, :keys], **{"attention_mask": None, **options})


def test_a_model_with_attention_of_its_own_is_refused():
    """It would take the absence of a mask to mean that every token sees the future."""
    with pytest.raises(ValueError, match="bloom models compute attention in their own way"):
        next(models("bloom", "cpu"))(torch.ones(1, 4, dtype=torch.int64))
