# %% [markdown]
# # Lab 6: Mixture of experts
#
# Every kernel so far knew its work before it started. The shapes decided the grid, and a program's index decided its addresses. In this lab **the data decide**. A *mixture of experts* (MoE) sends each token through a few of many small networks, and which ones is computed on the GPU, a few microseconds earlier. The products themselves are those of lab 3. The art is in the bookkeeping: to turn an irregular heap of small jobs into one regular large one, without ever asking the host.
#
# **By the end you will be able to**
#
# - say what uneven routing costs, and size a grid for work that you cannot see;
# - pick the $k$ largest of a row, ties and all;
# - count and sort on the GPU, with atomics and a prefix sum;
# - multiply many matrices of different sizes in one launch, and say when that is worth it;
# - fuse a gather and a scatter into products, and so write a whole layer.
#
# **Time:** about three hours.
#
# **You need** lab 0's softmax and lab 3's GEMM in Triton, with its fused epilogue. Section 10 also uses lab 4's persistent blocks.
#
# **You do not need a GPU.** Without one, your kernels run in the simulator and are compiled for an H100, and the timings are recorded ones.

# %%
import functools

import torch
import triton
import triton.language as tl
from torch.nn.functional import silu

from grader.exercises.lab6_maths import sorted_layer, vendor_grouped
from grader.ladder import CARD
from grader.notebook import check, measured, setup
from grader.speed import target_for
from tirx_kernels import launch, viz
from tirx_kernels.bench_suite import stopwatch
from tirx_kernels.moe import moe

device = setup()

# %% [markdown]
# ## 1. Many weights, few FLOPs
#
# Between its layers of attention, a transformer passes each token by itself through a small network. A token is a row $x$ of $H$ numbers. Two products widen it to $F$ numbers each, the *gate* and the *up* projection. They are combined into $F$ *hidden values*, and a third product narrows those to $H$ again:
#
# $$(g, u) = x \, W_1^\top \qquad h = \text{silu}(g) \cdot u \qquad z = h \, W_2^\top$$
#
# Here $\text{silu}(g) = g \cdot \text{sigmoid}(g)$, a ReLU with its corner rounded, and the combination is called *SwiGLU*. $W_1$ is $[2F, H]$, the gate's rows and then up's, and $W_2$ is $[H, F]$. As in `torch.nn.Linear`, a weight matrix has a *row* for each output.
#
# These weights hold most of what a model knows, so more of them make a better model. But each weight costs every token two FLOPs. A mixture of experts cuts that tie. It has $E$ such networks, the *experts*, and each token uses only $k$. To choose them, a small product, the *router*, gives the token a score, or *logit*, for every expert. A softmax turns the logits into probabilities $p$, the $k$ largest win, and their results are mixed:
#
# $$y = \sum_{e \,\in\, \text{top } k} p_e \; z_e$$
#
# We call one token's choice of one expert a *pick*, and $p_e$ its *weight*. With $T$ tokens there are $P = Tk$ picks. Our layer has $E = 64$, $k = 8$, $H = 1024$ and $F = 512$: 201 MB of experts, of which a token uses an eighth.
#
# The natural way to write it is a loop: for each expert, find its tokens, multiply, and add the results back. Let us time that beside a *dense* layer, one network as wide as $k$ experts, which does exactly the same FLOPs.


# %%
def randn(*shape, device=device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def microseconds(contenders):
    return {name: time.median for name, time in stopwatch.race(contenders, rounds=8).items()}


def network(x, w1, w2):
    gate, up = (x @ w1.T).chunk(2, dim=1)
    return (silu(gate) * up) @ w2.T


def loop_layer(x, logits, w1, w2, k):
    weights, ids = logits.softmax(dim=1).topk(k)
    weights, y = weights.to(x.dtype), torch.zeros_like(x)
    for e in range(len(w1)):
        tokens, j = torch.where(ids == e)
        y.index_add_(0, tokens, network(x[tokens], w1[e], w2[e]) * weights[tokens, j, None])
    return y


def random_layer(T, E=64, H=1024, F=512, device=device):
    """Tokens, router, w1 and w2. The tokens have something in common, so experts have favourites."""
    shapes = (E, H), (E, 2 * F, H), (E, H, F)
    weights = (randn(*shape, device=device) / shape[-1] ** 0.5 for shape in shapes)
    return randn(T, H, device=device) + 0.3, *weights


def loop_and_dense():
    x, router, w1, w2 = random_layer(4096)
    logits, wide = (x @ router.T).float(), (w1[:8].flatten(0, 1), w2[:8].view(1024, -1))
    return microseconds(
        {"loop": lambda: loop_layer(x, logits, w1, w2, 8), "dense": lambda: network(x, *wide)}
    )


FLOPS = 6 * 4096 * 8 * 1024 * 512
first_times = measured("lab6.loop", loop_and_dense, oldest_gpu=80)
for name, time in first_times.items():
    print(f"{name:6}{time:7.0f} µs{FLOPS / time / 1e6:5.0f} TFLOP/s")

# %% [markdown]
# The loop gives back all that the idea had saved, and more. It has three faults.
#
# **The host waits.** A launch normally returns at once, and the host runs ahead, queueing work. But the *shape* of `tokens` depends on the values in `ids`. So `torch.where` must wait until the GPU has caught up and told it the count, and then the GPU waits while Python prepares the next launch. That is a *host synchronisation*, and here are 64 of them.
#
# It also rules out a *CUDA graph*, the recording of a sequence of launches that servers replay to save the host's time: a recording cannot stop to ask.
#
# **The products are small.** An expert gets $P/E = 512$ rows on average. In tiles of 128 × 256, its first product has 16 tiles, for 132 SMs.
#
# **The rows travel.** They are gathered into a copy, and gate, up, hidden values and results are each stored and loaded again.
#
# **Predict.** We will mend all three. Which matters most? And can a mixture of experts ever be as fast as the dense layer, or is there a price that no kernel can avoid? Sections 5, 9 and 11 have the answers.
#
# ## 2. Sort, and then tile
#
# A tile of a GEMM multiplies many rows by the *same* weights; that is where its intensity comes from. So the picks of one expert must be brought together, and the plan is to sort them. Number the picks as they lie in `ids` $[T, k]$: token $t$'s pick $j$ is $tk + j$. Sorting gives each pick a *row*, and two small arrays describe the result.
#
# - `order` $[P]$ holds each row's pick. Its token is `order[row] // k`.
# - `offsets` $[E + 1]$ says where the experts begin: expert $e$ has the rows from `offsets[e]` up to, but not including, `offsets[e + 1]`.
#
# Here are seven tokens that pick two of five experts each.

# %%
example = torch.tensor([[0, 3], [3, 1], [4, 3], [0, 3], [3, 0], [1, 3], [0, 4]], dtype=torch.int32)
viz.sorted_picks(example, experts=5)

# %% [markdown]
# Row 5 holds pick 10, which is token 5's. Nobody picked expert 2, so it begins and ends at 6. Keep an eye on that expert: it will cause trouble.
#
# The whole layer is now five steps, and each has a section.
#
# | Step | From | To |
# |---|---|---|
# | route | `logits` $[T, E]$ | `ids` and `weights` $[T, k]$ |
# | count | `ids` | `offsets` |
# | sort | `ids`, `offsets` | `order` |
# | multiply, twice | the rows' tokens, each expert's matrices | a result for each row, $[P, H]$ |
# | combine | those, and `weights` | $y$ $[T, H]$ |
#
# Look at the shapes. **None depends on the routing.** However the picks fall, there are $P$ of them, so the host can allocate everything without knowing anything.
#
# ### Imbalance and padding
#
# Routers are not fair. Training nudges them towards using all experts alike, but a batch of program code still favours other experts than a batch of poems. And since a tile cannot mix two experts, each expert's last tile is partly empty. Tensor cores multiply that *padding* like any other rows. Here are three routings for our layer, from logits with a random preference for each expert.


# %%
def counts_for(T, preference, E=64, k=8):
    noise = torch.randn(T + 1, E, generator=torch.Generator().manual_seed(0))
    logits = noise[1:] + preference * noise[0]
    return logits.topk(k).indices.flatten().bincount(minlength=E)


routings = {
    "4096 tokens, no favourites": counts_for(4096, 0),
    "4096 tokens, strong favourites": counts_for(4096, 1),
    "16 tokens": counts_for(16, 0.3),
}
viz.expert_load(routings, block=128)

# %% [markdown]
# Read three things from the picture.
#
# - **Padding is about half a tile for each expert,** whether the routing is even or not. Beside $P/E$ real rows that is $64/512$ here, an eighth more work. Even a fair router does not escape it: 513 rows take five tiles.
# - **Imbalance must not reach the SMs.** If each expert had SMs of its own, all would wait for the busiest, which in the middle has several times the mean. If each had a buffer of its own, all would need room for the worst case, or else drop tokens, as early MoE models did. We will deal out *tiles* instead. Tiles are all alike, and a busy expert simply has more of them.
# - **With few tokens, nearly everything is padding.** That looks worse than it is, as section 11 will show.
#
# One number does depend on the routing after all: how many tiles there are. The host needs it for the grid, and may not ask. So it launches enough programs for the *worst* routing, and those that turn out to be spare return at once. The example has 14 picks, which would fit in four tiles of 4. Its routing needs five, and the grid has seven.

# %%
viz.expert_tiles([4, 2, 0, 6, 2], block=4, grid=7)

# %% [markdown]
# ### Exercise 1 (derive): `most_tiles`
#
# `picks` picks fall on `experts` experts, in any way at all. An expert with $n$ of them takes $\lceil n / \text{block} \rceil$ tiles. Return, as an int, the largest total that any routing can reach: no less, and no more. All three arguments are positive, and there may be fewer picks than experts. For the picture, `most_tiles(14, 5, 4)` is 7. Use arithmetic, not a search.
#
# <details><summary>Hint 1</summary>
#
# Play the adversary, who pays in picks and wants tiles. What does an expert's first tile cost? What does each further one cost?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Buy all the cheap tiles first. For the example, the counts 1, 1, 1, 1 and 10 are as bad as any.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# `min(picks, experts)` experts get one pick each. After that, every `block` picks buy one more tile, and a remainder buys nothing.
#
# </details>


# %%
def most_tiles(picks, experts, block):
    # BEGIN ANSWER
    busy = min(picks, experts)
    return busy + (picks - busy) // block
    # END ANSWER


# %%
if check(most_tiles):
    for name, counts in routings.items():
        needed, grid = int(((counts + 127) // 128).sum()), most_tiles(int(counts.sum()), 64, 128)
        print(f"{name:32}{needed:4} tiles, in a grid of {grid}")

# %% [markdown]
# Not knowing costs only a few dozen spare tiles, whose programs do nothing.
#
# ## 3. Routing
#
# The router's product is an ordinary GEMM, so we start from its logits. A row of at most a few hundred fits in registers, and lab 0's softmax gives the probabilities. To find the $k$ largest there is no need to sort. Take the largest, strike it out, and repeat: $k$ reductions, with no memory touched between them.
#
# The one difficulty is *ties*. They are common, because logits often come in bf16, which has only 128 values between 1 and 2. Either of two equal experts is a right answer. But see what happens if the winner is struck out by its *value*.

# %%
for rule in ("by value", "by index"):
    p, chosen = torch.tensor([0.1, 0.35, 0.2, 0.35]), []
    for _ in range(2):
        weight, best = p.max(dim=0)
        p = torch.where(p == weight if rule == "by value" else torch.arange(4) == best, -1, p)
        chosen.append(int(best))
    print(f"struck out {rule}: {chosen}")

# %% [markdown]
# Both of the best experts vanished in the first round, and a worse one got in.
#
# Some models go on to divide the $k$ weights by their sum, so that they add up to 1. Ours does not: a weight is the expert's probability among all $E$.
#
# ### Exercise 2 (fill in): `route_tokens`
#
# `route_tokens(logits, k)` takes contiguous fp32 `logits` $[T, E]$ and an int $k$, with $T \ge 1$ and $1 \le k \le E \le 256$. It returns int32 `ids` and fp32 `weights`, both $[T, k]$: each token's $k$ most probable experts, in any order, and their probabilities. Ties may be broken either way. Logits may be as large as ±200, but those of one row lie within 50 of each other.
#
# From here on, to use the technique the work must be done in Triton, and **the host may never wait**. The grader sees `.item()`, `.tolist()`, `if tensor:` and their like, with or without a GPU. Printing a tensor waits too, so take that out when you have finished debugging.
#
# <details><summary>Hint 1</summary>
#
# $E$ need not be a power of two. Choose `other` so that an expert that does not exist has the probability 0.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `tl.max(p, axis=1, return_indices=True)` gives each row's largest value and its column. Both have the shape `[BLOCK]`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Compare `experts[None, :]` with `best[:, None]`, and use `tl.where` to put −1 there, which is below every probability.
#
# </details>


# %%
@triton.jit
def route_kernel(
    logits_ptr, ids_ptr, weights_ptr, T, E,
    K: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens, experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, EXPERTS)
    places = tokens[:, None] * E + experts[None, :]
    inside = (tokens[:, None] < T) & (experts[None, :] < E)
    # BEGIN ANSWER
    logits = tl.load(logits_ptr + places, mask=inside, other=-float("inf"))
    p = tl.exp(logits - tl.max(logits, axis=1)[:, None])
    p = p / tl.sum(p, axis=1)[:, None]
    # STARTER
    # p = ...  # [BLOCK, EXPERTS]
    # END ANSWER
    for j in range(K):
        # BEGIN ANSWER
        weight, best = tl.max(p, axis=1, return_indices=True)
        p = tl.where(experts[None, :] == best[:, None], -1.0, p)
        # STARTER
        # weight, best = ...  # [BLOCK] each
        # p = ...  # without the winners
        # END ANSWER
        tl.store(ids_ptr + tokens * K + j, best, mask=tokens < T)
        tl.store(weights_ptr + tokens * K + j, weight, mask=tokens < T)


def route_tokens(logits, k):
    T, E = logits.shape
    ids, weights = logits.new_empty((T, k), dtype=torch.int32), logits.new_empty((T, k))
    route_kernel[(triton.cdiv(T, 16),)](
        logits, ids, weights, T, E, k, triton.next_power_of_2(E), 16
    )
    return ids, weights


# %%
check(route_tokens)

# %% [markdown]
# ## 4. Counting and sorting
#
# The keys of our sort are small integers, so it needs no comparisons. A *counting sort* has three steps: count the picks of each expert, add the counts up into offsets, and hand each pick one of its expert's rows.
#
# ### Atomics
#
# Counting looks like one line, `counts[id] += 1`. But that is a load, an addition and a store. If two threads have the same id, both may load 5, and both then store 6. Lab 2 cured such races with a barrier, which is no use here: the threads may be in different blocks, and nobody knows in advance which of them collide.
#
# An *atomic* operation does all three as one indivisible step. The SM does not fetch the counter. It sends "add 1" to L2, where a small adder beside the data serves such requests one after another. Here are both versions on the example.


# %%
@triton.jit
def count_kernel(ids_ptr, counts_ptr, P, BLOCK: tl.constexpr, ATOMIC: tl.constexpr = True):
    picks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = picks < P
    counters = counts_ptr + tl.load(ids_ptr + picks, mask=real, other=0)
    if ATOMIC:
        tl.atomic_add(counters, 1, mask=real, sem="relaxed")
    else:
        tl.store(counters, tl.load(counters, mask=real) + 1, mask=real)


for atomic in (False, True):
    counts = torch.zeros(5, dtype=torch.int32, device=device)
    count_kernel[(1,)](example.to(device), counts, example.numel(), BLOCK=16, ATOMIC=atomic)
    print("atomic:" if atomic else "plain: ", counts.tolist())

# %% [markdown]
# In the plain version, all 14 picks loaded a 0 and stored a 1.
#
# By default an atomic also puts the program's other loads and stores in order around it, as a lock would need. `sem="relaxed"` says that we want only the sum. Nobody reads it before the next launch, and the end of a launch is a barrier for the whole grid.
#
# ### Prefix sums
#
# Expert $e$ begins after the rows of all experts before it, so `offsets` is the running sum, or *prefix sum*, of the counts. You mended one in lab 2, and Triton has it as `tl.cumsum`. It is *inclusive*: entry $e$ includes count $e$. The *exclusive* sum leaves that out.
#
# ```
# counts       4   2   0   6   2
# inclusive    4   6   6  12  14      where each expert ends
# exclusive    0   4   6   6  12      where each expert starts
# offsets      0   4   6   6  12  14
# ```
#
# It is tempting to add up so few numbers in Python, and the code below does. To launch a kernel of one program, on a card of 132 SMs, feels wasteful. But that launch takes a few microseconds and waits in the queue like any other, while `.tolist()` empties the queue.
#
# ### Exercise 3 (modify): `expert_offsets`
#
# `expert_offsets(ids, E)` takes contiguous int32 `ids` $[T, k]$, each from 0 to $E - 1$, and an int $E \le 256$. It returns int32 `offsets` $[E + 1]$. The given code has the right values. Make it get them without the host waiting, and with every entry, the first included, stored by a kernel. Remember that PyTorch may allocate, fill and copy, but not compute.
#
# <details><summary>Hint 1</summary>
#
# The sum cannot start until every program has finished counting. So it needs a second launch, of a single program.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `tl.arange` needs a power of two. Take one that is at least $E + 1$, and load zeros for the counts past the last.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# The exclusive sum is `tl.cumsum(counts, axis=0) - counts`. With zeros past the end, its entry $E$ is the total, so one store writes all $E + 1$.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def scan_kernel(counts_ptr, offsets_ptr, E, ENTRIES: tl.constexpr):
    experts = tl.arange(0, ENTRIES)
    counts = tl.load(counts_ptr + experts, mask=experts < E, other=0)
    tl.store(offsets_ptr + experts, tl.cumsum(counts, axis=0) - counts, mask=experts <= E)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def expert_offsets(ids, E):
    P, counts = ids.numel(), ids.new_zeros(E)
    count_kernel[(triton.cdiv(P, 256),)](ids, counts, P, BLOCK=256)
    # BEGIN ANSWER
    offsets = ids.new_empty(E + 1)
    scan_kernel[(1,)](counts, offsets, E, triton.next_power_of_2(E + 1))
    return offsets
    # STARTER
    # offsets = [0]
    # for count in counts.tolist():
    #     offsets.append(offsets[-1] + count)
    # return ids.new_tensor(offsets)
    # END ANSWER


# %%
check(expert_offsets)

# %% [markdown]
# ### Handing out the rows
#
# An atomic addition also *returns* what the counter held just before. That makes it a ticket machine: however many threads press the button at once, no two get the same number. So give each expert a *cursor*, which starts at its offset. A pick adds 1 to its expert's cursor, and what comes back is its row. In the example, expert 3's cursor starts at 6, and its six picks draw the rows 6 to 11.
#
# Who draws which depends on who gets there first, and may differ from run to run. That does no harm: a row of a product does not depend on its neighbours, so every pick gets the same result wherever it lands.
#
# ### Exercise 4 (modify): `sort_picks`
#
# `sort_picks(ids, offsets)` takes `ids` as before and its `offsets`. It returns int32 `order` $[P]$, which holds every pick's number once, each in one of its expert's rows. Any order within an expert passes. `offsets` must stay as it is. Start from a copy of `count_kernel`, under a new name.
#
# Mind the picks past the end: they must not move a real cursor. The simulator serves requests in order, so there they come last and do no harm. On a GPU they may come first, and push real picks into the next expert's rows.
#
# <details><summary>Hint 1</summary>
#
# The cursors are `offsets.clone()`. A copy on the GPU does not make the host wait.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Keep the value of `tl.atomic_add`. It has a row for each of the program's picks.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# A pick learns its row, but `order` is indexed by row. So the row is the *address* of the store, and the pick is its value. Mask both the atomic and the store.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def sort_kernel(ids_ptr, cursors_ptr, order_ptr, P, BLOCK: tl.constexpr):
    picks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = picks < P
    ids = tl.load(ids_ptr + picks, mask=real, other=0)
    rows = tl.atomic_add(cursors_ptr + ids, 1, mask=real, sem="relaxed")
    tl.store(order_ptr + rows, picks, mask=real)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def sort_picks(ids, offsets):
    # BEGIN ANSWER
    P, order = ids.numel(), ids.new_empty(ids.numel())
    sort_kernel[(triton.cdiv(P, 256),)](ids, offsets.clone(), order, P, BLOCK=256)
    return order
    # END ANSWER


# %%
check(sort_picks)

# %% [markdown]
# ### What atomics cost
#
# Requests for one counter are served in turn, so thousands of threads that want the same few counters stand in a queue. That is *contention*. The cure is lab 2's, for any reduction: combine near the threads first. A program can tally its own picks in registers, and then send one addition for each expert.


# %%
@triton.jit
def tally_kernel(ids_ptr, counts_ptr, P, E, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    picks, experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, EXPERTS)
    ids = tl.load(ids_ptr + picks, mask=picks < P, other=-1)
    hits = (ids[:, None] == experts[None, :]).to(tl.int32)
    tl.atomic_add(counts_ptr + experts, tl.sum(hits, axis=0), mask=experts < E, sem="relaxed")


def by_picks():
    counts, contenders = torch.zeros(64, dtype=torch.int32, device=device), {}
    for P in (2**10, 2**15, 2**20):
        ids, grid = torch.randint(64, (P,), dtype=torch.int32, device=device), (P // 256,)
        contenders[f"each {P}"] = functools.partial(count_kernel[grid], ids, counts, P, 256)
        contenders[f"tally {P}"] = functools.partial(
            tally_kernel[grid], ids, counts, P, 64, 64, 256
        )
    return microseconds(contenders)


times = measured("lab6.atomics", by_picks, oldest_gpu=80)
print("    picks   an atomic each   tallied first")
for P in (2**10, 2**15, 2**20):
    print(f"{P:9}{times[f'each {P}']:14.1f} µs{times[f'tally {P}']:13.1f} µs")

# %% [markdown]
# With few picks, both take about as long as any launch. With a million, the queue is nearly all there is. Our layer has 32,768, where tallying saves a few microseconds of a few hundred, so the simple kernels will do.
#
# ## 5. Grouped GEMM
#
# With the rows in order, expert $e$'s product is `a[offsets[e]:offsets[e + 1]] @ w[e].T`. A *grouped GEMM* does all $E$ of these in one launch. Its main loop is lab 3's, unchanged. All that is new is how a program learns what to do.
#
# Number the tiles of rows, expert after expert, as in the picture of section 2. A program knows its tile's number, and needs its expert and its first row. That is one more prefix sum, over tiles this time, and a search in it. Here is the search for the example, in PyTorch.

# %%
offsets, block = torch.tensor([0, 4, 6, 6, 12, 14]), 4
tiles = (offsets.diff() + block - 1) // block
tile_ends = tiles.cumsum(dim=0)
print(f"the experts have {tiles.tolist()} tiles, which end at {tile_ends.tolist()}")
for tile in range(5):
    e = int((tile_ends <= tile).sum())  # so many experts are finished before this tile
    first = offsets[e] + (tile - (tile_ends[e] - tiles[e])) * block
    print(f"tile {tile}: expert {e}, from row {first}; the expert ends at {offsets[e + 1]}")

# %% [markdown]
# The search has no loop and no branch: compare with all the ends at once, and count. It steps over expert 2 by itself, since that ends where expert 1 does. And it is so cheap, beside a tile's millions of FLOPs, that every program can do it afresh.
#
# Two details deserve care. **A tile's edge is its expert's end,** not the matrix's. In the picture, tile 1 hangs over rows 6 and 7. They exist, so no bounds check will object, but they are tile 2's. If both programs store there, the later one wins, and on a GPU that can be either.
#
# And **the order of programs** decides what L2 can do, as in lab 4. Let the tiles of columns run fastest. Then the programs that are running at any time share a few tiles of rows and a few experts, and each expert's weights come from memory about once.
#
# ### Exercise 5 (fill in): `matmul_grouped`
#
# `matmul_grouped(a, w, offsets)` takes contiguous bf16 `a` $[P, K]$ and `w` $[E, N, K]$, and int32 `offsets` $[E + 1]$ that run from 0 to $P \ge 1$. It returns bf16 $[P, N]$, with each row multiplied by the transpose of its own expert's matrix. $N$ and $K$ are multiples of 64, $E \le 256$, any expert may be empty, and only `w` can reach $2^{31}$ elements. Complete `find_tile`, which later exercises use again, and the kernel. Then tune `tiling_for`.
#
# To use the technique, here and in exercises 6 and 7, one launch must multiply bf16 on tensor cores, store no element twice, and not spill when compiled for an H100; and PyTorch may not copy the inputs. Here, spare programs must also not multiply. On a GPU it races PyTorch's grouped GEMM on our layer's first product: $P = 32768$, $E = 64$, $N = K = 1024$. As always, 0.80 of our solution's speed passes.
#
# <details><summary>Hint 1</summary>
#
# A tile in registers cannot be indexed. To take entry `expert` of a vector, mask the others and add: `tl.sum(tl.where(experts == expert, vector, 0), axis=0)`. For a spare tile no entry matches, which gives `first = end = 0` for free.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Use `tl.cdiv` for the counts of tiles. In the loop, `tl.dot` wants a `BLOCK_K` × `BLOCK_N` piece of the weights, and you can load it in that shape: element $(k, n)$ lies at `n * K + k`. Triton sees which axis is contiguous.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Mask rows by `rows < end` and columns by `cols < N`. With `BLOCK_K` at most 64, $K$ needs no mask. For speed, 128 × 256 with 8 warps and 4 stages is hard to beat. Steps of 64 then take 192 KB. Steps of 32 fit every card, and `launch.target(a).shared_bytes` says which you have.
#
# </details>


# %%
@triton.jit
def find_tile(offsets_ptr, tile, E, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """A tile's expert, its first row, and the expert's end. A spare tile has first >= end."""
    experts = tl.arange(0, EXPERTS)
    starts = tl.load(offsets_ptr + experts, mask=experts < E, other=0)
    ends = tl.load(offsets_ptr + experts + 1, mask=experts < E, other=0)
    # BEGIN ANSWER
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    tile_ends = tl.cumsum(tiles, axis=0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), axis=0)
    firsts = starts + (tile - (tile_ends - tiles)) * BLOCK_M
    first = tl.sum(tl.where(experts == expert, firsts, 0), axis=0)
    end = tl.sum(tl.where(experts == expert, ends, 0), axis=0)
    # STARTER
    # expert = ...
    # first = ...
    # end = ...
    # END ANSWER
    return expert, first, end


@triton.jit
def grouped_kernel(
    a_ptr, w_ptr, offsets_ptr, c_ptr, E, N, K,
    EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(offsets_ptr, tl.program_id(1), E, EXPERTS, BLOCK_M)
    if first >= end:
        return
    w_ptr += expert.to(tl.int64) * N * K  # all the experts may have over 2³¹ elements
    rows, cols = first + tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    # BEGIN ANSWER
    mine, inside, depth = rows[:, None] < end, cols[None, :] < N, tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows[:, None] * K + depth[None, :]
    w_ptrs = w_ptr + (cols[None, :] * K + depth[:, None])
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs + start, mask=mine, other=0.0)
        acc = tl.dot(a, tl.load(w_ptrs + start, mask=inside, other=0.0), acc)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc.to(tl.bfloat16), mask=mine & inside)
    # STARTER
    # ...  # lab 3's loop, and its store
    # END ANSWER


def tiling_for(a):
    # BEGIN ANSWER
    depth = 64 if launch.target(a).shared_bytes >= 192 * 1024 else 32
    return {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": depth, "num_warps": 8, "num_stages": 4}
    # STARTER
    # return {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}
    # END ANSWER


def matmul_grouped(a, w, offsets):
    P, (E, N, K), tiling = len(a), w.shape, tiling_for(a)
    c = a.new_empty((P, N))
    grid = (triton.cdiv(N, tiling["BLOCK_N"]), most_tiles(P, E, tiling["BLOCK_M"]))
    grouped_kernel[grid](a, w, offsets, c, E, N, K, triton.next_power_of_2(E), **tiling)
    return c


# %%
grouped_verdict = check(matmul_grouped)

# %% [markdown]
# ### When grouping pays
#
# What is one launch worth, against one for each expert? To find out, we give the loop every advantage. All experts get the same number of rows, which the host is told in advance, and the launches of cuBLAS are replayed from a CUDA graph, so Python costs nothing. Its rival is PyTorch's grouped GEMM. (On a card for which PyTorch has no such kernel, that is a loop too.)

# %%
GROUPS = [  # experts, rows of each, N, K
    (64, 8, 1024, 1024), (64, 128, 1024, 1024), (64, 512, 1024, 1024), (64, 2048, 1024, 1024),
    (32, 1024, 4096, 4096),
]  # fmt: skip


def loop_and_grouped(E, rows, N, K):
    a, w, c = randn(E, rows, K), randn(E, N, K), randn(E, rows, N)
    offsets = rows * torch.arange(E + 1, dtype=torch.int32, device=device)
    torch.mm(a[0], w[0].T)  # cuBLAS must set itself up before the recording
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for e in range(E):
            torch.mm(a[e], w[e].T, out=c[e])
    return microseconds(
        {"loop": graph.replay, "grouped": lambda: vendor_grouped(a.view(-1, K), w, offsets)}
    )


races = measured("lab6.groups", lambda: [loop_and_grouped(*each) for each in GROUPS], oldest_gpu=80)
print("experts × (rows × N × K)   tiles each       loop    grouped   gain")
for (E, rows, N, K), times in zip(GROUPS, races, strict=True):
    shape, tiles = f"{E} × ({rows} × {N} × {K})", triton.cdiv(rows, 128) * N // 256
    loop, grouped = times["loop"], times["grouped"]
    print(f"{shape:27}{tiles:10}{loop:8.0f} µs{grouped:8.0f} µs{loop / grouped:7.2f}")

# %% [markdown]
# Read the gain beside the number of tiles, of 128 × 256, that one expert has. An H100 has 132 SMs. While one expert has far fewer tiles than that, each launch of the loop leaves most of the card idle or makes do with small tiles, and pays for filling and draining its pipeline. Grouping then wins by a large factor. As an expert comes to fill the card by itself, the gain fades, and with 32 large experts there is none to speak of.
#
# **A grouped GEMM is not a faster GEMM. It is a way to fill the card with small ones.** For large experts it has just one merit left, which this race gave away: the host need not know the counts.
#
# ## 6. The expert that nobody picked
#
# Training needs the gradient of each expert's weights. For one product $C = A W^\top$, with $dC$ the gradient of its result as in lab 5, that is $dW = dC^\top A$: a sum over the *rows*. So for expert $e$,
#
# $$dW_e = \sum_{r \,=\, \text{offsets}[e]}^{\text{offsets}[e + 1] - 1} dc_r^\top \, a_r$$
#
# This is a grouped GEMM of the other kind. The routing now decides the *length of the loop*, while every expert's result has the same shape. So the grid is known exactly, and there is no search.
#
# That changes what an empty expert means. In the forward pass it had no tile, and no program ever heard of it. Here it has as many programs as any other, and they have a sum of no terms to compute.
#
# ### Exercise 6 (debug): `expert_gradients`
#
# `expert_gradients(dc, a, offsets)` takes contiguous bf16 `dc` $[P, N]$ and `a` $[P, K]$, with `offsets`, $N$ and $K$ as before. It returns $dW$, bf16 $[E, N, K]$. The kernel must store every element itself, since clearing the result first would cost a pass over memory as large as the weights.
#
# The author of this kernel had learned from lab 5 to mask only the last step. It passed its tests, on large random batches. Then a model was trained with it, and its rarely used experts slowly went bad, with never a NaN. Run it, explain what you see, and mend it. Its speed is not graded.
#
# <details><summary>Hint 1</summary>
#
# The test below uses ones, so each gradient is the number of rows that were summed. How many were summed for the empty expert, and whose can they have been?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Work out `last` for `first = end = 100`. Which of those rows does the mask let through? And what if `first = end = 0`?
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# The kernel assumes that there is a last step. Keep `last` from falling below `first`, and the mask will do the rest. An early `return` is not a cure: what would the gradient then hold?
#
# </details>


# %%
@triton.jit
def gradient_kernel(dc_ptr, a_ptr, offsets_ptr, dw_ptr, N, K, BLOCK: tl.constexpr):
    within, expert = tl.arange(0, BLOCK), tl.program_id(2)
    ks, ns = tl.program_id(0) * BLOCK + within, tl.program_id(1) * BLOCK + within
    first, end = tl.load(offsets_ptr + expert), tl.load(offsets_ptr + expert + 1)
    steps = tl.cdiv(end - first, BLOCK)
    # BEGIN ANSWER
    last = first + tl.maximum(steps - 1, 0) * BLOCK
    # STARTER
    # last = first + (steps - 1) * BLOCK
    # END ANSWER
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(first, last, BLOCK):
        rows = start + within
        dc = tl.load(dc_ptr + rows[None, :] * N + ns[:, None])
        acc = tl.dot(dc, tl.load(a_ptr + rows[:, None] * K + ks[None, :]), acc)
    rows = last + within
    dc = tl.load(dc_ptr + rows[None, :] * N + ns[:, None], mask=rows[None, :] < end, other=0.0)
    a = tl.load(a_ptr + rows[:, None] * K + ks[None, :], mask=rows[:, None] < end, other=0.0)
    acc = tl.dot(dc, a, acc)
    dw_ptr += expert.to(tl.int64) * N * K
    tl.store(dw_ptr + ns[:, None] * K + ks[None, :], acc.to(tl.bfloat16))


def expert_gradients(dc, a, offsets):
    E, N, K = len(offsets) - 1, dc.shape[1], a.shape[1]
    dw = a.new_empty((E, N, K))
    gradient_kernel[(K // 64, N // 64, E)](dc, a, offsets, dw, N, K, BLOCK=64)
    return dw


# %%
ones = torch.ones(170, 64, dtype=torch.bfloat16, device=device)
offsets = torch.tensor([0, 100, 100, 170], dtype=torch.int32, device=device)
print("rows of each expert:", offsets.diff().tolist())
print("rows that were summed:", expert_gradients(ones, ones, offsets)[:, 0, 0].int().tolist())
check(expert_gradients)

# %% [markdown]
# Why did the tests miss it? With 512 rows for the average expert, a random batch never has an empty one. Real routers have favourites, and the last batch of an epoch may be tiny. **When the data decide a size, test the sizes 0 and 1 on purpose,** and one that takes everything.
#
# Empty experts have a second trap. A popular way to round up is `(n - 1) // BLOCK + 1`. In Python that gives 0 for $n = 0$. In a Triton kernel, as in C, division rounds towards zero, so it gives 1, and every empty expert takes a tile that the grid did not allow for.
#
# ## 7. Fusing the way in
#
# We could now build the layer: copy each token to its $k$ rows, multiply, apply SwiGLU, multiply, and combine. Count what that moves for each pick, in bytes, leaving aside the weights.
#
# | Step | Loads | Stores | Fused |
# |---|---|---|---|
# | gather | $2H$ | $2H$ | gone |
# | first product | $2H$ | $4F$ | loads $2H$, stores $2F$ |
# | SwiGLU | $4F$ | $2F$ | gone |
# | second product | $2F$ | $2H$ | the same |
# | combine | $2H$ | $2H/k$ | the same |
#
# At our sizes that is 16.3 KB a pick, or 545 MB for the batch. At an H100's 3 TB/s that is 180 µs, where all the FLOPs would take 140 at a GEMM's best rate. Half of it is there only because the gather and SwiGLU are kernels of their own.
#
# **The gather goes into the loads.** Nothing says that the rows of a tile must be neighbours in memory. `tl.load` takes any tile of addresses. Put `tokens[:, None] * H` where you had `rows[:, None] * K`, and the product reads `x` where it lies. Each row of a step is still a run of 64 or 128 bytes, so every sector is fully used, as in lab 5's paged cache. And `x` is only 8 MB, so its $k$ readings mostly come from L2.
#
# **SwiGLU goes into the epilogue.** There is an obstacle: hidden value $i$ needs the columns $i$ and $F + i$ of the product, which lie in different tiles. So cut the tiles differently. Let a program compute `BLOCK_N` columns of the gate *and the same columns of up*, in two accumulators, from one load of `x`. Two tiles of 128 × 128 take the registers and shared memory of one of 128 × 256, and have the same intensity.
#
# ### Exercise 7 (modify): `gather_swiglu`
#
# `gather_swiglu(x, w1, order, offsets)` takes contiguous bf16 `x` $[T, H]$ and `w1` $[E, 2F, H]$, with `order` $[P]$ and `offsets` as you made them; $k$ is $P / T$. It returns the hidden values, bf16 $[P, F]$: row $r$ has those of the token `order[r] // k` in that row's expert. $H$ and $F$ are multiples of 64. Start from a copy of your grouped kernel, under a new name.
#
# To use the technique it must store nothing but its result. Its speed is graded as a part of exercise 8.
#
# <details><summary>Hint 1</summary>
#
# Load the tile's picks from `order` once, before the loop. Mask that load by `rows < end` with `other=0`: the padding then reads token 0, which exists, so the loads of `x` need no mask.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# An expert has $2FH$ weights. The piece for up lies `F * H` elements after the piece for the gate, and both are masked by `cols < F`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Store `gate * tl.sigmoid(gate) * up` at `rows`, not at the tokens. If it spills, you have two accumulators of the old width: halve `BLOCK_N`.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def swiglu_kernel(
    x_ptr, w_ptr, order_ptr, offsets_ptr, h_ptr, E, F, H, k,
    EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(offsets_ptr, tl.program_id(1), E, EXPERTS, BLOCK_M)
    if first >= end:
        return
    rows, cols = first + tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = tl.load(order_ptr + rows, mask=rows < end, other=0) // k
    inside, depth = cols[None, :] < F, tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + tokens[:, None] * H + depth[None, :]
    w_ptrs = w_ptr + expert.to(tl.int64) * 2 * F * H + (cols[None, :] * H + depth[:, None])
    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, H, BLOCK_K):
        x = tl.load(x_ptrs + start)
        gate = tl.dot(x, tl.load(w_ptrs + start, mask=inside, other=0.0), gate)
        up = tl.dot(x, tl.load(w_ptrs + F * H + start, mask=inside, other=0.0), up)
    h = (gate * tl.sigmoid(gate) * up).to(tl.bfloat16)
    tl.store(h_ptr + rows[:, None] * F + cols[None, :], h, mask=(rows[:, None] < end) & inside)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def gather_swiglu(x, w1, order, offsets):
    # BEGIN ANSWER
    (T, H), P, E, F, tiling = x.shape, len(order), len(w1), w1.shape[1] // 2, tiling_for(x)
    tiling["BLOCK_N"] //= 2  # for two accumulators
    h = x.new_empty((P, F))
    grid = (triton.cdiv(F, tiling["BLOCK_N"]), most_tiles(P, E, tiling["BLOCK_M"]))
    swiglu_kernel[grid](
        x, w1, order, offsets, h, E, F, H, P // T, triton.next_power_of_2(E), **tiling
    )
    return h
    # END ANSWER


# %%
check(gather_swiglu)

# %% [markdown]
# ## 8. The way back
#
# The second product gives a result for each row, and token $t$ needs the weighted sum of its $k$. Those are computed by $k$ different programs, at different times. There are two ways to bring them together.
#
# **Add them atomically.** The epilogue multiplies each row by its weight and adds it to the token's row of $y$, which starts at zero. The sum should be fp32, so each pick sends $4H$ bytes of atomics, and $y$ must be cleared before and rounded after. And floating-point addition depends on its order. Unlike the race for rows in section 4, *this* race shows in the result: the last bit may change from run to run. In the next layer's router, a last bit can choose another expert.
#
# **Store, then add.** The epilogue stores row $r$ at row `order[r]` of a buffer $[P, H]$. That is a *scatter*, the mirror image of the gather, and it undoes the sort. Seen as $[T, k, H]$, the buffer has each token's results side by side, in the order of its `weights`, and a small last kernel adds them up. It stores and loads $2H$ bytes a pick, no more in all than the atomics, and gives the same bits every time.
#
# Here is the second way on the example, with each token's number standing in for its results.

# %%
order = example.flatten().argsort(stable=True)
by_row = order // 2
by_pick = torch.empty_like(by_row)
by_pick[order] = by_row
print("by row:  ", by_row.tolist())
print("by token:", by_pick.view(7, 2).tolist())

# %% [markdown]
# Why not fuse the two products as well, as FlashAttention does? There the second product's accumulator was only $D$ wide. Here it is $H$ wide: for 128 rows that is 512 KB, twice an SM's registers. So the hidden values go through memory.
#
# ### Exercise 8 (from scratch): `moe_layer`
#
# `moe_layer(x, logits, w1, w2, k)` returns what `loop_layer` does, bf16 $[T, H]$. `x`, `logits`, `w1` and `k` are as in exercises 2 and 7, and `w2` is contiguous bf16 $[E, H, F]$. Hidden values and each pick's result may be rounded to bf16, but the sum over a token's picks is taken in fp32. Either way back passes, and PyTorch may clear a buffer or cast the result. Call your earlier functions.
#
# To use the technique, at most two launches may multiply, gate and up may not go through memory, nothing may spill, and the host may not wait. On a GPU it races the same plan written with PyTorch's sort and grouped GEMM, on our layer with 4096 tokens.
#
# <details><summary>Hint 1</summary>
#
# Four calls bring you to the hidden values. Then you need two new kernels: a copy of `grouped_kernel` whose store goes elsewhere, and the sum.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# In the epilogue, load `picks` from `order` as you did for the gather, and store at `picks[:, None] * N`. This time the mask `rows < end` is essential, or the padding lands on pick 0.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# For the sum, let a program take one token and up to 1024 columns. Make $k$ a `tl.constexpr` and loop with `tl.static_range`, which unrolls, so that all $k$ loads are in flight together. Pick `token * K + j` has its weight at that index.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def scatter_kernel(
    h_ptr, w_ptr, order_ptr, offsets_ptr, z_ptr, E, H, F,
    EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    expert, first, end = find_tile(offsets_ptr, tl.program_id(1), E, EXPERTS, BLOCK_M)
    if first >= end:
        return
    rows, cols = first + tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mine, inside, depth = rows[:, None] < end, cols[None, :] < H, tl.arange(0, BLOCK_K)
    picks = tl.load(order_ptr + rows, mask=rows < end, other=0)
    h_ptrs = h_ptr + rows[:, None] * F + depth[None, :]
    w_ptrs = w_ptr + expert.to(tl.int64) * H * F + (cols[None, :] * F + depth[:, None])
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, F, BLOCK_K):
        h = tl.load(h_ptrs + start, mask=mine, other=0.0)
        acc = tl.dot(h, tl.load(w_ptrs + start, mask=inside, other=0.0), acc)
    tl.store(z_ptr + picks[:, None] * H + cols[None, :], acc.to(tl.bfloat16), mask=mine & inside)


@triton.jit
def combine_kernel(z_ptr, weights_ptr, y_ptr, H, K: tl.constexpr, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(K):
        pick = token * K + j
        z = tl.load(z_ptr + pick * H + cols, mask=cols < H, other=0.0)
        y += tl.load(weights_ptr + pick) * z.to(tl.float32)
    tl.store(y_ptr + token * H + cols, y.to(tl.bfloat16), mask=cols < H)


# STARTER
# # Your kernels go here.
#
#
# END ANSWER
def moe_layer(x, logits, w1, w2, k):
    # BEGIN ANSWER
    T, (E, H, F), tiling = len(x), w2.shape, tiling_for(x)
    ids, weights = route_tokens(logits, k)
    offsets = expert_offsets(ids, E)
    order = sort_picks(ids, offsets)
    h = gather_swiglu(x, w1, order, offsets)
    z, y = x.new_empty((T * k, H)), torch.empty_like(x)
    grid = (triton.cdiv(H, tiling["BLOCK_N"]), most_tiles(T * k, E, tiling["BLOCK_M"]))
    scatter_kernel[grid](h, w2, order, offsets, z, E, H, F, triton.next_power_of_2(E), **tiling)
    combine_kernel[(T, triton.cdiv(H, 1024))](z, weights, y, H, k, BLOCK=1024)
    return y
    # END ANSWER


# %%
layer_verdict = check(moe_layer)

# %% [markdown]
# ## 9. The evidence
#
# First the counts. These are the launches that `check` saw when it judged your layer's technique, on a small one: 125 tokens that pick 4 of 6 experts, with $H = 128$ and $F = 256$. One expert is idle.

# %%
if layer_verdict.checks["technique"] == "passed":
    print("simulated, and compiled for an H100")
    print("kernel              programs   KB loaded   KB stored   MFLOP   registers")
    for kernel in layer_verdict.details["kernels"]:
        print(
            f"{kernel['name']:20}{kernel['blocks']:8}{kernel['bytes_read'] / 1024:12.1f}"
            f"{kernel['bytes_written'] / 1024:12.1f}{kernel['matrix_flops'] / 1e6:8.0f}"
            f"{kernel['registers']:12}"
        )
    print(f"Without padding, the products would be {6 * 500 * 128 * 256 / 1e6:.0f} MFLOP.")

# %% [markdown]
# The list is the same for every routing, so a CUDA graph can hold it. The bookkeeping moves a few KB, and no token is copied. The products do more FLOPs than the rows need, because tiles that suit the real layer overhang this small one. Five experts have about 100 rows each, in tiles of 128. And if your tiles are 256 wide, as ours are, half of the second product's columns lie past $H$.
#
# Now the stopwatch, on our layer. With a GPU, the ladder shows your layer as `check` timed it. Without one it shows our solution, as recorded. The library's `moe` starts from the router's weights, so its time includes a small product that the others are spared.


# %%
def by_tokens():
    everything, router, w1, w2 = random_layer(16384)
    times = {}
    for T in (1, 16, 128, 1024, 4096, 16384):
        x, wide = everything[:T], (w1[:8].flatten(0, 1), w2[:8].view(1024, -1))
        logits = (x @ router.T).float()
        times[T] = microseconds({
            "sorted": functools.partial(sorted_layer, x, logits, w1, w2, 8),
            "library": functools.partial(moe, x, router, w1, w2, 8),
            "dense": functools.partial(network, x, *wide),
        }) | {"busy": len(logits.topk(8).indices.unique())}  # fmt: skip
    return times


sweep = measured("lab6.tokens", by_tokens, oldest_gpu=80)
times = sweep["4096"]
rungs = {"a loop in PyTorch": times["sorted"] / first_times["loop"], "sorted PyTorch": 1.0}
if "timing" in layer_verdict.details:
    rungs["your moe_layer"] = layer_verdict.details["timing"]["ratio"]
elif device == "cpu" and (ratio := target_for(CARD, "moe_layer")):
    rungs["our moe_layer"] = ratio
rungs["tirx_kernels.moe"] = times["sorted"] / times["library"]
for name, speed in rungs.items():
    time = times["sorted"] / speed
    print(f"{name:26}{time:7.0f} µs{FLOPS / time / 1e6:5.0f} TFLOP/s")
viz.ladder(rungs, "4096 tokens, 8 of 64 experts, H = 1024, F = 512", peer="sorted PyTorch")

# %% [markdown]
# How was your prediction?
#
# - The great step is the first, from the loop to the sort, and it needs no kernel of your own: it ends the waiting and fills the card. Section 5's loop, which the host had no part in, shows that the larger loss was the host's: its waiting, and Python's time for each launch, which the waiting leaves in full view.
# - Fusing is the second step, and it is the one that PyTorch's operators cannot take for you.
#
# These TFLOP/s count only real rows, and the time includes the routing, the sort and the sum.
#
# ## 10. What the library adds
#
# Open `tirx_kernels/moe/layers.py`, and follow `moe` to `_run_fused` and `_both_products`. They have your five steps: `kernels/route.py` strikes out winners by index, and `kernels/experts.py` is your `gather_swiglu`. (There, $T$ and $F$ are `M` and `I`, and a pick is a *pair*.) These are the differences, and their reasons.
#
# ### A sort without atomics
#
# In `kernels/plan.py`, each program stores a tally of its own chunk of the picks. A second kernel adds up the tallies of the chunks *before* its own, and so knows where its picks begin within each expert. That takes two launches where you have five, counting the fill and the copy.
#
# It is also *stable*: an expert's picks keep their order. The forward pass does not care, but the sum of exercise 6 runs over rows, so with a ticket machine the gradient's last bits would differ from run to run.
#
# ### Padding in memory
#
# You pad only in registers. The library starts every expert on a whole tile, and leaves the rows between unused. Its buffers have `most_tiles` tiles of rows; find your formula in `permutation.py`. Then no tile can hang over another expert's rows. That matters because TMA moves whole boxes, and can clip them only at a tensor's edge.
#
# ### Lab 4's GEMM for the second product
#
# That product's rows are contiguous and aligned, so on Hopper, when the groups are tall enough for tiles of 128 rows, it has TMA, warp roles and persistent blocks, in `tirx_kernels/gemm/grouped/hopper.py`.
#
# - One tile's stores then overlap the next one's loads, which counts when a tile has only $F/64 = 8$ steps.
# - A persistent block needs no spare programs and no search, either. Its tiles only move forward, so it walks along the experts as it goes, in `walk.py`.
# - The price is that TMA cannot scatter, so the results stay sorted, and the last kernel *gathers* each token's $k$ rows. Nor can Hopper's TMA gather, so in the first product, `kernels/hopper.py`, it brings only the weights, and `cp.async` brings the tokens.
#
# ### Tiles as tall as the groups
#
# The host does not know the counts, but it knows their mean, $P/E$. From that, `tilings.py` chooses tiles of 16, 64 or 128 rows. Lower tiles waste less on padding, and taller ones read an expert's weights less often.
#
# ### A backward pass
#
# Training needs the gate and up that fusing never stores. So when a gradient is wanted, `moe` takes the steps one by one.
#
# ## 11. When it does not help
#
# The last experiment also timed the library at other numbers of tokens, beside the dense layer of the same FLOPs.

# %%
print("tokens   experts in use   rows each    library      dense   ratio   weights, TB/s")
for T, times in sweep.items():
    busy, ours, dense = times["busy"], times["library"], times["dense"]
    print(
        f"{T:>6}{busy:17}{8 * int(T) / busy:12.0f}{ours:8.0f} µs{dense:8.0f} µs"
        f"{ours / dense:8.1f}{busy * 6 * 1024 * 512 / ours / 1e6:16.2f}"
    )

# %% [markdown]
# The promise was the knowledge of 64 experts for the time of 8. It is kept at the two ends, and broken in the middle. (A ratio under 1 is no miracle. The dense layer is plain PyTorch, whose gate and up go through memory.)
#
# One token reads the weights of 8 experts, as the dense layer does, and pays extra only for the bookkeeping. But a second token mostly picks *other* experts. A given expert is missed by $T$ tokens with the probability $(1 - k/E)^T$, which for 16 tokens is 12%, or somewhat more when the router has favourites.
#
# So a small batch already reads most of the 201 MB, up to eight times what the dense layer reads, and does very little with them. A weight is 2 bytes and does 2 FLOPs for each of its expert's rows, so
#
# $$\text{intensity} = \text{rows for each expert} = \frac{Tk}{E} \text{ FLOPs a byte.}$$
#
# The roofline's corner is at 295. The dense layer gets there with 295 tokens, and ours needs $E/k$ times as many, about 2400. Well below that, most of the time goes on reading the weights, which is why section 2's 98% of padding did little harm: the tensor cores had time to spare.
#
# **A mixture of experts saves FLOPs, not bytes,** and no kernel can change that. A server that generates one token each for 128 users is in the worst part of the table. What helps there is to make the weights smaller, as the next lab does, or to spread the experts over many GPUs and pool their users, so that each card reads fewer weights for more rows.
#
# ## 12. Where to go next
#
# **Grade the whole lab.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check lab6
# ```
#
# In a clone of the repository, `python grader/check.py lab6` does the same without activating `.venv`.
#
# **Read the library.** Section 10 has the way through `tirx_kernels/moe/`. In `tirx_kernels/gemm/grouped/`, `portable.py` has your `matmul_grouped` and `expert_gradients` in one kernel. Find how it, and `hopper.py`, give an empty expert a gradient of zeros.
#
# **Stretch.** Give your layer a backward pass. The gradient of a gather is a sum over each token's picks, and that of the weighted sum is a gather, so you have most of the kernels already: which is which? The gradient of a product's rows is a grouped GEMM with $W$ in place of $W^\top$, and that of its weights is exercise 6.
#
# What does SwiGLU's gradient need that exercise 7 never stored, and would you store it or compute it again? Check the whole against autograd on `loop_layer`, with an idle expert.
#
# **Further reading**
#
# - Noam Shazeer and others, [Outrageously Large Neural Networks: The Sparsely-Gated Mixture-of-Experts Layer](https://arxiv.org/abs/1701.06538), 2017.
# - William Fedus, Barret Zoph and Noam Shazeer, [Switch Transformers](https://arxiv.org/abs/2101.03961), 2021, on balancing the load and dropping tokens.
# - Trevor Gale and others, [MegaBlocks](https://arxiv.org/abs/2211.15841), 2022, on dropping none.
# - Shawn Tan and others, [Scattered Mixture-of-Experts Implementation](https://arxiv.org/abs/2403.08245), 2024, which fuses the gather and the scatter as you did.
