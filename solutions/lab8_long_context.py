# %% [markdown]
# # Lab 8: Long context
#
# Lab 5 ended at a wall. FlashAttention keeps the tensor cores busy, and still every token must look at every token before it. A book, a repository or a minute of video is hundreds of thousands of tokens, and at that length no kernel is fast enough. So the *model* changes. It remembers less about each token, or looks at fewer of them, or boils them all down to a summary. Each of these saves work only on paper until somebody writes its kernel, and in this lab that is you.
#
# **By the end you will be able to**
#
# - work out what a context costs in bytes, for four kinds of cache;
# - attend to rows that an index picks, safely, and say when such a gather can feed tensor cores;
# - make a kernel skip blocks, and not just mask them;
# - explain the delta rule, and write it as a recurrence;
# - turn that recurrence into matrix products, without overflow.
#
# **Time:** about three hours.
#
# **You need** lab 5's online softmax and its decoding. From lab 6, section 4 recalls the sort, and section 6 uses `tl.cumsum`. Exercise 1 counts the bytes of lab 7's scaled FP8.
#
# **You do not need a GPU.** Without one, your kernels run in the simulator and are compiled for an H100, and the timings are recorded ones.

# %%
import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn.functional import normalize

from grader.exercises.lab5_maths import vendor_causal
from grader.exercises.lab8_maths import delta_rule
from grader.notebook import check, measured, setup
from tirx_kernels import viz
from tirx_kernels.bench_suite import stopwatch
from tirx_kernels.kda import delta_decode, gdn, kda
from tirx_kernels.mla import dense_mla_decode, mqa_logits_paged, sparse_mla_decode
from tirx_kernels.moe import topk
from tirx_kernels.vsa import block_sparse_attention

torch.manual_seed(0)
device = setup()

# %% [markdown]
# ## 1. Two walls
#
# A model meets its context twice. In *prefill* it reads the prompt, all $L$ tokens at once. In *decoding* it writes one token at a time, and each reads what the earlier ones left in the cache.
#
# **Prefill runs out of FLOPs.** Take a layer of width $W$, which is its number of heads times their size. It has about $12 W^2$ weights, and each costs a token two FLOPs: $24 L W^2$ in all. Causal attention has $L^2/2$ pairs of tokens at $4W$ FLOPs each, or $2 L^2 W$. The two are equal at $L = 12 W$, and beyond that attention takes over. Let us see, for 16 heads of 128, where $12 W$ is 24,576.


# %%
def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device)


def microseconds(contenders):
    return {name: time.median for name, time in stopwatch.race(contenders, rounds=4).items()}


LENGTHS = [512, 2048, 8192, 32768, 131072]


def by_length(contenders_at):
    """{name: its time at each length}, where contenders_at(L) gives {name: a call}."""
    times = [microseconds(contenders_at(L)) for L in LENGTHS]
    return {name: [each[name] for each in times] for name in times[0]}


def parts_of_a_layer(L, W=2048):
    x, weights = randn(L, W), randn(12, W, W)
    return {
        "the weights": lambda: [len(x @ w) for w in weights],
        "attention": partial(vendor_causal, *randn(3, 1, L, W // 128, 128)),
    }


layer = measured("lab8.layer", lambda: by_length(parts_of_a_layer), oldest_gpu=80)
viz.curves(LENGTHS, layer, x="tokens", y="µs", title="Prefill of one layer")

# %% [markdown]
# Both axes are logarithmic, so a cost of $L^n$ is a straight line of slope $n$. On an H100 these two cross near 20,000 tokens. A better kernel slides its line down. It cannot tilt it.
#
# **Decoding runs out of bytes.** For every token that it writes, the model reads its whole cache. With 8 KV heads of 128 in bf16, a token's keys and values take 4 KB in each layer. Over 80 layers and 128k tokens that is 43 GB: half of an H100 for *one* conversation, and 14 ms of memory traffic for each word.
#
# There are three ways out.
#
# | Idea | The cache | A token reads | Sections |
# |---|---|---|---|
# | *latent* attention: remember less of each token | smaller, and still grows with $L$ | all of it | 2 |
# | *sparse* attention: look at a few tokens | stays as it is | a fixed amount | 3, 4 |
# | *linear* attention: keep one matrix for each head, the *state* | does not grow | the state | 5, 6 |
#
# **Predict.** Dense attention is the most finely tuned kernel there is. From what length on will a sparse kernel that looks at 2048 keys beat it? And a linear one? Section 7 has the answers.
#
# ## 2. One row for all heads
#
# Grouped queries shrank the cache by letting a few heads share a key. *Multi-head latent attention* (MLA) lets every head keep keys and values of its own, and stores none of them. It stores one row $c_j$ of 512 numbers for each token, the *latent*, from which each head's key and value are linear maps:
#
# $$k_j = c_j \, W_K \qquad v_j = c_j \, W_V$$
#
# To expand every cached row at every step would cost far more than it saves. But matrix products may be bracketed either way, so the maps can move to the other side:
#
# $$q \, k_j^\top = (q \, W_K^\top) \, c_j^\top \qquad \sum_j p_j \, v_j = \Big(\sum_j p_j \, c_j\Big) W_V$$
#
# Widen the one query, attend to the latents themselves, and narrow the one result. The maps are said to be *absorbed*.

# %%
heads, latent, size, tokens = 4, 512, 128, 100
c, q = torch.randn(tokens, latent).double(), torch.randn(heads, 1, size).double()
w_k, w_v = torch.randn(2, heads, latent, size).double() / latent**0.5

expanded = (q @ (c @ w_k).mT / size**0.5).softmax(dim=2) @ (c @ w_v)
absorbed = ((q @ w_k.mT) @ c.T / size**0.5).softmax(dim=2) @ c @ w_v
print(f"they differ by {(expanded - absorbed).abs().max():.0e}")

# %% [markdown]
# For the kernel, this is attention with a single KV head, whose key and value are **the same row**.
#
# One thing cannot be absorbed. Models mark a token's position by rotating its key (*RoPE*), and that rotation, different for every $j$, would stand between $W_K$ and $q$. So a row carries 64 more numbers that are rotated and belong to the key alone. That makes DeepSeek-V3's row 576 wide.
#
# Now count. In decoding, each of 128 heads multiplies all 576 numbers of a row for its score, and the first 512 again as the value. That is $2 \cdot 128 \cdot (576 + 512)$ FLOPs on 1152 bytes: an intensity of 242, near the roofline's corner at 295. Lab 5's decoding had an intensity of 4 or 8, and left the tensor cores idle. MLA spends those idle FLOPs to save bytes.
#
# The row can shrink once more, with lab 7's scaled FP8. The latent becomes e4m3, with an fp32 scale for every 128 numbers. The 64 rotated numbers are more sensitive, and stay bf16.
#
# ### Exercise 1 (derive): `cache_bytes`
#
# Return, as an int, the bytes that one layer keeps for one sequence of `L` tokens.
#
# | `kind` | What is kept |
# |---|---|
# | `"heads"` | for each token and each of `heads` KV heads, a key and a value of `width` bf16 numbers |
# | `"latent"` | for each token, one row of `width` bf16 numbers |
# | `"fp8 latent"` | the same row, with all but its last 64 numbers in scaled FP8; `width - 64` is a multiple of 128 |
# | `"state"` | for each of `heads` heads, one fp32 matrix of `width` × `width` |
#
# <details><summary>Hint 1</summary>
#
# Not every kind uses every argument. Which do not depend on `heads`, and which not on `L`?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# An FP8 row has three parts: codes of one byte, scales of four, and the rotated numbers of two.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# At a width of 576, those are 512 + 16 + 128 = 656 bytes.
#
# </details>


# %%
def cache_bytes(kind, L, heads, width):
    # BEGIN ANSWER
    if kind == "heads":
        return L * heads * 2 * width * 2
    if kind == "latent":
        return L * width * 2
    if kind == "fp8 latent":
        codes = width - 64
        return L * (codes + codes // 128 * 4 + 64 * 2)
    return heads * width * width * 4
    # END ANSWER


# %%
models = {
    "128 KV heads": ("heads", 128, 128),
    "8 KV heads": ("heads", 8, 128),
    "latent": ("latent", 128, 576),
    "FP8 latent": ("fp8 latent", 128, 576),
    "128 states": ("state", 128, 128),
}
picture = None
if check(cache_bytes):
    megabytes = {
        name: [cache_bytes(kind, L, *shape) / 1e6 for L in LENGTHS]
        for name, (kind, *shape) in models.items()
    }
    picture = viz.curves(LENGTHS, megabytes, x="tokens", y="MB", title="The cache of one layer")
picture

# %% [markdown]
# The latent is 57 times smaller than the keys and values that it stands for. And a state is not small, only constant: 128 of them take as much room as 7,300 latent rows.
#
# ## 3. Choosing tokens
#
# A softmax is unfair. If scores differ by a few units, their weights differ by factors of hundreds, and most keys hardly matter. Here is the share of the weight that falls on the best 2048 of 131,072 keys, when scores are drawn at random with a given spread, their standard deviation.

# %%
for spread in (1, 2, 3, 4):
    p = (spread * torch.randn(64, 131072)).softmax(dim=1)
    print(f"spread {spread}: {p.topk(2048).values.sum(dim=1).mean():.0%} of the weight")

# %% [markdown]
# Where attention is sharp, one key in 64 carries nearly all of it. Where it is flat, sparse attention is simply another function, which is why models are *trained* with it.
#
# There is a catch: to know the best keys, one must score them all. So a much cheaper scorer goes first.
#
# DeepSeek-V3.2's *indexer* has 64 heads, which share a key of their own for each token: 128 FP8 numbers and a scale. It has no softmax and no values. So it reads 132 bytes for each token where attention would read 656, and its $2 \cdot 64 \cdot 128$ FLOPs are a seventeenth of attention's. A top-$k$, like lab 6's router, turns its scores into *indices*. Attention then *gathers*: it loads just the rows that they name.
#
# ### A gather is a load
#
# There is no need to copy the rows together first. A Triton load takes a tile of addresses, and nothing says that they must be evenly spaced:
#
# ```python
# index = tl.load(indices_ptr + slots)                           # [BLOCK_N]
# rows = tl.load(cache_ptr + index[:, None] * D + cols[None, :])  # [BLOCK_N, D]
# ```
#
# Lab 1 warned against scattered loads, but the waste there was in sectors that were only partly used. A row of hundreds of bytes uses all of its sectors, wherever it lies.
#
# The harder question is what the *rows of a tile* are. In lab 5 they were 64 queries, which shared their keys. Now each token has a list of its own. But all of its heads share that list, and with latent attention they share the rows too. So a tile's rows are **one token's heads**. This is why choosing single tokens goes so well with MLA.
#
# ### Indices are data
#
# A loop counter can be trusted. An index that was loaded from memory cannot. A sequence of 100 tokens has no 2048 best, so its list is padded with −1, and a server's cache is full of rows that belong to others or to nobody. A skipped slot needs **two** masks:
#
# - on the *load*, so that nothing outside the cache is touched. It is tempting to send the index to row 0 instead, and rely on a weight of zero. But that row may hold NaN, and $0 \cdot \text{NaN}$ is NaN;
# - on the *score*. The masked load gives a row of zeros, whose score is 0, and $e^0$ is a weight like any other.
#
# And a step, or a whole list, may have no key at all. You met that in lab 5's padding. Here is its softmax again, with the cure built in.

# %%
LOG2E = math.log2(math.e)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, D: tl.constexpr):
    """The peak, total and accumulator before any key."""
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)


@triton.jit
def softmax_step(s, v, peak, total, acc):
    """Take in the base-2 scores `s`, which are -inf where masked, and their values `v`."""
    new_peak = tl.maximum(peak, tl.max(s, axis=1))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    p, shrink = tl.exp2(s - shift[:, None]), tl.exp2(peak - shift)
    acc = tl.dot(p.to(tl.bfloat16), v, acc * shrink[:, None])
    return new_peak, total * shrink + tl.sum(p, axis=1), acc


@triton.jit
def softmax_result(total, acc):
    """Zeros for a row that saw no key."""
    return (acc / tl.where(total == 0, 1.0, total)[:, None]).to(tl.bfloat16)


@triton.jit
def rows_of(ptr, rows, D: tl.constexpr):
    """The addresses of these rows of a contiguous matrix, which may have over 2³¹ elements."""
    return ptr + rows.to(tl.int64)[:, None] * D + tl.arange(0, D)[None, :]


# %% [markdown]
# ### Exercise 2 (fill in): `gathered_decode`
#
# `gathered_decode(q, cache, indices)` takes contiguous bf16 `q` $[B, H, D]$ and `cache` $[S, D]$, and int32 `indices` $[B, \text{topk}]$. Each head of `q[b]` attends to the rows that `indices[b]` names, which are both its keys and its values, with the scale $1/\sqrt D$. It returns bf16 $[B, H, D]$. $H \le 64$, and $D$ is 64 or 128: a latent in miniature.
#
# An index below 0, or from $S$ up, is skipped. A repeated one counts twice. Rows that nobody picks may hold NaN, and a sequence that picks nothing gives zeros.
#
# To use the technique, here and in exercise 3, a Triton kernel must multiply bf16 on tensor cores, store no scores, and not spill when compiled for an H100. PyTorch may not copy the inputs, and the host may not wait. Here, each picked row may also be loaded only once.
#
# <details><summary>Hint 1</summary>
#
# `topk` need not be a multiple of `BLOCK_N`. Load −1 for the slots past the end, and they are skipped like any other padding.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# One vector `live`, of shape `[BLOCK_N]`, serves both masks. Slots are the *rows* of the gathered tile, and the *columns* of the scores.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# With the tile in `rows`, the scores are `tl.dot(q, tl.trans(rows)) * scale`. Put −∞ where `live[None, :]` is false, and pass the same `rows` to `softmax_step` as the values.
#
# </details>


# %%
@triton.jit
def gather_kernel(
    q_ptr, cache_ptr, indices_ptr, o_ptr, H, S, topk, scale,
    D: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    batch, heads = tl.program_id(0), tl.arange(0, BLOCK_H)
    q = tl.load(rows_of(q_ptr, batch * H + heads, D), mask=heads[:, None] < H, other=0.0)
    peak, total, acc = empty_softmax(BLOCK_H, D)
    for start in range(0, topk, BLOCK_N):
        slots = start + tl.arange(0, BLOCK_N)
        # BEGIN ANSWER
        index = tl.load(indices_ptr + batch * topk + slots, mask=slots < topk, other=-1)
        live = (index >= 0) & (index < S)
        rows = tl.load(rows_of(cache_ptr, index, D), mask=live[:, None], other=0.0)
        s = tl.where(live[None, :], tl.dot(q, tl.trans(rows)) * scale, -float("inf"))
        # STARTER
        # index = ...  # [BLOCK_N]
        # rows = ...  # [BLOCK_N, D]
        # s = ...  # [BLOCK_H, BLOCK_N]
        # END ANSWER
        peak, total, acc = softmax_step(s, rows, peak, total, acc)
    o = softmax_result(total, acc)
    tl.store(rows_of(o_ptr, batch * H + heads, D), o, mask=heads[:, None] < H)


def gathered_decode(q, cache, indices):
    (B, H, D), o, scale = q.shape, torch.empty_like(q), LOG2E / math.sqrt(q.shape[2])
    gather_kernel[(B,)](q, cache, indices, o, H, len(cache), indices.shape[1], scale, D, 64, 64)
    return o


# %%
check(gathered_decode)

# %% [markdown]
# ## 4. Choosing blocks
#
# Suppose that $R$ query rows share a list. Each key and value that is fetched, $4D$ bytes, then feeds $4RD$ FLOPs. So **the intensity of sparse attention is the number of rows that share a list**. With 128 heads on one latent, that is plenty. In an ordinary model, a token has between 1 and 16 heads for each KV head. The tensor cores would wait for memory nine tenths of the time, or more, and most of the saving would be gone.
#
# The cure is to make the pattern coarser. Below, blue marks the pairs that are computed, and both sparse patterns have about as many.

# %%
n, block = 64, 8
causal, noise = torch.ones(n, n).tril(), torch.rand(n, n)


def best(scores, allowed, k):
    chosen = (scores + torch.eye(len(scores))).where(allowed > 0, -1).topk(k).indices
    return torch.zeros_like(scores).scatter(1, chosen, 1) * allowed


blocks = best(noise[::block, ::block], causal[::block, ::block], 2)
viz.token_pairs(
    {
        "dense": causal,
        "each token picks 12 tokens": best(noise, causal, 12),
        "each block picks 2 blocks": blocks.kron(torch.ones(block, block)) * causal,
    }
)

# %% [markdown]
# Cut the middle picture into tiles of 8 × 8, and hardly one below the diagonal is empty: a tiled kernel would have nothing to skip. On the right, most tiles are empty, and the others are ordinary dense work.
#
# That is *block-sparse* attention. *Video sparse attention* (VSA) uses it, and shows how to choose the blocks. A video's tokens are small patches of its frames, and neighbours look at much the same things. So it takes a cube of 4 × 4 patches in 4 frames as a block of 64 tokens. It averages each block's queries and keys, scores the averages, and keeps the best few for each block of queries. That first stage has $64^2$ times fewer pairs than dense attention.
#
# ### Exercise 3 (modify): `block_sparse`
#
# From here on there is one sequence, and heads come first. `block_sparse(q, k, v, lists, counts)` takes contiguous bf16 `q`, `k` and `v` $[H, L, D]$, where $L$ is a multiple of 64 and $D$ is 64 or 128. It returns bf16 $[H, L, D]$. There is no causal mask.
#
# Block $i$ of head $h$'s queries attends to the blocks of keys in the first `counts[h, i]` slots of `lists[h, i]`. Both are int32, $[H, L/64]$ and $[H, L/64, \text{topk}]$. Those ids are valid and distinct, in any order, and the other slots hold rubbish. A count may be 0.
#
# The given code has the right values, and is no faster than dense attention. Make it multiply only the listed blocks.
#
# <details><summary>Hint 1</summary>
#
# The loop asks of every block whether it is in the list. Turn that round.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The bound of a loop may be a value that was loaded. With a count of 0, it does not run at all.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# In step `slot`, load the single id `lists_ptr + own * topk + slot`. No mask is left, and `SLOTS` is not needed any more.
#
# </details>


# %%
@triton.jit
def block_kernel(
    q_ptr, k_ptr, v_ptr, lists_ptr, counts_ptr, o_ptr, L, topk, scale,
    D: tl.constexpr, BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    head, within = tl.program_id(1), tl.arange(0, BLOCK)
    own = head * (L // BLOCK) + tl.program_id(0)  # this block of queries, among those of all heads
    q, count = tl.load(rows_of(q_ptr, own * BLOCK + within, D)), tl.load(counts_ptr + own)
    peak, total, acc = empty_softmax(BLOCK, D)
    # BEGIN ANSWER
    for slot in range(count):
        keys = head * L + tl.load(lists_ptr + own * topk + slot) * BLOCK + within
        k, v = tl.load(rows_of(k_ptr, keys, D)), tl.load(rows_of(v_ptr, keys, D))
        peak, total, acc = softmax_step(tl.dot(q, tl.trans(k)) * scale, v, peak, total, acc)
    # STARTER
    # slots = tl.arange(0, SLOTS)
    # listed = tl.load(lists_ptr + own * topk + slots, mask=slots < count, other=-1)
    # for block in range(L // BLOCK):
    #     keys = head * L + block * BLOCK + within
    #     k, v = tl.load(rows_of(k_ptr, keys, D)), tl.load(rows_of(v_ptr, keys, D))
    #     wanted = tl.sum((listed == block).to(tl.int32), axis=0) > 0
    #     s = tl.where(wanted, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
    #     peak, total, acc = softmax_step(s, v, peak, total, acc)
    # END ANSWER
    tl.store(rows_of(o_ptr, own * BLOCK + within, D), softmax_result(total, acc))


def block_sparse(q, k, v, lists, counts):
    (H, L, D), topk, o = q.shape, lists.shape[2], torch.empty_like(q)
    scale, slots = LOG2E / math.sqrt(D), triton.next_power_of_2(topk)
    block_kernel[(L // 64, H)](q, k, v, lists, counts, o, L, topk, scale, D, 64, slots)
    return o


# %%
sparse_verdict = check(block_sparse)

# %% [markdown]
# ### Turning the lists round
#
# Words are not patches: two neighbours in a text may need quite different parts of it. *MiniMax sparse attention* (MSA) therefore lets each *token* choose blocks of 128 keys. Only that token's 16 heads share a list, and we are back at an intensity of 16.
#
# But look from the other side. With 32k tokens that each choose 16 of 256 blocks, a block is chosen by 2048 tokens on average. So let the block stay in the SM, and gather the *queries*. For that, each block needs the list of tokens that chose it. You have built that list before.

# %%
chosen = torch.tensor([[0, 1], [0, 1], [0, 2], [1, 2], [0, 3], [2, 3], [0, 3]])
viz.sorted_picks(chosen, experts=4)

# %% [markdown]
# This is lab 6's picture, with blocks of keys for experts. The sort is the same, the product is a grouped one, and the combining step is lab 5's `merge_states`, since each pick yields attention over a part of the token's keys. The price is also lab 6's: every pick's result goes out to memory and comes back.
#
# The backward pass of your `block_sparse` needs the same inversion. A block's $dK$ and $dV$ are sums over the queries that chose it.
#
# ## 5. A memory of fixed size
#
# Sparse attention still keeps every token, since any might be chosen. To keep none, the softmax has to go. Without it, the brackets can move again:
#
# $$o_t = \sum_{j \le t} (q_t \, k_j^\top) \, v_j = q_t \sum_{j \le t} k_j^\top v_j = q_t \, S_t$$
#
# Vectors are rows, so $k_j^\top v_j$ is a $D \times D$ matrix, and so is the sum $S_t$. That is the *state*. Each token adds to it and then reads it, at a cost that does not depend on $t$. This is *linear attention*.
#
# Think of $S$ as a dictionary, whose keys have length 1. To look up $k$, compute $kS$. That gives the value stored under $k$, plus a little of every other value whose key is not at right angles to it. As dictionaries go it has a bad flaw: to store under the same key twice *adds* the values.
#
# The *delta rule* mends that. Look first at what the state already says, and write only the difference:
#
# $$u = \beta \, (v - k S) \qquad S \leftarrow S + k^\top u$$
#
# Afterwards, $kS$ has moved a share $\beta$ of the way from its old answer to $v$. The model chooses $\beta$, between 0 and 1, for every token.

# %%
a, b = torch.tensor([[0.6, 0.8]]), torch.tensor([[0.8, -0.6]])
for rule in ("adding", "delta"):
    state = torch.zeros(2, 1)
    for key, value in ((a, 5), (b, 1), (a, 7)):  # a = 5; b = 1; a = 7
        state += key.T * (value - key @ state if rule == "delta" else value)
    print(f"{rule:7} a is {float(a @ state):4.1f}, and b is {float(b @ state):.1f}")

# %% [markdown]
# One more ingredient lets the model forget. Before each token, the state *decays*: it is multiplied by $e^g$, where the model chooses $g \le 0$. In *Gated DeltaNet* (GDN), $g$ is one number for each token and head. In *Kimi Delta Attention* (KDA) it is a vector, with an entry for each channel of the key, that is, for each row of $S$. Some channels can then hold a fact for pages while others turn over with every sentence. A whole step is:
#
# $$S \leftarrow \text{diag}(e^{g_t}) \, S \qquad u_t = \beta_t \, (v_t - k_t S) \qquad S \leftarrow S + k_t^\top u_t \qquad o_t = q_t S$$
#
# Where is the parallelism? Not among the tokens, since each needs the state that the last one left. Heads are independent. And so are **the columns of $S$**: column $c$ needs all of $q$, $k$ and $g$, but only entry $c$ of $v$, and gives entry $c$ of $o$. A program can take a few columns and keep them in registers from the first token to the last.
#
# ### Exercise 4 (from scratch): `delta_recurrent`
#
# `delta_recurrent(q, k, v, g, beta)` is KDA. It takes contiguous bf16 `q`, `k` and `v` $[H, T, D]$, and fp32 `g` $[H, T, D]$ and `beta` $[H, T]$. $D$ is 64 or 128, and $T \ge 1$. Each head's state starts at zero and is kept in fp32. It returns the outputs, bf16 $[H, T, D]$, with no further scale. To use the technique, one Triton launch must do it all, and store nothing but the result.
#
# <details><summary>Hint 1</summary>
#
# Use a grid of `(D // 16, H)`. A program's state is `tl.zeros((D, 16), tl.float32)`, and its loop runs over the tokens.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Do without `tl.dot`: a single row would leave a tensor core nearly empty, and it would round the state. A vector times the state is `tl.sum(k[:, None] * state, axis=0)`, and $k^\top u$ is `k[:, None] * u[None, :]`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Token `t` is row `head * T + t` of all five inputs. Load the whole of its `q`, `k` and `g`, but only the program's own columns of `v`. Then follow the four formulas from left to right.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def recurrent_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, o_ptr, T, D: tl.constexpr, COLS: tl.constexpr
):
    channels, cols = tl.arange(0, D), tl.program_id(0) * COLS + tl.arange(0, COLS)
    state = tl.zeros((D, COLS), tl.float32)
    for t in range(T):
        token = tl.program_id(1).to(tl.int64) * T + t
        q = tl.load(q_ptr + token * D + channels).to(tl.float32)[:, None]
        k = tl.load(k_ptr + token * D + channels).to(tl.float32)[:, None]
        v = tl.load(v_ptr + token * D + cols).to(tl.float32)
        state *= tl.exp(tl.load(g_ptr + token * D + channels))[:, None]
        u = tl.load(beta_ptr + token) * (v - tl.sum(k * state, axis=0))
        state += k * u[None, :]
        tl.store(o_ptr + token * D + cols, tl.sum(q * state, axis=0).to(tl.bfloat16))


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def delta_recurrent(q, k, v, g, beta):
    # BEGIN ANSWER
    (H, T, D), o = q.shape, torch.empty_like(v)
    recurrent_kernel[(D // 16, H)](q, k, v, g, beta, o, T, D, 16, num_warps=1)
    return o
    # END ANSWER


# %%
recurrent_verdict = check(delta_recurrent)

# %% [markdown]
# For decoding, this is the right kernel: load the state, take one step, and store it. For prefill it is a poor one. It uses no tensor core, and 100,000 tokens are 100,000 steps in a row, each of which waits for its loads.
#
# ## 6. A chunk at a time
#
# Attention is all matrix products, and quadratic. The recurrence is linear, and has none. We can have the best of both: cut the tokens into *chunks* of $C = 64$, use something like attention *within* a chunk, and let the state carry the past from one chunk to the next. We derive this for GDN's single $g$, and come back to KDA at the end.
#
# Let $S$ be the state at the start of a chunk, and number the chunk's tokens from 0. Let $G_i = g_0 + \dots + g_i$. By token $i$, the old state has shrunk by $e^{G_i}$. What token $j$ wrote has shrunk only by the decays that came after it:
#
# $$\Gamma_{ij} = e^{G_i - G_j} \quad \text{for } j \le i, \qquad \Gamma_{ij} = 0 \quad \text{for } j > i$$
#
# So, if we knew every $u_j$, we could write down the state after any token:
#
# $$S_i = e^{G_i} S + \sum_{j \le i} \Gamma_{ij} \, k_j^\top u_j$$
#
# **The outputs.** Multiply that by $q_i$, and stack the chunk's rows into matrices. We write $\circ$ for a product element by element, and a vector such as $e^G$ before a matrix scales its rows.
#
# $$O = e^G \, (Q S) + (\Gamma \circ Q K^\top) \, U$$
#
# The second term is causal attention, with $\Gamma$ in place of the softmax and $U$ for the values.
#
# **The next state** is $S_i$ for the last token, whose $G_i$ we call $G_\text{end}$:
#
# $$S' = e^{G_\text{end}} S + (e^{G_\text{end} - G} K)^\top U$$
#
# **The writes.** It remains to find $U$. Token $i$ looks its key up in the state as it is just before its own write. That is $S_i$ without the term $j = i$:
#
# $$u_i = \beta_i \Big(v_i - e^{G_i} k_i S - \sum_{j < i} \Gamma_{ij} \, (k_i k_j^\top) \, u_j\Big)$$
#
# Each $u_i$ needs all before it, so it seems that nothing is gained. But it needs them *linearly*. Collect the coefficients in a matrix, $A_{ij} = \beta_i \, \Gamma_{ij} \, k_i k_j^\top$ for $j < i$ and 0 elsewhere, and move the sum to the left:
#
# $$(I + A) \, U = \beta \, (V - e^G \, (K S))$$
#
# Here is the point of it all. **$A$ does not depend on the state.** Every chunk's $(I + A)^{-1}$ can be found beforehand, all in parallel. What is left to do in order is a handful of matrix products for each chunk. Let us check the algebra in float64.


# %%
def in_chunks(q, k, v, g, beta, C=64):
    """One head: q, k and v are [T, D], and g and beta [T]."""
    S, outputs = q.new_zeros(k.shape[1], v.shape[1]), []
    for first in range(0, len(q), C):
        Q, K, V, gates, b = (x[first : first + C] for x in (q, k, v, g[:, None], beta[:, None]))
        G = gates.cumsum(dim=0)
        decays = (G - G.T).exp().tril()
        inverse = (torch.eye(C) + (b * decays * (K @ K.T)).tril(-1)).inverse()
        U = inverse @ (b * (V - G.exp() * (K @ S)))
        outputs.append(G.exp() * (Q @ S) + (decays * (Q @ K.T)) @ U)
        S = G[-1].exp() * S + ((G[-1] - G).exp() * K).T @ U
    return torch.cat(outputs)


q, k, v = normalize(torch.randn(3, 256, 32).double(), dim=2)
g, beta = -0.05 * torch.rand(256).double(), torch.rand(256).double()
by_token = delta_rule(*(x[None] for x in (q, k, v, g, beta)))[0]
print(f"they differ by {(in_chunks(q, k, v, g, beta) - by_token).abs().max():.0e}")

# %% [markdown]
# You will now build this in three pieces. They all take $T$ to be a multiple of 64. That loses nothing, since a token with $g = 0$ and $\beta = 0$ leaves the state alone and can serve as padding.
#
# ### The decays
#
# Here is $\Gamma$ for three rates of forgetting. A model uses all of them: $g = -5$ is how it wipes its memory.

# %%
steps = torch.arange(64.0)
viz.token_pairs(
    {f"g = {g}": (g * (steps[:, None] - steps)).exp().tril() for g in (-0.01, -0.1, -5)},
    rows="token i",
    cols="token j",
)

# %% [markdown]
# ### Exercise 5 (debug): `chunk_decays`
#
# `chunk_decays(g)` takes contiguous fp32 `g` $[N, 64]$, a row for each chunk, with values from −30 to 0. It returns each chunk's $\Gamma$, fp32 $[N, 64, 64]$. The author of this version was pleased to need only 128 exponentials, and not 4096. It passed all their tests. Run the check, find the fault, and mend it in `decay_matrix`, which the next two exercises use.
#
# <details><summary>Hint 1</summary>
#
# Which inputs fail, and from which column on? Work out $G_j$ there.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The largest fp32 is about $e^{88.7}$. The product of the two factors is at most 1, but each by itself is anything.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Subtract first, and then take the exponential. Above the diagonal even that overflows, so keep the `tl.where`: to multiply by a mask of zeros would give NaN.
#
# </details>


# %%
@triton.jit
def decay_matrix(G, C: tl.constexpr):
    """Γ [C, C], from the running sums G [C]."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    # BEGIN ANSWER
    return tl.where(j <= i, tl.exp(G[:, None] - G[None, :]), 0.0)
    # STARTER
    # return tl.where(j <= i, tl.exp(G)[:, None] * tl.exp(-G)[None, :], 0.0)
    # END ANSWER


@triton.jit
def decays_kernel(g_ptr, out_ptr, C: tl.constexpr):
    tokens = tl.program_id(0) * C + tl.arange(0, C)
    G = tl.cumsum(tl.load(g_ptr + tokens), axis=0)
    tl.store(rows_of(out_ptr, tokens, C), decay_matrix(G, C))


def chunk_decays(g):
    out = g.new_empty(len(g), 64, 64)
    decays_kernel[(len(g),)](g, out, 64)
    return out


# %%
check(chunk_decays)

# %% [markdown]
# ### The inverse
#
# $I + A$ is lower triangular, with ones on its diagonal. The schoolbook way to invert it goes row by row: 64 steps in order, and no tensor cores. There is a way that doubles the finished part with each step. Split such a matrix into four blocks, and suppose that the two on the diagonal are already inverted. Multiply out, and you will see that
#
# $$\begin{pmatrix} X & 0 \\ Z & Y \end{pmatrix}^{-1} = \begin{pmatrix} X^{-1} & 0 \\ -Y^{-1} Z X^{-1} & Y^{-1} \end{pmatrix}$$
#
# So all that is new is the *corner*, in the place of $Z$. The blocks of 1 × 1 on the diagonal are ones, and their own inverses. *Level* 0 joins them in pairs into blocks of 2, level 1 joins those into blocks of 4, and level 5 gives the whole 64 × 64. All the corners of a level can be done at once. Let $M$ hold the inverted blocks on its diagonal, and let $Z$ be $A$ with everything but this level's corners set to zero. Then
#
# $$M \leftarrow M - M Z M$$
#
# fills in every corner, with two ordinary products of 64 × 64. Most of what they multiply is zeros, but tensor cores are so fast that this still pays. Which entries are a level's corners? Those where $j < i$, and the highest bit in which $i$ and $j$ differ is bit number `level`. The exclusive or, `i ^ j`, has a 1 wherever they differ, so the test is `(i ^ j) >> level == 1`. Here are three levels of a 16 × 16 matrix.

# %%
i, j = torch.arange(16)[:, None], torch.arange(16)
viz.token_pairs(
    {f"corners of level {level}": (j < i) & ((i ^ j) >> level == 1) for level in (1, 2, 3)},
    rows="i",
    cols="j",
)

# %% [markdown]
# At level 0, $M$ is $I$, so that step gives $I - Z$ and needs no product. That leaves five steps of two products each.
#
# ### Exercise 6 (fill in): `chunk_inverses`
#
# `chunk_inverses(k, g, beta)` takes contiguous bf16 `k` $[H, T, D]$, and fp32 `g` and `beta` $[H, T]$. It returns every chunk's $(I + A)^{-1}$, as bf16 $[H, T/64, 64, 64]$. The keys have length 1, and may all point nearly the same way. To use the technique, one Triton launch must multiply on tensor cores, and store nothing but the result.
#
# <details><summary>Hint 1</summary>
#
# $A$ is `tl.dot(k, tl.trans(k))`, times `decay_matrix(G, C)`, times $\beta$ of the *row*. Keep only $j < i$.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `tl.where((i ^ j) >> level == 1, a, 0.0)` is $Z$, since `a` is already zero above the diagonal.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `tl.dot` takes fp32 tiles too, and multiplies them as TF32. That has three more bits than bf16, which is welcome where errors pass through five levels.
#
# </details>


# %%
@triton.jit
def inverse_kernel(k_ptr, g_ptr, beta_ptr, out_ptr, D: tl.constexpr, C: tl.constexpr):
    tokens = tl.program_id(0) * C + tl.arange(0, C)  # the heads' chunks lie one after another
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    k, beta = tl.load(rows_of(k_ptr, tokens, D)), tl.load(beta_ptr + tokens)
    G = tl.cumsum(tl.load(g_ptr + tokens), axis=0)
    # BEGIN ANSWER
    a = tl.where(j < i, beta[:, None] * decay_matrix(G, C) * tl.dot(k, tl.trans(k)), 0.0)
    # STARTER
    # a = ...
    # END ANSWER
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -a, 0.0))  # level 0
    for level in range(1, 6):
        # BEGIN ANSWER
        corners = tl.where((i ^ j) >> level == 1, a, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
        # STARTER
        # inverse = ...
        # END ANSWER
    tl.store(rows_of(out_ptr, tokens, C), inverse.to(tl.bfloat16))


def chunk_inverses(k, g, beta):
    H, T, D = k.shape
    out = k.new_empty(H, T // 64, 64, 64)
    inverse_kernel[(H * T // 64,)](k, g, beta, out, D, 64)
    return out


# %%
check(chunk_inverses)

# %% [markdown]
# ### The scan
#
# A loop that carries a state along a sequence is called a *scan*. Ours is the loop of `in_chunks`, with the inverse loaded and not computed. The columns of the state still never mix, so programs can share them out as in exercise 4. Each then computes $\Gamma \circ QK^\top$ for itself, which is some waste, but with few heads it is the only way to occupy the card.
#
# Keep the state in fp32, and round a *copy* to bf16 for the products that read it. If the state itself were rounded after every chunk, a slow decay such as 0.999 would be rounded away.
#
# ### Exercise 7 (from scratch): `delta_chunked`
#
# `delta_chunked(q, k, v, g, beta)` is GDN. It is like `delta_recurrent`, but `g` is $[H, T]$, and $T$ is a multiple of 64. Call `chunk_inverses`, and then a scan of your own. Operands of products may be rounded to bf16. To use the technique, Triton kernels must read and update the state on tensor cores, and store nothing but the inverses and the result, and PyTorch may not copy the inputs.
#
# <details><summary>Hint 1</summary>
#
# Use a grid of `(D // 32, H)` and a state of `(D, 32)`. In each step, `tokens = head * T + start + tl.arange(0, C)` are the rows of `q`, `k`, `g`, `beta`, and of the inverses too.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# There are six products: $KS$, the inverse times the right-hand side, $QS$, $QK^\top$, that times $U$, and the update. Both $KS$ and $QS$ use the state from *before* the update. $G_\text{end}$ is `tl.sum(g, axis=0)`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# In the update, scale the rows of $U$ and not those of $K$. It comes to the same, and $U$ is smaller and already in registers: `tl.dot(tl.trans(k), (u * tl.exp(G_end - G)[:, None]).to(tl.bfloat16), state * tl.exp(G_end))`.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def scan_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, inverses_ptr, o_ptr, T,
    D: tl.constexpr, C: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    state = tl.zeros((D, COLS), tl.float32)
    for start in range(0, T, C):
        tokens = tl.program_id(1).to(tl.int64) * T + start + tl.arange(0, C)
        mine = tokens[:, None] * D + cols[None, :]
        q, k = tl.load(rows_of(q_ptr, tokens, D)), tl.load(rows_of(k_ptr, tokens, D))
        g, beta = tl.load(g_ptr + tokens), tl.load(beta_ptr + tokens)
        G, G_end = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        since, until = tl.exp(G)[:, None], tl.exp(G_end - G)[:, None]

        before = state.to(tl.bfloat16)
        news = beta[:, None] * (tl.load(v_ptr + mine) - since * tl.dot(k, before))
        u = tl.dot(tl.load(rows_of(inverses_ptr, tokens, C)), news.to(tl.bfloat16))
        scores = decay_matrix(G, C) * tl.dot(q, tl.trans(k))
        o = tl.dot(scores.to(tl.bfloat16), u.to(tl.bfloat16), since * tl.dot(q, before))
        tl.store(o_ptr + mine, o.to(tl.bfloat16))
        state = tl.dot(tl.trans(k), (u * until).to(tl.bfloat16), state * tl.exp(G_end))


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def delta_chunked(q, k, v, g, beta):
    # BEGIN ANSWER
    (H, T, D), o, inverses = q.shape, torch.empty_like(v), chunk_inverses(k, g, beta)
    scan_kernel[(D // 32, H)](q, k, v, g, beta, inverses, o, T, D, 64, 32, num_stages=2)
    return o
    # END ANSWER


# %%
chunked_verdict = check(delta_chunked)

# %% [markdown]
# ### And KDA?
#
# With a decay for each channel $c$, there is no one $\Gamma$ to multiply by afterwards. The decay sits inside the sum:
#
# $$\sum_c q_{ic} \, e^{G_{ic} - G_{jc}} \, k_{jc}$$
#
# A tensor core can only do that as a factor on $q_i$ times a factor on $k_j$, which is the very bug of exercise 5. The way out is to split at some token $m$ that lies *between* $j$ and $i$. Then $e^{G_i - G_m}$ and $e^{G_m - G_j}$ are both at most 1. No one $m$ serves all pairs, but look at the picture of the corners again: within a corner, every $j$ comes before every $i$. So the library does one product for each level.
#
# ## 7. The evidence
#
# First your own kernels, beside the library's, on 8192 tokens and 16 heads of 128. The sparse ones look at up to 2048 keys. The cell needs exercises 3, 4 and 7, and without a GPU it prints the times that were recorded for our solutions.


# %%
def random_lists(H, blocks, most):
    """Each block of queries picks up to `most` blocks, none later than itself."""
    scores = torch.rand(H, blocks, blocks, device=device).add_(1).tril()
    lists = scores.topk(min(most, blocks)).indices.int()
    return lists, (scores > 0).sum(dim=2).clamp(max=most).int()


def random_tokens(*shape):
    """q, k, v, g and beta of GDN."""
    q, k, v = normalize(randn(3, *shape, 128), dim=-1)
    g, beta = torch.rand(2, *shape, device=device)
    return q, k, v, -0.05 * g, beta


def by_channel(g):
    return g[..., None].expand(*g.shape, 128).contiguous()


def yours_and_ours(H=16, L=8192):
    q, k, v, g, beta = inputs = random_tokens(H, L)
    lists, counts = random_lists(H, L // 64, 32)
    tokens_first = [x.transpose(0, 1) for x in inputs]
    return microseconds(
        {
            "block_sparse": partial(block_sparse, q, k, v, lists, counts),
            "  the library's": partial(
                block_sparse_attention, *tokens_first[:3], lists, counts=counts
            ),
            "delta_recurrent": partial(delta_recurrent, q, k, v, by_channel(g), beta),
            "delta_chunked": partial(delta_chunked, *inputs),
            "  the library's gdn": partial(gdn, *(x[None] for x in tokens_first)),
        }
    )


if sparse_verdict and recurrent_verdict and chunked_verdict:
    for name, time in measured("lab8.kernels", yours_and_ours, oldest_gpu=80).items():
        print(f"{name:20}{time:8.0f} µs")

# %% [markdown]
# On an H200, the recurrence takes 13 ms and the chunks 0.46 ms: 28 times faster, although they do *more* arithmetic. There are 128 steps in a row where there were 8192, and each runs on tensor cores.
#
# The library is ahead, but not far: its sparse kernel takes 277 µs against 309 for the solution's, and its delta rule 301 against 459. Tuning won those factors of 1.1 and 1.5. The factor of 28 came from the algebra.
#
# ### Prefill against length
#
# Now the question of section 1. The dense kernel is cuDNN's, and the others are the library's. The sparse one is given its lists, so the cost of choosing is not in this picture.


# %%
def prefills(L, H=16):
    q, k, v, g, beta = random_tokens(1, L, H)
    lists, counts = random_lists(H, L // 128, 16)
    return {
        "dense": partial(vendor_causal, q, k, v),
        "sparse, 2048 keys": partial(
            block_sparse_attention, q[0], k[0], v[0], lists, counts=counts, block=128
        ),
        "linear: GDN": partial(gdn, q, k, v, g, beta),
        "linear: KDA": partial(kda, q, k, v, by_channel(g), beta),
    }


prefill = measured("lab8.prefill", lambda: by_length(prefills), oldest_gpu=80)
viz.curves(LENGTHS, prefill, x="tokens", y="µs", title="Prefill: 16 heads of 128")

# %% [markdown]
# Look at the slopes first. On paper, four times the tokens cost dense attention 16 times as much, and the other three 4 times. From 8192 tokens on, the recorded run has 13 to 19 for the one, and 3.7 to 4.8 for the others. At 128k tokens, dense attention takes 118 ms on an H200, and they take between 4 and 8.
#
# Then look at where the lines cross. Up to 2048 tokens, **dense attention wins**. The sparse kernel has nothing to skip yet, and the linear ones pay for an inverse in every chunk. By 8192 tokens all three have passed it, though KDA, with its product for each level, only just.
#
# At 128k, the sparse kernel has 32 times fewer pairs to compute, and is 30 times faster. Here the count was a good guide, since a block of 128 keys feeds the tensor cores as well as a dense tile does. But a FLOP saved is not always a microsecond saved: at the left end there is so little work that launches and first loads take most of the time, whatever is skipped. Count on paper to choose a design, and then measure.
#
# ### Decoding against length
#
# Here 16 sequences each write one token, with 128 heads. This time the choosing is shown too: the indexer and its top-$k$.


# %%
def decodings(L, B=16, H=128, page=64):
    q, cache = randn(B, 1, H, 576), randn(B * L // page, page, 1, 576)
    table = torch.randperm(len(cache), dtype=torch.int32, device=device).view(B, -1)
    lengths = torch.full((B,), L, dtype=torch.int32, device=device)
    indices = torch.randint(B * L, (B, 1, min(L, 2048)), dtype=torch.int32, device=device)

    index_q, weights = randn(B, 1, 64, 128).to(torch.float8_e4m3fn), randn(B, 64).float()
    codes = randn(len(cache), page * 128).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.ones(len(cache), page, device=device).view(torch.uint8)
    index_cache = torch.cat([codes, scales], dim=1).view(-1, page, 1, 132)

    def choose():
        logits = mqa_logits_paged(index_q, index_cache, weights, lengths[:, None], table, L)
        return topk(logits, min(L, 2048))

    states, slots = torch.zeros(B, H, 128, 128, device=device), torch.arange(B, device=device)
    return {
        "dense latent": partial(dense_mla_decode, q, cache, table, lengths),
        "sparse: attending": partial(sparse_mla_decode, q, cache, indices),
        "sparse: choosing": choose,
        "linear": partial(delta_decode, *random_tokens(B, 1, H), states, slots.int()),
    }


decoding = measured("lab8.decoding", lambda: by_length(decodings), oldest_gpu=80)
viz.curves(LENGTHS, decoding, x="tokens of context", y="µs", title="Decoding: 16 sequences")

# %% [markdown]
# Dense decoding has slope 1, since it reads the whole cache. Sparse attending is flat from 2048 tokens on, at 74 µs on an H100. But *choosing* is not flat, for the indexer still scores every token. At 32k it costs as much as the attention that it serves, and at 128k nearly three times as much. Together they are then 8 times faster than dense decoding. Sparse attention has the same slope in the end, on a much lower line.
#
# Only the linear layer is truly constant, and the constant is not small. Its 16 × 128 states of 64 KB are read and written once: 268 MB, which take 91 µs at the speed of memory. With a context of 2048 tokens, it is quicker to read the latent cache.
#
# ## 8. When it does not help
#
# The left ends of those two pictures are one answer: a short context has nothing to save. The other answer is not about time. A state has $D^2$ numbers, however many tokens went in, so something must be lost. Let us store $n$ pairs under random keys of size 128, ask for each of them again, and see how well the answers agree with the values. A perfect memory would score 1.


# %%
def recall(n, D=128):
    k, v = normalize(torch.randn(2, n, D), dim=2)
    state = torch.zeros(D, D)
    for key, value in zip(k[:, None], v[:, None], strict=True):
        state += key.T @ (value - key @ state)
    softmax, delta = (
        torch.cosine_similarity(answers, v, dim=1)
        for answers in ((20 * k @ k.T).softmax(dim=1) @ v, k @ state)
    )
    return {
        "softmax attention": softmax.mean(),
        "delta rule, the last 16": delta[-16:].mean(),
        "delta rule, all": delta.mean(),
    }


stored = [16, 32, 64, 128, 256, 512, 1024, 2048]
results = [recall(n) for n in stored]
agreement = {name: [float(each[name]) for each in results] for name in results[0]}
viz.curves(stored, agreement, x="pairs stored", y="cosine of answer and value", log=False)

# %% [markdown]
# The delta rule always knows what it was told last. But there are only 128 directions at right angles to each other, and each new key wears away a little of every old one. No kernel can mend that. It is why models with linear attention are mostly *hybrids*. Typically three layers in four are linear, and the fourth keeps a real cache, for when the model must quote page 3 exactly.
#
# ## 9. Where to go next
#
# **Grade the whole lab.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check lab8
# ```
#
# In a clone of the repository, `python grader/check.py lab8` does the same without activating `.venv`.
#
# **Read the library.** In `tirx_kernels/`, `mla/forward_kernel.py` is your `gathered_decode` at full width, with FP8 caches and split lists. `vsa/forward.py` is your `block_sparse`, and `msa/prefill.py` turns the lists round. `kda/solve_scalar.py` and `kda/scan.py` are your last two exercises. `kda/solve.py` does the inverse for KDA, and `kda/decays.py` has the split between $j$ and $i$.
#
# **Stretch.** Make `delta_chunked` return its final state, and let `delta_recurrent` start from a given one. Check that a prefill followed by decoding equals one longer prefill. Then shorten the scan, which is the part that cannot run in parallel: move $\Gamma \circ QK^\top$ into the first kernel, and time it. Does the gain depend on the number of heads?
#
# **Further reading**
#
# - DeepSeek-AI, [DeepSeek-V2](https://arxiv.org/abs/2405.04434), 2024, for latent attention.
# - Jingyang Yuan and others, [Native Sparse Attention](https://arxiv.org/abs/2502.11089), 2025.
# - Peiyuan Zhang and others, [VSA](https://arxiv.org/abs/2505.13389), 2025.
# - Songlin Yang and others, [Parallelizing Linear Transformers with the Delta Rule over Sequence Length](https://arxiv.org/abs/2406.06484) and [Gated Delta Networks](https://arxiv.org/abs/2412.06464), 2024.
# - Kimi Team, [Kimi Linear](https://arxiv.org/abs/2510.26692), 2025.
