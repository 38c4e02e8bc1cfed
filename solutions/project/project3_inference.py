# %% [markdown]
# # Project 3: Inference
#
# So far you have made single kernels fast. Now the thing to make fast is a program: a real language model, answering one user. Its kernels are hardly the problem: they are so short that the GPU must keep waiting to be told what to do.
#
# **The brief.** SmolLM2-135M-Instruct is a small chat model, built like Llama. You are given a program that generates text with it, correctly and slowly. Make it decode **three times as many tokens a second as Hugging Face's `generate`**, at a batch of one. Every layer must run on the library's kernels and your own, and the logits must still agree with Hugging Face's.
#
# **By the end you will be able to**
#
# - say what limits decoding, from a count of bytes and a count of launches;
# - keep a KV cache, and write the kernel that fills it;
# - build a whole model from the library's operators;
# - turn a loop that the host drives into a CUDA graph that feeds itself.
#
# **Time:** two sittings of two to three hours. **You need** the project's guide, lab 5's decoding, and Transformers (`pip install 'tirx-lab[hf]'`).
#
# **Without a GPU** you can do every exercise, on a two-layer model in the simulator, and earn all points but those for speed. The cells that measure then show what the solution measured on an H200. No check needs the network.

# %%
import statistics
import time
from collections import Counter

import torch
import triton
import triton.language as tl

from grader.exercises.modelled_graphs import modelled_graphs
from grader.exercises.project3_model import SMALL, SMOLLM2, Model, hf_generate, seeded
from grader.notebook import check, measured, setup
from tirx_kernels import viz
from tirx_kernels.comm import cost
from tirx_kernels.sim.turns import Span

device = setup()
torch.manual_seed(0)

# %% [markdown]
# ## 1. The model
#
# A language model reads a list of *tokens*, which are numbered pieces of words. It returns a score for every token that might come next: the *logits*. To *generate*, pick the token with the highest score, append it, and ask again. That choice is called *greedy*.
#
# Inside, each token is a vector, first looked up in a table called the *embedding*. The vectors pass through the layers as the *residual stream* $x$, to which each layer adds twice:
#
# $$x \mathrel{+}= \text{attention}(\text{norm}(x)) \qquad x \mathrel{+}= \text{MLP}(\text{norm}(x))$$
#
# The *MLP* is the gated layer of the guide, with SiLU as its gate, and the norm is the guide's rmsnorm. In the end, the last token's vector is normed once more, and multiplied by the embedding to give the logits.
#
# The next cell loads the model by its name, which downloads 270 MB once. Where there is no network, it makes the same architecture with seeded random weights: as fast, but with nothing to say. On a CPU it takes the two-layer model, unless you set `FULL_SIZE = True`.

# %%
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_smollm(device):
    """Hugging Face's model and its tokenizer, or seeded weights and None."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        hf = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
        tokenizer = AutoTokenizer.from_pretrained(NAME)
    except Exception as error:  # each layer of a download has errors of its own
        print(f"{NAME} did not load ({type(error).__name__}), so its weights are seeded.")
        return seeded(SMOLLM2, device=device), None
    return hf.to(device), tokenizer


# %%
FULL_SIZE = device == "cuda"

small_hf = seeded(SMALL)
hf, tokenizer = load_smollm(device) if FULL_SIZE else (small_hf, None)
model, small = Model.of(hf), Model.of(small_hf)
print(f"{len(model.layers)} layers, {model.heads} query heads and {model.kv_heads} KV heads")
print({name: list(weight.shape) for name, weight in model.layers[0]._asdict().items()})

# %% [markdown]
# `Model.of` takes the weights out of their modules, and joins the matrices that have the same input, so that three products become one. All are bf16 but the table. Let $H$ be the width of the stream, $I$ that of the MLP, and $D$ that of a head.
#
# | Field | Shape | In SmolLM2 |
# |---|---|---|
# | `model.embedding` | [vocabulary, $H$] | [49152, 576] |
# | `layer.qkv` | [(`heads` + 2 `kv_heads`) $D$, $H$]: queries, keys, values | [960, 576] |
# | `layer.out` | [$H$, `heads` $D$] | [576, 576] |
# | `layer.gate_up` | [$2I$, $H$] | [3072, 576] |
# | `layer.down` | [$H$, $I$] | [576, 1536] |
# | `layer.norm1`, `layer.norm2`, `model.norm` | [$H$]; the norms' epsilon is `model.eps` | [576] |
# | `model.table` | fp32 [positions, $D$]: $D/2$ cosines, then $D/2$ sines | [8192, 64] |
#
# The table is for *RoPE*, the rotary position embedding. Attention by itself does not know where a token stands. So each query and key is cut into pairs $(a, b)$ of features $i$ and $i + D/2$, and each pair is turned by an angle that grows with the token's position:
#
# $$(a, b) \to (a \cos\theta - b \sin\theta,\; b \cos\theta + a \sin\theta)$$
#
# The product of two turned vectors depends only on the *difference* of their angles, and so on how far apart the tokens are.
#
# ## 2. The slow start
#
# Here is the whole model in plain PyTorch. Attention is passed in as a function, since it is the one place where tokens meet, and the first that you will change.

# %%
from torch.nn import functional as F


def norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def turn(x, rows):
    """RoPE on x [T, heads, D], given each token's row of the table."""
    (a, b), (cos, sin) = x.chunk(2, dim=-1), rows[:, None].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def masked_attention(q, k, v, sees):
    """For q [T, heads, D] and k, v [L, kv_heads, D]. Query i attends to key j if sees[i, j]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)[0].transpose(0, 1)


def plain_layers(model, tokens, positions, attend):
    """The logits after the last token. Layer number i calls attend(i, q, k, v)."""
    x, rows = model.embedding[tokens], model.table[positions]
    for index, layer in enumerate(model.layers):
        qkv = (norm(x, layer.norm1, model.eps) @ layer.qkv.T).unflatten(1, (-1, model.head_dim))
        q, k, v = qkv.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
        x = x + attend(index, turn(q, rows), turn(k, rows), v).flatten(1) @ layer.out.T
        gate, up = (norm(x, layer.norm2, model.eps) @ layer.gate_up.T).chunk(2, dim=1)
        x = x + (F.silu(gate) * up) @ layer.down.T
    return model.embedding @ norm(x[-1], model.norm, model.eps)


def plain_logits(model, tokens):
    positions = torch.arange(len(tokens), device=model.device)
    sees = positions <= positions[:, None]
    return plain_layers(model, tokens, positions, lambda _, *qkv: masked_attention(*qkv, sees))


def slow_generator(model):
    def generate(prompt, count):
        text = prompt.tolist()
        for _ in range(count):
            logits = plain_logits(model, torch.tensor(text, device=model.device))
            text.append(logits.argmax().item())
        return torch.tensor(text[len(prompt) :], device=model.device)

    return generate


# %% [markdown]
# Before you make a program faster, make sure that it is right, and decide what "right" will mean. Two bf16 programs round in different places, so their logits differ a little. The checks therefore take Hugging Face's model in fp32 as the truth, and allow four times the error that its own bf16 form makes.
#
# Greedy tokens need more care. Where the two best logits are nearly equal, rounding picks the winner, and from there on two right programs write different texts. So each of your tokens is judged after *your* earlier ones: it must be the best, or within rounding of the best.


# %%
def chat(generate, question="In one sentence, what is a GPU?", count=40):
    """The model's answer, or with seeded weights the numbers of some tokens."""
    if tokenizer is None:
        return generate(torch.arange(1, 9, device=model.device), 8).tolist()
    messages = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = torch.tensor(tokenizer.encode(text), device=model.device)
    return tokenizer.decode(generate(prompt, count)).partition(tokenizer.eos_token)[0]


print("Hugging Face:", chat(lambda prompt, count: hf_generate(hf, prompt, count)))
print("the start:   ", chat(slow_generator(model)))

# %% [markdown]
# ## 3. Profile
#
# ### How fast could it be?
#
# Generating has two phases. *Prefill* takes the whole prompt at once, and is made of proper GEMMs. *Decoding* then takes one token at a time. Each weight is read, multiplied once, and dropped: one FLOP for each byte, where the corner of an H100's roofline is near 300. So lab 1's roofline says that decoding takes as long as reading its bytes.
#
# ### Exercise 1 (derive): `decode_bytes`
#
# Return the number of bytes that one step of decoding must read: every matrix that it multiplies by, and the keys and values of `context` tokens in every layer. All are bf16. Leave out the norms' weights, the table, the activations, and the one row of the embedding that is looked up.
#
# <details><summary>Hint 1</summary>
#
# Count the numbers in one layer from the table of section 1. `heads * head_dim` need not equal `hidden`.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# One matrix is outside the layers. And a token leaves a key and a value for each *KV* head.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# With no context, SmolLM2 reads twice the 135 million of its name, very nearly.
#
# </details>


# %%
def decode_bytes(layers, hidden, inner, heads, kv_heads, head_dim, vocab, context):
    # BEGIN ANSWER
    matrices = 2 * (heads + kv_heads) * head_dim * hidden + 3 * inner * hidden
    cache = 2 * context * kv_heads * head_dim
    return 2 * (layers * (matrices + cache) + vocab * hidden)
    # END ANSWER


# %%
if check(decode_bytes):
    for context in (128, 8192):
        size = decode_bytes(30, 576, 1536, 9, 3, 64, 49152, context)
        seconds = size / cost.recorded_gpu().bandwidth
        print(
            f"after {context} tokens: {size / 1e6:.0f} MB, at least {seconds * 1e6:.0f} µs on an H100"
        )

# %% [markdown]
# So memory would allow more than 10,000 tokens a second. **Predict** what the start reaches, and what Hugging Face does.
#
# ### How fast is it?
#
# `report` measures a generator in two ways. The wall clock, around a whole text, gives what a user feels. The profiler gives the number of kernels, and the time for which the GPU was really running one. The rest of the time, it was idle.

# %%
PROMPT, COUNT = 32, 128


def speed_of(generate):
    """For each token: microseconds on the wall clock, microseconds in kernels, and kernels."""
    prompt, samples = torch.arange(1, PROMPT + 1, device=device), []
    for _ in range(4):  # the first compiles
        start = time.perf_counter()
        generate(prompt, COUNT).cpu()
        samples.append(1e6 * (time.perf_counter() - start) / COUNT)
    few = 16  # the profiler is slow to digest many kernels
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(prompt, few).cpu()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    busy = sum(e.time_range.elapsed_us() for e in kernels)
    return statistics.median(samples[1:]), busy / few, len(kernels) / few


speeds = {}


def report(recording, name, make):
    wall, busy, kernels = measured(f"project3.{recording}", lambda: speed_of(make()), 80)
    speeds[name] = 1e6 / wall
    print(f"{name}: {1e6 / wall:.0f} tokens/s. A token takes {wall:,.0f} µs,", end=" ")
    print(f"of which the GPU spends {busy:,.0f} in {kernels:.0f} kernels.")


EAGER = "Hugging Face, eager"
report("eager", EAGER, lambda: lambda prompt, count: hf_generate(hf, prompt, count))
report("start", "the start", lambda: slow_generator(model))

# %% [markdown]
# One thing can be counted on any machine. `modelled_graphs()` stands in for a GPU, and lists what the host asks of it. Here is one step of the two-layer model. Views are free, and are left out.


# %%
def calls_of(step):
    with modelled_graphs() as host:
        step()
    names = Counter(call.name for call in host.calls)
    print(f"{names.total()} calls:", ", ".join(f"{n} {name}" for name, n in names.most_common()))
    print("The host waits at:", "; ".join(host.waits) or "nothing")


few_tokens = torch.arange(1, 5)
calls_of(lambda: slow_generator(small)(few_tokens, 1))

# %% [markdown]
# That is some forty calls a layer, and SmolLM2 has thirty layers. (A GPU does the norm and attention in fewer pieces than a CPU.) Each call costs the host several microseconds of Python, dispatch and driver, as lab 0's stopwatch found. Its kernel, on a vector of 576 numbers, is over before the next one arrives.
#
# The picture shows what that means, with assumed times: 10 µs for the host to issue a call, and 3 µs for the GPU to run it.


# %%
def issued(calls, issue=10e-6, run=3e-6, each=1):
    """The host issues `calls` calls of `each` kernels, and the GPU runs them when it has them."""
    host = [Span("host", "copy", i * issue, (i + 1) * issue) for i in range(calls)]
    starts = [span.end + j * run for span in host for j in range(each)]
    return host + [Span("GPU", "compute", start, start + run) for start in starts]


runs = {"24 small calls": issued(24), "fused into 9": issued(9), "9 in a graph": issued(1, each=9)}
picture = viz.lanes(runs)
picture.legends.clear()
picture

# %% [markdown]
# A program like the first is *launch-bound*: faster kernels would only widen the gaps. So we have three faults to fix.
#
# 1. Every step computes all earlier tokens again. The cure is a cache.
# 2. A layer is many tiny kernels. The cure is fusion.
# 3. The host issues every kernel of every step, and waits for every token. The cure is a graph.
#
# ## 4. Fix: a KV cache
#
# Attention is causal, so a new token changes nothing about the earlier ones. All that it needs from them is their keys and values, in every layer. Keep those, and a step has to compute only its own token. A text of $n$ tokens then costs $n$ rows in each product, and not $n^2/2$.
#
# `model.new_cache(capacity)` is one tensor [layers, 2, capacity, `kv_heads`, $D$]. In layer `i`, `cache[i, 0]` holds the keys and `cache[i, 1]` the values, and a token's row is its position. Hugging Face's default cache grows by `torch.cat`, and so moves at every step. Ours is *static*: it is allocated once, and stays where it is. Section 6 will depend on that.
#
# ### Exercise 2 (fill in): `cached_forward`
#
# `cached_forward(model, cache, tokens, positions)` gets some new `tokens` $[T]$, int64, and their consecutive `positions` $[T]$, int32. The cache holds all positions before those. Store the new keys and values in it, and return the logits after the last new token. Plain PyTorch will do.
#
# One function so serves for prefill, with $T$ tokens from position 0, and for decoding, with one. The rows past the last position hold an old text, which must have no effect.
#
# <details><summary>Hint 1</summary>
#
# `attend` gets keys that are already turned. That is how they should be kept, since a token's position never changes.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Store first, and then attend to the whole cache, so that a token sees itself. A mask can hide both the later new tokens and the old text.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `cache[index, 0, positions] = k`. The mask is $[T, \text{capacity}]$: row number $j$ of the cache is seen by the tokens whose position is at least $j$.
#
# </details>


# %%
def cached_forward(model, cache, tokens, positions):
    def attend(index, q, k, v):
        # BEGIN ANSWER
        cache[index, 0, positions], cache[index, 1, positions] = k, v
        sees = torch.arange(cache.shape[2], device=model.device) <= positions[:, None]
        return masked_attention(q, *cache[index], sees)
        # END ANSWER

    return plain_layers(model, tokens, positions, attend)


# %% [markdown]
# `stepping` makes a generator of any such function. The host still drives it, but no longer reads the tokens: each goes from `argmax` to the next step's lookup without leaving the GPU.
#
# **Predict.** Over our 128 tokens, the cache saves about 98% of the arithmetic. How much of the time does it save?


# %%
def stepping(forward, model, capacity=PROMPT + COUNT):
    cache = model.new_cache(capacity)
    places = torch.arange(capacity, dtype=torch.int32, device=model.device)

    def generate(prompt, count):
        tokens, start, made = prompt, 0, []
        for _ in range(count):
            positions = places[start : start + len(tokens)]
            start += len(tokens)
            tokens = forward(model, cache, tokens, positions).argmax()[None]
            made.append(tokens)
        return torch.cat(made)

    return generate


if check(cached_forward):
    report("cached", "with a cache", lambda: stepping(cached_forward, model))

# %% [markdown]
# Expect little or nothing: the host makes as many calls as before, and a few more. The saved arithmetic was done in time that the GPU had to spare. The cache matters all the same. With a long text or a large model the GPU has no such time, and with the cache every step has the same shapes, which a graph needs.
#
# ## 5. Fix: fewer, larger kernels
#
# The library has an operator for almost every line of a layer.
#
# | In `plain_layers` | In the library |
# |---|---|
# | `x @ w.T` | `linear(x, w)` |
# | `x = x + y`, and then `norm(x, w, eps)` | `h, x = rmsnorm(y, w, eps, residual=x)`, in place: `h` takes over the memory of `y` |
# | `F.silu(gate) * up` | `act_and_mul(gate_up)` |
# | `masked_attention` | `attention_decode(q, k_cache, v_cache, page_table, seqused_k)` |
#
# What remains is the worst stretch: turning q, turning k, and two stores. It takes PyTorch about twenty launches, and with the library's `rope` it would still take four. It depends on how *your* cache is laid out, so no library can do it for you. That is the usual place for a kernel of one's own: the glue between two large operators.
#
# ### Exercise 3 (from scratch): `rope_and_store`
#
# `rope_and_store(qkv, positions, table, k_cache, v_cache)` gets the product `qkv` $[T, (\text{heads} + 2\,\text{kv\_heads}) D]$ and one layer's caches, each [capacity, `kv_heads`, $D$]. It returns the turned queries [$T$, `heads`, $D$]. It stores token $t$'s turned keys and its unturned values in row `positions[t]` of the caches.
#
# All tensors are contiguous. The positions are int32, the table is fp32, and the rest is bf16. $D$ is a power of two, and the numbers of heads need not be. The positions are distinct, and in any order. Compute in fp32, use one launch, and do not read the positions on the host.
#
# <details><summary>Hint 1</summary>
#
# Give each token a program. Its row of `qkv` is a matrix with a row for each head, of any kind. Load the left and the right half of that matrix as two tiles, `a` and `b`.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Turn all the heads, and then choose with `tl.where`: a value head keeps its old numbers. A tile's height must be a power of two, so mask the heads that do not exist.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `tl.where` also chooses among pointers. Work out for each head where its row begins, in `q`, `k_cache` or `v_cache`. Two stores then do everything.
#
# </details>


# %%
@triton.jit
def rope_and_store_kernel(
    qkv_ptr, positions_ptr, table_ptr, q_ptr, k_ptr, v_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # BEGIN ANSWER
    token = tl.program_id(0)
    position = tl.load(positions_ptr + token).to(tl.int64)
    head, pair = tl.arange(0, BLOCK)[:, None], tl.arange(0, D // 2)[None, :]
    exists, is_value = head < HEADS + 2 * KV_HEADS, head >= HEADS + KV_HEADS
    source = qkv_ptr + (token * (HEADS + 2 * KV_HEADS) + head) * D + pair
    a = tl.load(source, exists, other=0.0).to(tl.float32)
    b = tl.load(source + D // 2, exists, other=0.0).to(tl.float32)
    cos = tl.load(table_ptr + position * D + pair)
    sin = tl.load(table_ptr + position * D + D // 2 + pair)

    cached = (position * KV_HEADS + head - HEADS) * D
    in_cache = tl.where(is_value, v_ptr + cached - KV_HEADS * D, k_ptr + cached)
    target = tl.where(head < HEADS, q_ptr + (token * HEADS + head) * D, in_cache) + pair
    tl.store(target, tl.where(is_value, a, a * cos - b * sin), exists)
    tl.store(target + D // 2, tl.where(is_value, b, b * cos + a * sin), exists)
    # STARTER
    # pass
    # END ANSWER


def rope_and_store(qkv, positions, table, k_cache, v_cache):
    # BEGIN ANSWER
    _, kv_heads, D = k_cache.shape
    all_heads = qkv.shape[1] // D
    heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads, D)
    rope_and_store_kernel[(len(qkv),)](
        qkv, positions, table, q, k_cache, v_cache,
        heads, kv_heads, D, triton.next_power_of_2(all_heads),
    )  # fmt: skip
    return q
    # END ANSWER


# %%
check(rope_and_store)

# %% [markdown]
# Two of the library's operators need a closer look before you put them together.
#
# **The residual moves to the next norm.** `rmsnorm` adds and norms in one pass. So the sum that ends one half of a layer is left for the norm that begins the next. Carry two tensors through the loop: the stream `x`, and `y`, which has yet to be added to it.
#
# **`attention_decode` reads a paged cache,** as in lab 5. It takes q [batch, $T$, `heads`, $D$] and caches [pages, page size, `kv_heads`, $D$]. Ours is a batch of one sequence, which has one large page, number 0. The int32 `seqused_k` [batch] is the number of keys, the new ones included. It is a *tensor*, so the launch is the same whatever the length. The operator is causal, and takes a short prompt as well as one token.
#
# ### Exercise 4 (from scratch): `fast_forward`
#
# `fast_forward(model, cache, tokens, positions)` does what `cached_forward` does, on the library's kernels and yours. PyTorch may look up the embeddings, allocate, copy, and work on integers. The host must never wait: no `.item()`, no `int(...)` of a tensor, and no `torch.tensor(...)`, which copies from the host. Allocate on `model.device`: without a GPU, the check cannot notice if you forget.
#
# <details><summary>Hint 1</summary>
#
# Start with `y = torch.zeros_like(x)`, and the first layer is like every other. A layer is then nine calls.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Before the loop, make the page table with `positions.new_zeros(1, 1)`, and the length from `positions[-1:]`. `x[None]` gives a tensor its batch, or its one page.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# After the loop one `y` is still to be added. Only the last token's row is needed: `rmsnorm(y[-1], model.norm, model.eps, residual=x[-1])`.
#
# </details>

# %%
from tirx_kernels.attention import attention_decode
from tirx_kernels.gemm import linear
from tirx_kernels.norm import act_and_mul, rmsnorm


def fast_forward(model, cache, tokens, positions):
    # BEGIN ANSWER
    page_table, length = positions.new_zeros(1, 1), positions[-1:] + 1
    x = F.embedding(tokens, model.embedding)
    y = torch.zeros_like(x)
    for layer, (keys, values) in zip(model.layers, cache, strict=True):
        h, x = rmsnorm(y, layer.norm1, model.eps, residual=x)
        q = rope_and_store(linear(h, layer.qkv), positions, model.table, keys, values)
        o = attention_decode(q[None], keys[None], values[None], page_table, length)
        y = linear(o[0].flatten(1), layer.out)
        h, x = rmsnorm(y, layer.norm2, model.eps, residual=x)
        y = linear(act_and_mul(linear(h, layer.gate_up)), layer.down)
    h, _ = rmsnorm(y[-1], model.norm, model.eps, residual=x[-1])
    return linear(h, model.embedding)
    # END ANSWER


# %%
if check(fast_forward):
    generate_small = stepping(fast_forward, small, capacity=8)
    calls_of(lambda: generate_small(few_tokens, 1))
    report("fused", "on fused kernels", lambda: stepping(fast_forward, model))

# %% [markdown]
# Nine calls a layer are far fewer. But each now checks its arguments in Python, and costs the host more than one of PyTorch's did. If you have a GPU, compare the two times in the report, and expect it to be idle still for most of a token. No more fusing will cure that. The host has to get out of the loop.
#
# ## 6. Fix: a graph that feeds itself
#
# A *CUDA graph* is a recording of launches. Within `with torch.cuda.graph(graph):` your Python runs once, and its kernels are written down and *not* run. `graph.replay()` then launches them all, with a single call.
#
# What is written down is each kernel's grid and arguments: plain numbers, and the *addresses* of tensors. A replay runs no Python. All the rules follow from that.
#
# | Rule | Because | If it is broken |
# |---|---|---|
# | Whatever changes lives in a tensor. | A Python number is recorded as it was. | Every step has the same position. |
# | Change it in place: `x.copy_(...)`, `x += 1`. | `x = x + 1` gives the *name* a new address, and the graph still reads the old one. | Every step has the same input. |
# | The host reads nothing during the capture. | There is nothing to read yet. | CUDA raises an error. |
# | Run the step once before the capture. | A first call compiles and loads kernels, which may synchronise. | The capture may fail. |
# | Keep every tensor from outside alive. | The graph has its address, and does not own it. | It writes over some other tensor. |
# | Clone what you hand out. | The next replay writes to the same place. | An old result changes. |
#
# Tensors that are made *during* the capture are safe: they come from a pool that belongs to the graph.
#
# Here is the second rule at work. Without a GPU the graph is a modelled one, which is also what the check uses. It follows all these rules but those on warming up and on keeping tensors alive, which only a real GPU will punish.


# %%
def two_counters(device):
    kept, rebound = torch.zeros(1, device=device), torch.zeros(1, device=device)
    graph, first = torch.cuda.CUDAGraph(), rebound
    with torch.cuda.graph(graph):
        kept += 1
        rebound = rebound + 1
    for _ in range(5):
        graph.replay()
    return f"in place: {kept.item()}; bound anew: {rebound.item()}, always from {first.item()}"


with modelled_graphs():
    print(two_counters("cpu"))

# %% [markdown]
# Now see what the earlier fixes have bought. `fast_forward` takes its position as a tensor, its cache never moves, and its grids do not depend on the length. So *one* graph serves for every step of every text.
#
# It can even do the loop's own work. Let the recorded step end by writing the chosen token over its input, and adding 1 to its position. Each replay then prepares the next, and the host only has to say "again". It can say so a hundred times before the GPU has finished the first few.
#
# The prompt is another matter. Its length changes from call to call, and it is run just once, so it goes without a graph.
#
# ### Exercise 5 (modify): `make_generator`
#
# `make_generator(model, capacity)` returns a function `generate(prompt, count)`. That takes int64 tokens on the model's device, and returns the next `count` greedy tokens as an int64 tensor. `count` is at least 1, and `len(prompt) + count` at most `capacity`. It will be called many times, with different prompts.
#
# The given code is the slow start. Capture a step of `fast_forward` once, in `make_generator`, without asking whether there is a GPU: where there is none, the check models the graph. For each further token, `generate` may then make at most four calls, and must not wait for the GPU.
#
# On a GPU the check also races Hugging Face's eager `generate`, on SmolLM2's architecture with seeded weights: 128 tokens after a prompt of 32, prefill included. Three times its speed passes.
#
# <details><summary>Hint 1</summary>
#
# The graph's state is the cache and three small tensors: the newest token, its position, and a `text` of `capacity` tokens in which the results collect.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Write one function `advance(tokens, positions)`, which runs the model and updates all three in place. Call it on the prompt to prefill. Capture it on the state's own token and position to decode.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `text.index_copy_(0, position.long(), token)` stores at a place that only the GPU knows. The prefill gives the first new token, so `count - 1` replays remain. It also overwrites whatever the warm-up left in the state.
#
# </details>


# %%
def make_generator(model, capacity):
    # BEGIN ANSWER
    cache = model.new_cache(capacity)
    places = torch.arange(capacity, dtype=torch.int32, device=model.device)
    text = torch.zeros(capacity, dtype=torch.int64, device=model.device)
    token, position = text.new_zeros(1), places.new_zeros(1)

    def advance(tokens, positions):
        token.copy_(fast_forward(model, cache, tokens, positions).argmax())
        position.copy_(positions[-1:] + 1)
        text.index_copy_(0, position.long(), token)

    advance(token, position)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        advance(token, position)

    def generate(prompt, count):  # it keeps `advance`, and so the graph's tensors, alive
        start = len(prompt)
        if not (start and 0 < count <= capacity - start):
            raise ValueError(f"{start} + {count} tokens must each be 1 or more, and fit {capacity}")
        advance(prompt, places[:start])
        for _ in range(count - 1):
            graph.replay()
        return text[start : start + count].clone()

    return generate
    # STARTER
    # return slow_generator(model)
    # END ANSWER


# %%
is_right = check(make_generator).checks["correct"] == "passed"  # a slow one needs its profile most
if is_right:
    report("graph", "in a graph", lambda: make_generator(model, PROMPT + COUNT))
    if device == "cuda":
        print(chat(make_generator(model, 256)))

# %% [markdown]
# ## 7. Measure
#
# To beat eager `generate` is the brief, but it is not the whole truth. Hugging Face knows these cures too. Given a static cache, it hands its decoding step to `torch.compile`, which fuses the small operators and captures graphs. That is the fair opponent, and it belongs in your report whichever way the race goes. We give it one cache for all texts, as yours has, since a new one would lie at new addresses and need a new capture. Compiling it can take minutes.


# %%
def compiled_generator():
    from transformers import StaticCache

    cache = StaticCache(config=hf.config, max_cache_len=PROMPT + COUNT)

    def generate(prompt, count):
        cache.reset()
        return hf_generate(hf, prompt, count, past_key_values=cache)

    return generate


if is_right:
    report("compiled", "Hugging Face, compiled", compiled_generator)

# %%
shares = {name: speed / speeds[EAGER] for name, speed in speeds.items()}
viz.ladder(shares, "SmolLM2-135M at a batch of one", peer="eager generate")

# %% [markdown]
# Hold your last rung against exercise 1's bound. Expect to be far from it still. A step is over 300 kernels, each of which needs the one before. Even in a graph, a kernel takes a few microseconds to start, fetch its first bytes and drain. And `layer.out` is just nine tiles wide, so it keeps nine SMs of an H100's 132 busy. You have traded the host's latency for the GPU's.
#
# ### When it does not help
#
# A graph removes the host's time, and nothing else. Here is a step under the assumptions of section 3, with ten kernels a layer, for larger models of the same kind.

# %%
MODELS = {"135M": (30, 135e6), "1B": (16, 1.2e9), "8B": (32, 8e9), "32B": (64, 32e9)}
for name, (layers, weights) in MODELS.items():
    on_host = 10 * layers * 10e-6
    on_gpu = 10 * layers * 3e-6 + 2 * weights / cost.recorded_gpu().bandwidth
    print(f"modelled, {name:>4}: a graph gains a factor of {max(on_host, on_gpu) / on_gpu:.1f}")

# %% [markdown]
# Once the GPU needs longer for a step than the host needs to issue it, the host is hidden already. Then only fewer bytes help: lab 7's 4-bit weights, or a *batch* of users, who share one reading of the weights.
#
# A graph has a price, too. Shapes are frozen, so a server keeps one for each batch size. And our loop cannot stop when the model says that it has finished, since the host never looks. Real ones look every few tokens, or one step late.
#
# ## 8. Where to go next
#
# **Grade the capstone.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check project3
# ```
#
# In a clone of the repository, `python grader/check.py project3` does the same without activating `.venv`.
#
# **Write it up** in a page: the bound, each rung with its tokens a second and the GPU's idle share, and what limits the last one. Say which fix gained less than you predicted, and why.
#
# **Read the library.** `tirx_kernels/attention/decode_tilings.py` plans a launch without knowing the length. `tirx_kernels/launch/replay.py` keeps the host's share of a call small. `tirx_kernels/hf/` takes the other road: it leaves Hugging Face's program as it is, and swaps the kernels under it.
#
# **Stretch.** Write a kernel for one token's products that uses every SM, and fuse the norm into its start and the gate into its end. How near to the bound do five kernels a layer come? Or decode eight texts of different lengths at once, with a page for each. How much longer does a step take?
