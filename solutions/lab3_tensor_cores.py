# %% [markdown]
# # Lab 3: Tensor cores
#
# An H100 can do 67 trillion floating-point operations a second with the instructions that ordinary code compiles to. It can do 989 trillion with one special instruction that multiplies small matrices. This lab is about the other 93% of the chip: why it is there, what it demands of you, and how to reach it from a page of Python.
#
# **By the end you will be able to**
#
# - explain from two counts, instructions issued and bytes moved, why tensor cores exist;
# - say which thread holds which element of a matrix, and lay out shared memory to feed them;
# - write a bf16 matrix product in Triton and in TileLang, and show from the compiled code that it uses tensor cores;
# - keep a low-precision computation accurate, and fuse the next operation into it.
#
# **Time:** two sittings of two to three hours. Sections 1 to 6 are the hardware and Triton. Sections 7 to 13 are precision, fusion and TileLang.
#
# **You need** labs 0 to 2, or else Python, a little PyTorch, and these words from them.
#
# - A *kernel* is a function that runs on the GPU, launched as a *grid* of *blocks* (Triton calls a block a *program*).
# - A block is a few hundred *threads*, which execute in groups of 32 called *warps*; a thread's position in its warp is its *lane*.
# - A block runs on one of the chip's *multiprocessors* (SMs).
# - Each thread has private *registers*, each block has a fast scratchpad called *shared memory*, and all blocks see the large, slow *global memory* through the *L2 cache*.
#
# **You do not need a GPU.** Without one, your kernels run in a simulator and are compiled by the real compilers, so everything except their speed is checked. Run the cells in order. After each exercise stands a `check` cell, which grades your code as you last ran it.

# %%
import re
from collections import Counter

import tilelang
import tilelang.language as T
import torch
import triton
import triton.language as tl
from IPython.display import display

from grader.notebook import check, setup
from grader.speed import target_for
from tirx_kernels import sim, toolchain, viz
from tirx_kernels.bench_suite import results, stopwatch
from tirx_kernels.gemm import gemm
from tirx_kernels.toolchain import cutile, fragments, mma

device = setup()

# %% [markdown]
# ## 1. The wall
#
# Our subject is the general matrix multiplication, or *GEMM*: $C = AB$ with $A$ of shape $[M, K]$ and $B$ of shape $[K, N]$.
#
# $$C_{mn} = \sum_{k=0}^{K-1} A_{mk} B_{kn}$$
#
# Each of the $MN$ results takes $K$ multiplications and $K$ additions, so the product costs $2MNK$ floating-point operations (*FLOPs*). A GPU does one multiplication and one addition in a single *fused multiply-add* instruction, the FMA.
#
# The best that FMAs can do is a kernel that keeps tiles in shared memory and a small patch of $C$ in each thread's registers. Lab 2 built one, and the library's fp32 `gemm` is another. The next cell times it beside cuBLAS, NVIDIA's own library, or shows a recorded run if you have no GPU. (A TFLOP/s is $10^{12}$ FLOPs a second.)

# %%
recorded = results.recorded()
card = torch.cuda.get_device_name() if device == "cuda" else f"{recorded['gpu']} (recorded)"


def microseconds(m, n, k, dtype):
    """The time of one product in the library and in cuBLAS."""
    if device == "cpu":
        case = results.by_case(recorded)[f"{m}x{n}x{k} {dtype}"]
        return case["microseconds"], case["peers"]["cuBLAS"]
    kind = {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    a, b = (torch.randn(shape, device=device, dtype=kind) for shape in [(m, k), (k, n)])
    times = stopwatch.race({"library": lambda: gemm(a, b), "cuBLAS": lambda: a @ b}, rounds=12)
    return times["library"].median, times["cuBLAS"].median


FLOPS = 2 * 4096**3
fp32_times = microseconds(4096, 4096, 4096, "fp32")
print(f"4096 x 4096 x 4096 in fp32 on {card}")
for name, time in zip(["library", "cuBLAS"], fp32_times, strict=True):
    print(f"  {name:8}{time:8.0f} µs {FLOPS / time / 1e6:6.1f} TFLOP/s")

# %% [markdown]
# On an H100 both reach about three quarters of 67 TFLOP/s, and no cleverness will take either past that figure. The limit is not memory. It is the rate at which the chip can *start* instructions.
#
# An SM has four *warp schedulers*. In each clock cycle, each can issue one instruction for one warp. If that instruction is an FMA, 32 threads do 2 FLOPs each. With 132 SMs at 1.98 GHz:
#
# $$132 \times 4 \times 32 \times 2 \times 1.98 \cdot 10^9 = 67 \cdot 10^{12} \text{ FLOP/s}$$
#
# And that assumes that *every* instruction is an FMA. Each load, address calculation and branch takes a turn that an FMA could have had.
#
# **Predict.** We will store the matrices in a 16-bit format, which halves their bytes. How much faster will the same product be: the same, twice, five times, fifteen times? Write down a number and a reason. Section 11 has the measurement.
#
# ## 2. Why tensor cores exist
#
# To go faster, one instruction must do more. A *tensor core* is a unit, four to an SM, that multiplies two small matrices and adds the product to a third, the *accumulator*: $D = AB + C$. Those are NVIDIA's letters: $C$ is the running sum as it goes in, and $D$ the same sum as it comes out. In a GEMM they are the same registers, and end up as a piece of our result.
#
# The basic instruction, `mma.sync`, multiplies a 16×16 matrix by a 16×8 one. That wins twice.
#
# **It wins on issue rate.** One `mma.sync` does $2 \cdot 16 \cdot 8 \cdot 16 = 4096$ FLOPs, where a warp's FMA does 64. The scheduler now has turns to spare for loads and addresses.
#
# **It wins on data movement.** An FMA reads three registers and writes one: 16 bytes moved for 2 FLOPs, or 8 bytes a FLOP. Moving a number across a chip costs more energy than multiplying it, and a GPU's speed is capped by its power.
#
# In a matrix product, each element of $A$ is needed by a whole row of results and each element of $B$ by a whole column, so a tensor core fetches an element once and wires it to many multipliers. One `mma.sync` reads 512 bytes of $A$, 256 of $B$ and 512 of $C$, and writes 512: that is 1792 bytes for 4096 FLOPs, or 0.44 bytes a FLOP, eighteen times fewer.
#
# Both wins come from one fact: an $n \times n$ product does $2n^3$ operations on only $3n^2$ numbers. The larger the piece, the more work each fetched byte supports. That ratio, FLOPs per byte, is called *arithmetic intensity*, and it matters at every level of the memory system.
#
# ### The same idea, one level up
#
# A block computes one *tile* of $C$. It walks along $K$, and at each step loads a piece of $A$ and a piece of $B$, multiplies them, and adds the product to its accumulator.

# %%
viz.tiling(size=(440, 470, 300), tile=(128, 128, 64))

# %% [markdown]
# ### Exercise 1 (derive): `tile_intensity`
#
# A block owns a tile of `block_m` × `block_n` results. In one step it loads a `block_m` × `block_k` piece of $A$ and a `block_k` × `block_n` piece of $B$, at 2 bytes an element, and multiplies them. Return the FLOPs that it does per byte that it loads, as a float. Ignore the final store. You are not given `block_k`: find out why you do not need it.
#
# <details><summary>Hint 1</summary>
#
# Count the FLOPs of one step first. It is a small GEMM, so the formula of section 1 applies.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The step loads `block_m * block_k + block_k * block_n` elements, of 2 bytes each.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Divide. A factor of `2 * block_k` stands above and below the line.
#
# </details>


# %%
def tile_intensity(block_m, block_n):
    # BEGIN ANSWER
    return block_m * block_n / (block_m + block_n)
    # END ANSWER


# %%
check(tile_intensity)

# %% [markdown]
# ### The roofline
#
# A kernel of intensity $I$, fed by a memory that delivers $W$ bytes a second, cannot do more than $I \cdot W$ FLOPs a second. Nor can it pass the peak $P$ of its arithmetic units. The bound $\min(P, I \cdot W)$, drawn against $I$, is the *roofline*. Left of the corner at $I = P/W$ a kernel is *memory-bound*; right of it, *compute-bound*.
#
# The markers show the most that square tiles could reach if every byte they load came from global memory. They assume bf16, a 16-bit format, so 2 bytes an element as in the exercise; in fp32 each would have half the intensity. The peaks are an H100's, from its data sheet.

# %%
H100_PEAKS, H100_TB_PER_S = {"bf16 tensor cores": 989, "fp32 FMA": 67}, 3.35
viz.roofline(
    H100_PEAKS,
    H100_TB_PER_S,
    {f"{side}×{side} tiles": (side / 2, side / 2 * H100_TB_PER_S) for side in (16, 64, 128, 256)},
    title="H100: a higher roof moves the corner to the right (modelled)",
)

# %% [markdown]
# Tensor cores raise the roof fifteen times and leave the slope where it was, so the corner moves from 20 FLOPs a byte to 295. To keep FMAs busy, a 64×64 tile of bf16 would be plenty, or a 128×128 tile of fp32. For tensor cores even 256×256 falls short, and that tile cannot be built. An SM has 65,536 registers of 4 bytes, for all its threads together, and the tile's 65,536 fp32 sums would fill every one.
#
# What closes the gap is the L2 cache. Blocks in the same row of tiles load the same pieces of $A$, and blocks in the same column the same pieces of $B$. If they run at about the same time, one of them fetches a piece from global memory and the rest find it in L2. So the plan for every fast GEMM is: **tiles as large as the registers allow, and neighbours that share.** From here on, the multiplying is the easy part. The work is in feeding it.
#
# ## 3. Three generations of one instruction
#
# Each generation of GPU has made the piece larger and taken the threads further out of the way.
#
# | | `mma.sync` | `wgmma` | `tcgen05.mma` |
# |---|---|---|---|
# | Architectures | `sm_80` (A100) and all later ones | `sm_90a` (H100, H200) only | `sm_100a`, `sm_103a` (B200, B300) |
# | Issued by | one warp | a *warpgroup* of four warps | a single thread |
# | A large 16-bit shape, M×N×K | 16×8×16 | 64×256×16 | 128×256×16 |
# | FLOPs in it | 4,096 | 524,288 | 1,048,576 |
# | $A$ and $B$ come from | registers | shared memory ($A$ may be in registers) | shared memory ($A$ may be in tensor memory) |
# | The accumulator lives in | registers | registers | *tensor memory*, a store of its own |
# | While it runs, the threads | wait for the result | go on, and wait later | go on, and wait later |
#
# Names such as `sm_90a` are *architectures*: the instruction sets that a compiler can target. The suffix `a` marks features that later chips need not keep, and indeed `wgmma` exists on Hopper (the H100's family) alone. The RTX 5090, `sm_120a`, is newer than the H100 and uses `mma.sync`.
#
# Nobody wants to write each kernel three times, and that is the case for *tile languages*. You say "multiply these two tiles", and the compiler picks the instruction. Here is about the smallest such kernel in Triton.
#
# - `tl.arange` makes a vector of indices.
# - `[:, None]` and `[None, :]` turn two vectors into a grid of addresses, as in NumPy.
# - `tl.dot` multiplies.
# - A parameter marked `tl.constexpr` is fixed at compile time, as a tile's size must be, so each new value compiles a new kernel.


# %%
@triton.jit
def one_tile(a_ptr, b_ptr, c_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    offsets = index[:, None] * SIZE + index[None, :]  # row * width + column
    c = tl.dot(tl.load(a_ptr + offsets), tl.load(b_ptr + offsets))  # bf16 in, fp32 out
    tl.store(c_ptr + offsets, c)


a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device=device)
c = torch.empty(64, 64, device=device)
one_tile[(1,)](a, b, c, SIZE=64)  # a grid of one program
print("largest error:", (c - a.float() @ b.float()).abs().max().item())

# %% [markdown]
# A compiler turns this into *PTX*, NVIDIA's portable assembly language, and an assembler turns PTX into a chip's machine code, *SASS*. Neither step needs the chip. Inside `toolchain.compiling`, a launch is compiled for the architecture you name instead of being run, and we can look at what came out.

# %%
for arch in ["sm_80", "sm_90a", "sm_100a", "sm_120a"]:
    with toolchain.compiling(arch) as kernels:
        one_tile[(1,)](a.cpu(), b.cpu(), c.cpu(), SIZE=64)
    for opcode, count in kernels[0].opcodes.items():
        if opcode.startswith(("mma.", "wgmma.mma", "tcgen05.mma")):
            print(f"{arch:8} {count:3} x {opcode}")

# %% [markdown]
# One source gave three different instructions. Read the first: `m16n8k16` is the shape, and `f32.bf16.bf16.f32` the types of $D$, $A$, $B$ and $C$. Check the count, too. A 64×64×64 product is $4 \times 8 \times 4 = 128$ pieces of 16×8×16. The program has four warps that all run the same code, so the code holds 32.
#
# This is also how the grader decides whether you "use the technique". It never reads your source for that. It compiles the kernel that you launched and looks for these instructions.
#
# ## 4. Fragments: who holds what
#
# `mma.sync` takes its matrices from registers, but registers are private to a thread, and no thread holds a whole matrix. The 32 lanes of the warp each bring a few elements. A lane's share is its *fragment*, and the rule that says which lane holds which element is the *fragment layout*. It is fixed by the wiring. Put a number in the wrong lane and you get no error, only a different product.
#
# $A$ is 16×16, so each lane holds 256 / 32 = 8 elements, in *slots* 0 to 7. Each cell below is labelled `lane:slot`.

# %%
viz.fragment(mma.owner(mma.a_element, slots=8), (16, 16), "A of mma.sync.m16n8k16")

# %% [markdown]
# It looks scrambled until you see that it is one 8×8 pattern, repeated four times. In that pattern:
#
# - four consecutive lanes share a row, so lane $l$ has row `l // 4`;
# - each takes two neighbouring elements, which fill one 32-bit register, so lane $l$ has columns `2 * (l % 4)` and the one after it.
#
# Slots 0 and 1 are in the upper left 8×8, slots 2 and 3 in the lower left, and 4 to 7 in the right half. For example, lane 6 has row 1 and columns 4 and 5 in each quarter, so its slot 3 is element (8 + 1, 5). Find it in the picture.
#
# $B$ is 16×8 and uses the same pattern on its side: four lanes share a *column*. In both, a register's two elements are neighbours along $K$, the direction of the sum.

# %%
viz.fragment(mma.owner(mma.b_element, slots=4), (16, 8), "B of mma.sync.m16n8k16")

# %% [markdown]
# ### Exercise 2 (derive): `fragment_owner`
#
# The accumulator is 16×8, so each lane holds four of its elements. NVIDIA's manual gives the layout from the lane's side: slot `s` (0 to 3) of lane `l` is the element at
#
# ```
# row = l // 4 + 8 * (s // 2)
# col = 2 * (l % 4) + s % 2
# ```
#
# Often you need the opposite: to add a bias to column 5, or mask row 11, you must know who has it. Return the pair `(lane, slot)` that holds the element at `row` (0 to 15) and `col` (0 to 7). Use arithmetic, not a search.
#
# <details><summary>Hint 1</summary>
#
# `l // 4` is between 0 and 7. So what are `row % 8` and `row // 8`?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# In the same way, `col // 2` and `col % 2` each give you one part of `l` or of `s`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Put the parts together: `l = 4 * (l // 4) + l % 4` and `s = 2 * (s // 2) + s % 2`.
#
# </details>


# %%
def fragment_owner(row, col):
    # BEGIN ANSWER
    return 4 * (row % 8) + col // 2, 2 * (row // 8) + col % 2
    # END ANSWER


# %%
if check(fragment_owner):
    display(viz.fragment(fragment_owner, (16, 8), "The accumulator, from your function"))

# %% [markdown]
# Two things in this layout will return in attention kernels. A row of the accumulator is spread over just four lanes, so a row's sum or maximum needs only two exchanges between lanes. And the accumulator has the same pattern as the left half of $A$, so the result of one product can be the input of the next without leaving its registers.
#
# ## 5. Feeding the fragments: `ldmatrix` and swizzling
#
# Tiles arrive in shared memory row by row, and must get from there into that scattered layout. The instruction `ldmatrix` does it. It reads an 8×8 matrix of 16-bit values as eight rows of 16 bytes, and hands each lane its two elements: exactly the 8×8 pattern above. One `ldmatrix.x4` reads four such matrices, a whole fragment of $A$. We will call an aligned run of 16 bytes a *chunk*.
#
# Now there is a problem. Shared memory is made of 32 *banks*, each 4 bytes wide. Consecutive 4-byte words lie in consecutive banks, and after 128 bytes the banks come round again. Each bank can deliver one word a cycle. If one read needs several words from the same bank, they take turns: a *bank conflict*.
#
# A tile with `block_k = 64` has rows of $64 \times 2 = 128$ bytes, or eight chunks. So every row begins in bank 0, and chunk $c$ of *every* row lies in banks $4c$ to $4c + 3$. `ldmatrix` wants the same chunk of eight consecutive rows.

# %%
viz.swizzle_map({"Row-major": lambda row, chunk: chunk}, chunk=2)

# %% [markdown]
# All eight chunks queue at four banks while 28 stand idle. The read takes eight turns where one would do, and the tensor cores starve.
#
# One cure is *padding*: make each row one chunk longer, so that each starts four banks further on. That wastes an eighth as much again of scarce memory, and the hardware that reads shared memory on its own, such as `wgmma`, expects dense rows.
#
# The better cure costs no memory. Keep each chunk in its row, but store the chunks of each row in a different order. This is *swizzling*. Whoever writes the tile and whoever reads it apply the same rule, so nobody else can tell.
#
# ### Exercise 3 (derive): `swizzle`
#
# Return the place, 0 to 7, at which chunk `chunk` (0 to 7) of row `row` (0 to 31) is stored within its row. Any rule passes if it meets two conditions:
#
# 1. **Nothing is lost.** The eight chunks of a row go to eight different places.
# 2. **No conflicts.** One chunk number, taken from rows 0 to 7, lies in eight different places. The same holds for rows 8 to 15, and so on.
#
# <details><summary>Hint 1</summary>
#
# In an 8×8 table of rows against chunks, each place must appear once in every row and once in every column, as in a sudoku.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The place must depend on both `chunk` and `row % 8`. What if each row were shifted by one more than the last?
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Addition modulo 8 works. So does one bitwise operator, which needs no carry and undoes itself.
#
# </details>


# %%
def swizzle(row, chunk):
    # BEGIN ANSWER
    return chunk ^ (row % 8)
    # END ANSWER


# %%
if check(swizzle):
    display(viz.swizzle_map({"Row-major": lambda row, chunk: chunk, "Yours": swizzle}, chunk=2))

# %% [markdown]
# <details><summary>What the hardware does (open this once yours passes)</summary>
#
# It uses exclusive or: `chunk ^ (row % 8)`. In a byte address, the chunk is bits 4 to 6 and `row % 8` is bits 7 to 9, so the whole rule is `address ^ ((address >> 3) & 0x70)`: three gates. This is the *128-byte swizzle*. Hopper's *copy engine*, a unit that moves whole tiles between global and shared memory while the threads do other work, can apply it as it writes a tile, and `wgmma` undoes it as it reads.
#
# </details>

# %% [markdown]
# You will not write these layouts by hand in this lab, since both compilers choose them for you. But they explain the rules that the compilers impose: why tile sizes are multiples of 16, why `block_k = 64` is so common, and why rows should be whole chunks.
#
# ## 6. A GEMM in Triton
#
# Three things separate `one_tile` from a real GEMM.
#
# **A grid.** We launch one program for each tile of $C$. `tl.program_id(0)` and `tl.program_id(1)` tell a program which tile is its own, and `triton.cdiv(x, y)` divides rounding up, so that the last partial tile gets a program too.
#
# **A loop over K.** `acc = tl.dot(a, b, acc)` adds a product to the accumulator, which stays in registers from the first step to the last.
#
# **Edges.** Tile sizes are powers of two that are fixed at compile time, but matrices come in any size. The hatched parts of the picture in section 2 hang over the edge. A *mask* is a tile of booleans that switches off those accesses: a masked store writes nothing, and a masked load gives the value `other`. Zero is the right filler here, because it adds nothing to a sum.
#
# Join two conditions with `&`, which works element by element, and put each in parentheses: `(rows < M) & (cols < N)`. Python binds `&` more tightly than `<`, so without them it would compute `M & cols` first.
#
# This example has all three, for a simpler job: the sum of each row of a matrix.


# %%
@triton.jit
def row_sums(x_ptr, out_ptr, M, K, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    total = tl.zeros((BLOCK_M,), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        inside = (rows[:, None] < M) & (depth[None, :] < K)
        x = tl.load(x_ptr + rows[:, None] * K + depth[None, :], mask=inside, other=0.0)
        total += tl.sum(x, axis=1)
    tl.store(out_ptr + rows, total, mask=rows < M)


x, sums = torch.ones(5, 100, device=device), torch.empty(5, device=device)
row_sums[(triton.cdiv(5, 4),)](x, sums, 5, 100, BLOCK_M=4, BLOCK_K=32)
sums

# %% [markdown]
# ### Exercise 4 (fill in): `matmul_triton`
#
# `matmul_triton(a, b)` takes contiguous bf16 tensors `a` $[M, K]$ and `b` $[K, N]$ and returns their product, bf16 $[M, N]$. $M$ is any positive number; $N$ and $K$ are multiples of 8. Sum in fp32 and round once. Replace each `...` in the kernel.
#
# The grader looks for three things, here and in every later exercise.
#
# - **Correct**, against float64, on awkward sizes as well as round ones.
# - **Uses the technique**: compiled for an H100, your Triton kernel multiplies bf16 on tensor cores, fits in shared memory, and does not *spill*. A thread has at most 255 registers, and what does not fit is spilled to slow memory.
# - **Fast enough**, if you have a GPU: at 4096³, 0.80 of our solution's speed passes and 0.97 is gold.
#
# Get it correct first. Then tune the launch. `num_warps` is the number of warps that share a tile, and so its accumulator. `num_stages` is the number of steps under way at once: while one is multiplied, the loads of the next ones are in flight, which hides the wait for memory. Each stage takes up to one copy of both pieces in shared memory. The starting values are timid. Use exercise 1 to decide which way to go.
#
# <details><summary>Hint 1</summary>
#
# Element `(row, col)` of a contiguous matrix with `width` columns is at `row * width + col`. The piece of `a` has rows `rows` and columns `depth`; the piece of `b` has rows `depth` and columns `cols`.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Each mask has two halves, one for each axis of its own tile. Both loads need the half along K, since the last step may hang over that edge. The piece of `a` would run on into the next row, and from the last row out of the tensor; the piece of `b` would leave it at once.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# For speed, try a 128×256 tile, `BLOCK_K = 32`, 8 warps and 4 stages. That is 128 accumulators a thread, and at most 4 × (128 + 256) × 32 × 2 bytes = 96 KB of shared memory, which every card since the A100 has.
#
# </details>


# %%
@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        # BEGIN ANSWER
        a_inside = (rows[:, None] < M) & (depth[None, :] < K)
        b_inside = (depth[:, None] < K) & (cols[None, :] < N)
        a = tl.load(a_ptr + rows[:, None] * K + depth[None, :], mask=a_inside, other=0.0)
        b = tl.load(b_ptr + depth[:, None] * N + cols[None, :], mask=b_inside, other=0.0)
        acc = tl.dot(a, b, acc)
        # STARTER
        # a = ...  # load a BLOCK_M x BLOCK_K piece
        # b = ...  # load a BLOCK_K x BLOCK_N piece
        # acc = ...  # add their product
        # END ANSWER
    # BEGIN ANSWER
    c_inside = (rows[:, None] < M) & (cols[None, :] < N)
    # STARTER
    # c_inside = ...  # which elements of this tile exist
    # END ANSWER
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc.to(tl.bfloat16), mask=c_inside)


def matmul_triton(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), dtype=torch.bfloat16, device=a.device)
    # BEGIN ANSWER
    block_m, block_n, block_k, warps, stages = 128, 256, 32, 8, 4
    # STARTER
    # block_m, block_n, block_k, warps, stages = 32, 32, 32, 4, 2
    # END ANSWER
    grid = (triton.cdiv(M, block_m), triton.cdiv(N, block_n))
    matmul_kernel[grid](
        a, b, c, M, N, K, block_m, block_n, block_k, num_warps=warps, num_stages=stages
    )
    return c


# %%
triton_verdict = check(matmul_triton)

# %% [markdown]
# Without a stopwatch you can still see what a tiling is worth. The simulator counts the bytes that your kernel asks for, and the compiler says what it costs in registers and shared memory. Change your tile sizes, run both cells again, and compare the counted intensity with your formula.


# %%
def examine(matmul, arch="sm_90a"):
    a, b = torch.randn(2, 512, 512, dtype=torch.bfloat16)
    with sim.simulate(arch) as records:
        matmul(a, b)
    with toolchain.compiling(arch) as kernels:
        matmul(a, b)
    for record, kernel in zip(records, kernels, strict=True):
        print(f"{kernel.name} for {arch}")
        print(f"  FLOPs per byte loaded: {record.matrix_flops / record.bytes_read:.0f} (simulated)")
        print(f"  registers: {kernel.registers} a thread, {kernel.spill_bytes} bytes spilled")
        print(
            f"  shared memory: {kernel.shared_bytes >> 10} of {kernel.arch.shared_bytes >> 10} KB"
        )
        print(f"  instructions: {kernel.instructions}")


if triton_verdict.checks["correct"] == "passed":
    examine(matmul_triton, "sm_80")
    examine(matmul_triton, "sm_90a")

# %% [markdown]
# On `sm_80` you should find `ldmatrix` feeding `mma`. On `sm_90a`, if your tile has 64 rows or more, `wgmma` takes the place of both, since it reads shared memory itself. (Any `ldmatrix` that remains there rearranges the finished tile for its store.) `cp.async` is the copy from global to shared memory that `num_stages` keeps in flight.
#
# That also explains why the same launch takes less shared memory on `sm_80`. There, the step being multiplied has already moved into registers, so Triton keeps `num_stages - 1` copies of the pieces. `wgmma` needs its step to stay in shared memory, and gets all `num_stages`.
#
# *This is a good place to end the first sitting.*
#
# ## 7. What the speed costs: precision
#
# A floating-point number is a sign, an *exponent* that sets its scale, and a *fraction* that holds its digits. A multiplier's area grows with the square of the number of digits, so tensor cores are fast partly because they take short numbers.

# %%
viz.number_formats()

# %% [markdown]
# With $p$ fraction bits, neighbouring numbers differ by between $2^{-p-1}$ and $2^{-p}$ of their size. Rounding to the nearest therefore errs by at most $2^{-p-1}$: 0.4% for bf16, 0.05% for fp16.
#
# The two 16-bit formats spend their bits differently. **fp16** has more digits, but overflows above 65,504. **bf16** keeps fp32's exponent, so whatever fits in fp32 fits, roughly, in bf16. That is why training uses it. **TF32** is what a tensor core makes of fp32 inputs: it ignores their last 13 bits. Triton's `tl.dot` does this to fp32 tiles unless you pass `input_precision="ieee"`, which gives up the tensor cores.
#
# Two or three digits are enough for the *inputs* of a neural network's products. They are not enough for a *running sum*. Watch:

# %%
for dtype in [torch.float32, torch.float16, torch.bfloat16]:
    total = torch.zeros((), dtype=dtype)
    for _ in range(5000):
        total += 1
    print(f"5000 ones added in {dtype}: {total.item():.0f}")

# %% [markdown]
# In bf16, the number after 256 is 258. The sum 257 lies halfway between, a tie goes to the neighbour whose last bit is even, and that is 256. So the sum stops there for ever.
#
# Even before it stalls, every addition rounds by a share of the *total*, not of the term. After $n$ additions with random errors, the damage is about $\sqrt{n}$ roundings instead of one. This is why tensor cores multiply in 16 bits but accumulate in 32. The rule for every kernel is: **load narrow, accumulate wide, round once.**
#
# ### Exercise 5 (debug): `gram`
#
# `gram(x)` takes contiguous bf16 `x` of shape $[B, L, 64]$ and returns bf16 $[B, 64, 64]$, holding $x_i^\top x_i$ for each of the $B$ items: how the 64 features correlate over $L$ tokens. `tl.trans` transposes a tile, so one load serves both sides of the product. The kernel below passed its author's test, at $L = 32$. On long sequences the results are a few percent off, and then much more.
#
# Run it as it is. The plot shows how its error grows, and `check` says why it fails, though the exercise counts as not started until you change the code. Then find the fault and mend it, keeping the tensor cores and the bf16 result, and draw the plot again. Its speed is not graded.
#
# <details><summary>Hint 1</summary>
#
# The error grows with the number of steps in the loop. What happens once a step?
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# What type does `acc` have? Follow `out_ptr.dtype.element_ty` back to the wrapper.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Make `acc` fp32, and convert to bf16 only in the store.
#
# </details>


# %%
@triton.jit
def gram_kernel(x_ptr, out_ptr, L, BLOCK_L: tl.constexpr):
    item, features = tl.program_id(0), tl.arange(0, 64)
    # BEGIN ANSWER
    acc = tl.zeros((64, 64), dtype=tl.float32)
    # STARTER
    # acc = tl.zeros((64, 64), dtype=out_ptr.dtype.element_ty)
    # END ANSWER
    for start in range(0, L, BLOCK_L):
        tokens = start + tl.arange(0, BLOCK_L)
        offsets = (item * L + tokens[:, None]) * 64 + features[None, :]
        x = tl.load(x_ptr + offsets, mask=tokens[:, None] < L, other=0.0)
        acc += tl.dot(tl.trans(x), x).to(acc.dtype)
    tl.store(out_ptr + (item * 64 + features[:, None]) * 64 + features[None, :], acc)


def gram(x):
    out = torch.empty((x.shape[0], 64, 64), dtype=x.dtype, device=x.device)
    gram_kernel[(x.shape[0],)](x, out, x.shape[1], BLOCK_L=32)
    return out


# %%
lengths = [32, 128, 512, 2048, 8192, 32768]
errors = {"gram, as it stands above": [], "the exact result, rounded once": []}
for length in lengths:
    x = torch.randn(1, length, 64, dtype=torch.bfloat16, device=device)
    exact = x.double().mT @ x.double()
    for curve, result in zip(errors.values(), [gram(x), exact.bfloat16()], strict=True):
        curve.append(((result - exact).norm() / exact.norm()).item())
viz.error_growth(lengths, errors)

# %%
check(gram)

# %% [markdown]
# The lesson for your own tests: a short $K$ hides this bug completely. Always include a long one.
#
# ### A first look at FP8
#
# From the H100 and the RTX 4090 on, tensor cores also take 8-bit floats, at twice the rate of bf16. The common format, *e4m3*, has 4 exponent bits and 3 fraction bits. Its largest value is 448 and its smallest above zero is $2^{-9} \approx 0.002$, so real data rarely fits as it comes.
#
# The remedy is a *scale*. Store $q = \text{round}(x / s)$ with $s = \max|x| / 448$, which uses the whole range, and keep $s$ beside it in fp32. If each row of $A$ and each column of $B$ has one scale, they come out of the sum,
#
# $$C_{mn} = s^A_m \, s^B_n \sum_k q^A_{mk} \, q^B_{kn},$$
#
# so the tensor cores work on the 8-bit codes, and the scales are applied once at the end. What matters is how many numbers share a scale. Here are small values, such as gradients, with a single outlier in row 0. We measure the error in the *other* rows.

# %%
x = 0.001 * torch.randn(64, 256)
x[0, 0] = 300.0
scales = {
    "no scale": torch.tensor(1.0),
    "one scale for the tensor": x.abs().max() / 448,
    "one scale for each row": x.abs().amax(dim=1, keepdim=True) / 448,
}
for name, scale in scales.items():
    restored = (x / scale).to(torch.float8_e4m3fn).float() * scale
    print(f"{name:26} error {(restored - x)[1:].norm() / x[1:].norm():6.1%}")

# %% [markdown]
# One outlier sets the scale for all who share it, and pushes them down to where e4m3 has no digits left. With a scale for each row, the error falls to the 2 or 3% that three fraction bits allow. Production kernels go further, with a scale for every 128 or even 16 elements.
#
# ## 8. Fusing an epilogue
#
# In a network, a product is rarely the end. A linear layer adds a bias and applies an activation: $\text{relu}(AB + \text{bias})$, where $\text{relu}(x) = \max(x, 0)$.
#
# Written as three PyTorch calls, that stores $C$, then loads and stores it, then loads and stores it again: five passes over $C$ where one would do. At 4096³ the four extra passes move $4 \times 4096^2 \times 2$ bytes, or 134 MB. At an H100's 3.35 TB/s that is up to 40 µs on top of a product of about 180 µs, for 0.02% more FLOPs.
#
# But when the loop over $K$ ends, the finished tile is sitting in registers. Anything done to it there costs no traffic at all. The code between the loop and the store is called the *epilogue*, and moving work into it is *fusion*. It is more accurate too, since the bias meets the fp32 sum and not its rounded copy.
#
# ### Exercise 6 (modify): `linear_relu`
#
# `linear_relu(a, b, bias)` takes `a` and `b` as in exercise 4 and a contiguous bf16 `bias` $[N]$. It returns bf16 $\text{relu}(AB + \text{bias})$, with the bias added to every row. Start from a copy of your kernel and wrapper, and **give the copied kernel a new name**.
#
# To use the technique, it must be one launch that stores each result once, on tensor cores and without spills. On a GPU it is timed as before.
#
# <details><summary>Hint 1</summary>
#
# The kernel needs one more pointer, and the loop does not change.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# This tile needs `bias[cols]`: a vector, with a mask of its own. `bias[None, :]` spreads it over the rows.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Convert the bias to fp32, add it, apply `tl.maximum(..., 0.0)`, and only then round to bf16.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def linear_relu_kernel(
    a_ptr, b_ptr, bias_ptr, c_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        a_inside = (rows[:, None] < M) & (depth[None, :] < K)
        b_inside = (depth[:, None] < K) & (cols[None, :] < N)
        a = tl.load(a_ptr + rows[:, None] * K + depth[None, :], mask=a_inside, other=0.0)
        b = tl.load(b_ptr + depth[:, None] * N + cols[None, :], mask=b_inside, other=0.0)
        acc = tl.dot(a, b, acc)
    bias = tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)
    result = tl.maximum(acc + bias[None, :], 0.0)
    c_inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], result.to(tl.bfloat16), mask=c_inside)


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def linear_relu(a, b, bias):
    # BEGIN ANSWER
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), dtype=torch.bfloat16, device=a.device)
    grid = (triton.cdiv(M, 128), triton.cdiv(N, 256))
    linear_relu_kernel[grid](a, b, bias, c, M, N, K, 128, 256, 32, num_warps=8, num_stages=4)
    return c
    # END ANSWER


# %%
check(linear_relu)

# %% [markdown]
# ## 9. A TileLang workshop
#
# Triton hides where data lives: you never asked for shared memory, yet your kernel uses it. TileLang is a tile language one step closer to the machine. You say which tiles are in shared memory and which in registers, and when they move. The compiler still works out layouts, swizzles and instructions. That extra control is what the library's fastest kernels need.
#
# ### Syntax
#
# Here is a whole TileLang program, which adds a bias to each row of a matrix.


# %%
@tilelang.jit(out_idx=[-1])  # the last parameter is the output: allocate it and return it
def build_add_bias(N, block_m=32, block_n=64):
    M = T.dynamic("M")  # known only at the call

    @T.prim_func
    def add_bias(
        X: T.Tensor((M, N), "bfloat16"),
        Bias: T.Tensor((N,), "bfloat16"),
        Y: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(M, block_m), T.ceildiv(N, block_n), threads=128) as (row, col):
            tile = T.alloc_fragment((block_m, block_n), "float32")
            T.copy(X[row * block_m, col * block_n], tile)
            for i, j in T.Parallel(block_m, block_n):
                tile[i, j] += Bias[col * block_n + j]
            T.copy(tile, Y[row * block_m, col * block_n])

    return add_bias


x = torch.zeros(3, 8, dtype=torch.bfloat16, device=device)
add_bias = build_add_bias(N=8)  # build once...
add_bias(x, torch.arange(8, dtype=torch.bfloat16, device=device))  # ...call like any function

# %% [markdown]
# There are two functions, and they run at different times. The outer one is ordinary Python that *builds* a kernel; its arguments are constants in that kernel. The inner one, under `@T.prim_func`, describes what the GPU does.
#
# | You write | It means |
# |---|---|
# | `with T.Kernel(x, y, threads=128) as (i, j)` | Launch a grid of `x` × `y` blocks of 128 threads. The body is the work of block `(i, j)`. |
# | `T.alloc_shared(shape, dtype)` | A tile in shared memory. |
# | `T.alloc_fragment(shape, dtype)` | A tile in registers, spread over the block's threads. It is not initialised: `T.clear(tile)` sets it to zero. |
# | `T.copy(X[r, c], tile)` | Copy the tile whose corner is `X[r, c]`, converting the type if needed. Past the edge of `X` it reads zeros and writes nothing, so **there are no masks to write**. |
# | `for i, j in T.Parallel(m, n)` | The iterations are independent. Share them among the threads. |
# | `for k in T.serial(n)` | An ordinary loop. |
# | `for k in T.Pipelined(n, num_stages=3)` | An ordinary loop whose copies the compiler starts early, as Triton's `num_stages` does. |
# | `T.gemm(a, b, acc)` | `acc += a @ b` on tensor cores, from two shared tiles into a fragment. |
#
# ### From blocks to threads
#
# `add_bias` never mentions a thread, yet its 32×64 tile lives in the registers of 128 of them. Deciding who holds what is *layout inference*. We can ask the compiler what it decided. In the picture, white lines separate one thread's elements from the next's.

# %%
viz.ownership(fragments.owners(build_add_bias(N=1024), "sm_80")["tile"], "add_bias: tile")

# %% [markdown]
# Nothing constrained this tile, so the compiler suited global memory: each thread takes a short run of neighbouring elements, which it can move with one wide access, and neighbouring threads take neighbouring runs.
#
# A `T.gemm` leaves no such freedom, because the instruction dictates the layout of its accumulator. Inference starts from those fixed points and spreads outward: a `T.Parallel` loop over an accumulator gives each iteration to the thread that already holds the element, and a shared tile that feeds a `T.gemm` gets the swizzle that suits it. Here is `one_tile` again, in TileLang.


# %%
@tilelang.jit(out_idx=[-1])
def build_one_tile(size):
    @T.prim_func
    def one_tile(
        A: T.Tensor((size, size), "bfloat16"),
        B: T.Tensor((size, size), "bfloat16"),
        C: T.Tensor((size, size), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a_shared = T.alloc_shared((size, size), "bfloat16")
            b_shared = T.alloc_shared((size, size), "bfloat16")
            acc = T.alloc_fragment((size, size), "float32")
            T.copy(A[0, 0], a_shared)
            T.copy(B[0, 0], b_shared)
            T.clear(acc)
            T.gemm(a_shared, b_shared, acc)
            T.copy(acc, C[0, 0])

    return one_tile


tile_kernel = build_one_tile(64)
for arch, instruction in [("sm_80", "mma.sync"), ("sm_90a", "wgmma")]:
    owners = fragments.owners(tile_kernel, arch)["acc"]
    display(viz.ownership(owners, f"one_tile: acc on {arch}, for {instruction}"))

# %% [markdown]
# With `mma.sync` the four warps take a square each. With `wgmma` they act as one warpgroup and take 16 rows each. But look at thread 0's elements in both: pairs of columns, in every eighth row and every eighth column. It is your `fragment_owner`, tiled.
#
# This also explains an error you may meet. If two operations demand different layouts of one fragment, or a tile does not divide among the warps, inference fails and the kernel does not compile, although its arithmetic is fine.
#
# ### The IR underneath
#
# The decorated function never runs on the GPU as Python. It is run once, on placeholders, to record a tree of loops, buffers and calls: an *intermediate representation*, or IR. TileLang uses *TIRx*, the IR of the TVM compiler, from which this course takes its name.

# %%
print(tile_kernel.prim_func.script())

# %% [markdown]
# Find your program in it.
#
# - Each tensor has gained *strides*, the distance in elements from one index to the next along each axis: `(64, 1)` is our `row * 64 + col`.
# - `T.Kernel` has become a loop that is bound to `blockIdx.x`.
# - Each allocation has a *scope*, `shared.dyn` or `local.fragment`.
# - Each tile operation is still a single call on *regions*: a corner, a code for reading (1), writing (2) or both (3), and the extents.
#
# The simulator that runs your kernels without a GPU evaluates exactly this tree.
#
# The compiler then *lowers* it, in a series of passes: it pipelines loops, infers layouts, expands each tile operation into code for one thread, and inserts *barriers*, at which each thread waits until its whole block has arrived. What comes out is CUDA C++, which `nvcc` compiles to PTX. Here are the lines that matter.

# %%
with toolchain.compiling("sm_80") as kernels:
    tile_kernel(a.cpu(), b.cpu())
for line in kernels[0].source.splitlines():
    if re.search(r"float acc|ldmatrix|mma_sync<|__syncthreads", line):
        line = re.sub(r"\(\(int\)(threadIdx\.x)\)|tl::DataType::", r"\1", line.strip())
        print(line[:106] + " …" * (len(line) > 106))

# %% [markdown]
# The 64×64 accumulator has become `float acc[32]` in each of 128 threads. There is a `__syncthreads()` barrier that you did not write, between filling shared memory and reading it. And the long sums of shifts and masks in the `ldmatrix` addresses are the swizzle. (`print(kernels[0].source)` shows it all.)
#
# ### JIT, and calling from PyTorch
#
# `@tilelang.jit` compiles *just in time*: when you first call the builder with some arguments. That takes several seconds. The kernel is then kept, in memory and on disk, so calling the builder again with the same arguments is nearly free, and a wrapper may do it on every call.
#
# So choose what is constant with care. A constant size lets the compiler drop edge checks and use wide loads, but each new value costs a compile. In a model, $N$ and $K$ are the shapes of weights and never change, while $M$ counts tokens and changes all the time. Hence `N` is an argument of the builder and `M` is `T.dynamic`.
#
# The built kernel takes PyTorch tensors as they are, without a copy, and runs in order with PyTorch's own work. It checks their shapes, types and strides against the declaration; `T.Tensor` means contiguous. It knows nothing of autograd: `tirx_kernels/gemm/operator.py` shows how the library adds that.
#
# ### Autotuning
#
# The best tile depends on the card and the shape, and nobody predicts it perfectly. An *autotuner* compiles a list of candidates, times each, and remembers the winner. Without a GPU there is nothing to time, and the first candidate is taken.


# %%
@tilelang.autotune(configs=[{"block": block} for block in (256, 1024, 4096)])
@tilelang.jit(out_idx=[-1])
def build_relu(size, block=256):
    @T.prim_func
    def relu(X: T.Tensor((size,), "bfloat16"), Y: T.Tensor((size,), "bfloat16")):
        with T.Kernel(T.ceildiv(size, block), threads=128) as index:
            for i in T.Parallel(block):
                Y[index * block + i] = T.max(X[index * block + i], 0)

    return relu


relu = build_relu(2**24)
print(f"chosen on {card}: {relu.config}" if device == "cuda" else "Not timed: no GPU.")

# %% [markdown]
# Triton has the same thing in `@triton.autotune`, and you may use either in your answers. The price is a first call that takes seconds or minutes, for every new shape. That is why the library tunes ahead of time and ships a small rule instead.
#
# ### Exercise 7 (from scratch): `matmul_tilelang`
#
# Write `matmul_tilelang(a, b)`, with the same contract as exercise 4: contiguous bf16 `a` $[M, K]$ and `b` $[K, N]$, an fp32 sum, and a bf16 result $[M, N]$. $M$ is any positive number; $N$ and $K$ are multiples of 8. The work must be done by a TileLang kernel, on tensor cores and without spills. On a GPU it is timed as before.
#
# <details><summary>Hint 1</summary>
#
# Take the builder and the grid from `build_add_bias`, and the three tiles from `build_one_tile`. The wrapper reads `N` and `K` from the shapes, calls the builder, and calls the kernel.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Clear the accumulator once. Then loop `T.ceildiv(K, block_k)` times over two copies and a `T.gemm`. In step `k`, the piece of `A` has its corner at `A[row * block_m, k * block_k]`.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# For speed, make that loop `T.Pipelined(..., num_stages=4)`, with a 128×256 tile, `block_k = 32` and 256 threads.
#
# </details>


# %%
# BEGIN ANSWER
@tilelang.jit(out_idx=[-1])
def build_matmul(N, K, block_m=128, block_n=256, block_k=32, stages=4):
    M = T.dynamic("M")

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), "bfloat16"),
        B: T.Tensor((K, N), "bfloat16"),
        C: T.Tensor((M, N), "bfloat16"),
    ):
        with T.Kernel(T.ceildiv(M, block_m), T.ceildiv(N, block_n), threads=256) as (row, col):
            a_shared = T.alloc_shared((block_m, block_k), "bfloat16")
            b_shared = T.alloc_shared((block_k, block_n), "bfloat16")
            acc = T.alloc_fragment((block_m, block_n), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
                T.copy(A[row * block_m, k * block_k], a_shared)
                T.copy(B[k * block_k, col * block_n], b_shared)
                T.gemm(a_shared, b_shared, acc)
            T.copy(acc, C[row * block_m, col * block_n])

    return matmul


# STARTER
# # Your builder goes here.
#
#
# END ANSWER
def matmul_tilelang(a, b):
    # BEGIN ANSWER
    K, N = b.shape
    return build_matmul(N, K)(a, b)
    # END ANSWER


# %%
tilelang_verdict = check(matmul_tilelang)

# %% [markdown]
# ## 10. The same GEMM in cuTile (optional)
#
# cuTile is NVIDIA's own tile language. Its kernel looks like the two you have written, with tiles addressed by their index instead of by an element's.
#
# The difference lies below the source.
#
# - **Triton and TileLang** each carry their own knowledge of every chip, and emit PTX, which describes *one thread*. By then the instruction, the layouts and the swizzle are fixed, so PTX with `wgmma` in it will never run on a B200, and PTX with `mma.sync` runs there without using the new hardware fully.
# - **cuTile** emits *Tile IR*, a portable instruction set whose values are still *whole tiles*. Threads and layouts are chosen afterwards, by NVIDIA's compiler for the chip at hand, so a kernel that is shipped as Tile IR can use a tensor core that did not exist when it was written.
#
# What is portable is the meaning and the choice of instruction, not the tuning: good tile sizes still differ from chip to chip. And you give up what TileLang offers, since you cannot say what a thread does or what lies in shared memory.
#
# If cuTile is installed, the next cell compiles this kernel, without running it, and lists the matrix instructions in its machine code. In SASS, `mma.sync` is called `HMMA`, `wgmma` is `HGMMA`, and `tcgen05.mma` is `UTCHMMA`.

# %%
if reason := cutile.missing():
    print(f"Skipped: {reason}.")
else:
    import cuda.tile as ct
    from cuda.tile.compilation import ArrayConstraint

    @ct.kernel
    def matmul_cutile(A, B, C):
        row, col = ct.bid(0), ct.bid(1)
        acc = ct.zeros((128, 128), ct.float32)
        for k in range(ct.num_tiles(A, axis=1, shape=(128, 64))):
            a = ct.load(A, (row, k), (128, 64), padding_mode=ct.PaddingMode.ZERO)
            b = ct.load(B, (k, col), (64, 128), padding_mode=ct.PaddingMode.ZERO)
            acc = ct.mma(a, b, acc)
        ct.store(C, (row, col), ct.astype(acc, ct.bfloat16))

    # What the compiler may assume of each argument: a row-major matrix of whole chunks.
    matrix = ArrayConstraint(
        ct.bfloat16, ndim=2, index_dtype=ct.int32, base_addr_divisible_by=16,
        stride_constant=(None, 1), stride_divisible_by=(8, 1), shape_divisible_by=(1, 8),
        stride_lower_bound_incl=0, alias_groups=(), may_alias_internally=False,
    )  # fmt: skip
    for arch in ["sm_80", "sm_90a", "sm_100a", "sm_120a"]:
        sass = cutile.sass(matmul_cutile, [matrix] * 3, arch)
        print(f"{arch:8}", dict(Counter(re.findall(r"\b\w+MMA\b", sass))), "(compiled, not run)")

# %% [markdown]
# ## 11. The evidence
#
# First, what the compiler made of your TileLang kernel, beside the library's `gemm`.

# %%
if tilelang_verdict.checks["correct"] == "passed":
    examine(matmul_tilelang, "sm_80")
    examine(matmul_tilelang, "sm_90a")

big = torch.empty(4096, 4096, dtype=torch.bfloat16)
with toolchain.compiling("sm_90a") as kernels:
    gemm(big, big)
print(
    f"The library at 4096³: {kernels[0].name}, {kernels[0].shared_bytes >> 10} KB of shared memory"
)
print(f"  instructions: {kernels[0].instructions}")

# %% [markdown]
# On `sm_90a`, a `T.Pipelined` loop brings in instructions that you have not met: `tma.load` is Hopper's copy engine, which moves a whole tile on one thread's order, and `mbarrier` is a barrier in shared memory through which it reports that the tile has landed. The compiler has also set some warps aside to give those orders, and `setmaxnreg` hands most of their registers to the warps that multiply. The library does all this by hand, and so will you in lab 4.
#
# Now the stopwatch. With a GPU, the ladder shows your own kernels as `check` timed them. Without one it shows our solutions, as recorded.

# %%
bf16_times = microseconds(4096, 4096, 4096, "bf16")
rungs = {"tirx_kernels.gemm, fp32 FMAs": bf16_times[1] / fp32_times[0]}
for verdict in [triton_verdict, tilelang_verdict]:
    name = verdict.exercise.name
    if "timing" in verdict.details:
        rungs[f"your {name}"] = verdict.details["timing"]["ratio"]
    elif device == "cpu":
        rungs[f"our {name}"] = target_for(recorded["gpu"], name)
rungs["tirx_kernels.gemm, bf16"] = bf16_times[1] / bf16_times[0]
print(f"bf16 against fp32, both in cuBLAS: {fp32_times[1] / bf16_times[1]:.1f} times as fast")
viz.ladder(rungs, f"4096³ on {card}", peer="cuBLAS in bf16")

# %% [markdown]
# How was your prediction? Halving the bytes explains none of this gain, because the fp32 kernel was not waiting for memory. It was waiting for its schedulers, and what changed is the instruction.
#
# Twenty lines get you most of the way. The rest is time in which the tensor cores stand idle: while a block's first loads are on their way, while it stores its tile, and while the last few blocks finish. Removing those gaps is the art of *pipelining*, the subject of lab 4.
#
# ## 12. When tensor cores do not help
#
# When a language model generates text for one user, it multiplies a *single row* by each weight matrix: $M = 1$. Every weight is loaded, 2 bytes, and used in one multiply-add, 2 FLOPs. The intensity is 1, and no tiling can raise it, since there is no second row to share the weight with.

# %%
for m in [1, 16, 128]:
    time, _ = microseconds(m, 8192, 8192, "bf16")
    flops, moved = 2 * m * 8192**2, 2 * (8192**2 + 2 * m * 8192)
    print(
        f"M = {m:3}: {time:5.0f} µs {flops / time / 1e6:6.1f} TFLOP/s {moved / time / 1e6:5.2f} TB/s"
    )
print(f"on {card}")

cases = results.by_case(recorded)
names = ["1x8192x8192 bf16", "16x8192x8192 bf16", "128x8192x8192 bf16", "4096x4096x4096 bf16"]
points = {n: (1e3 * cases[n]["tflops"] / cases[n]["gb_per_s"], cases[n]["tflops"]) for n in names}
viz.roofline(H100_PEAKS, H100_TB_PER_S, points, f"The library on {recorded['gpu']} (recorded)")

# %% [markdown]
# On an H100, 128 rows take about as long as one. All three products sit on the slope of the roofline, and their time is simply the time to read $B$ once. At $M = 1$ and $M = 16$ plain FMAs would have kept up. The only cures are to move fewer bytes, with 8-bit or 4-bit weights, or to find more rows, by serving many users in one batch.
#
# So before you reach for a faster instruction, count the bytes.
#
# ## 13. Where to go next
#
# **Grade the whole lab.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check lab3
# ```
#
# In a clone of the repository, `python grader/check.py lab3` does the same without activating `.venv`.
#
# **Read the library.** `tirx_kernels/gemm/portable.py` is your `matmul_triton`, grown up: any strides, 64-bit offsets, and a sum that can be split among blocks. Then try `tirx_kernels/gemm/hopper.py`, the top rung of the ladder.
#
# **Stretch.** Section 2 said that neighbours should share, but your programs run in the order of their index, down a whole column of tiles before the next. At 8192³, a column has 64 tiles of 128×128.
#
# If 128 of them run at once, about one on each SM, how many different bytes of $A$ and $B$ do they load in one step when they form 2 whole columns? And when they form a 16×8 patch? Renumber the programs of `matmul_triton` to walk in patches, as `portable.py` does, and time both at 8192³ with `stopwatch.race`.
#
# **Further reading**
#
# - NVIDIA's [PTX ISA](https://docs.nvidia.com/cuda/parallel-thread-execution/), under "Warp Level Matrix Multiply-Accumulate Instructions", has the fragment layout of every shape and type.
# - Triton's [matrix multiplication tutorial](https://triton-lang.org/main/getting-started/tutorials/03-matrix-multiplication.html) covers the order of tiles and autotuning.
# - The documentation of [TileLang](https://tilelang.com/) and of [cuTile](https://docs.nvidia.com/cuda/cutile-python/).
