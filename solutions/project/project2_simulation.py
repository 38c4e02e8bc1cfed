# %% [markdown]
# # Project 2: Simulation
#
# **The brief.** You are given a few lines of PyTorch that simulate heat spreading through a plate. `torch.compile` turns them into one kernel that reads each cell once and writes it once, which looks like the end of the matter. Make the simulation **twice as fast as that**, on a plate of 8192² cells, and show that it still computes the physics.
#
# A project differs from a lab in its order. A lab begins with a technique. Here you begin with a program, and go round a loop: *profile* it, *fix* the worst thing that the profile shows, and *measure* again.
#
# **By the end you will be able to**
#
# - test a simulation against an exact solution, and tell the method's error from a bug;
# - get past a memory roofline by taking several time steps on a tile, and work out what that costs;
# - keep a tile in a warp's registers, with no shared memory and no barrier;
# - say when a better algorithm beats a better kernel.
#
# **Time:** four to six hours.
#
# **You need** lab 0's shuffles, lab 1's roofline, lab 2's shared memory and microtiles, and the TileLang of lab 3. The physics is explained here.
#
# **You do not need a GPU** for anything but the points for speed. Without one, the profiles count bytes, and the cells that take times say that they cannot.

# %%
import math

import tilelang
import tilelang.language as T
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from IPython.display import display

from grader.notebook import account, check, measured, setup
from tirx_kernels import viz
from tirx_kernels.bench_suite import stopwatch
from tirx_kernels.tirx_lite import per_thread

device = setup()

# %% [markdown]
# ## 1. The problem, and the slow start
#
# Heat flows from warm to cold, in proportion to the difference. Cut a plate into $H \times W$ cells, and let $u[i, j]$ be a cell's temperature. In one short *step* of time, it gains from each of its four neighbours a share $r$ of the difference between them:
#
# $$u'[i, j] = u[i, j] + r\,\big(u[i-1, j] + u[i+1, j] + u[i, j-1] + u[i, j+1] - 4\,u[i, j]\big)$$
#
# Computing one $u'[i, j]$ is an *update*. A rule that updates every cell from the same pattern of neighbours is a *stencil*. Weather, earthquakes and antennas are simulated with larger stencils, and all that follows applies to them.
#
# The cells at the edge lack a neighbour, so the rule needs a *boundary condition*. Our plate lies in iced water: **every cell off the plate is 0, and stays 0.**

# %%
RATE = 3 / 16  # r


def step_pytorch(u):
    p = F.pad(u, (1, 1, 1, 1))
    return u + RATE * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def heat_pytorch(u, steps, step=step_pytorch):
    for _ in range(steps):
        u = step(u)
    return u


plate = torch.zeros(48, 48)
plate[8:22, 6:30], plate[28:42, 24:40] = 1, -1
viz.fields({f"after {steps} steps": heat_pytorch(plate, steps) for steps in (0, 10, 50, 250)})

# %% [markdown]
# **The contract** of every `heat_…(u, steps)` here: `u` is a contiguous fp32 $[H, W]$, where $H$ is any positive number and $W$ is a multiple of 4, with fewer than 2³¹ cells in all, and `steps` is any positive int. The result is a new fp32 tensor, and `u` stays as it was. PyTorch may allocate and view, but not compute, pad or copy.
#
# ## 2. First, know the right answer
#
# The pictures look like heat. So would those of a program with the wrong $r$, or a step too few. Before we change anything, we want a truth that does not come from another program of the same kind.
#
# Some patterns keep their shape and only fade. Try a sine along one row, $v[j] = \sin(\theta (j + 1))$. By the addition theorem, $\sin(\alpha - \theta) + \sin(\alpha + \theta) = 2 \cos\theta \sin\alpha$, so
#
# $$v[j-1] + v[j+1] - 2\,v[j] = (2\cos\theta - 2)\ v[j].$$
#
# Taking differences only multiplies the sine by a number. At $j = -1$ it is zero, as the boundary demands. To be zero at $j = W$ too, it must fit a whole number $q$ of half waves: $\theta = q\pi / (W + 1)$. On the plate, take one such sine down and one across. Their product is called a *mode*:
#
# $$u_{pq}[i, j] = \sin\frac{p\pi (i + 1)}{H + 1}\ \sin\frac{q\pi (j + 1)}{W + 1} \qquad 1 \le p \le H,\quad 1 \le q \le W$$


# %%
def mode(p, q, H, W):
    down, across = (
        torch.sin(torch.arange(1, n + 1, dtype=torch.float64) * waves * math.pi / (n + 1))
        for waves, n in ((p, H), (q, W))
    )
    return torch.outer(down, across)


viz.fields({f"mode {p}, {q}": mode(p, q, 48, 48) for p, q in [(1, 1), (1, 2), (3, 2), (8, 12)]})

# %% [markdown]
# ### Exercise 1 (derive): `mode_factor`
#
# One step multiplies the mode $(p, q)$ of an $H \times W$ plate by a number. Return it as a float, for $r$ = `RATE`.
#
# <details><summary>Hint 1</summary>
#
# Split the $-4u$ of the stencil into two halves. The bracket is then a difference down plus a difference across.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The difference across leaves the sine down untouched, and the other way round. So each gives the whole mode back, times a number of its own.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Add the two numbers, multiply by $r$, and remember the $u$ before the bracket. A plate of one cell must give $1 - 4r$.
#
# </details>


# %%
def mode_factor(p, q, H, W):
    # BEGIN ANSWER
    down, across = (2 * math.cos(k * math.pi / (n + 1)) - 2 for k, n in ((p, H), (q, W)))
    return 1 + RATE * (down + across)
    # END ANSWER


# %%
def analytic_error(heat, where="cpu", H=20, W=36, steps=10):
    """How far `heat` takes a mode from where it should be, relative to its size."""
    start = mode(2, 3, H, W).to(where)
    exact = start * mode_factor(2, 3, H, W) ** steps
    return float((heat(start.float(), steps) - exact).norm() / exact.norm())


factor_verdict = check(mode_factor)
if factor_verdict:
    print(
        f"\nThe slow start differs from the exact solution by {analytic_error(heat_pytorch):.0e}."
    )
    print(f"Factors: {mode_factor(1, 1, 48, 48):.4f} for the smoothest mode,", end=" ")
    print(f"{mode_factor(48, 48, 48, 48):.4f} for the roughest.")

# %% [markdown]
# That is fp32's rounding, and nothing else. The roughest mode, a chessboard, has a factor near $1 - 8r$. With $r$ above $1/4$ that would be below $-1$, and the chessboard in any rounding error would grow until it overflowed. So the steps *must* be short, and there must be many of them.
#
# There are $HW$ modes, and every plate is a sum of them. So the factors give the exact result for any start, and that is how the grader finds its truth: it takes no steps at all.
#
# A real plate has no cells. On one of side 1, heat obeys $\partial u / \partial t = \partial^2 u / \partial x^2 + \partial^2 u / \partial y^2$, and a mode fades as $e^{-\pi^2 (p^2 + q^2) t}$. Our cells have the side $h = 1 / (H + 1)$, and a step lasts $r h^2$. How near do we come?

# %%
for cells in (7, 15, 31, 63):
    steps = (cells + 1) ** 2 // 8  # so that all reach the same time
    start = mode(1, 2, cells, cells)
    physics = start * math.exp(-(math.pi**2) * (1 + 4) * steps * RATE / (cells + 1) ** 2)
    error = (heat_pytorch(start, steps) - physics).norm() / physics.norm()
    print(f"{cells:3}² cells, {steps:3} steps: {error:.1e} from the real plate")

# %% [markdown]
# This error belongs to the method, and no kernel can change it. Halving $h$ divides it by four, and takes four times the cells and four times the steps. Accuracy is paid for in updates, which is why their speed matters.
#
# ## 3. Profile
#
# An update must read 4 bytes and write 4. **Predict** how many the slow start moves. `account` runs a function in the simulator and lists what it launches, PyTorch's operators included, with the bytes that each asks of global memory.


# %%
def bytes_each(heat, H=96, W=120, steps=4):
    moved = account(heat, torch.randn(H, W), steps)
    print(f"\n{moved / (H * W * steps):.1f} bytes for an update")


bytes_each(heat_pytorch)

# %% [markdown]
# Every `+` and `*` is a kernel that makes a whole plate, only for the next kernel to read it. At 8192² a plate is 268 MB, so no cache holds it from one to the next.
#
# ## 4. The first fix: one kernel for a step
#
# ### Exercise 2 (fill in): `heat_fused`
#
# Complete the Triton kernel that takes one step. To use the technique, it may write nothing but each step's result.
#
# Notice that the step writes to *another* tensor. Programs run in no set order, so in place a cell would meet some of its neighbours before their update and some after.
#
# <details><summary>Hint 1</summary>
#
# Five loads: the tile itself, and the tile moved by one cell in each direction.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The boundary condition is a mask with `other=0`. Each load needs its own, for the cells that *it* reads.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Write a `@triton.jit` helper that loads the cells `(i, j)` and masks all four sides. Column $-1$ has a perfectly good address, but it is that of the last cell of the row above.
#
# </details>


# %%
# BEGIN ANSWER
@triton.jit
def cells_at(u_ptr, i, j, H, W):
    return tl.load(u_ptr + i * W + j, mask=(i >= 0) & (i < H) & (j >= 0) & (j < W), other=0)


# STARTER
# # A helper may go here.
#
#
# END ANSWER
@triton.jit
def step_kernel(u_ptr, new_ptr, H, W, r, ROWS: tl.constexpr, COLS: tl.constexpr):
    i = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    # BEGIN ANSWER
    around = cells_at(u_ptr, i - 1, j, H, W) + cells_at(u_ptr, i + 1, j, H, W)
    around += cells_at(u_ptr, i, j - 1, H, W) + cells_at(u_ptr, i, j + 1, H, W)
    new = (1 - 4 * r) * cells_at(u_ptr, i, j, H, W) + r * around
    # STARTER
    # new = ...
    # END ANSWER
    tl.store(new_ptr + i * W + j, new, mask=(i < H) & (j < W))


def heat_fused(u, steps):
    H, W = u.shape
    for _ in range(steps):
        old, u = u, torch.empty_like(u)
        step_kernel[triton.cdiv(W, 128), triton.cdiv(H, 32)](
            old, u, H, W, RATE, 32, 128, num_warps=8
        )
    return u


# %%
fused_verdict = check(heat_fused)
if fused_verdict:
    bytes_each(heat_fused)

# %% [markdown]
# The kernel asks for each cell five times, but four of those are served by a cache. Device memory sees 8 bytes for an update, and this is also the kernel that `torch.compile` writes.
#
# Now the roofline. An update is 6 FLOPs for those 8 bytes, where an H100 can do 20 fp32 FLOPs for each byte. A step of 8192² cells moves 537 MB, and at 3.35 TB/s takes at least 160 µs, with the arithmetic units idle for nearly all of it. *No kernel that takes one step can be faster.* To be twice as fast, we must move fewer than 8 bytes for an update.
#
# ## 5. The second fix: several steps for one load
#
# Nobody asked to see the plate after every step. So load a tile, take several steps on it, and store only the last. This is *temporal blocking*: a tile in time as well as in space.
#
# The difficulty is the tile's rim. Its cells have neighbours in other tiles, which other blocks are updating, and blocks cannot wait for each other. So after one step the rim is wrong. After two, the cells that read the rim are wrong too. The damage creeps inwards by one cell for each step. The picture follows one row of a tile, with time running down.

# %%
viz.ghost_zones(24, depth=4)

# %% [markdown]
# Then let it. To take `depth` steps, load `depth` extra cells on every side. They are the *ghost zone*, or halo: copies of other tiles' cells, which are used up and thrown away. What is left, the *core*, is exactly right, and only the core is stored. Cores cover the plate edge to edge, so the tiles overlap. We do some updates twice in order not to communicate.
#
# ### Exercise 3 (derive): `bytes_per_update`
#
# A block loads a tile of `rows` × `cols` fp32 cells, ghosts included, takes `depth` steps, and stores the core, which is not empty. Return, as a float, the bytes that it moves for each *useful* update, which is one step of one cell of the core.
#
# <details><summary>Hint 1</summary>
#
# The core is smaller than the tile on all four sides.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The block reads the tile once and writes the core once, however many steps it takes.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# A tile of 3×3 with a depth of 1 reads nine cells and writes one, for one update: 40 bytes.
#
# </details>


# %%
def bytes_per_update(rows, cols, depth):
    # BEGIN ANSWER
    core = (rows - 2 * depth) * (cols - 2 * depth)
    return 4 * (rows * cols + core) / (core * depth)
    # END ANSWER


# %%
if check(bytes_per_update):
    depths = [1, 2, 4, 8, 12, 15]
    series = {
        f"{rows}×{cols}": [bytes_per_update(rows, cols, depth) for depth in depths]
        for rows, cols in [(32, 32), (32, 128), (64, 64), (128, 128)]
    }
    series["no blocking"] = [8] * len(depths)
    title = "Deeper is better, until the ghosts have eaten the core"
    display(viz.curves(depths, series, x="depth", y="bytes for an update", title=title))

# %% [markdown]
# The traffic falls almost as $1 / \text{depth}$ at first, and turns when little core is left. A depth of 4 already saves about 70%.
#
# If `steps` is no multiple of the depth, the last launch takes fewer. Its ghost zone is then wider than it need be, which does no harm, so one kernel serves with the number of steps as an argument. Both of the next two exercises use this driver.


# %%
def in_launches(kernel, u, steps, depth):
    """`kernel(old, new, n)` takes n steps, where n is at most `depth`."""
    for taken in range(0, steps, depth):
        old, u = u, torch.empty_like(u)
        kernel(old, u, min(depth, steps - taken))
    return u


# %% [markdown]
# ### Exercise 4 (fill in): `heat_tiles`
#
# Complete the kernel, which keeps its tile in shared memory. Each step computes all new values into the fragment `after`, and only then copies them back, so no cell meets a neighbour from the future. TileLang adds the two barriers. To use the technique, it may move at most 4 bytes of global memory for an update.
#
# There are two kinds of outside. A ghost cell that lies on the plate is updated like any other. A cell of the tile that lies *off the plate* is boundary, and must still be 0 after every step.
#
# <details><summary>Hint 1</summary>
#
# Cell `(i, j)` of the tile is cell `(top + i, left + j)` of the plate. The given load shows how to ask whether that exists.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Update a cell if it is on the plate and not on the tile's rim, where a neighbour would lie outside `tile`. Let all others keep their value.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Store with a `T.Parallel(core, core)`. Its cell `(i, j)` is `tile[depth + i, depth + j]`. TileLang guards stores past the plate's edge by itself.
#
# </details>


# %%
FP32 = "float32"


@tilelang.jit
def build_tiles(H, W, size, depth):
    core = size - 2 * depth

    def on_plate(i, j):
        return (i >= 0) & (i < H) & (j >= 0) & (j < W)

    @T.prim_func
    def tiles(Old: T.Tensor((H, W), FP32), New: T.Tensor((H, W), FP32), steps: T.int32):
        with T.Kernel(T.ceildiv(W, core), T.ceildiv(H, core), threads=256) as (across, down):
            top, left = down * core - depth, across * core - depth
            tile = T.alloc_shared((size, size), FP32)
            after = T.alloc_fragment((size, size), FP32)
            for i, j in T.Parallel(size, size):
                tile[i, j] = T.if_then_else(on_plate(top + i, left + j), Old[top + i, left + j], 0)
            for _ in T.serial(steps):
                for i, j in T.Parallel(size, size):
                    # BEGIN ANSWER
                    after[i, j] = tile[i, j]
                    if i > 0 and i < size - 1 and j > 0 and j < size - 1:
                        if on_plate(top + i, left + j):
                            near = tile[i - 1, j] + tile[i + 1, j] + tile[i, j - 1] + tile[i, j + 1]
                            after[i, j] = (1 - 4 * RATE) * tile[i, j] + RATE * near
                    # STARTER
                    # ...  # after[i, j]
                    # END ANSWER
                T.copy(after, tile)
            # BEGIN ANSWER
            for i, j in T.Parallel(core, core):
                New[down * core + i, across * core + j] = tile[depth + i, depth + j]
            # STARTER
            # ...  # store the core
            # END ANSWER

    return tiles


def heat_tiles(u, steps):
    size, depth = 64, 4
    return in_launches(build_tiles(*u.shape, size, depth), u, steps, depth)


# %%
tiles_verdict = check(heat_tiles)
if tiles_verdict:
    bytes_each(heat_tiles)

# %% [markdown]
# ## 6. Profile again: the next wall
#
# The traffic has not vanished. It has moved to shared memory, where an update is five loads and a store. An SM's shared memory serves 32 words in a cycle. For 132 SMs at 1.75 GHz, that gives these floors for a step.

# %%
cells, lanes_a_microsecond = 8192**2, 132 * 32 * 1750
repeated = 64**2 / 56**2  # the tile over its core
floors = {
    "device memory, a step at a time": 8 * cells / 3.35e6,
    "device memory, four steps at a time": 2 * cells / 3.35e6,  # the overlaps are found in L2
    "shared memory, 6 words for an update": 6 * repeated * cells / lanes_a_microsecond,
    "arithmetic, 5 instructions for an update": 5 * repeated * cells / (4 * lanes_a_microsecond),
}
for name, time in floors.items():
    print(f"{name:42}{time:4.0f} µs at least (modelled)")

# %% [markdown]
# The goal is half of the first line, and shared memory alone takes nearly all of that. A greater depth would make it worse. We have met this before: lab 2's tiled GEMM was held back by shared memory until microtiles moved the reuse into registers.
#
# ## 7. The third fix: the tile in registers
#
# Give each *warp* a tile of its own, 128 cells wide and a few dozen tall. Lane $\ell$ holds the columns $4\ell$ to $4\ell + 3$ of every row, in a local array `cells[rows, 4]`.
#
# ```
#            lane 0     lane 1     lane 2          lane 31
# row i-1   [. . . .]  [n . . .]  [. . . .]  ...  [. . . .]
# row i     [. . . w]  [C e . .]  [. . . .]  ...  [. . . .]
# row i+1   [. . . .]  [s . . .]  [. . . .]  ...  [. . . .]
#            ghosts     core       core            ghosts
# ```
#
# The cell `C` finds three of its neighbours in its own lane's registers. Only `w` belongs to another lane, and a shuffle fetches it. A lane needs two shuffles for a row of four cells: half an exchange for an update, where shared memory took six. A warp needs no barrier. And a lane's four cells are one 16-byte load, so the warp reads a row as 512 contiguous bytes.
#
# With a depth of 4, the ghost zones at the sides are exactly lanes 0 and 31. They shuffle in rubbish from beyond the warp, and that is fine, since it is the damage that the ghosts are there to absorb. As $W$ is a multiple of 4, a lane's four columns are on the plate or off it together.
#
# | You write | It means |
# |---|---|
# | `T.shfl_up(value, 1)`, `T.shfl_down(value, 1)` | The `value` of the lane before, and of the lane after. A lane that has none gets its own. All 32 must run the line. |
# | `for i in T.unroll(n):` | A loop that is written out, so that `cells[i, j]` is a register. With an index that is unknown at compile time, the array would go to memory. |
# | `for j in T.vectorized(4):` | Four neighbouring loads or stores, as one instruction. |
#
# One trap is left. There are no registers for a second tile, so the rows are updated in place, from the top down. When you come to row $i$, row $i - 1$ has been overwritten, and so has the left neighbour of each cell. Keep their old values aside.
#
# ### Exercise 5 (from scratch): `heat_warps`
#
# Replace the slow start below. To use the technique, the kernel must exchange cells by shuffles, spill nothing, and move at most 4 bytes of global memory for an update. Build it under `@per_thread`, so that the guards are your own.
#
# On a GPU it takes 32 steps of an 8192² plate, beside `torch.compile` of `step_pytorch`. On an H100 or H200 it passes at **twice** that speed.
#
# <details><summary>Hint 1</summary>
#
# Start with 32 rows, a depth of 4, and blocks of four warps, one below the other. A warp's core is then 24×120. Work out the plate's row for `cells[0]`, and the plate's column for this lane; both may be negative. Make $H$ and $W$ arguments of the builder, and the addresses become constants.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Use two small local arrays: `above[4]`, the old row $i - 1$; and `line[6]`, the old row $i$ with a shuffled cell at each end. Fill `line`, compute row $i$ from the two and from row $i + 1$, and let the middle of `line` become `above`. Rows 0 and 31 need no update.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Do not put a shuffle inside an `if` on the plate's edge. Give a cell off the plate a rate of 0 for its neighbours instead: it starts at 0, and then stays there. Store only rows 4 to 27 of lanes 1 to 30, where they are on the plate.
#
# </details>


# %%
# BEGIN ANSWER
ROWS, DEPTH, WARPS = 32, 4, 4  # the cells take 128 registers a lane; DEPTH is a multiple of 4


@per_thread
def build_warps(H, W, rows, depth, warps):
    core_rows, core_cols = rows - 2 * depth, 128 - 2 * depth
    grid = T.ceildiv(W, core_cols), T.ceildiv(H, warps * core_rows)

    def is_plate(i, j):
        return (i >= 0) & (i < H) & (j >= 0) & (j < W)

    @T.macro
    def take_step(cells, top, left):
        above, line = T.alloc_local((4,), FP32), T.alloc_local((6,), FP32)
        for j in T.unroll(4):
            above[j] = cells[0, j]
        for i in T.unroll(1, rows - 1):
            line[0] = T.shfl_up(cells[i, 3], 1)
            line[5] = T.shfl_down(cells[i, 0], 1)
            for j in T.unroll(4):
                line[j + 1] = cells[i, j]
            rate = T.if_then_else(is_plate(top + i, left), RATE, 0.0)
            for j in T.unroll(4):
                neighbours = above[j] + cells[i + 1, j] + line[j] + line[j + 2]
                cells[i, j] = (1 - 4 * RATE) * line[j + 1] + rate * neighbours
                above[j] = line[j + 1]

    @T.prim_func
    def in_registers(Old: T.Tensor((H, W), FP32), New: T.Tensor((H, W), FP32), steps: T.int32):
        with T.Kernel(*grid, threads=32 * warps) as (across, down):
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            top = (down * warps + warp) * core_rows - depth
            left = across * core_cols - depth + 4 * lane
            cells = T.alloc_local((rows, 4), FP32)
            T.clear(cells)
            for i in T.unroll(rows):  # all of these loads are in flight at once
                if is_plate(top + i, left):
                    for j in T.vectorized(4):
                        cells[i, j] = Old[top + i, left + j]
            for _ in T.serial(steps):
                take_step(cells, top, left)
            for i in T.unroll(depth, rows - depth):
                if 4 * lane >= depth and 4 * lane < 128 - depth and is_plate(top + i, left):
                    for j in T.vectorized(4):
                        New[top + i, left + j] = cells[i, j]

    return in_registers


# STARTER
# # Your builder goes here.
#
#
# END ANSWER
def heat_warps(u, steps):
    # BEGIN ANSWER
    return in_launches(build_warps(*u.shape, ROWS, DEPTH, WARPS), u, steps, DEPTH)
    # STARTER
    # return heat_pytorch(u, steps)
    # END ANSWER


# %%
warps_verdict = check(heat_warps)
if warps_verdict.checks["correct"] == "passed" and factor_verdict:
    print(f"\nIt differs from the exact solution by {analytic_error(heat_warps, device):.0e}.")

# %% [markdown]
# ## 8. Measure
#
# Here is every version that is correct so far, on the brief's plate. Hold the times against the floors of section 6. A kernel that is well above its highest floor is usually *waiting*: with so many registers, an SM holds only about eight warps, and a warp that is computing has no loads in flight.


# %%
def by_version():
    u, steps = torch.randn(8192, 8192, device="cuda"), 32
    compiled = torch.compile(step_pytorch, dynamic=False)
    calls = {
        "PyTorch": lambda: heat_pytorch(u, steps),
        "torch.compile": lambda: heat_pytorch(u, steps, compiled),
    }
    yours = {heat_fused: fused_verdict, heat_tiles: tiles_verdict, heat_warps: warps_verdict}
    for heat, verdict in yours.items():
        if verdict.checks["correct"] == "passed":
            calls[heat.__name__] = lambda heat=heat: heat(u, steps)
    return {name: time.median / steps for name, time in stopwatch.race(calls, rounds=6).items()}


times = measured("project2.versions", by_version, oldest_gpu=80)
for name, time in times.items():
    print(f"{name:16}{time:6.0f} µs a step, as if at {8 * 8192**2 / time / 1e6:5.2f} TB/s")
speeds = {name: times["torch.compile"] / time for name, time in times.items()}
display(viz.ladder(speeds, "32 steps of 8192² cells", peer="torch.compile"))

# %% [markdown]
# The last column counts 8 bytes for every update. Where it is above your card's bandwidth, nothing is wrong: those are the bytes that you did not move.
#
# ### When it does not help
#
# - **Somebody needs every step.** If each step must be saved, or a sum over the whole plate decides the next one, the steps cannot be taken apart from each other.
# - **Wide stencils, and three dimensions.** A stencil that reaches four cells needs four times the ghost zone. And the 4096 cells that make a tile of 64² make a cube of only 16³, whose core at a depth of 4 is an eighth of it.
# - **A small plate.** At 1024² both copies stay in L2, and a step takes about as long as its launch. Blocking still saves launches, but so does a CUDA graph, with far less work.
#
# ## 9. No steps at all
#
# To cool a plate of 8192² noticeably takes millions of steps, and a factor of four does not make that quick. Section 2 had a shortcut: take the plate apart into modes, multiply each by its factor to the power `steps`, and add them up again.
#
# Write the difference along a column as a matrix $D$, with $-2$ on its diagonal and 1 beside it. A vector that a matrix only multiplies by a number is an *eigenvector*, and the number is its *eigenvalue*. Our sines are those of $D$. For a material that varies there would be no formula, but `torch.linalg.eigh` finds them for any symmetric matrix, or for a whole batch of them in one call.

# %%
n = 32
D = torch.diag(torch.full((n,), -2.0)) + sum(torch.diag(torch.ones(n - 1), k) for k in (-1, 1))
insulated = D.clone()
insulated[0, 0] = insulated[-1, -1] = -1  # no heat crosses the ends
values, vectors = torch.linalg.eigh(torch.stack([D, insulated]).double())

formula = 2 * torch.cos(torch.arange(n, 0, -1).double() * math.pi / (n + 1)) - 2
print(f"The eigenvalues differ from section 2's by {(values[0] - formula).abs().max():.0e}.")
names = ["in iced water", "insulated at the sides", "insulated all round"]
pairs = [(0, 0), (0, 1), (1, 1)]  # which matrix acts down, and which across
viz.fields({
    name: torch.outer(vectors[down, :, -2], vectors[across, :, -3])
    for name, (down, across) in zip(names, pairs, strict=True)
})  # fmt: skip

# %% [markdown]
# Let the columns of $P$ be the eigenvectors for the direction down, with the eigenvalues $a$, and let $Q$ and $b$ be those for the direction across. They have length 1 and stand at right angles to each other, so $P^\top$ undoes $P$. The modes' amplitudes are then $P^\top u\, Q$, and
#
# $$u_\text{later} = P\ \Big[\,(P^\top u\, Q)_{ij}\ \big(1 + r\,(a_i + b_j)\big)^\text{steps}\,\Big]\ Q^\top.$$
#
# ### Exercise 6 (compose): `heat_by_modes`
#
# Compute that, with the library's `gemm` for the four products and a kernel of your own for the bracket. `u` is $[H, W]$; `a` is $[H]$ and `P` is $[H, H]$; `b` is $[W]$ and `Q` is $[W, W]$. All are contiguous fp32, and `steps` is a positive int. PyTorch may not compute.
#
# <details><summary>Hint 1</summary>
#
# `gemm` takes a transposed view such as `P.T` without copying it, and its fp32 is never TF32.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# The kernel is elementwise, and may work in place. Load a column of `a` and a row of `b`, and let them broadcast.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# Some factors are negative, so `exp(steps * log(factor))` gives NaN, and with `abs` it loses their signs. Go through the bits of `steps` instead: square the factor each time round, and multiply it in where the bit is 1.
#
# </details>

# %%
from tirx_kernels.gemm import gemm


# BEGIN ANSWER
@triton.jit(do_not_specialize=["steps"])
def fade_kernel(c_ptr, a_ptr, b_ptr, H, W, r, steps, ROWS: tl.constexpr, COLS: tl.constexpr):
    p = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    q = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    factor = 1 + r * (tl.load(a_ptr + p, mask=p < H) + tl.load(b_ptr + q, mask=q < W))
    amplitude = tl.load(c_ptr + p * W + q, mask=(p < H) & (q < W))
    while steps > 0:
        if steps % 2 == 1:
            amplitude *= factor
        factor *= factor
        steps //= 2
    tl.store(c_ptr + p * W + q, amplitude, mask=(p < H) & (q < W))


# STARTER
# # Your kernel goes here.
#
#
# END ANSWER
def heat_by_modes(u, a, P, b, Q, steps):
    # BEGIN ANSWER
    H, W = u.shape
    amplitudes = gemm(gemm(P.T, u), Q)
    grid = triton.cdiv(W, 128), triton.cdiv(H, 8)
    fade_kernel[grid](amplitudes, a, b, H, W, RATE, steps, 8, 128)
    return gemm(gemm(P, amplitudes), Q.T)
    # END ANSWER


# %%
if check(heat_by_modes):
    a, P = values[0].float().to(device), vectors[0].float().contiguous().to(device)
    u = torch.rand(n, n, device=device)
    jumped, walked = heat_by_modes(u, a, P, a, P, 500), heat_pytorch(u, 500)
    print(f"\nOne jump and 500 steps differ by {(jumped - walked).norm() / walked.norm():.0e}.")

# %% [markdown]
# At 8192² the four products are $8 \cdot 8192^3 = 4.4 \cdot 10^{12}$ FLOPs, which take an H100 at least 66 ms in fp32. If a step takes 60 µs, stepping wins up to about a thousand steps, and loses without limit beyond. But the jump needs an equation that is linear and that separates into two directions. Drill a hole in the plate, or let it glow, and only the stencil is left.
#
# ## 10. Where to go next
#
# **Grade the whole project.** Save the notebook, then in a terminal, in the folder that holds `labs/`:
#
# ```
# tirx-lab check project2
# ```
#
# In a clone of the repository, `python grader/check.py project2` does the same without activating `.venv`.
#
# **Read the library.** `tirx_kernels/gemm/microtiles.py` does your four products at full size. It is another kernel that lives in its registers.
#
# **Stretch.**
#
# - Let a warp *march* down the plate. As each new row arrives, take step 1 on the row before it, step 2 on the row before that, and so on. It then holds only two rows for each step, and repeats almost no rows. How deep can you go?
# - Simulate a drum: $u' = 2u - u_\text{before} + r\,(\ldots)$, with the same bracket. It has the same modes, but they swing instead of fading. What must a launch load and store now?
# - Write the batched eigendecomposition yourself, with one block for each small matrix. Jacobi's method rotates pairs of rows and columns until nothing is left off the diagonal, and rotations of different pairs can run at once.
#
# **Further reading**
#
# - Takayuki Muranushi and Junichiro Makino, "Optimal Temporal Blocking for Stencil Computation", 2015, proves a limit on what blocking can save.
# - ["AN5D: Automated Stencil Framework for High-Degree Temporal Blocking on GPUs"](https://arxiv.org/abs/2001.01473) takes the depth to 10.
