# %% [markdown]
# # Project 1: Convolution
#
# **The brief.** ResNet-50, a network that classifies images, does about half of its arithmetic in sixteen 3×3 convolutions, of seven different shapes. You are given a program that computes them correctly, and slowly. Find out why it is slow, and replace it by a kernel that reaches **0.8 of the speed of cuDNN**, NVIDIA's library for convolutions, on an H100. Then build one of the network's blocks round your kernel.
#
# A project differs from a lab in its order. A lab begins with a technique. Here you begin with a program, and go round a loop: *profile* it, *fix* the worst thing that the profile shows, and *measure* again.
#
# **By the end you will be able to**
#
# - see a convolution as a matrix product, and say what it costs to write that matrix down;
# - multiply by a matrix that exists only as a rule for finding its elements;
# - hand that rule to TMA, and choose a tile by counting waves;
# - decide which parts of a model deserve a kernel of your own, and leave the rest to a library.
#
# **Time:** four to six hours.
#
# **You need** lab 3's Triton GEMM and, for exercise 4, lab 4's `matmul_persistent`.
#
# **You do not need a GPU** for anything but the points for speed. Without one, the profiles count bytes, and the cells that take times say that they cannot.

# %%
import tilelang
import tilelang.language as T
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from IPython.display import display

from grader.notebook import account, check, measured, setup
from tirx_kernels import launch, toolchain, viz
from tirx_kernels.bench_suite import stopwatch
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, Epilogue, Ring, Roles, TileScheduler

device = setup()

# %% [markdown]
# ## 1. The problem
#
# An image inside a network has $H \times W$ pixels, and each pixel has $C$ numbers, its *channels*. A *filter* is a little image of 3×3 pixels, which are called its nine *taps*. Lay it over a 3×3 *window* of the image, multiply element by element and add up: that gives one number. A layer has $N$ filters and does this for every window, so its result is again an image, with $N$ channels.
#
# $$y[b, p, q, n] = \sum_{r=0}^{2} \sum_{s=0}^{2} \sum_{c=0}^{C-1} x[b,\ p \cdot \text{stride} + r - 1,\ q \cdot \text{stride} + s - 1,\ c] \cdot w[n, r, s, c]$$
#
# Here $b$ numbers the $B$ images of a batch. The $-1$ centres the window on its pixel. At the image's border the window hangs over, and what it finds there, the *padding*, counts as zero. With a *stride* of 2, only every second window is taken in each direction. So the result has $P = \lceil H / \text{stride} \rceil$ rows and $Q = \lceil W / \text{stride} \rceil$ columns.
#
# The channel is the last index of all three tensors, so a pixel's channels are neighbours in memory. This layout is called *channels last*, or NHWC. PyTorch's default has the channels before the rows, but we shall see why tensor cores prefer this one.
#
# **The contract** of every convolution here: `x` $[B, H, W, C]$ and `w` $[N, 3, 3, C]$ are contiguous bf16, and `stride` is 1 or 2. $B$, $H$ and $W$ are any positive numbers, $C$ is a multiple of 64, and $N$ of 8. No tensor has 2³¹ elements. The sum is fp32, and the result is bf16 $[B, P, Q, N]$.
#
# ## 2. The slow start
#
# For a fixed $n$, the formula is a dot product of length $9C$ between a window and a filter. Write each window out as one row of a matrix $A$, tap after tap, and all the dot products together are $A w^\top$: a GEMM, with $M = BPQ$ rows, $N$ columns and a depth of $K = 9C$. Making $A$ is called *unfolding*, or *im2col*, from "image to columns". Here is an image of 4×5 pixels, numbered, with one window marked.

# %%
viz.unfolding(4, 5, stride=2, marked=3)

# %% [markdown]
# With $C$ channels, each cell of the right picture is $C$ neighbouring elements. The column for one tap is just the padded image, shifted and thinned out by the stride, so nine slices make the whole matrix. The library does the product.

# %%
from tirx_kernels.gemm import gemm


def conv_unfolded(x, w, stride):
    _, H, W, _ = x.shape
    padded = F.pad(x, (0, 0, 1, 1, 1, 1))  # the last axis comes first: C, then W, then H
    taps = [padded[:, r : r + H : stride, s : s + W : stride] for r in range(3) for s in range(3)]
    unfolded = torch.cat(taps, dim=3)  # [B, P, Q, 9C]
    y = gemm(unfolded.flatten(0, 2), w.flatten(1).T)
    return y.unflatten(0, unfolded.shape[:3])


def conv_pytorch(x, w, stride):
    """On a GPU this is cuDNN. It wants the channels as axis 1, but `movedim` moves no data."""
    return F.conv2d(x.movedim(3, 1), w.movedim(3, 1), stride=stride, padding=1).movedim(1, 3)


def layer(B, side, C, where="cpu"):
    x = torch.randn(B, side, side, C, device=where)
    w = torch.randn(C, 3, 3, C, device=where) / (9 * C) ** 0.5
    return x.bfloat16(), w.bfloat16()


x, w = layer(2, 14, 64, device)
truth = conv_pytorch(x.double(), w.double(), 1)
error = (conv_unfolded(x, w, 1) - truth).norm() / truth.norm()
print(f"Relative error {error:.1e}; rounding to bf16 alone makes about 1.7e-03.")

# %% [markdown]
# It is right, and its GEMM is as fast as cuBLAS's. **Predict:** of all the bytes that it moves, what share is the image, the filters and the result, the three things that *must* be moved?
#
# ## 3. Profile
#
# `account` runs a function in the simulator and lists what it launches, with the bytes that each launch asks of global memory. It counts PyTorch's operators too.

# %%
x, w = layer(2, 14, 64)
moved = account(conv_unfolded, x, w, 1)
needed = 2 * x.nbytes + w.nbytes  # the result is as large as x
print(f"\n{moved / 1e3:.0f} KB are moved, and {needed / 1e3:.0f} KB must be.")

# %% [markdown]
# The `cat` writes every pixel nine times, and the GEMM reads all nine copies. (The GEMM also reads the filters once for each tile of rows. Those are small, and stay in the L2 cache.) Does it matter? That depends on the layer, so here is lab 1's roofline for all seven, with a batch of 128 and an H100's data sheet: 989 TFLOP/s and 3.35 TB/s. In ResNet, $N = C$.

# %%
BATCH = 128
LAYERS = [  # (H and W, C and N, stride)
    (56, 64, 1), (56, 128, 2), (28, 128, 1), (28, 256, 2), (14, 256, 1), (14, 512, 2), (7, 512, 1),
]  # fmt: skip


def name_of(side, C, stride):
    return f"{side}×{side}×{C}, stride {stride}"


print(
    f"{'The least µs (modelled) for':28}{'arithmetic':>11}{'x, w and y':>12}{'A, out and back':>17}"
)
for side, C, stride in LAYERS:
    M = BATCH * (side // stride) ** 2
    arithmetic = 2 * M * C * 9 * C / 989e6
    tensors = 2 * (BATCH * side**2 * C + 9 * C * C + M * C) / 3.35e6
    unfolding = 2 * 2 * M * 9 * C / 3.35e6
    print(f"{name_of(side, C, stride):28}{arithmetic:11.0f}{tensors:12.0f}{unfolding:17.0f}")

# %% [markdown]
# The network is designed so that every layer has the same FLOPs: where the side halves, the channels double. Only in the first two does moving the three tensors take as long as the arithmetic. But writing $A$ and reading it back takes longer than the arithmetic in all seven, and nine times as long in the first. No tuning of the GEMM can mend that.
#
# On a GPU, the profiler shows the same in time. It lists the kernels that ran, PyTorch's included.


# %%
def kernel_times(function, *inputs):
    function(*inputs)  # the first call compiles
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        function(*inputs)
        torch.cuda.synchronize()
    return [(e.key, e.device_time_total) for e in profiler.key_averages() if e.device_time_total]


def profile_start():
    return kernel_times(conv_unfolded, *layer(BATCH, 56, 64, "cuda"), 1)


for name, time in measured("project1.profile", profile_start, oldest_gpu=80):
    print(f"{time:7.0f} µs  {name[:85]}")

# %% [markdown]
# ## 4. The first fix: never write the matrix
#
# A GEMM does not need $A$ to lie in memory. It needs *pieces* of $A$ to arrive in shared memory, and does not care where they come from. Every element of $A$ is either an element of `x` or a zero, and its row and column say which. So the kernel can work that out as it loads. This is an *implicit GEMM*.
#
# Both of $A$'s indices are several indices in one, as hours, minutes and seconds are one count of seconds:
#
# $$m = (b P + p)\, Q + q \qquad\qquad k = (3 r + s)\, C + c$$
#
# Take the marked row of the picture, $m = 3$, where $P = 2$ and $Q = 3$. Dividing by $Q$ leaves $q = 0$ and gives 1, and dividing that by $P$ leaves $p = 1$ and gives $b = 0$. Tap 5 has $r = 1$ and $s = 2$. So it lies in row $1 \cdot 2 + 1 - 1 = 2$ and column $0 \cdot 2 + 2 - 1 = 1$ of the image: pixel 11, as drawn.
#
# ### Exercise 1 (derive): `unfolded_offset`
#
# Return, as an int, the place of $A[m, k]$ in `x.flatten()`, or $-1$ if that element is padding. The sizes are any positive ints, and `m` and `k` lie within the matrix.
#
# <details><summary>Hint 1</summary>
#
# `divmod` takes one index apart, from the fastest part to the slowest. Mind that $m$ counts pixels of the *result*, and that $P$ and $Q$ round up.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Find the row and the column in the image, by the formula of section 1, before you make one number of them.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Test the row and the column separately. Column $-1$ of row 2 has a perfectly good offset, but it is that of the last pixel of row 1.
#
# </details>


# %%
def unfolded_offset(m, k, H, W, C, stride):
    # BEGIN ANSWER
    P, Q = triton.cdiv(H, stride), triton.cdiv(W, stride)
    (b, pixel), (tap, c) = divmod(m, P * Q), divmod(k, C)
    row, col = pixel // Q * stride + tap // 3 - 1, pixel % Q * stride + tap % 3 - 1
    return ((b * H + row) * W + col) * C + c if 0 <= row < H and 0 <= col < W else -1
    # END ANSWER


# %%
if check(unfolded_offset):
    print("\nThe marked row:", [unfolded_offset(3, k, 4, 5, 1, 2) for k in range(9)])

# %% [markdown]
# That is several divisions, and a GPU has no instruction that divides integers: each takes a dozen others or more. Done for every element, they would take far longer than the products. Two observations make them nearly free.
#
# 1. **The rows of a tile never change.** A program takes its rows' $m$ apart once, before the loop.
# 2. **A step lies within one tap,** if its depth divides $C$. Then $r$ and $s$ are single numbers for the whole piece, and each of its rows is a run of neighbouring channels.
#
# The second is the reason for channels last. A row of 64 channels is 128 contiguous bytes, four whole sectors, wherever the window lies. With the channels first, a run would follow a row of the image: it would start one element off for two taps in three, break at each row's end, and skip every other element at stride 2.
#
# ### Exercise 2 (fill in): `conv_triton`
#
# This is lab 3's GEMM, with the loads of $A$ missing. Complete it, by the contract of section 1. To use the technique, it must be one Triton launch that multiplies bf16 on tensor cores without spills, and PyTorch may not pad or copy anything. It is compiled for an RTX 3090.
#
# <details><summary>Hint 1</summary>
#
# Before the loop, find three vectors of `BLOCK_M` values: each row's image, and the row and the column of its window's top left tap. Those two may be $-1$.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# In a step, the tap is `k // C` and the channels are `(k + depth) % C`. The addresses are a column of pixels plus a row of channels: `pixel[:, None] * C + channels[None, :]`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# The padding is only a mask, with `other=0`. It has five conditions: two on the row, two on the column, and `m < M`. None depends on the channel.
#
# </details>


# %%
@triton.jit
def conv_kernel(
    x_ptr, w_ptr, y_ptr, M, N, H, W, P, Q, stride,
    C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Programs that start together share their windows, so that those come from L2.
    tile_cols = tl.cdiv(N, BLOCK_N)
    m = tl.program_id(0) // tile_cols * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) % tile_cols * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    # BEGIN ANSWER
    image, top, left = m // (P * Q), m // Q % P * stride - 1, m % Q * stride - 1
    # STARTER
    # ...  # where each row's window lies
    # END ANSWER
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, 9 * C, BLOCK_K):
        # BEGIN ANSWER
        tap = k // C
        row, col = top + tap // 3, left + tap % 3
        inside = (m < M) & (row >= 0) & (row < H) & (col >= 0) & (col < W)
        pixel, channels = (image * H + row) * W + col, (k + depth) % C
        a = tl.load(x_ptr + pixel[:, None] * C + channels[None, :], mask=inside[:, None], other=0)
        # STARTER
        # a = ...  # A[m, k : k + BLOCK_K]
        # END ANSWER
        b = tl.load(w_ptr + n[None, :] * 9 * C + k + depth[:, None], mask=n[None, :] < N, other=0)
        acc = tl.dot(a, b, acc)
    within = (m[:, None] < M) & (n[None, :] < N)
    tl.store(y_ptr + m[:, None] * N + n[None, :], acc.to(tl.bfloat16), mask=within)


def conv_triton(x, w, stride):
    (B, H, W, C), N = x.shape, len(w)
    P, Q = triton.cdiv(H, stride), triton.cdiv(W, stride)
    y, M = x.new_empty(B, P, Q, N), B * P * Q
    block_m, block_n = 128, 128 if N > 64 else 64
    conv_kernel[(triton.cdiv(M, block_m) * triton.cdiv(N, block_n),)](
        x, w, y, M, N, H, W, P, Q, stride, C, block_m, block_n, 64, num_warps=8, num_stages=3
    )
    return y


# %%
triton_verdict = check(conv_triton)
if triton_verdict:
    print(
        f"\n{account(conv_triton, x, w, 1) / 1e3:.0f} KB are moved, where the start moved {moved / 1e3:.0f}."
    )

# %% [markdown]
# One launch is left, and it writes only the result. It still *asks* for every pixel nine times. But now the nine requests are for one address, and they come from one program or its neighbours, moments apart. The first fetches the pixel from device memory, and the other eight find it in L2. The nine copies in $A$ had nine addresses, and for the first layer they came to 462 MB, which no cache holds.
#
# Counts do not show everything, so read the compiled code too. Triton loads 16 bytes at a time, and pipelines the load, only where it can *prove* that a run of addresses is contiguous and aligned.

# %%
if triton_verdict:
    with toolchain.compiling("sm_86") as kernels:
        conv_triton(*layer(2, 8, 128), 1)
    print(f"{kernels[0].registers} registers a thread (compiled, not run)")
    for opcode, count in kernels[0].opcodes.items():
        if "global" in opcode:
            print(f"{count:3} x {opcode}")

# %% [markdown]
# Every load should be a `cp.async`. If you see `ld.global.b16`, the proof has failed, and your windows arrive two bytes at a time. It is easily lost: Triton 3.6 and 3.7 find it for `(k + depth) % C`, but not for `k % C + depth`, which is the same thing. `tl.multiple_of(k % C, BLOCK_K)` tells it what you know.
#
# ## 5. Profile again: the shape of the work
#
# What remains is a GEMM, so what can still go wrong is what went wrong in lab 4. One thing is the threads' clerical work, which is heavier than ever: a mask and an address for each row in each step. The other is new. The products of the labs were 4096³, but these are as narrow as $N = 64$ and as short as $M = 6272$.
#
# Recall that a card works through tiles in *waves*, one tile to an SM, and that a wave which is half empty takes as long as a full one. A tile that hangs over the matrix's edge takes as long as a whole one, too.
#
# ### Exercise 3 (derive): `useful_share`
#
# An $M \times N$ result is cut into tiles of `block_m` × `block_n`, for `sms` SMs that take one tile at a time. Return, as a float, the result's elements as a share of those that the card could have computed in the same number of waves.
#
# <details><summary>Hint 1</summary>
#
# Count the tiles, then the waves. Three divisions round up.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# A full wave computes `sms` whole tiles.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# With tiles of 128×256, the last layer has $49 \times 2 = 98$ whole tiles. On 132 SMs that is one wave, and the share is $98 / 132$.
#
# </details>


# %%
def useful_share(M, N, block_m, block_n, sms):
    # BEGIN ANSWER
    waves = triton.cdiv(triton.cdiv(M, block_m) * triton.cdiv(N, block_n), sms)
    return M * N / (waves * sms * block_m * block_n)
    # END ANSWER


# %%
if check(useful_share):
    shapes = [(128, 64), (256, 64), (128, 128), (192, 128), (128, 256)]
    print(f"\n{'On 132 SMs':24}", *(f"{f'{m}×{n}':>8}" for m, n in shapes))
    for side, C, stride in LAYERS:
        shares = (useful_share(BATCH * (side // stride) ** 2, C, *shape, 132) for shape in shapes)
        print(f"{name_of(side, C, stride):24}", *(f"{share:8.2f}" for share in shares))
    print(f"{'FLOPs for a byte loaded':24}", *(f"{m * n / (m + n):8.0f}" for m, n in shapes))

# %% [markdown]
# Lab 4's winner, 128×256, wastes a quarter of the card or more on every one of these layers. Small tiles waste little, but the last line is their price: they do less for each byte that they load. So look for the largest tile whose share is near 1. It need not be a power of two. A `wgmma` takes 64 rows, so three warpgroups make a tile of 192.
#
# ## 6. The second fix: let TMA find the windows
#
# Lab 4 took the clerical work from the threads and gave it to TMA. An ordinary TMA load will not do here, since it fetches a box, and our tile's pixels run over the end of a row into the next, and on into the next image.
#
# But convolution matters enough that the engine has a second mode for it. The descriptor also holds the stride and the padding, and an instruction gives a first window, a tap and a first channel. The engine then walks from window to window, fetches that tap of each, and writes zeros for the padding and for rows past the last image. It is your `unfolded_offset`, in hardware.
#
# | You write | It means |
# |---|---|
# | `T.im2col(X, tile, row, k, 3, stride, 1, 1, annotations={"barrier": bar})` | What `T.tma_copy(A[piece(row, block_m), piece(k, block_k)], tile, barrier=bar)` would do if $A$ existed. `X` is the whole $[B, H, W, C]$ tensor. The shape of `tile` gives `block_m` and `block_k`, which must divide $C$. The last four numbers are the window's side, the stride, the distance between taps, and the padding. |
# | `T.wgmma_gemm(a, b, acc, transpose_B=True, ...)` | Multiply by a piece `b` that is stored `[block_n, block_k]`, as the filters are. |
# | `Roles(warpgroups=3)` | Three consumer warpgroups. `block_m` must be a multiple of 64 times their number. |
#
# The other two tensors need nothing new. `w.view(N, 9 * C)` and `y.view(M, N)` are ordinary matrices, and `Ring`, `TileScheduler` and `Epilogue` are as in section 8 of lab 4.
#
# ### Exercise 4 (modify): `conv_hopper`
#
# Replace the slow start below by your `matmul_persistent`, turned into a convolution. To use the technique it must be one launch that loads with TMA and multiplies with `wgmma`, without spills and without copies by PyTorch. The grader simulates a card of 2 SMs.
#
# On an H100 or H200 it is timed beside cuDNN on the seven layers, with a batch of 128. It passes if the geometric mean of the seven ratios is at least **0.8**. As in lab 4, let `check` be the first to run it on a GPU, since a wrong barrier hangs.
#
# <details><summary>Hint 1</summary>
#
# Make all sizes and the stride arguments of the builder, so that each layer gets a kernel of its own: `T.im2col` needs to know them. Of the kernel's body, only the producer's two copies, the shape of `b_shared` and `transpose_B` change.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# `T.im2col` counts in tiles and steps, not in elements. Give it the tile's `row`, and the step `k` within this tile, not the ring's step.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Take the tile from your table: one for $N \le 64$, and one for the rest. Four stages fit either. With bands of 1, the tiles that share windows run at the same time. Pass the number of steps as a `T.int32` argument of the kernel, or the compiler unrolls all 72 of the producer's.
#
# </details>


# %%
BF16 = "bfloat16"


def piece(index, size):
    """The index-th run of `size` rows or columns."""
    return slice(index * size, index * size + size)


# BEGIN ANSWER
# (block_m, block_n, warpgroups, stages). With a batch of 128, both fill an H100's waves.
NARROW, WIDE = (256, 64, 2, 4), (192, 128, 3, 4)
DEPTH = 64  # channels in a step: one row of TMA's widest swizzle


@tilelang.jit(pass_configs=HAND_SYNCHRONISED)
def build_conv(B, H, W, C, N, stride, blocks, block_m, block_n, warpgroups, stages):
    M, roles = B * triton.cdiv(H, stride) * triton.cdiv(W, stride), Roles(warpgroups)

    @T.macro
    def fetch_windows(X, Filters, a_shared, b_shared, ring, tiles, steps):
        for wave in T.serial(tiles.waves):
            _, row, col = tiles.locate(wave)
            for k in T.serial(steps):
                step = wave * steps + k
                slot = ring.slot(step)
                ring.acquire(step)
                T.im2col(
                    X, a_shared[slot, :, :], row, k, 3, stride, 1, 1,
                    annotations={"barrier": ring.landed(step)},
                )  # fmt: skip
                T.tma_copy(
                    Filters[piece(col, block_n), piece(k, DEPTH)], b_shared[slot, :, :],
                    barrier=ring.landed(step),
                )  # fmt: skip
                ring.publish(step)

    @T.macro
    def apply_filters(a_shared, b_shared, acc, ring, first, steps):
        for k in T.serial(steps):
            slot = ring.slot(first + k)
            ring.wait(first + k)
            T.wgmma_gemm(
                a_shared[slot, :, :], b_shared[slot, :, :], acc,
                transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=k == 0,
            )  # fmt: skip
            T.wait_wgmma(1)
            if k > 0:
                ring.release(first + k - 1)
        T.wait_wgmma(0)
        ring.release(first + steps - 1)

    @T.prim_func
    def convolution(
        X: T.Tensor((B, H, W, C), BF16),
        Filters: T.Tensor((N, 9 * C), BF16),
        Y: T.Tensor((M, N), BF16),
        steps: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            a_shared = T.alloc_shared((stages, block_m, DEPTH), BF16)
            b_shared = T.alloc_shared((stages, block_n, DEPTH), BF16)
            acc = T.alloc_fragment((block_m, block_n), "float32")
            ring, epilogue = Ring(stages, roles), Epilogue(block_m, block_n, BF16, roles)
            tiles = TileScheduler(T.ceildiv(M, block_m), T.ceildiv(N, block_n), 1, blocks, 1)
            if roles.is_consumer():
                roles.take_registers()
                for wave in T.serial(tiles.waves):
                    _, row, col = tiles.locate(wave)
                    apply_filters(a_shared, b_shared, acc, ring, wave * steps, steps)
                    epilogue.store(acc, Y, row * block_m, col * block_n)
                epilogue.drain()
            else:
                roles.give_registers()
                if roles.is_producer():
                    fetch_windows(X, Filters, a_shared, b_shared, ring, tiles, steps)

    return convolution


# STARTER
# # Your builder goes here.
#
#
# END ANSWER
def conv_hopper(x, w, stride):
    # BEGIN ANSWER
    (B, H, W, C), N = x.shape, len(w)
    y = x.new_empty(B, triton.cdiv(H, stride), triton.cdiv(W, stride), N)
    tiling = NARROW if N <= 64 else WIDE
    kernel = build_conv(B, H, W, C, N, stride, launch.target(x).sms, *tiling)
    kernel(x, w.view(N, 9 * C), y.view(-1, N), 9 * C // DEPTH)
    return y
    # STARTER
    # return conv_unfolded(x, w, stride)
    # END ANSWER


# %%
hopper_verdict = check(conv_hopper)

# %% [markdown]
# ## 7. Measure
#
# A mean can hide a bad layer, so look at all seven. `cudnn.benchmark` lets cuDNN try its algorithms and keep the fastest, as a training script would: a peer must be raced at its best.


# %%
def by_layer():
    torch.backends.cudnn.benchmark = True
    functions = {"cuDNN": conv_pytorch, "unfolded": conv_unfolded}
    if triton_verdict:
        functions["conv_triton"] = conv_triton
    if hopper_verdict.checks["correct"] == "passed" and torch.cuda.get_device_capability()[0] == 9:
        functions["conv_hopper"] = conv_hopper
    times = {}
    for side, C, stride in LAYERS:
        inputs = (*layer(BATCH, side, C, "cuda"), stride)
        calls = {name: lambda f=f, inputs=inputs: f(*inputs) for name, f in functions.items()}
        race = stopwatch.race(calls, rounds=12)
        times[name_of(side, C, stride)] = {name: time.median for name, time in race.items()}
    return times


times = measured("project1.layers", by_layer, oldest_gpu=80)
names = list(next(iter(times.values())))
print(f"{'µs':24}", *(f"{name:>12}" for name in names))
for shape, row in times.items():
    print(f"{shape:24}", *(f"{row[name]:12.0f}" for name in names))
ratios = torch.tensor([[row["cuDNN"] / row[name] for name in names] for row in times.values()])
means = ratios.log().mean(0).exp().tolist()
display(viz.ladder(dict(zip(names, means, strict=True)), "Over the seven layers", peer="cuDNN"))

# %% [markdown]
# Hold your times against the table of section 3. Expect the first layer to be the furthest from its roofline, for cuDNN too. With only 64 filters, a window that has been fetched serves few products, so the limit is the path from L2 to the tensor cores, which the roofline leaves out. And its tiles have just nine steps each, so the pause for the epilogue comes round often.
#
# ## 8. Put it to work
#
# ResNet-50 is a stack of *bottleneck blocks*. A block narrows the channels from $4C$ to $C$, does its 3×3 convolution where that is cheap, widens again, and adds its own input. The narrowing and the widening are convolutions with a window of 1×1. After each convolution come a bias for each channel and a ReLU, $\max(0, \cdot)$. (In training there is a batch normalisation too. For inference it is folded into the filters and the bias.)
#
# Unfolding with a window of one pixel changes nothing. With the channels last, `x.flatten(0, 2)` *is* the matrix $A$, and the convolution is a plain GEMM, which the library already does well. Write only the kernels that you cannot get.
#
# ### Exercise 5 (compose): `bottleneck`
#
# The function below works. Make it fast, with the library's `gemm` for the 1×1 layers, your `conv_triton` for the 3×3 layer, and a kernel of your own for the rest. `x` is $[B, H, W, 4C]$; `w1` is $[C, 4C]$, `w2` is $[C, 3, 3, C]$ and `w3` is $[4C, C]$; each bias has one value for each filter. All are contiguous bf16, and $C$ is a multiple of 64.
#
# PyTorch may not compute or copy. To use the technique, each layer may write its result twice at most: once as a product, and once finished. It is compiled for an RTX 3090, which has no TMA. So `conv_hopper` cannot serve here. To try it, copy `bottleneck` under another name.
#
# <details><summary>Hint 1</summary>
#
# Count the rows of `account`'s table that are elementwise. One kernel, launched three times, can replace them all.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Treat the product as a flat array. The channel of element `i` is `i % channels`. Add in fp32, and round once.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# A Triton kernel may be given `None` for a pointer, and `if skip_ptr is not None:` is then decided when it is compiled. The kernel may overwrite the product, which is yours, but never `x`.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def finish_kernel(y_ptr, bias_ptr, skip_ptr, count, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(y_ptr + at, mask=at < count).to(tl.float32) + tl.load(bias_ptr + at % CHANNELS)
    if skip_ptr is not None:
        total += tl.load(skip_ptr + at, mask=at < count)
    tl.store(y_ptr + at, tl.maximum(total, 0).to(tl.bfloat16), mask=at < count)


def finish(y, bias, skip=None):
    """relu(y + bias + skip), in place."""
    finish_kernel[(triton.cdiv(y.numel(), 2048),)](y, bias, skip, y.numel(), len(bias), 2048)
    return y


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def bottleneck(x, w1, b1, w2, b2, w3, b3):
    def conv1x1(images, filters):
        return gemm(images.flatten(0, 2), filters.T).unflatten(0, images.shape[:3])

    # BEGIN ANSWER
    hidden = finish(conv1x1(x, w1), b1)
    hidden = finish(conv_triton(hidden, w2, 1), b2)
    return finish(conv1x1(hidden, w3), b3, x)
    # STARTER
    # hidden = torch.relu(conv1x1(x, w1) + b1)
    # hidden = torch.relu(conv_unfolded(hidden, w2, 1) + b2)
    # return torch.relu(conv1x1(hidden, w3) + b3 + x)
    # END ANSWER


# %%
if check(bottleneck).status != "failed":
    shapes = [(1, 14, 14, 256), (64, 256), (64,), (64, 3, 3, 64), (64,), (256, 64), (256,)]
    block = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    print(f"\n{account(bottleneck, *block, arch='sm_86') / 1e3:.0f} KB are moved.")

# %% [markdown]
# Once that passes, profile it one last time. The elementwise kernel does next to no arithmetic, and yet it writes as many bytes as the three convolutions together. The loop has come round again, and the next fix is lab 3's fused epilogue.
#
# ## 9. When it does not help
#
# An implicit GEMM is only as good as the GEMM inside it.
#
# - **Few channels.** ResNet's very first layer sees a photograph, with $C = 3$. A pixel is 6 bytes, which TMA cannot address, and a step of 64 channels would be 95% zeros. Such a layer is padded to 4 or 8 channels and given a kernel of its own.
# - **No sum over channels.** In a *depthwise* convolution, each channel has its own 3×3 filter. That is 18 FLOPs for each 4 bytes moved, far to the left of the roofline's corner. It is a stencil, and the subject of project 2.
# - **One image.** With $B = 1$, the last layer has $M = 49$: four tiles of 192×128, for 132 SMs. Try it in your `useful_share`. The work must then be split along $K$, as the library's GEMM does.
#
# ## 10. Where to go next
#
# **Grade the whole project.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check project1
# ```
#
# In a clone of the repository, `python grader/check.py project1` does the same without activating `.venv`.
#
# **Read the library.** `tirx_kernels/gemm/tilings.py` chooses a tile by counting waves, as you did, and weighs each by a measured time for a step. `tirx_kernels/mla/hopper_gathering.py` fills a ring with rows that no descriptor can describe.
#
# **Stretch.**
#
# - Add the bias and the ReLU to `acc` before your convolution stores it.
# - The first layer's filters take 72 KB, and every tile loads them again. Load them once for each block, and keep only windows in the ring. What share of the bytes does that save?
# - Give it a backward. At stride 1, the gradient of `x` is a convolution of the gradient of `y`: with which filters? The gradient of `w` is a GEMM whose long sum runs over $M$.
#
# **Further reading**
#
# - Sharan Chetlur and others, "cuDNN: Efficient Primitives for Deep Learning", 2014, is the paper behind your peer.
# - NVIDIA's [PTX ISA](https://docs.nvidia.com/cuda/parallel-thread-execution/) defines the `im2col` mode of `cp.async.bulk.tensor`.
