"""Tiny models, patched and not, judged against a float64 copy. Nothing is downloaded."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tirx_kernels import hf, sim, toolchain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
PADDED = [[0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]]
LEFT_PADDED = [[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]]


@pytest.fixture(autouse=True)
def plain_sdpa():
    """Left padding makes rows without a key, on which PyTorch's fused backends disagree."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def build(kind="llama", dtype=torch.bfloat16, **more):
    """Weights large enough that a wrong mask or norm moves the logits far."""
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | HEADS | more, initializer_range=0.12, bos_token_id=None, eos_token_id=None
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    return model.to(DEVICE).eval()


def three_of(model):
    """Patched, unpatched, and the truth."""
    patched = copy.deepcopy(model)
    hf.patch(patched)
    return patched, model, copy.deepcopy(model).double()


def assert_no_worse(ours, stock, truth, what="logits"):
    our_error, stock_error = ((x.double() - truth).norm() / truth.norm() for x in (ours, stock))
    assert our_error < 2 * stock_error < 0.1, what


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def tokens(*shape):
    return torch.randint(SIZES["vocab_size"], shape).to(DEVICE)


@pytest.mark.parametrize(
    ("kind", "more", "inputs"),
    [
        ("llama", {"num_hidden_layers": 2}, {"attention_mask": PADDED}),
        ("qwen2", {"tie_word_embeddings": True, **SLIDING}, {}),
        (
            "qwen3",
            {"hidden_act": "gelu"},
            {"position_ids": [[0, 1, 2, 0, 1, 2, 3, 0], [*range(8)]]},
        ),
    ],
)
def test_logits_and_gradients_are_as_good_as_unpatched(kind, more, inputs):
    ids, inputs = tokens(2, 8), {name: tensor(value) for name, value in inputs.items()}
    real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    upstream = torch.randn(int(real.sum()), SIZES["vocab_size"]).to(DEVICE)
    results = []
    for model in three_of(build(kind, **more)):
        logits = model.train()(ids, **inputs, use_cache=False).logits[real]
        (logits * upstream).sum().backward()
        results.append({"logits": logits} | {n: x.grad for n, x in model.named_parameters()})
    for name in results[-1]:
        assert_no_worse(*(result[name] for result in results), name)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "more"), [("llama", {}), ("qwen2", SLIDING)])
def test_left_padded_generate_is_as_good_as_unpatched(kind, more, cache):
    patched, *others = three_of(build(kind, **more))
    mask, steps = tensor(LEFT_PADDED), 3
    made = patched.generate(
        tokens(2, 5), attention_mask=mask, max_new_tokens=steps, do_sample=False, pad_token_id=0,
        cache_implementation=cache, disable_compile=True,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    # The others score the same tokens, so that a near tie cannot send them another way.
    mask = nn.functional.pad(mask, (0, steps - 1), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    scores = [model(made.sequences[:, :-1], **inputs).logits[:, -steps:] for model in others]
    assert_no_worse(torch.stack(made.logits, dim=1), *scores)


@torch.no_grad()
def test_a_prompt_may_enter_a_static_cache_in_pieces():
    patched, *others = three_of(build())
    ids, cache = tokens(1, 7), transformers.StaticCache(patched.config, max_cache_len=12)
    pieces = [patched(piece, past_key_values=cache).logits for piece in ids.split(4, dim=1)]
    assert_no_worse(torch.cat(pieces, dim=1), *(model(ids).logits for model in others))


@torch.no_grad()
def test_cu_seq_lens_part_the_sequences():
    patched, *others = three_of(build())
    ids, bounds = tokens(1, 7), tensor([0, 4, 7]).int()
    ours = patched(ids, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits
    assert_no_worse(ours[:, 4:], *(model(ids[:, 4:]).logits for model in others))


@torch.no_grad()
def test_autocast_narrows_a_float32_model_as_it_would_unpatched():
    patched, stock, truth = three_of(build(dtype=torch.float32))
    ids = tokens(1, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = patched(ids).logits, stock(ids).logits
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert_no_worse(ours, theirs, truth(ids).logits)


@torch.no_grad()
def test_patch_keeps_the_weights_and_launches_our_kernels():
    model = build("qwen3")
    before, config = model.state_dict(keep_vars=True), model.config
    report, after = hf.patch(model), model.state_dict(keep_vars=True)
    assert list(before) == list(after) and all(after[name] is x for name, x in before.items())
    assert config._attn_implementation == "sdpa"  # another model may share it
    assert set(report.left) == {"model.embed_tokens", "model.rotary_emb"}
    assert "1 × model.layers.*.self_attn: attention" in str(report)
    assert hf.patch(model) == report
    launches = []

    def count(launch, proceed):
        launches.append(launch)
        return proceed()

    with sim.simulate(), toolchain.intercept(count):
        model(tokens(1, 4))
    assert len(launches) == len(report.changed)


def test_a_mixture_of_experts_moves_and_keeps_its_balancing_loss():
    """Every token takes both experts, so that no near tie can send the three different ways."""
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    models = three_of(build("qwen3_moe", **sizes, experts_implementation="eager"))
    report = hf.patch(models[0])
    assert set(report.left) == {"model.embed_tokens", "model.rotary_emb"}
    assert {"route", "moe_experts"} < set(report.changed.values())
    ids = tokens(1, 8)
    with torch.no_grad():
        outputs = [model(ids, output_router_logits=True) for model in models]
    assert_no_worse(*(output.logits for output in outputs))
    assert_no_worse(*(output.router_logits[0] for output in outputs))
    assert float(outputs[0].aux_loss) == pytest.approx(float(outputs[2].aux_loss), rel=0.01)
    left = hf.patch(build("qwen3_moe", **sizes, hidden_act="gelu")).left
    assert "SiLU" in left["model.layers.0.mlp.experts"]


def test_what_might_differ_is_left_alone_and_reported():
    class Adapted(nn.Linear):
        pass

    model = build(attention_dropout=0.1)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.__class__ = Adapted
    mlp.down_proj.forward = mlp.down_proj.forward
    mlp.act_fn.register_forward_hook(print)
    left = hf.patch(model).left
    assert "Adapted" in left["model.layers.0.mlp.up_proj"] and type(mlp.up_proj) is Adapted
    assert "replaced" in left["model.layers.0.mlp.down_proj"]
    assert "hooks" in left["model.layers.0.mlp"]
    assert "dropout" in left["model.layers.0.self_attn"]
    assert model.config._attn_implementation == "sdpa"
    assert "float32" in hf.patch(build(dtype=torch.float32)).left["model.layers.0.self_attn"]
    assert not hf.patch(build(dtype=torch.float64)).changed


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": [[1, 0, 1]]}, "padding between real tokens"),
        ({"attention_mask": [[[[True] * 3] * 3]]}, "4-D attention_mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_what_the_attention_cannot_do_raises(inputs, message):
    model = build()
    hf.patch(model)
    inputs = {name: tensor(x) if isinstance(x, list) else x for name, x in inputs.items()}
    with pytest.raises(ValueError, match=message):
        model(tokens(1, 3), **inputs)


def test_dropout_that_is_turned_on_later_raises():
    model = build()
    hf.patch(model)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match="dropout"):
        model.train()(tokens(1, 3))


def test_other_models_are_refused():
    with pytest.raises(TypeError, match="Transformers model"):
        hf.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'mistral'"):
        hf.patch(build("mistral"))
