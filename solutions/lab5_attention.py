# %% [markdown]
# # Lab 5: Attention
#
# Attention is two matrix products with a softmax between them. You can already write each of the three about as fast as it can be written, and yet the three in a row are several times slower than they need be. No better instruction will mend that. It takes a piece of algebra, which lets one kernel do all three without ever storing what passes between them. That kernel is *FlashAttention*, and it is the reason that a language model can read a whole book.
#
# **By the end you will be able to**
#
# - compute a softmax in pieces, and merge the pieces in any order;
# - write FlashAttention, with a causal mask that halves its work, and with shared key heads;
# - keep NaN out of a kernel whose rows may be wholly masked;
# - generate a token from a paged cache with every SM at work;
# - derive attention's gradients, and compute one without storing the probabilities.
#
# **Time:** about three hours.
#
# **You need** lab 0's softmax and lab 3's GEMM in Triton. Section 9 also uses lab 4's rings and roles. You need not know how a transformer works.
#
# **You do not need a GPU.** Without one, your kernels run in the simulator and are compiled for an H100, and the timings are recorded ones.

# %%
import functools
import math

import torch
import triton
import triton.language as tl

from grader.exercises.lab5_maths import vendor_attention, vendor_causal
from grader.ladder import CARD
from grader.notebook import check, measured, setup
from grader.speed import target_for
from tirx_kernels import launch, sim, viz
from tirx_kernels.attention import attention, attention_decode
from tirx_kernels.bench_suite import stopwatch

device = setup()

# %% [markdown]
# ## 1. The matrix in the middle
#
# A model holds a text as a sequence of $L$ *tokens*, each a word or part of one. Attention is the layer in which tokens look at each other. Each token brings three vectors of $D$ numbers: a *query* $q$, which says what it is looking for; a *key* $k$, which says what it has; and a *value* $v$, which it hands over when asked. Token $i$ gives every token $j$ a *score*, turns its scores into probabilities, and takes that average of the values:
#
# $$s_{ij} = \frac{q_i \cdot k_j}{\sqrt{D}} \qquad p_{ij} = \frac{e^{s_{ij}}}{\sum_{j'} e^{s_{ij'}}} \qquad o_i = \sum_j p_{ij} \, v_j$$
#
# A sum of $D$ random terms grows like $\sqrt{D}$, so the *scale* $1/\sqrt{D}$ keeps the scores near 1. With the vectors as the rows of matrices, this is $S = QK^\top/\sqrt{D}$, then $P = \text{softmax}(S)$ row by row, then $O = PV$.
#
# A layer does this $H$ times side by side, with different vectors. Each copy is a *head*, and $D$ is usually 64 or 128. With a *batch* of $B$ sequences, the tensors have the shape $[B, L, H, D]$. Heads and sequences never interact, so all the difficulty lies in one head.
#
# Here it is as PyTorch would have you write it, timed part by part for 16 heads of 4096 tokens.


# %%
def randn(*shape, device=device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def microseconds(contenders):
    return {name: time.median for name, time in stopwatch.race(contenders, rounds=12).items()}


def three_kernels(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # to [B, H, L, D]
    s = q * q.shape[-1] ** -0.5 @ k.mT
    return (s.softmax(-1) @ v).transpose(1, 2)


def by_part():
    (q, k, v), s = randn(3, 16, 4096, 128), randn(16, 4096, 4096)
    p = s.softmax(-1)
    return microseconds(
        {"Q Kᵀ": lambda: q @ k.mT, "softmax": lambda: s.softmax(-1), "P V": lambda: p @ v}
    )


times = measured("lab5.parts", by_part, oldest_gpu=80)
for name, time in times.items():
    print(f"{name:8}{time:6.0f} µs")
time = sum(times.values())
print(f"together{time:6.0f} µs, or {16 * 4 * 4096**2 * 128 / time / 1e6:.0f} TFLOP/s")

# %% [markdown]
# On an H100, lab 4's GEMM ran at over 700 TFLOP/s. Count, to see why these do not. For one head, each product takes $2L^2D$ FLOPs, so $4L^2D$ in all. $Q$, $K$, $V$ and $O$ are 1 MB each in bf16. But $S$ and $P$ are $L \times L$, 34 MB each, and both are written and then read. That is $8L^2$ bytes, and the arithmetic intensity is
#
# $$\frac{4L^2D}{8L^2} = \frac{D}{2} = 64 \text{ FLOPs a byte},$$
#
# where the roofline's corner is at 295. The length has cancelled: **attention in three kernels is memory-bound at every length**, and nearly all of its traffic is two matrices that nobody asked for. They also have to fit. At 131,072 tokens, $S$ is 34 GB for a single head.
#
# **Predict.** Suppose that $S$ and $P$ cost no traffic at all. Would attention then run at a GEMM's TFLOP/s, at about two thirds of that, or at a quarter? What else might hold it back? Sections 4 and 8 have the answers.
#
# In lab 3 we fused a bias into a GEMM, while the tile was still in registers. The obstacle here is that a softmax is not element by element. No $p_{ij}$ is known until the row's maximum and sum are, and they need the whole row. A block that takes 128 queries would have to hold 128 × 4096 scores, which is eight times all the registers of an SM.
#
# ## 2. A softmax in pieces
#
# But we do not want $p$. We want only $o$. Follow one query, and write its result as one fraction, with lab 0's trick of subtracting the maximum $m$:
#
# $$o = \frac{\sum_j e^{s_j - m} \, v_j}{\sum_j e^{s_j - m}}$$
#
# Above and below the line stand plain sums over the keys, and a sum can be taken in pieces. The division can wait until the end. So for any set of keys, keep three things, which we call its *state*:
#
# | | Definition | In code |
# |---|---|---|
# | the largest score | $m = \max_j s_j$ | `peak` |
# | the total of the *weights* | $\ell = \sum_j e^{s_j - m}$ | `total` |
# | the weighted sum of the values | $a = \sum_j e^{s_j - m} \, v_j$ | `acc` |
#
# Two states cannot simply be added, because each measures its weights against its own maximum. But a state can be moved to any other reference $m'$ without a look at its keys:
#
# $$e^{s_j - m'} = e^{s_j - m} \cdot e^{m - m'}$$
#
# The last factor does not depend on $j$, so it comes out of both sums. **One multiplication corrects all the weights that went into a state.** This is called *rescaling*.
#
# Take the scores 1, 3, 2, 5 with the values 10, 20, 30, 40, as two pairs.
#
# | Keys | $m$ | $\ell$ | $a$ |
# |---|---|---|---|
# | the first pair | 3 | $e^{-2} + 1 = 1.135$ | $10e^{-2} + 20 = 21.35$ |
# | the second pair | 5 | $e^{-3} + 1 = 1.050$ | $30e^{-3} + 40 = 41.49$ |
# | the first, rescaled by $e^{3-5}$ | 5 | 0.154 | 2.89 |
# | all four | 5 | 1.203 | 44.38 |
#
# So $o = a / \ell \approx 36.9$, which is what the softmax of all four scores gives. Nothing was approximated. Going through a row piece by piece, and combining each piece with the state so far, is the *online softmax*. In the picture, watch the earlier weights shrink when a larger score turns up, and stay as they are when none does.

# %%
viz.online_softmax([1, 2, 0, 1, 2, 1, 3, 2, 1, 2, 0, 2], block=4)

# %% [markdown]
# ### Exercise 1 (derive): `combine_states`
#
# `first` and `second` are the states `(peak, total, acc)` of two sets of keys with none in common. Here a value is one number, so all are floats. Return the state of all the keys together. Peaks may be as large as ±1000. One of the two, but not both, may be the state of no keys at all, `(-math.inf, 0.0, 0.0)`.
#
# <details><summary>Hint 1</summary>
#
# Start with the peak of all the keys together. Then bring both states to that reference.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Each state has a factor of its own, which serves for its `total` and its `acc`. One of the two factors is 1, and neither is larger, so nothing overflows.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# A state's factor is `math.exp(its_peak - peak)`. The empty state needs no special case, since `math.exp(-math.inf)` is 0.
#
# </details>


# %%
def combine_states(first, second):
    # BEGIN ANSWER
    (peak_1, total_1, acc_1), (peak_2, total_2, acc_2) = first, second
    peak = max(peak_1, peak_2)
    shrink_1, shrink_2 = math.exp(peak_1 - peak), math.exp(peak_2 - peak)
    return peak, shrink_1 * total_1 + shrink_2 * total_2, shrink_1 * acc_1 + shrink_2 * acc_2
    # END ANSWER


# %%
if check(combine_states):
    a, b, c, d = [(score, 1, value) for score, value in [(1, 10), (3, 20), (2, 30), (5, 40)]]
    orders = {
        "from the left": functools.reduce(combine_states, [a, b, c, d]),
        "from the right": functools.reduce(combine_states, [d, c, b, a]),
        "as a tree": combine_states(combine_states(a, c), combine_states(d, b)),
    }
    for name, (_, total, acc) in orders.items():
        print(f"{name:16}o = {acc / total:.6f}")

# %% [markdown]
# The order cannot matter, since a state depends only on its set of keys. So attention is a *reduction*, like a sum, and all that you know about sums applies: one block can take it in a loop, or many blocks can take a part each. This lab does both.
#
# ### A state in two numbers
#
# When a state has to go through memory, it is usual to store it finished: its own result $o = a/\ell$, and the logarithm of its true total, the *log-sum-exp*:
#
# $$\text{lse} = \ln \sum_j e^{s_j} = m + \ln \ell$$
#
# Nothing is lost. Rescale $(m, \ell, a)$ to the reference $m' = \text{lse}$, and it becomes $(\text{lse}, 1, o)$. So a finished part behaves like *a single key*, with the score $\text{lse}$ and the value $o$, and merging parts is one more softmax:
#
# $$o = \sum_{\text{parts } s} \text{softmax}(\text{lse})_s \; o_s$$
#
# ### Exercise 2 (fill in): `merge_states`
#
# `merge_states(o, lse)` takes the results of $S$ parts for each of $T$ queries: contiguous fp32 `o` $[S, T, D]$ and `lse` $[S, T]$. It returns the merged result, bf16 $[T, D]$. $S$ is 1 to 64, and $D$ is 64 or 128. An `lse` may be as large as ±1000. A part that had no keys has `lse` $= -\infty$ and `o` $= 0$, but each query has some part that did. It must be one Triton launch. You will need it in section 6.
#
# <details><summary>Hint 1</summary>
#
# This is lab 0's softmax on a vector of `PARTS` numbers, and then a weighted sum of the rows of a `PARTS` × `D` tile.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `PARTS` is $S$ rounded up to a power of two. Choose `other` in both loads so that a part which does not exist looks like one that had no keys.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Part `s` of this query has its `lse` at `s * T + query`, and its `o` begins at `D` times that. `weights[:, None] * o` weighs the rows, and `tl.sum(..., axis=0)` adds them up.
#
# </details>


# %%
@triton.jit
def merge_kernel(o_ptr, lse_ptr, out_ptr, S, T, D: tl.constexpr, PARTS: tl.constexpr):
    query, parts, features = tl.program_id(0), tl.arange(0, PARTS), tl.arange(0, D)
    # BEGIN ANSWER
    places, real = parts * T + query, parts < S
    lse = tl.load(lse_ptr + places, mask=real, other=-float("inf"))
    o = tl.load(o_ptr + places[:, None] * D + features[None, :], mask=real[:, None], other=0.0)
    weights = tl.exp(lse - tl.max(lse, axis=0))
    merged = tl.sum(weights[:, None] * o, axis=0) / tl.sum(weights, axis=0)
    # STARTER
    # lse = ...  # [PARTS]; minus infinity is written -float("inf")
    # o = ...  # [PARTS, D]
    # merged = ...  # [D]
    # END ANSWER
    tl.store(out_ptr + query * D + features, merged.to(tl.bfloat16))


def merge_states(o, lse):
    S, T, D = o.shape
    out = torch.empty((T, D), dtype=torch.bfloat16, device=o.device)
    merge_kernel[(T,)](o, lse, out, S, T, D, triton.next_power_of_2(S))
    return out


# %%
check(merge_states)

# %% [markdown]
# ## 3. FlashAttention
#
# Now the loop. A program takes `BLOCK_M` queries of one head, and keeps a state for each of them. It walks along the keys, `BLOCK_N` at a *step*. In each step it
#
# 1. multiplies its queries by the step's keys, which gives a tile of scores;
# 2. raises each row's `peak` if it must, and turns the scores into weights;
# 3. rescales `total` and `acc`;
# 4. adds the weights to `total`, and their product with the step's values to `acc`.
#
# After the last step it divides, and stores its tile of $O$. Each tile of $S$ lives for one step, in registers.

# %%
viz.flash_tiling()

# %% [markdown]
# Here is one program's work in PyTorch, as the worked example. `peak` and `total` have an entry for each query, and `acc` has a row.

# %%
q, k, v = torch.randn(4, 64), torch.randn(96, 64), torch.randn(96, 64)
peak, total, acc = torch.full((4,), -math.inf), torch.zeros(4), torch.zeros(4, 64)
for start in range(0, 96, 32):
    s = q @ k[start : start + 32].T / math.sqrt(64)
    new_peak = torch.maximum(peak, s.amax(dim=1))
    p, shrink = torch.exp(s - new_peak[:, None]), torch.exp(peak - new_peak)
    total = total * shrink + p.sum(dim=1)
    acc = acc * shrink[:, None] + p @ v[start : start + 32]
    peak = new_peak
    print(f"keys from {start:2}: the four rows are rescaled by {shrink}")
exact = (q @ k.T / math.sqrt(64)).softmax(dim=1) @ v
print(f"largest error: {(acc / total[:, None] - exact).abs().max():.0e}")

# %% [markdown]
# A step now loads two tiles of `BLOCK_N` × $D$ and does $4 \cdot$ `BLOCK_M` $\cdot$ `BLOCK_N` $\cdot\, D$ FLOPs with them, which is `BLOCK_M` FLOPs a byte. As in a GEMM, the rest is up to L2. All the programs of a head read the same $K$ and $V$, 2 MB at our size, so we number them consecutively and they run at the same time.
#
# Two facts from lab 3 make the step cheap. A row of an accumulator lies in just four lanes, so its maximum takes two shuffles. And an accumulator has the layout of a left operand, so the weights go from the first product into the second without leaving their registers. They must be rounded to bf16 on the way, since that is what tensor cores take. This adds an error about as large as that of rounding the result, and the grader allows for it. The state itself stays in fp32.
#
# ## 4. Making it fast
#
# A GEMM's loop holds nothing but products. This one also does ordinary arithmetic on every score, and tensor cores are so fast that this matters. Here is what one score costs an H100's SM, with $D = 128$, modelled from its peak rates.
#
# | Work for one score | The SM does, in a cycle | Cycles | Beside the products |
# |---|---|---|---|
# | $4D = 512$ FLOPs in the two products | 4096 | 1/8 | 100% |
# | one exponential, in a *special function unit* | 16 | 1/16 | 50% |
# | each ordinary fp32 instruction | 128 | 1/128 | 6% |
#
# The exponential is one operation in 513, and takes half as long as all the others. Nothing can be done about that but to overlap it with the products, as section 9 will. What we can do is to count the ordinary instructions, since each one costs up to 6%.
#
# ### Work in base 2
#
# The hardware has no $e^x$, only $2^x$. So `tl.exp(x)` is a multiplication by $\log_2 e$ and then `tl.exp2`. With the scale and the subtraction, that is three instructions before the exponential. Instead let $c = \log_2 e / \sqrt{D}$, and keep `peak` in the same units, as $c$ times the largest raw product $q \cdot k$. Then a weight is
#
# $$2^{\,c \, (q \cdot k) - \text{peak}}$$
#
# and the exponent is a single FMA. For that, take the maximum of the *raw* products and multiply it by $c$ afterwards, once for each row. As $c$ is positive, it is the same maximum.
#
# ### Mask only the step that needs it
#
# When the keys do not fill the last step, a masked load gives zeros for the rest. In a GEMM that was enough. Here a key of zeros scores 0, and $e^0$ is a weight like any other. The score that has no weight is $-\infty$, so the *scores* must be masked too, with `tl.where(condition, s, -float("inf"))`.
#
# That is another instruction or two for each score, and only the last step has any use for them. So loop over the whole steps with no mask at all, and take the partial one after the loop.
#
# ### Weigh the tile's height
#
# Intensity is `BLOCK_M`, but a thread must hold its share of both the scores and `acc`. With 128 queries and 8 warps, each warp has 16 whole rows. Shared memory takes the queries, and a tile of $K$ and of $V$ for each stage. With $D = 128$, steps of 128 keys in three stages come to $32 + 3 \times 64 = 224$ KB. An H100 has that, and many cards have only 99, so ask: `launch.target(q).shared_bytes` is the limit of the card that `q` is on, or of the simulated one.
#
# ### Two helpers
#
# A Triton kernel can call other `@triton.jit` functions, which are pasted in where they are called and may return several values. These two do the addressing for the rest of the lab. In $[B, L, H, D]$, one head's consecutive tokens lie $H \cdot D$ elements apart.


# %%
LOG2E = math.log2(math.e)


@triton.jit
def head_of(ptr, batch, head, L, H: tl.constexpr, D: tl.constexpr):
    """The address of x[batch, 0, head, 0]. A whole batch may have over 2³¹ elements."""
    return ptr + (batch.to(tl.int64) * L * H + head) * D


@triton.jit
def tile_of(head_ptr, start, SIZE: tl.constexpr, H: tl.constexpr, D: tl.constexpr):
    """The addresses of one head's SIZE tokens from `start` on, as a SIZE × D tile."""
    offsets = tl.arange(0, SIZE)[:, None] * (H * D) + tl.arange(0, D)[None, :]
    return head_ptr + start * (H * D) + offsets


# %% [markdown]
# ### Exercise 3 (fill in): `flash_attention`
#
# `flash_attention(q, k, v)` takes contiguous bf16 `q` $[B, L_q, H, D]$, and `k` and `v` $[B, L_k, H, D]$. It returns attention's result, bf16 and shaped like `q`. $D$ is 64 or 128, the other sizes are any positive numbers, and scores may be as large as ±200. Complete `softmax_step`, which later exercises use again, and the kernel's loop. Then tune `tiling_for`, whose starting values are timid.
#
# To use the technique, here and in exercises 5, 6 and 8, a Triton kernel must multiply bf16 on tensor cores, store no matrix of scores, and not spill when compiled for an H100; and PyTorch may not copy the inputs into another layout. On a GPU it races cuDNN, NVIDIA's library for neural networks, at $B = 4$, $L = 4096$, $H = 16$, $D = 128$. As always, 0.80 of our solution's speed passes.
#
# <details><summary>Hint 1</summary>
#
# `softmax_step` is the body of the PyTorch loop, after its first line. `tl.max(s, axis=1)` and `tl.sum(p, axis=1)` reduce the rows. The raw products are `tl.dot(q, tl.trans(k))`.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `scale` is $c$, so use `tl.exp2` for the weights and for `shrink`. Let the second product do the addition: `tl.dot(p.to(tl.bfloat16), v, acc * shrink[:, None])`. In the partial step, keys are the *rows* of `k` and `v`, and the *columns* of `s`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Loop up to `whole = Lk // BLOCK_N * BLOCK_N`, and put the last step under `if whole < Lk:`.
#
# For speed, 128 queries, 64 keys, 8 warps and 3 stages fit every card since the A100: that is 128 KB on an H100, and 96 KB on the small cards, where Triton keeps one buffer fewer than it has stages. With 227 KB, 128 keys gain a little, but take nearly all of a thread's 255 registers.
#
# Then try the opposite: 64 queries, 64 keys and 4 warps. Two such blocks fit on an H100's SM, and one can multiply while the other does its softmax. That is our solution's tiling.
#
# </details>


# %%
@triton.jit
def softmax_step(s, v, peak, total, acc, scale):
    """Take one step's raw products `s` and values `v` into the state, and return the new state."""
    # BEGIN ANSWER
    new_peak = tl.maximum(peak, tl.max(s, axis=1) * scale)
    p = tl.exp2(s * scale - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = total * shrink + tl.sum(p, axis=1)
    acc = tl.dot(p.to(tl.bfloat16), v, acc * shrink[:, None])
    # STARTER
    # new_peak = ...
    # total = ...
    # acc = ...
    # END ANSWER
    return new_peak, total, acc


@triton.jit
def flash_kernel(
    q_ptr, k_ptr, v_ptr, o_ptr, Lq, Lk, scale,
    H: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first, head, batch = tl.program_id(0) * BLOCK_M, tl.program_id(1), tl.program_id(2)
    q_ptr, o_ptr = head_of(q_ptr, batch, head, Lq, H, D), head_of(o_ptr, batch, head, Lq, H, D)
    k_ptr, v_ptr = head_of(k_ptr, batch, head, Lk, H, D), head_of(v_ptr, batch, head, Lk, H, D)
    rows = first + tl.arange(0, BLOCK_M)
    q = tl.load(tile_of(q_ptr, first, BLOCK_M, H, D), mask=rows[:, None] < Lq, other=0.0)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    # BEGIN ANSWER
    whole = Lk // BLOCK_N * BLOCK_N
    for start in range(0, whole, BLOCK_N):
        k = tl.load(tile_of(k_ptr, start, BLOCK_N, H, D))
        v = tl.load(tile_of(v_ptr, start, BLOCK_N, H, D))
        peak, total, acc = softmax_step(tl.dot(q, tl.trans(k)), v, peak, total, acc, scale)
    if whole < Lk:
        real = whole + tl.arange(0, BLOCK_N) < Lk
        k = tl.load(tile_of(k_ptr, whole, BLOCK_N, H, D), mask=real[:, None], other=0.0)
        v = tl.load(tile_of(v_ptr, whole, BLOCK_N, H, D), mask=real[:, None], other=0.0)
        s = tl.where(real[None, :], tl.dot(q, tl.trans(k)), -float("inf"))
        peak, total, acc = softmax_step(s, v, peak, total, acc, scale)
    o = acc / total[:, None]
    # STARTER
    # ...  # the whole steps
    # ...  # the partial step, if there is one
    # o = ...
    # END ANSWER
    tl.store(tile_of(o_ptr, first, BLOCK_M, H, D), o.to(tl.bfloat16), mask=rows[:, None] < Lq)


def tiling_for(q):
    # BEGIN ANSWER
    return {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3}
    # STARTER
    # return {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 1}
    # END ANSWER


def flash_attention(q, k, v):
    (B, Lq, H, D), o, tiling = q.shape, torch.empty_like(q), tiling_for(q)
    grid = (triton.cdiv(Lq, tiling["BLOCK_M"]), H, B)
    flash_kernel[grid](q, k, v, o, Lq, k.shape[1], LOG2E / math.sqrt(D), H, D, **tiling)
    return o


# %%
flash_verdict = check(flash_attention)

# %% [markdown]
# ## 5. Masks and shared heads
#
# ### Causal attention
#
# A language model learns to predict each token from those before it, so a query must not see later keys. That is the *causal mask*: query $i$ sees key $j$ only if $j \le i$.
#
# There may be fewer queries than keys. When you add a message to a long chat, the keys and values of the earlier tokens are already known, and only the new tokens ask. The queries are then the *last* $L_q$ of the $L_k$ tokens. Query $i$ stands at position $i + L_k - L_q$, and the rule is
#
# $$j \le i + L_k - L_q.$$
#
# The diagonal ends in the matrix's bottom right corner. (Beware: PyTorch's `is_causal=True` starts it in the top left. The two agree only if $L_q = L_k$.)
#
# Setting the hidden scores to $-\infty$ gives the right result, and takes longer than having no mask. To gain from a mask, look at it tile by tile.

# %%
visible = torch.ones(24, 32, dtype=torch.bool).tril(32 - 24)
viz.score_tiles(visible, tile=(8, 4), title="Causal, 24 queries and 32 keys, in tiles of 8 × 4")

# %% [markdown]
# Each program meets three kinds of step, in this order: *whole* ones, which need no mask; a few on the diagonal, which do; and ones with nothing visible, which it can skip. With square tiles, $n$ of them along each side, $n(n+1)/2$ are computed and only $n$ of those are masked. At 4096 tokens in tiles of 128, that is 528 of 1024, with a mask in 32.
#
# ### Exercise 4 (derive): `causal_steps`
#
# A program has the queries from `first` to `first + block_m - 1`, or to the last one, `Lq - 1`, if that comes sooner. Step $t$ takes the `block_n` keys from `t * block_n` on. `Lq` is at most `Lk`. Return two ints, `(whole, needed)`: the number of steps in which every one of these queries sees all `block_n` keys, and the number in which any of them sees any. For the picture's second row of tiles, `causal_steps(8, 8, 4, 24, 32)` is `(4, 6)`. Use arithmetic, not a search.
#
# <details><summary>Hint 1</summary>
#
# How many keys does query $i$ see? Do not forget its own.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The program's first query sees the fewest keys, and its last query the most. Each decides one of the two numbers.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Query $i$ sees `i + Lk - Lq + 1` keys. Divide by `block_n`, rounding one count down and the other up.
#
# </details>


# %%
def causal_steps(first, block_m, block_n, Lq, Lk):
    # BEGIN ANSWER
    fewest, most = first + Lk - Lq + 1, min(first + block_m, Lq) + Lk - Lq
    return fewest // block_n, (most + block_n - 1) // block_n
    # END ANSWER


# %%
if check(causal_steps):
    print("\nIn tiles of 128 × 128:")
    for length in (128, 512, 4096, 32768):
        counts = [causal_steps(first, 128, 128, length, length) for first in range(0, length, 128)]
        whole, needed = map(sum, zip(*counts, strict=True))
        share, masked = needed / len(counts) ** 2, 1 - whole / needed
        print(f"{length:7} tokens: {share:4.0%} are computed, and {masked:4.0%} of those masked")

# %% [markdown]
# Skipping makes the programs unequal: at 4096 tokens, the first has one step and the last has 32. Blocks start roughly in the order of their index, so the longest would start last, and run on alone while the other SMs stand idle. Let program 0 take the *last* tile of queries, and the short ones fill the gaps at the end.
#
# ### Grouped queries
#
# Those known keys and values have to be kept somewhere, and section 6 will show how much that costs. So most models have fewer heads of keys and values than of queries. In *grouped-query attention*, GQA, there are $H_{kv}$ *KV heads*, and each serves a *group* of $G = H / H_{kv}$ neighbouring query heads.
#
# ```
# query head   0  1  2  3  4  5  6  7
# KV head      0  0  0  0  1  1  1  1
# ```
#
# In PyTorch one often repeats each KV head $G$ times, which makes the very copy that GQA was meant to save. A kernel only has to point at the right head.
#
# ### Exercise 5 (modify): `causal_attention`
#
# `causal_attention(q, k, v)` is exercise 3 with the causal mask and grouped queries. Now `k` and `v` are $[B, L_k, H_{kv}, D]$, where $H_{kv}$ divides $H$, and $L_q \le L_k$. Start from a copy of your kernel and wrapper, and **give the copied kernel a new name**.
#
# To use the technique it must also skip: at 512 tokens, the simulator may count at most 1.5 times the FLOPs that the visible scores need. On a GPU it is timed as before, with 4 KV heads.
#
# <details><summary>Hint 1</summary>
#
# Pass $H_{kv}$ as one more `tl.constexpr`. It decides which head of `k` and `v` to read, and it also takes the place of `H` in all of their addresses.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Keep the loop over whole steps, with a new bound from exercise 4. The `if` becomes a second loop. There, with `keys = start + tl.arange(0, BLOCK_N)`, compare `keys[None, :]` with `rows[:, None]`. The loads still need their masks.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# The second loop has a step or two, so a pipeline there only costs registers: `tl.range(begin, end, BLOCK_N, num_stages=1)` does without. For the longest first, take tile `tl.num_programs(0) - 1 - tl.program_id(0)`.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def causal_kernel(
    q_ptr, k_ptr, v_ptr, o_ptr, Lq, Lk, scale, H: tl.constexpr, HKV: tl.constexpr,
    D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # the longest first
    head, batch = tl.program_id(1), tl.program_id(2)
    kv_head, shift = head // (H // HKV), Lk - Lq
    q_ptr, o_ptr = head_of(q_ptr, batch, head, Lq, H, D), head_of(o_ptr, batch, head, Lq, H, D)
    k_ptr = head_of(k_ptr, batch, kv_head, Lk, HKV, D)
    v_ptr = head_of(v_ptr, batch, kv_head, Lk, HKV, D)
    rows = first + tl.arange(0, BLOCK_M)
    q = tl.load(tile_of(q_ptr, first, BLOCK_M, H, D), mask=rows[:, None] < Lq, other=0.0)
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    whole = (first + shift + 1) // BLOCK_N * BLOCK_N
    for start in range(0, whole, BLOCK_N):
        k = tl.load(tile_of(k_ptr, start, BLOCK_N, HKV, D))
        v = tl.load(tile_of(v_ptr, start, BLOCK_N, HKV, D))
        peak, total, acc = softmax_step(tl.dot(q, tl.trans(k)), v, peak, total, acc, scale)
    end = tl.minimum(first + BLOCK_M, Lq) + shift
    for start in tl.range(whole, end, BLOCK_N, num_stages=1):
        keys = start + tl.arange(0, BLOCK_N)
        k = tl.load(tile_of(k_ptr, start, BLOCK_N, HKV, D), mask=keys[:, None] < Lk, other=0.0)
        v = tl.load(tile_of(v_ptr, start, BLOCK_N, HKV, D), mask=keys[:, None] < Lk, other=0.0)
        seen = keys[None, :] <= rows[:, None] + shift
        s = tl.where(seen, tl.dot(q, tl.trans(k)), -float("inf"))
        peak, total, acc = softmax_step(s, v, peak, total, acc, scale)
    o = acc / total[:, None]
    tl.store(tile_of(o_ptr, first, BLOCK_M, H, D), o.to(tl.bfloat16), mask=rows[:, None] < Lq)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def causal_attention(q, k, v):
    # BEGIN ANSWER
    (B, Lq, H, D), (_, Lk, Hkv, _) = q.shape, k.shape
    o, tiling = torch.empty_like(q), tiling_for(q)
    grid = (triton.cdiv(Lq, tiling["BLOCK_M"]), H, B)
    causal_kernel[grid](q, k, v, o, Lq, Lk, LOG2E / math.sqrt(D), H, Hkv, D, **tiling)
    return o
    # END ANSWER


# %%
causal_verdict = check(causal_attention)

# %% [markdown]
# ### Padding
#
# The sequences of a batch differ in length, and a tensor is rectangular, so the short ones are filled up with *padding*. For generating text it goes on the left, so that all sequences end in the same place. Nobody may see a padding key. Here is the mask of a sequence whose real tokens start at 11.

# %%
visible = torch.ones(24, 24, dtype=torch.bool).tril() & (torch.arange(24) >= 11)
viz.score_tiles(visible, tile=(4, 4), title="Causal, with 11 tokens of padding on the left")

# %% [markdown]
# Some rows now see nothing at all. Their softmax is not defined, and the convention is that their result is 0. It had better be finite, although nobody wants it: in the next layer these rows become values, with a weight of 0, and $0 \times \text{NaN}$ is NaN.
#
# ### Exercise 6 (debug): `padded_attention`
#
# `padded_attention(q, k, v, starts)` takes one head: contiguous bf16 `q`, `k` and `v` $[B, L, 64]$, and int32 `starts` $[B]$, each from 0 to $L$. In sequence $b$, query $i$ sees key $j$ if `starts[b]` $\le j \le i$. It returns bf16 $[B, L, 64]$, with zeros for a query that sees no key. Scores may be as large as ±200.
#
# The kernel below passed its author's test, which had no padding. In production it returns NaN, and not only for the padding. Run it, and see which rows are hit. Then find the **two** places where a NaN is born, and mend both. Its speed is not graded.
#
# <details><summary>Hint 1</summary>
#
# With 5 tokens of padding, only the padding is NaN. With 70, the real rows are too. What is different about their first step?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# $\infty - \infty$, $0 \times \infty$ and $0/0$ are NaN. Exercise 1 promised that the two states were not *both* empty. What would yours have done?
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# While a row's peak is $-\infty$, subtract 0 in its place: all of its weights are then $2^{-\infty} = 0$, as they should be. At the end, a row whose total is 0 must not be divided by it.
#
# </details>


# %%
@triton.jit
def padded_kernel(q_ptr, k_ptr, v_ptr, starts_ptr, o_ptr, L, scale, BLOCK: tl.constexpr):
    first, batch = tl.program_id(0) * BLOCK, tl.program_id(1)
    rows, features = first + tl.arange(0, BLOCK), tl.arange(0, 64)
    mine = (batch * L + rows[:, None]) * 64 + features[None, :]
    q = tl.load(q_ptr + mine, mask=rows[:, None] < L, other=0.0)
    padding = tl.load(starts_ptr + batch)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, 64), tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        theirs = (batch * L + keys[:, None]) * 64 + features[None, :]
        k = tl.load(k_ptr + theirs, mask=keys[:, None] < L, other=0.0)
        v = tl.load(v_ptr + theirs, mask=keys[:, None] < L, other=0.0)
        seen = (keys[None, :] >= padding) & (keys[None, :] <= rows[:, None])
        s = tl.where(seen, tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(s, axis=1))
        # BEGIN ANSWER
        base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        p, shrink = tl.exp2(s - base[:, None]), tl.exp2(peak - base)
        # STARTER
        # p, shrink = tl.exp2(s - new_peak[:, None]), tl.exp2(peak - new_peak)
        # END ANSWER
        total = total * shrink + tl.sum(p, axis=1)
        acc = tl.dot(p.to(tl.bfloat16), v, acc * shrink[:, None])
        peak = new_peak
    # BEGIN ANSWER
    o = acc / tl.where(total == 0, 1.0, total)[:, None]
    # STARTER
    # o = acc / total[:, None]
    # END ANSWER
    tl.store(o_ptr + mine, o.to(tl.bfloat16), mask=rows[:, None] < L)


def padded_attention(q, k, v, starts):
    (B, L, D), o = q.shape, torch.empty_like(q)
    padded_kernel[(triton.cdiv(L, 64), B)](q, k, v, starts, o, L, LOG2E / math.sqrt(D), BLOCK=64)
    return o


# %%
starts = torch.tensor([0, 5, 70], dtype=torch.int32, device=device)
o = padded_attention(*randn(3, 3, 128, 64), starts)
for start, broken in zip(starts.tolist(), o.isnan().any(dim=2).cpu(), strict=True):
    rows = broken.nonzero().flatten().tolist()
    print(
        f"{start:2} tokens of padding:",
        f"NaN in rows {rows[0]} to {rows[-1]}" if rows else "no NaN",
    )
check(padded_attention)

# %% [markdown]
# Why did your own kernels not have this bug? In both, every query sees key 0, so every peak is finite after the first step. Padding breaks that, and so does a *sliding window*, in which a query sees only its most recent keys.
#
# There is a tempting cure that does not work: to mask with a large finite number, such as $-10^9$. The NaN goes away, but in a row that sees nothing that number is the maximum, every hidden key gets the weight $e^0$, and the result is the mean of values that the row was forbidden to see.
#
# ## 6. Decoding
#
# A model answers in two phases. In *prefill* it reads the prompt, all tokens at once, with the kernel of exercise 5. In *decode* it writes one token at a time. The newest token is the only query, and it sees all the keys and values so far, which are kept in the *KV cache*.
#
# That cache is large. A model with 32 layers, 8 KV heads and $D = 128$ keeps $32 \times 2 \times 8 \times 128 \times 2$ bytes, or 128 KB, for each token: 1 GB for a conversation of 8192. All of it is read for every new token.
#
# A key and its value are $4D$ bytes, and serve $4D$ FLOPs for each of the $G$ query heads of their group. So the intensity is $G$, perhaps 4 or 8. **Decode is memory-bound, and its whole art is to read the cache once, at full bandwidth.** That takes three ideas.
#
# **Pages.** Nobody knows how long an answer will be, and to reserve the greatest length for each would waste most of the memory. So the cache is one pool of *pages* of, say, 16 tokens, and a sequence is given another page when it has filled its last. A *page table* lists each sequence's pages in order. Key $j$ of sequence $b$ is row `j % page` of page `table[b, j // page]`.

# %%
viz.paged_cache(table=[[7, 2, 9, 4], [0, 5, 0, 0], [3, 8, 1, 0]], lengths=[59, 27, 48], page=16)

# %% [markdown]
# For example, key 37 of sequence 0 is row 5 of page 9. For a kernel this is one more load, of a page number for each key, from which it computes the addresses. It costs little, because each key is still a run of 128 or 256 bytes and uses all of its sectors.
#
# **The group is the tile.** With a program for each query head, $G$ programs would each load the same keys. Give one program a KV head, and let the $G$ query heads be the *rows* of its tile. `tl.dot` works on at least 16 rows, so most of them will be zeros. That wastes only the tensor cores' time, of which we have plenty.
#
# **Split the keys.** That leaves $B \cdot H_{kv}$ programs: for one user, 8 programs on 132 SMs. By Little's law, a few SMs cannot keep enough bytes in flight to use the memory. The only long axis left is that of the keys, and section 2 showed that it can be cut anywhere. So each of several programs takes a range of the keys and stores its $(o, \text{lse})$, and your `merge_states` finishes the job. This is *split-KV*, also called Flash-Decoding.
#
# Here are the library's kernels for prefill and for decode, on one new token for each sequence. The cache is the same 537 MB each time, divided among fewer and fewer sequences.


# %%
def by_batch(tokens=131072, page=16):
    k, v = randn(2, tokens // page, page, 8, 128)
    pages = torch.randperm(tokens // page, dtype=torch.int32, device=device)
    contenders = {}
    for B in (64, 8, 1):
        q, shape = randn(B, 1, 32, 128), (B, tokens // B, 8, 128)
        lengths = torch.full((B,), tokens // B, dtype=torch.int32, device=device)
        contenders |= {
            f"B = {B:2}, prefill kernel": functools.partial(
                attention, q, k.view(shape), v.view(shape)
            ),
            f"B = {B:2}, paged and split": functools.partial(
                attention_decode, q, k, v, pages.view(B, -1), lengths
            ),
        }
    return microseconds(contenders)


for name, time in measured("lab5.decode", by_batch, oldest_gpu=80).items():
    print(f"{name:26}{time:6.0f} µs {131072 * 8 * 128 * 4 / time / 1e6:5.2f} TB/s of cache")

# %% [markdown]
# The prefill kernel has a tile of work for each query head of each sequence, so with one sequence most SMs have nothing to do. The decode kernel takes about the same time however the cache is divided, and that is near the time to read it once.
#
# ### Exercise 7 (from scratch): `paged_decode`
#
# `paged_decode(q, k_cache, v_cache, table, lengths)` returns each sequence's attention over its own keys, bf16 $[B, H, D]$. All tensors are contiguous.
#
# | Argument | Type and shape | |
# |---|---|---|
# | `q` | bf16 $[B, H, D]$ | $D$ is 64 or 128. |
# | `k_cache`, `v_cache` | bf16 $[\text{pages}, \text{page}, H_{kv}, D]$ | A page has 16 to 256 rows, a power of two. $G$ is at most 16. Unused rows may hold NaN. |
# | `table` | int32 $[B, \text{width}]$ | Entries that a sequence does not need may hold anything. |
# | `lengths` | int32 $[B]$ | The number of keys of each sequence, at least 1. |
#
# To use the technique, your Triton kernels must load at most 1.5 times the bytes of the keys and values in use, must not spill, and must give every SM about an equal part of the work, even for one long sequence. `launch.target(q).sms` is their number, and the grader simulates a card with 8. You must also leave `lengths` and `table` on the GPU: to look at them in Python would make the host wait, in every layer for every token. Its speed is not graded.
#
# <details><summary>Hint 1</summary>
#
# Take a grid of `(splits, Hkv, B)`, with enough splits for about two programs an SM, and at most 64. Allocate fp32 `o` $[\text{splits}, B \cdot H, D]$ and `lse` $[\text{splits}, B \cdot H]$. Get it right with one split first. A program loads its sequence's length, and works out its own range from that.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# In a step, mask everything by `keys < end`: the load of the page numbers, both loads from the cache, and the scores. Seen as $[\text{pages} \cdot \text{page}, H_{kv}, D]$, the cache has a key in row `pages * PAGE + keys % PAGE`. Convert that to `tl.int64`. `softmax_step` does the rest.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Your `peak` is in base 2 and `merge_states` takes natural logarithms: `lse` is `(peak + tl.log2(total))` times $\ln 2$. A short sequence leaves some ranges empty. Their `lse` comes out as $-\infty$ by itself, but their `o` needs the lesson of exercise 6.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def decode_kernel(
    q_ptr, k_ptr, v_ptr, table_ptr, lengths_ptr, o_ptr, lse_ptr, width, scale,
    HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    split, kv_head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, features = tl.arange(0, 16), tl.arange(0, D)
    rows, in_group = (batch * HKV + kv_head) * G + members, members < G
    q = tl.load(q_ptr + rows[:, None] * D + features[None, :], mask=in_group[:, None], other=0.0)
    length = tl.load(lengths_ptr + batch)
    share = tl.cdiv(length, tl.num_programs(0) * BLOCK_N) * BLOCK_N
    end = tl.minimum(split * share + share, length)
    peak = tl.full((16,), -float("inf"), tl.float32)
    total = tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, D), tl.float32)
    for start in range(split * share, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        real = keys < end
        pages = tl.load(table_ptr + batch * width + keys // PAGE, mask=real, other=0)
        slots = pages.to(tl.int64) * PAGE + keys % PAGE
        offsets = (slots[:, None] * HKV + kv_head) * D + features[None, :]
        k = tl.load(k_ptr + offsets, mask=real[:, None], other=0.0)
        v = tl.load(v_ptr + offsets, mask=real[:, None], other=0.0)
        s = tl.where(real[None, :], tl.dot(q, tl.trans(k)), -float("inf"))
        peak, total, acc = softmax_step(s, v, peak, total, acc, scale)
    places = split * tl.num_programs(2) * HKV * G + rows
    o = acc / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(o_ptr + places[:, None] * D + features[None, :], o, mask=in_group[:, None])
    tl.store(lse_ptr + places, (peak + tl.log2(total)) * 0.6931471805599453, mask=in_group)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def paged_decode(q, k_cache, v_cache, table, lengths):
    # BEGIN ANSWER
    (B, H, D), (_, page, Hkv, _) = q.shape, k_cache.shape
    splits = min(64, triton.cdiv(2 * launch.target(q).sms, B * Hkv))
    o = torch.empty((splits, B * H, D), dtype=torch.float32, device=q.device)
    lse = torch.empty((splits, B * H), dtype=torch.float32, device=q.device)
    decode_kernel[(splits, Hkv, B)](
        q, k_cache, v_cache, table, lengths, o, lse, table.shape[1], LOG2E / math.sqrt(D),
        Hkv, H // Hkv, D, page, BLOCK_N=64,
    )  # fmt: skip
    return merge_states(o, lse).view(B, H, D)
    # END ANSWER


# %%
check(paged_decode)

# %% [markdown]
# ## 7. The backward pass
#
# Training needs the gradient of a *loss*, one number that says how wrong the model was. Write $dX$ for the derivatives of the loss by the elements of $X$, in a matrix of $X$'s shape. The backward pass is given $dO$, and must return $dQ$, $dK$ and $dV$. We go back through the three operations with the chain rule.
#
# **The second product.** As $o_i = \sum_j p_{ij} v_j$, a change in $p_{ij}$ moves $o_i$ along $v_j$, and a change in $v_j$ moves every $o_i$ by $p_{ij}$ times as much:
#
# $$dP = dO \, V^\top \qquad dV = P^\top dO$$
#
# **The softmax.** Take one row. Raising $s_j$ raises its own numerator, and the denominator of everybody: $\partial p_n / \partial s_j = p_n ([n = j] - p_j)$, where $[n = j]$ is 1 or 0. So
#
# $$ds_j = \sum_n dp_n \, p_n ([n = j] - p_j) = p_j \, (dp_j - \Delta), \qquad \Delta = \sum_n p_n \, dp_n.$$
#
# In words: raising a score raises the loss by how much worse its key is than the average key, times its weight. But $\Delta$ is a sum over the whole row, which looks like the old obstacle again. Put in $dp_n = do \cdot v_n$, and it goes away:
#
# $$\Delta = do \cdot \sum_n p_n v_n = do \cdot o$$
#
# That is a dot product of two vectors that we already have.
#
# **The first product** is like the second, with the scale:
#
# $$dQ = dS \, K / \sqrt{D} \qquad dK = dS^\top Q / \sqrt{D}$$
#
# All of this needs $P$, which we took such care not to store. So compute it again. This is *recomputation*, and it is easier than the first time, because the forward pass can leave each row's $\text{lse}$ behind, at 4 bytes a row:
#
# $$p_{ij} = e^{s_{ij} - \text{lse}_i}$$
#
# Any tile of $P$ now follows from its own queries and keys, with no maximum and no rescaling. Is that worth it? To recompute a score takes $2D = 256$ FLOPs. To store it and load it takes 4 bytes, in whose time an H100 does $4 \times 295 = 1180$. **Computing it again is cheaper than remembering it.**
#
# Never trust a derivation that you have not tested. Here it is against PyTorch's autograd.

# %%
q, k, v = (torch.randn(n, 64, dtype=torch.float64, requires_grad=True) for n in (5, 9, 9))
s = q @ k.T / math.sqrt(64)
o, lse, do = s.softmax(dim=1) @ v, s.logsumexp(dim=1), torch.randn(5, 64, dtype=torch.float64)
o.backward(do)

p = torch.exp(s - lse[:, None])
delta = (do * o).sum(dim=1)
ds = p * (do @ v.T - delta[:, None])
by_hand = {"dQ": ds @ k / math.sqrt(64), "dK": ds.T @ q / math.sqrt(64), "dV": p.T @ do}
for (name, ours), x in zip(by_hand.items(), (q, k, v), strict=True):
    print(f"{name}: largest difference {(ours - x.grad).abs().max():.0e}")

# %% [markdown]
# ### Exercise 8 (from scratch): `attention_dq`
#
# `attention_dq(do, q, k, v, o, lse)` returns $dQ$ for exercise 3's attention, which has no mask and no groups. `q`, `k` and `v` are as they were there. `do`, `o` and the result are bf16 and shaped like `q`. `lse` is contiguous fp32 $[B, H, L_q]$, the natural logarithm for the scaled scores. The rules of exercise 3 apply, but its speed is not graded.
#
# <details><summary>Hint 1</summary>
#
# A row of $dQ$ is a sum over keys, like a row of $O$. So the grid and the loop are those of the forward kernel. Before the loop, load this program's `q`, `do`, `o` and `lse`, and compute $\Delta$ in fp32.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# A step has three products: the scores, $dP$, and `ds.to(tl.bfloat16)` times `k`. The factor $1/\sqrt{D}$ of $dQ$ can wait until after the loop. If you use `tl.exp2`, then `lse` needs the factor $\log_2 e$ too, and $dQ$ does not. A kernel cannot read the global `LOG2E`, so pass it as an argument.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# A key past the end is zeros, so it seems to add nothing to $dS\,K$. But what is its $p$ if `lse` is $-200$? Mask the scores. Tiles of 64 × 64 with 4 warps and 2 stages fit in registers, and in 99 KB.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def dq_kernel(
    do_ptr, q_ptr, k_ptr, v_ptr, o_ptr, lse_ptr, dq_ptr, Lq, Lk, scale,
    H: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first, head, batch = tl.program_id(0) * BLOCK_M, tl.program_id(1), tl.program_id(2)
    k_ptr, v_ptr = head_of(k_ptr, batch, head, Lk, H, D), head_of(v_ptr, batch, head, Lk, H, D)
    rows = first + tl.arange(0, BLOCK_M)
    mine = tile_of(head_of(0, batch, head, Lq, H, D), first, BLOCK_M, H, D)  # from 0: offsets
    q = tl.load(q_ptr + mine, mask=rows[:, None] < Lq, other=0.0)
    do = tl.load(do_ptr + mine, mask=rows[:, None] < Lq, other=0.0)
    o = tl.load(o_ptr + mine, mask=rows[:, None] < Lq, other=0.0)
    lse = tl.load(lse_ptr + (batch * H + head) * Lq + rows, mask=rows < Lq, other=0.0)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), axis=1)
    dq = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, Lk, BLOCK_N):
        real = start + tl.arange(0, BLOCK_N) < Lk
        k = tl.load(tile_of(k_ptr, start, BLOCK_N, H, D), mask=real[:, None], other=0.0)
        v = tl.load(tile_of(v_ptr, start, BLOCK_N, H, D), mask=real[:, None], other=0.0)
        s = tl.where(real[None, :], tl.dot(q, tl.trans(k)), -float("inf"))
        p = tl.exp(s * scale - lse[:, None])
        ds = p * (tl.dot(do, tl.trans(v)) - delta[:, None])
        dq = tl.dot(ds.to(tl.bfloat16), k, dq)
    tl.store(dq_ptr + mine, (dq * scale).to(tl.bfloat16), mask=rows[:, None] < Lq)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def attention_dq(do, q, k, v, o, lse):
    # BEGIN ANSWER
    (B, Lq, H, D), dq = q.shape, torch.empty_like(q)
    dq_kernel[(triton.cdiv(Lq, 64), H, B)](
        do, q, k, v, o, lse, dq, Lq, k.shape[1], 1 / math.sqrt(D), H, D, 64, 64, num_stages=2
    )
    return dq
    # END ANSWER


# %%
check(attention_dq)

# %% [markdown]
# $dK$ and $dV$ are sums over *queries*, so they want the opposite loop: a program keeps a tile of keys, and walks along the queries. That leaves a choice. Two kernels, yours and that one, each recompute $S$ and $dP$, which makes seven products where the forward pass has two. One kernel needs only five, but then many programs add to the same rows of $dQ$. They must use atomic additions, whose order varies, and the last bits of the gradient differ from run to run.
#
# ## 8. The evidence
#
# First the counts, for one head of 1024 tokens. The simulator adds up the bytes that the programs ask for, whether L2 or global memory would serve them.

# %%
q, k, v = randn(3, 1, 1024, 1, 128, device="cpu")
least, matrices = 4 * q.nbytes, 8 * 1024**2
print(
    f"Q, K, V and O are {least / 1e6:.1f} MB. Storing S and P would move {matrices / 1e6:.1f} more."
)
for function, verdict in [(flash_attention, flash_verdict), (causal_attention, causal_verdict)]:
    if verdict.checks["technique"] == "passed":
        with sim.simulate("sm_90a") as records:
            function(q, k, v)
        record, kernel = records[0], verdict.details["kernels"][0]
        print(f"{function.__name__} (simulated, and compiled for an H100)")
        print(f"  {record.matrix_flops / 1e6:.0f} MFLOP on tensor cores")
        print(
            f"  {record.bytes_read / 1e6:.1f} MB loaded, {record.bytes_written / 1e6:.1f} MB stored"
        )
        print(
            f"  {kernel['registers']} registers, {kernel['shared_bytes'] >> 10} KB of shared memory"
        )
        print(f"  {kernel['instructions']}")

# %% [markdown]
# Only $O$ is stored. The loads still grow with $L^2$, since every tile of queries reads the keys and values again, but those are the same few bytes each time, and they come from L2. Among the instructions, `shfl` is the rows' maxima and sums.
#
# Now the stopwatch, at the size of the exercises. With a GPU, the ladder shows your kernels as `check` timed them. Without one it shows our solutions, as recorded. (On a card for which cuDNN has no attention, PyTorch's next best kernel stands in.)


# %%
def by_length(tokens=16384):
    q, k, v = randn(3, tokens, 16, 128)
    contenders = {}
    for length in (128, 1024, 4096, 16384):
        batch = [x.view(-1, length, 16, 128) for x in (q, k, v)]
        contenders[f"full {length}"] = functools.partial(attention, *batch)
        contenders[f"causal {length}"] = functools.partial(attention, *batch, causal=True)
    q, k, v = (x.view(-1, 4096, 16, 128) for x in (q, k, v))
    sequences = list(zip(q.split(1), k.split(1), v.split(1), strict=True))  # so that S fits
    return microseconds({
        **contenders,
        "three kernels": lambda: [three_kernels(*sequence) for sequence in sequences],
        "cuDNN full": lambda: vendor_attention(q, k, v),
        "cuDNN causal": lambda: vendor_causal(q, k, v),
    })  # fmt: skip


times = measured("lab5.lengths", by_length, oldest_gpu=80)
flights = {
    "full attention": {"three PyTorch kernels": times["cuDNN full"] / times["three kernels"]}
}
for mask, share, verdict in [("full", 1, flash_verdict), ("causal", 0.5, causal_verdict)]:
    rungs, name = flights.setdefault(f"{mask} attention", {}), verdict.exercise.name
    if "timing" in verdict.details:
        rungs[f"your {name}"] = verdict.details["timing"]["ratio"]
    elif device == "cpu" and (ratio := target_for(CARD, name)):
        rungs[f"our {name}"] = ratio
    time = times[f"cuDNN {mask}"]
    rungs["tirx_kernels.attention"] = time / times[f"{mask} 4096"]
    print(
        f"cuDNN, {mask:7}{time:6.0f} µs {share * 64 * 4 * 4096**2 * 128 / time / 1e6:5.0f} TFLOP/s"
    )
viz.ladders(flights, "B = 4, L = 4096, H = 16, D = 128", peer="cuDNN")

# %% [markdown]
# How was your prediction? With the same FLOPs, one kernel is several times as fast as three. Yet on an H100 a good Triton kernel reaches only about two thirds of a GEMM's rate, and even cuDNN stays below that rate. The traffic is gone, and what remains is the table of section 4: while a warp does its softmax, it gives the tensor cores nothing to do.
#
# ## 9. What the library adds on Hopper
#
# On an H100 the library runs `tirx_kernels/attention/hopper.py`. Its mathematics is your `softmax_step`. Everything else in it is lab 4, applied to one aim: that the tensor cores always have a product queued. Open it beside this section. `Block` has a method for each role: `produce`, `consume` and `deliver`.
#
# ### Rings, filled by TMA
#
# A producer warp loads, and the consumers compute no addresses. $K$ and $V$ have a ring each, because they are finished with at different times: a slot of $K$ can be refilled as soon as the scores are there, while its $V$ has not even been used. TMA also fills in the zeros past the last key, which leaves only the mask on the scores.
#
# ### The softmax hides behind a product
#
# Within a step, each of the three parts needs the one before, so they must take turns. But the scores of step $j$ need nothing from step $j - 1$. So the loop is skewed. A consumer issues two products at once, this step's $QK^\top$ and *the last step's* $PV$. It waits only for the first, with `T.wait_wgmma(1)`, and does its softmax while the second runs.
#
# ```
# in turn   tensor cores   [ Q K0 ]        [ P0 V0 ][ Q K1 ]        [ P1 V1 ][ Q K2 ]
#           threads                [ soft0 ]               [ soft1 ]
#
# skewed    tensor cores   [ Q K0 ]        [ Q K1 ][ P0 V0 ][ Q K2 ][ P1 V1 ][ Q K3 ]
#           threads                [ soft0 ]       [ soft1 ]        [ soft2 ]
# ```
#
# The price is registers. The new scores, the old weights and `acc` are now all alive at once. For 128 keys and $D = 128$ that is $64 + 32 + 64 = 160$ registers a thread before anything else, which is why the producer gives its own away.
#
# ### Two or three warpgroups
#
# Each takes 64 queries, and all read the same slots of $K$ and $V$. They are kept *out* of step, so that when one is busy with its softmax, the tensor cores run another's products. For most tiles `Turns` sees to it: a warpgroup takes the turn, issues its two products, and gives the turn to the next. That matters most at $D = 64$, where the products are half as long and the exponentials are not.
#
# A third warpgroup gives more cover, and half as many FLOPs again for each byte loaded. But it leaves each thread some 160 registers in all, so it suits only small tiles. The file's `tiling_for` makes the choice.
#
# ### Rescaling only when it matters
#
# Your kernel multiplies all of `acc` by a correction at every step, though after the first few steps the correction is nearly always 1. And nothing says that $m$ must be the true maximum: any $m$ cancels in the final division, as long as no weight overflows. So the library's `LazySoftmax` keeps a row's old $m$ until some weight would pass 8, and one branch skips the multiplications of every row that has kept it.
#
# ### Persistent blocks, with tiles in pairs
#
# As in lab 4, there is one block for each SM, and the producer loads the next tile's first keys while the consumers finish this one. But a persistent block gives up the hardware's dynamic schedule, and causal tiles are unequal.
#
# The library balances them with no counter at all. Of $n$ tiles, the longest and the shortest have $n + 1$ steps together, and so have the second longest and the second shortest. So it deals them in such *pairs*, the long one first. Here are both deals on paper.

# %%
heads, tiles, sms = 16, 32, 132
singly = [steps for _ in range(heads) for steps in range(tiles, 0, -1)]
in_pairs = [tiles + 1] * (heads * tiles // 2)
for name, costs in {"one by one": singly, "in pairs": in_pairs}.items():
    busiest = max(sum(costs[block::sms]) for block in range(sms))
    print(f"{name:12}the busiest SM takes {busiest} steps, and the mean is {sum(costs) / sms:.0f}")

# %% [markdown]
# ### An epilogue that does not wait
#
# A short tile is mostly beginning and end, so the end must be cheap. The consumers write $O$ into a buffer in shared memory, the `Outbox`, arrive on its barrier, and start the next tile. One more warp, the *courier*, waits on that barrier and has TMA store the buffer. It is a ring that runs the other way. Lab 4's `Epilogue` would make the warpgroups wait for each other, and so put them back in step.
#
# Here is the kernel in the simulator, for 512 causal tokens on a card of two SMs. The first block gets a pair of tiles, of four steps and of one. Each row's bars are numbered in order, so step 4 is the second tile's.

# %%
with sim.simulate("sm_90a", sms=2) as records:
    attention(*randn(3, 1, 512, 1, 128, device="cpu"), causal=True)
viz.attention_timeline(records[-1].events, "The library's Hopper kernel")

# %% [markdown]
# Find the skew: $QK^\top$ of step 1 runs before $PV$ of step 0. Then find the second tile's $Q$ and $K$, which are on their way before the first tile is finished. The model charges nothing for a softmax, so imagine each one under the $PV$ that follows its scores. It is also too harsh in one place: between the tiles it makes the consumers wait until their few bytes of $\text{lse}$ have landed, where a GPU's threads issue a store and go on.
#
# ## 10. When it does not help
#
# The last experiment also timed the library on the same 16,384 tokens, cut into sequences of different lengths.

# %%
print("length      full    causal   causal / full   TFLOP/s, full")
for length in (128, 1024, 4096, 16384):
    full, causal = times[f"full {length}"], times[f"causal {length}"]
    rate = 4 * 16384 * length * 16 * 128 / full / 1e6
    print(f"{length:6}{full:7.0f} µs{causal:7.0f} µs{causal / full:16.2f}{rate:16.0f}")

# %% [markdown]
# Look at both ends. At 128 tokens the causal mask saves next to nothing, as your `causal_steps` foretold: there is one tile, and it is on the diagonal. Nor are the tensor cores busy. Even with no $S$, a head does $4L^2D$ FLOPs on $8LD$ bytes, an intensity of $L/2$, so below some 600 tokens attention is memory-bound however it is written.
#
# At the other end, four times the length takes about four times as long *for each token*. FlashAttention made the memory linear in $L$, and left the arithmetic quadratic. Once the tensor cores are busy, no kernel can mend that. The model has to change, so that a query looks at fewer keys or at a summary of them. Lab 8 does both.
#
# ## 11. Where to go next
#
# **Grade the whole lab.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check lab5
# ```
#
# In a clone of the repository, `python grader/check.py lab5` does the same without activating `.venv`.
#
# **Read the library.** In `tirx_kernels/attention/`, `portable.py` is your `causal_attention` with windows, padding and any strides. Find how `online_softmax.py` avoids the NaN of exercise 6. `decode_kernel.py` is your `paged_decode`, and `decode_tilings.py` chooses its splits. `portable_bwd.py` has all three gradients.
#
# **Stretch.** Write the kernel for $dK$ and $dV$. Compute each tile of scores transposed, as $KQ^\top$, so that $P^\top$ and $dS^\top$ come out in the layout that the next product needs. Let your forward kernel store `lse`, join the three in a `torch.autograd.Function`, and compare its gradients and its peak memory with those of `three_kernels`. Which steps can it skip under a causal mask, and which programs are the longest now?
#
# **Further reading**
#
# - Maxim Milakov and Natalia Gimelshein, [Online normalizer calculation for softmax](https://arxiv.org/abs/1805.02867), 2018.
# - Tri Dao and others, [FlashAttention](https://arxiv.org/abs/2205.14135), 2022. Your kernel has the loop order of [FlashAttention-2](https://arxiv.org/abs/2307.08691), and section 9 follows [FlashAttention-3](https://arxiv.org/abs/2407.08608).
# - Joshua Ainslie and others, [GQA](https://arxiv.org/abs/2305.13245), 2023.
# - Woosuk Kwon and others, [Efficient Memory Management for Large Language Model Serving with PagedAttention](https://arxiv.org/abs/2309.06180), 2023.
