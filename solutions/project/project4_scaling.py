# %% [markdown]
# # Project 4: Scaling
#
# Lab 9 built the parts: collectives, dispatch and combine, a GEMM that hides its all-gather. Here you put them together into what a large model is really made of. And you hold it to the two standards of any parallel program: it must compute what one GPU would, and take about as long as you predicted.
#
# **The brief.** You are given a transformer block with a mixture of experts, which runs on any number of ranks and gains nothing from them. Share its attention heads and its experts among the ranks. On 2 and on 4 ranks it must **equal the one-rank result, and send no needless byte**. On one GPU it must take **at most twice the time that lab 9's cost model predicts**.
#
# **By the end you will be able to**
#
# - cut a block's weights so that each half needs just two exchanges;
# - count what crosses the links, and hold a program to that count;
# - write tensor and expert parallelism on `tirx_kernels.comm`, and start it with `torchrun`;
# - say from a model where more GPUs stop helping, and what the model leaves out.
#
# **Time:** two sittings of two to three hours. **You need** the project's guide, and labs 5, 6 and 9.
#
# **You do not need several GPUs.** The checks start real processes, which talk through gloo and simulate their kernels. One GPU adds the points for speed, and without one the cells that measure say so. **We have measured no speed on more than one GPU:** every figure here for several is modelled.

# %%
import dataclasses
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

from grader.exercises.project4_block import LARGE, SMALL, draw_tokens, draw_weights, modelled
from grader.exercises.project4_judging import this_gpu
from grader.notebook import check, measured, setup, source_of
from tirx_kernels import viz
from tirx_kernels.bench_suite import stopwatch
from tirx_kernels.comm import cost

device = setup()
torch.manual_seed(0)

# %% [markdown]
# ## 1. The block, and the slow start
#
# The block takes one sequence of $T$ tokens, $x$ $[T, H]$, and adds to it twice:
#
# $$x \mathrel{+}= \text{attention}(\text{norm}(x)) \qquad x \mathrel{+}= \text{experts}(\text{norm}(x))$$
#
# The norm is the guide's rmsnorm. Attention is causal, and several query heads share each KV head, as in lab 5. Every query and key is normed by itself before the scores are taken, which keeps them from growing during training. That is called *QK-norm*. We leave out the rotation by position, which adds nothing to the question of scaling. The experts are lab 6's: each token picks `topk` of $E$, with weights that add up to 1.
#
# | Field of `w` | Shape, in bf16 | In `LARGE` |
# |---|---|---|
# | `norm1`, `norm2` | $[H]$ | [4096] |
# | `qkv` | [(`heads` + 2 `kv_heads`) $D$, $H$]: queries, keys, values | [6144, 4096] |
# | `gains` | $[2, D]$: QK-norm's weights, for queries and for keys | [2, 128] |
# | `out` | [$H$, `heads` $D$] | [4096, 4096] |
# | `router` | $[E, H]$ | [64, 4096] |
# | `w1` | $[E, 2I, H]$: gate, then up | [64, 2048, 4096] |
# | `w2` | $[E, H, I]$ | [64, 4096, 1024] |
#
# `w.heads`, `w.kv_heads` and `w.head_dim` are worked out from the shapes. `LARGE` has 8192 tokens and is for the stopwatch, and `SMALL` is for the simulator. Here is the block on one rank, in plain PyTorch.

# %%
from torch.nn import functional as F


def norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def plain_attention(h, w):
    qkv = (h @ w.qkv.T).unflatten(1, (-1, w.head_dim))
    q, k, v = qkv.split([w.heads, w.kv_heads, w.kv_heads], dim=1)
    q, k, v = (x.transpose(0, 1)[None] for x in (norm(q, w.gains[0]), norm(k, w.gains[1]), v))
    o = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return o[0].transpose(0, 1).flatten(1) @ w.out.T


def plain_experts(h, w, first=0):
    """The weighted sum over the experts that `w` holds, which are those from number `first` on."""
    shares, ids = (h.float() @ w.router.float().T).softmax(1).topk(w.topk)
    shares, total = shares / shares.sum(1, keepdim=True), torch.zeros_like(h, dtype=torch.float32)
    for expert, (w1, w2) in enumerate(zip(w.w1, w.w2, strict=True), first):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = (h[tokens] @ w1.T).chunk(2, dim=1)
        total[tokens] += shares[tokens, slots, None] * ((F.silu(gate) * up) @ w2.T)
    return total.to(h.dtype)


def plain_block(x, w):
    x = x + plain_attention(norm(x, w.norm1), w)
    return x + plain_experts(norm(x, w.norm2), w)


small = draw_weights(SMALL)
small_x = draw_tokens(SMALL, small)
print(SMALL, list(plain_block(small_x, small).shape), sep="\n")

# %% [markdown]
# `draw_tokens` makes tokens that lean clearly towards their experts. With ordinary random ones, a few picks would be so close that rounding decides them, and two right programs would give such a token quite different results. Remember that when you compare real models.
#
# On $R$ ranks, the tokens are shared out in order: rank $r$ has rows $rT/R$ up to $(r+1)T/R$, and must return the same rows of the result. The next block then finds them where it expects them.
#
# The slow start does that in the simplest way. Every rank holds all the weights, fetches all the tokens, computes everything, and keeps its own rows. It is right on any number of ranks. It is also no faster on eight than on one, and needs the whole model's memory on each.

# %%
import torch.distributed as dist


def place():
    """This rank and the number of ranks. A process outside any group is a lone rank."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def all_rows(x):
    parts = [x] if place()[1] == 1 else [torch.empty_like(x) for _ in range(place()[1])]
    if len(parts) > 1:
        dist.all_gather(parts, x)
    return torch.cat(parts)


def own_rows(x):
    rank, ranks = place()
    return x.chunk(ranks)[rank]


def summed(x):
    if place()[1] > 1:
        dist.all_reduce(x)
    return x


def redundant_block(x, whole):
    return own_rows(plain_block(all_rows(x), whole))


# %% [markdown]
# ## 2. Profile
#
# Before you share work out, find where it is. `modelled(size, ranks)` asks lab 9's cost model for each part of the block. It counts the products and the messages, and nothing else: no norms, no routing and no host. So it is what a very good program would come near.
#
# | Part | Modelled as |
# |---|---|
# | `qkv` | `cost.allgather_gemm`, overlapped |
# | `attention` | $2 T^2 \cdot \text{heads} \cdot D / R$ FLOPs, which is the causal half, at the rate of a GEMM |
# | `out` | `cost.gemm_reduce_scatter`, overlapped |
# | `exchanges`, `experts` | the two halves of `cost.expert_layer`, one after the other |

# %%
for part, seconds in modelled(LARGE, ranks=1).items():
    print(f"modelled on one H100, {part:10}{seconds * 1e6:6.0f} µs")

# %% [markdown]
# Attention with its products and the experts are of a size, so both must be shared out. By Amdahl's law, to share only one would not even gain a factor of three.
#
# **Predict** how near the plain block comes to those times. With a GPU, the next cell fits the model to it, from one product and one copy, and times the two halves.


# %%
def halves_of(attend, mix):
    w = draw_weights(LARGE, device=device)
    h = draw_tokens(LARGE, w)
    times = stopwatch.race({"attention": lambda: attend(h, w), "experts": lambda: mix(h, w)}, 12)
    model = modelled(LARGE, ranks=1, gpu=this_gpu())
    due = {"attention": model["qkv"] + model["attention"] + model["out"]}
    due["experts"] = model["experts"]
    return {name: [timing.median, 1e6 * due[name]] for name, timing in times.items()}


def report(recording, attend, mix):
    found = measured(f"project4.{recording}", lambda: halves_of(attend, mix), 80)
    for name, (taken, due) in found.items():
        print(f"{name:10}{taken:7,.0f} µs, {taken / due:.1f} times the modelled {due:,.0f}")


report("start", plain_attention, plain_experts)

# %% [markdown]
# You can read the faults from the code, too. The loop launches a dozen small kernels for each expert, and each `nonzero` makes the host wait, as in lab 6. The norms of q and k are passes of their own over strided views. So there are two jobs: to divide the work, and to do each share well. A slow program scales beautifully, since its messages are short beside its arithmetic. That is no reason to keep it slow.
#
# ## 3. Fix: cut the weights
#
# There are two ways to cut a product $x W^\top$. Cut $W$ by its **rows**, the outputs, and each rank needs all of $x$ and gets some of the result's columns, finished. Cut it by its **columns**, the inputs, and each rank needs only some columns of $x$, and gets a *partial sum* of the whole result.
#
# The two fit together. What the first leaves on a rank is just what the second wants there. And attention, which lies between them, treats every head by itself. So cut `qkv` by outputs and `out` by inputs, at the same heads, and nothing has to travel in between. That is *tensor parallelism*.
#
# The experts are easier, since they are separate already: each rank gets $E/R$ whole ones. That is *expert parallelism*. The small weights are copied to all.
#
# | Step | A rank has the tokens | and the features |
# |---|---|---|
# | first norm | its own | all |
# | **all-gather**, `qkv`, attention | all | its own heads |
# | `out`, **reduce-scatter** | its own | all |
# | second norm, router | its own | all |
# | **dispatch**, experts | those that picked its experts | all |
# | **combine** | its own | all |
#
# ### Exercise 1 (debug): `take_shard`
#
# `take_shard(whole, rank, ranks)` returns this rank's weights, laid out like a whole block with fewer heads and experts. Rank $r$ gets the $r$-th share of the query heads, the KV heads that those use, and the $r$-th share of the experts. `ranks` divides all three numbers.
#
# The given code is right for one rank. For more it has three faults, and one of them leaves every shape as it should be.
#
# <details><summary>Hint 1</summary>
#
# Draw the rows of `qkv` for 8 query heads and 4 KV heads, and cut the picture in half. What does rank 0 get?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Which axis of `out` meets the heads? And among how many experts does a token choose?
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Split `qkv` into its three parts, take this rank's chunk of each, and join them again. Query head $i$ uses KV head `i // (heads // kv_heads)`, so equal chunks do match.
#
# </details>


# %%
def take_shard(whole, rank, ranks):
    def own(x, dim=0):
        return x.chunk(ranks, dim)[rank].contiguous()

    # BEGIN ANSWER
    heads = whole.heads, whole.kv_heads, whole.kv_heads
    parts = whole.qkv.split([count * whole.head_dim for count in heads])
    qkv, out, router = torch.cat([own(part) for part in parts]), own(whole.out, 1), whole.router
    # STARTER
    # qkv, out, router = own(whole.qkv), own(whole.out), own(whole.router)
    # END ANSWER
    return whole._replace(qkv=qkv, out=out, router=router, w1=own(whole.w1), w2=own(whole.w2))


# %%
if shard_verdict := check(take_shard):
    parts = [plain_attention(small_x, take_shard(small, rank, 4)).float() for rank in range(4)]
    error = (sum(parts) - plain_attention(small_x, small)).norm() / sum(parts).norm()
    print(f"The sum of 4 ranks' attention differs from the whole by {error:.1%}.")

# %% [markdown]
# The parts add up to the whole, but not bit for bit: each was rounded to bf16 before the sum. So "equal" will mean "as near to the truth as one rank is". The checks allow 2.5 times the error of PyTorch's own bf16 block.
#
# ### What must travel?
#
# With shards, a first parallel block is easy: gather all tokens, run the plain function on the shard, all-reduce the partial sums, and keep your own rows. Both halves below are given to you in that form.
#
# It wastes the links twice. An all-reduce is a reduce-scatter and then an all-gather, and its second half delivers rows that we throw away. And every token goes to every rank, though most ranks have no expert for it.
#
# ### Exercise 2 (derive): `bytes_sent`
#
# Return the bytes that *one* rank sends to others in the four exchanges of the table, on average. There are `tokens` tokens in all, and a row has `hidden` bf16 numbers. Each token picks `topk` different experts, all equally likely. It goes once to each rank that owns any of them, and one row comes back. Leave out the ids and weights that go with it.
#
# <details><summary>Hint 1</summary>
#
# In the all-gather, a rank sends its own rows to each of the others. The reduce-scatter sends as much.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Dispatch is an all-gather in which a row goes to a given rank only with some probability. It is easier to find the probability that it does *not*.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Of the `math.comb(experts, topk)` ways to pick, count those that use only the other ranks' experts. On average a rank sends back as many rows as it sent out.
#
# </details>


# %%
def bytes_sent(tokens, hidden, experts, topk, ranks):
    # BEGIN ANSWER
    to_all = (ranks - 1) * tokens / ranks * hidden * 2
    missed = math.comb(experts - experts // ranks, topk) / math.comb(experts, topk)
    return 2 * to_all + 2 * (1 - missed) * to_all
    # END ANSWER


# %%
GPUS = [2, 4, 8]
picture = None
if check(bytes_sent):
    T, H = LARGE.tokens, LARGE.hidden
    megabytes = {
        "gather, all-reduce": [6 * (R - 1) * T / R * H * 2 / 1e6 for R in GPUS],
        "the least": [bytes_sent(T, H, LARGE.experts, LARGE.topk, R) / 1e6 for R in GPUS],
    }
    picture = viz.curves(GPUS, megabytes, x="GPUs", y="MB", title="Sent by each rank", log=False)
picture

# %% [markdown]
# A third to a half of the bytes can go. But notice that even the lower line ends higher than it starts. A rank's arithmetic halves with every doubling, and its traffic does not. Section 6 comes back to that.
#
# ## 4. Fix: the attention half
#
# The library has both products with their exchanges built in, and overlapped as in lab 9. Without a process group they are plain GEMMs, so the same code runs in this notebook as on a cluster.
#
# | Call | This rank gives | It gets |
# |---|---|---|
# | `comm.allgather_gemm(a, w)` | its rows of $A$, and its $W$ | all rows of $A W^\top$ |
# | `comm.gemm_reduce_scatter(a, w)` | all rows of its $A$, and its $W$ | its rows of the sum of every rank's $A W^\top$ |
# | `attention(q, k, v, causal=True)` | [batch, $T$, heads, $D$], with any strides | [batch, $T$, heads, $D$] |
#
# Between them stands QK-norm. Two calls of `rmsnorm` could do it. But the more ranks there are, the less each launch has to do, and the more its fixed cost counts. So this is the place for your own kernel.
#
# ### Exercise 3 (from scratch): `qk_norm`
#
# `qk_norm(qkv, gains, kv_heads)` gets contiguous bf16 `qkv` [$T$, `heads` + 2 `kv_heads`, $D$]. It returns bf16 [$T$, `heads` + `kv_heads`, $D$]: the query and key heads, each as $x \cdot g / \sqrt{\text{mean}(x^2) + 10^{-6}}$. The gain $g$ is `gains[0]` for a query and `gains[1]` for a key. The values are neither read nor copied. $D$ is a power of two. Compute in fp32, and use one launch.
#
# <details><summary>Hint 1</summary>
#
# See the *result* as a matrix with one head of one token in each row. One row is too little work for a program: give each a tile of them.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Divide a row's number by `heads + kv_heads` to get its token and its head. In `qkv`, a token has more rows than that.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# The gains can be loaded as a tile too, from `gains_ptr + tl.where(head < heads, 0, D) + cols`. Mask the rows past the end.
#
# </details>


# %%
@triton.jit
def qk_norm_kernel(
    qkv_ptr, gains_ptr, out_ptr, n_rows, heads, kv_heads, D: tl.constexpr, ROWS: tl.constexpr
):
    # BEGIN ANSWER
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols, inside = tl.arange(0, D)[None, :], rows < n_rows
    token, head = rows // (heads + kv_heads), rows % (heads + kv_heads)
    source = (token * (heads + 2 * kv_heads) + head).to(tl.int64)
    x = tl.load(qkv_ptr + source * D + cols, inside, other=0.0).to(tl.float32)
    gain = tl.load(gains_ptr + tl.where(head < heads, 0, D) + cols).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / D + 1e-6)
    tl.store(out_ptr + rows.to(tl.int64) * D + cols, x * scale * gain, inside)
    # STARTER
    # pass
    # END ANSWER


def qk_norm(qkv, gains, kv_heads):
    # BEGIN ANSWER
    T, all_heads, D = qkv.shape
    heads, out = all_heads - 2 * kv_heads, qkv.new_empty(T, all_heads - kv_heads, D)
    n_rows, ROWS = T * (heads + kv_heads), 16
    qk_norm_kernel[(triton.cdiv(n_rows, ROWS),)](qkv, gains, out, n_rows, heads, kv_heads, D, ROWS)
    return out
    # END ANSWER


# %%
check(qk_norm)

# %% [markdown]
# ### Exercise 4 (modify): `parallel_attention`
#
# `parallel_attention(h, w)` is called on every rank, with that rank's normed tokens `h` $[T/R, H]$ and its shard `w`. It returns the same tokens' rows of the whole block's attention, in bf16.
#
# The given code is right. Make it send only what exercise 2 allows, and compute only in the library's kernels and yours. In this exercise and the next two, no argument may be changed, and whatever you allocate must be on the device of the tokens.
#
# <details><summary>Hint 1</summary>
#
# `all_rows` and the first product are one call. The second product, `summed` and `own_rows` are another.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# After the first call you have a small, complete attention problem: all $T$ tokens, and `w.heads` heads. It needs to know nothing of ranks.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# q and k are slices of what `qk_norm` returns, and v is the last `w.kv_heads` heads of the product itself. `x[None]` adds the batch.
#
# </details>

# %%
from tirx_kernels import comm
from tirx_kernels.attention import attention


def parallel_attention(h, w):
    # BEGIN ANSWER
    qkv = comm.allgather_gemm(h, w.qkv).unflatten(1, (-1, w.head_dim))
    q, k = qk_norm(qkv, w.gains, w.kv_heads).split([w.heads, w.kv_heads], dim=1)
    o = attention(q[None], k[None], qkv[None, :, -w.kv_heads :], causal=True)
    return comm.gemm_reduce_scatter(o[0].flatten(1), w.out)
    # STARTER
    # return own_rows(summed(plain_attention(all_rows(h), w)))
    # END ANSWER


# %%
attention_verdict = check(parallel_attention)

# %% [markdown]
# ## 5. Fix: the experts' half
#
# Here the tokens go to the weights. Each rank routes its *own* tokens, among all $E$ experts. Then come lab 9's dispatch and combine, with lab 6's layer between them.
#
# | Call | It returns |
# |---|---|
# | `route(router_logits(h, router), k, renormalize=True)` | each token's `weights` and `ids`, both $[T, k]$ |
# | `comm.ep_dispatch(h, ids, E, weights=weights)` | what came for this rank's experts: `.x`, `.ids` and `.weights`, and a `.handle` for the way back |
# | `moe_experts(x, ids, weights, w1, w2)` | each row's weighted sum over its experts. It skips an id of −1 |
# | `comm.ep_combine(y, handle, bias=None)` | a pair, of which the first is each own token's sum of rows, plus its row of `bias` |
#
# The ids that arrive count from this rank's first expert, and are −1 for other ranks' experts. So they fit the shard's `w1` and `w2` as they are.
#
# One rule is new. These calls are *collective*: **every rank must make every one, in the same order**. A rank to which no token came still has tokens of its own, whose results are on their way home. If it returns early, the others wait for it.
#
# ### Exercise 5 (modify): `parallel_experts`
#
# `parallel_experts(h, x, w)` gets this rank's normed tokens `h` and its rows `x` of the residual stream. It returns `x` plus the experts' output for those tokens. The given code is right, and the demands are those of exercise 4. In one of the checks, a rank's experts are picked by nobody.
#
# <details><summary>Hint 1</summary>
#
# The four calls of the table are the whole function. `len(w.w1)` is only this rank's number of experts: where can you read $E$?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Combine adds without weights, since one row may already stand for several experts. So the weights travel with the tokens.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `x + ...` would be PyTorch's arithmetic, and one more pass over memory. Combine is adding rows up anyway: give it `x` as its bias. No rows at all are no special case for the library.
#
# </details>

# %%
from tirx_kernels.moe import moe_experts, route, router_logits


def parallel_experts(h, x, w):
    # BEGIN ANSWER
    weights, ids = route(router_logits(h, w.router), w.topk, renormalize=True)
    came = comm.ep_dispatch(h, ids, len(w.router), weights=weights)
    y = moe_experts(came.x, came.ids, came.weights, w.w1, w.w2)
    return comm.ep_combine(y, came.handle, bias=x)[0]
    # STARTER
    # first = place()[0] * len(w.w1)
    # return x + own_rows(summed(plain_experts(all_rows(h), w, first)))
    # END ANSWER


# %%
if check(parallel_experts) and attention_verdict:
    report("fixed", parallel_attention, lambda h, w: parallel_experts(h, h, w))

# %% [markdown]
# ### Exercise 6 (modify): `parallel_block`
#
# `parallel_block(x, w)` returns this rank's rows of the whole block. The given code is the plain block on shards. Build it from your two halves and the library's `rmsnorm`, under the same demands. It is checked on 1, 2 and 4 ranks.
#
# On a GPU it is also timed, as one rank with all of `LARGE`, by the host's clock. The cost model is fitted to that GPU, and half of the model's speed passes.
#
# <details><summary>Hint 1</summary>
#
# A norm treats each token by itself, so a rank norms only its own. Nothing travels between the halves.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `h, total = rmsnorm(y, weight, residual=x)` adds and norms in one pass. It works in place, on both `y` and `x`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `x` belongs to the caller, so give that norm a clone. Its two results are just what `parallel_experts` takes.
#
# </details>

# %%
from tirx_kernels.norm import rmsnorm


def parallel_block(x, w):
    # BEGIN ANSWER
    y = parallel_attention(rmsnorm(x, w.norm1), w)
    h, x = rmsnorm(y, w.norm2, residual=x.clone())
    return parallel_experts(h, x, w)
    # STARTER
    # x = x + own_rows(summed(plain_attention(all_rows(norm(x, w.norm1)), w)))
    # first = place()[0] * len(w.w1)
    # return x + own_rows(summed(plain_experts(all_rows(norm(x, w.norm2)), w, first)))
    # END ANSWER


# %%
block_verdict = check(parallel_block)

# %% [markdown]
# ## 6. Measure
#
# ### Under `torchrun`
#
# A notebook is one process, and a job is a script. `source_of` gives the text of your functions, with all that they need, and `MAIN` is the rest. `torchrun` starts it once for each rank, and tells each its number through the environment.
#
# Each rank first computes the whole block alone, before there is a group. It then joins the others, computes its share, and compares. With a GPU for every rank, the job uses NCCL and `LARGE`, and prints its time beside the model's. Otherwise it uses gloo, the simulator and `SMALL`, where a time would mean nothing.

# %%
MAIN = """
import os, time
import torch
import torch.distributed as dist
from grader.exercises.project4_block import LARGE, SMALL, draw_tokens, draw_weights, modelled
from grader.exercises.project4_judging import this_gpu
from tirx_kernels import sim

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
else:
    sim.enable()
size = LARGE if gpus else SMALL
whole = draw_weights(size, device="cuda" if gpus else "cpu")  # the same seed on every rank
tokens = draw_tokens(size, whole)
alone = parallel_block(tokens, whole).chunk(ranks)[rank].float()

dist.init_process_group("nccl" if gpus else "gloo")
x, shard = tokens.chunk(ranks)[rank], take_shard(whole, rank, ranks)
error = float((parallel_block(x, shard) - alone).norm() / alone.norm())
assert error < 2**-7, f"rank {rank} differs from the one-rank result by {error:.2%}"
line = f"rank {rank} of {ranks}: within {error:.2%} of the one-rank result"
if gpus:
    due = sum(modelled(size, ranks, gpu=this_gpu()).values())
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(20):
        parallel_block(x, shard)
    torch.cuda.synchronize()
    taken = (time.perf_counter() - start) / 20
    line += f"; {taken * 1e3:.2f} ms, and {due * 1e3:.2f} modelled on NVLink"
print(line + "\\n", end="")  # in one piece, since the ranks share an output
dist.barrier()
dist.destroy_process_group()
"""


def torchrun(script, ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        options += ["--start-method=fork", "--run-path"]  # quicker, but CUDA survives no fork
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.py")).write_text(script)
        command = [*launcher, *options, path]
        job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert job.returncode == 0, job.stderr
    print(*sorted(line for line in job.stdout.splitlines() if line.startswith("rank")), sep="\n")


RANKS = 2  # then try 4
if block_verdict.checks["correct"] == "passed" and shard_verdict:
    script = source_of(take_shard) + source_of(parallel_block) + MAIN
    torchrun(script, RANKS)

# %% [markdown]
# To take it to a cluster, save `script` as `job.py`, and run `torchrun --nproc-per-node 8 job.py` there.
#
# ### Against the model
#
# Here is what the model expects of that run. **All that follows is modelled.** The 8 KV heads allow at most 8 ranks.

# %%
GPUS = [1, 2, 4, 8]
CLUSTERS = {"NVLink": cost.Cluster(cost.NVLINK), "PCIe": cost.Cluster(cost.PCIE)}


def speed_ups(size, cluster, host=0.0):
    times = [sum(modelled(size, R, cluster).values()) + host * (R > 1) for R in GPUS]
    return [times[0] / seconds for seconds in times]


gains = {"perfect": GPUS} | {name: speed_ups(LARGE, each) for name, each in CLUSTERS.items()}
gains["NVLink, slow hosts"] = speed_ups(LARGE, CLUSTERS["NVLink"], host=4 * 100e-6)
viz.curves(GPUS, gains, x="GPUs", y="speed-up", title="Modelled: the block", log=False)

# %%
for name, cluster in CLUSTERS.items():
    parts = (f"{part} {s * 1e6:.0f}" for part, s in modelled(LARGE, 8, cluster).items())
    print(f"modelled µs on 8 GPUs, {name}:", ", ".join(parts))

# %% [markdown]
# Compare those with an eighth of section 2's times. Attention itself scales perfectly, since it sends nothing. The two products no longer do: their arithmetic has shrunk below their exchanges, and overlap can only hide the shorter of the two. The experts' exchanges are not hidden at all. On PCIe the links are the whole story.
#
# The line for slow hosts is a warning. The model has no host, but each of our four calls of `comm` begins with a meeting of the ranks' hosts, and dispatch must also read its counts. If each cost 100 µs, which is an assumption, they would take a good part of the gain. Uneven routing is missing too: the block ends when its busiest rank does.
#
# So if your cluster is slower than the model, you have a list of suspects, and can test each. Time the job with a tiny `size` for the hosts. Print `len(came.x)` on each rank for the balance. Time a lone all-gather for the links.
#
# ### When it does not help

# %%
for tokens in (8192, 512, 8):
    size = dataclasses.replace(LARGE, tokens=tokens)
    row = (
        f"{speed_ups(size, each, host=4 * 100e-6)[-1]:.1f} on {n}" for n, each in CLUSTERS.items()
    )
    print(f"modelled, {tokens:4} tokens, slow hosts: 8 GPUs gain", " and ".join(row))

# %% [markdown]
# With few tokens, the fixed costs are all that is left, and eight GPUs are no faster than one. They may still be needed, because the weights do not fit on fewer. But if they do fit, give each GPU a copy and sequences of its own. That sends nothing, and scales perfectly.
#
# ## 7. Where to go next
#
# **Grade the capstone.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check project4
# ```
#
# In a clone of the repository, `python grader/check.py project4` does the same without activating `.venv`.
#
# **Write it up** in a page: the bytes before and after, each half's time beside the model's, and the number of GPUs that you would buy for this block. Mark every figure as measured or modelled.
#
# **Read the library.** `tirx_kernels/comm/collectives.py` shows how the two products overlap, in a page. `experts.py` finds each token's ranks without sending it twice. `docs/scaling.md` lists all that the model leaves out.
#
# **Stretch.** Pass `transport="peer"` to the three calls that take it, and your block runs on puts and flags. Or hide the experts' exchanges: cut the tokens in two, and let one half travel while the other is computed. `cost.expert_layer(...).overlapped` says what that could gain. What in `ep_dispatch` stands in your way?
