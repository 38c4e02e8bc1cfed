"""`vsa`: its checks, its stages, and its registration with PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels import launch, moe
from tirx_kernels.attention.arguments import check_beside
from tirx_kernels.launch import ceil_div
from tirx_kernels.vsa import arguments, dispatch
from tirx_kernels.vsa.tilings import CUBE, SIDE


def vsa(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], topk: int, *,
    gate: Tensor | None = None, scale: float | None = None,
) -> Tensor:  # fmt: skip
    """Video sparse attention: attention among cubes' means chooses the cubes to attend to in full.

    q, k, v and the result are [t · h · w, H, D], in the row-major order of `grid` = (t, h, w).
    The grid is cut into cubes of 4 × 4 × 4. Dense attention among their means gives O_c, and each
    cube's `topk` highest scores choose the cubes whose tokens its own attend to, which gives O_s.
    Returns O_s + gate · O_c, where `gate` is like q, and 1 by default. There is no gradient.
    """
    arguments.check_operands(q, k, v)
    if not isinstance(grid, (tuple, list)) or len(grid) != 3 or not all(map(_is_int, grid)):
        raise TypeError(f"grid must be three integers (t, h, w), got {grid!r}")
    if min(grid) < 0 or grid[0] * grid[1] * grid[2] != q.shape[0]:
        raise ValueError(f"grid must be sizes whose product is q's {q.shape[0]} tokens, got {grid}")
    if not _is_int(topk):
        raise TypeError(f"topk must be an int, got {type(topk).__name__}")
    if topk < 0:
        raise ValueError(f"topk must not be negative, got {topk}")
    check_beside("k", k, q.shape, (q.dtype,), q)
    if gate is not None:
        check_beside("gate", gate, q.shape, (q.dtype,), q)
    o: Tensor = _vsa(q, k, v, gate, list(grid), topk, arguments.scale_for(q, scale))
    return o


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


@launch.prepared
def _stages(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, o: Tensor, *,
    grid: tuple[int, ...], topk: int, scale: float,
) -> launch.Launcher:  # fmt: skip
    from tirx_kernels.vsa import coarse, cubes

    launch.supported_target("vsa", "q", q)
    n, (heads, width) = math.prod(ceil_div(size, SIDE) for size in grid), q.shape[2:]
    like = q.new_empty((3, n * CUBE, heads, width), device="meta")
    to_cubes, from_cubes = cubes.prepare(q, k, v, gate, o, like, grid)
    attend_coarsely = coarse.prepare(n, heads, width, q.dtype, scale)

    def run(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, o: Tensor) -> None:
        blocks, block_lens = q.new_empty(like.shape), q.new_empty(n, dtype=torch.int32)
        means = q.new_empty((3, n, heads, width), dtype=torch.float32)
        to_cubes(q, k, v, blocks, means, block_lens)

        scores, o_coarse = means.new_empty((heads, n, n)), means.new_empty(means.shape[1:])
        attend_coarsely(means, scores, o_coarse)
        _, indices = moe.topk(scores, min(topk, n))

        o_fine, lse = q.new_empty((1, *like.shape[1:])), means.new_empty((heads, n * CUBE))
        tensors = *blocks.chunk(3), indices, None, block_lens, o_fine, lse
        dispatch.forward(*tensors, block=CUBE, scale=scale)
        from_cubes(o_fine, o_coarse, gate, o)

    return run


def _allocate(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


def _run(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, grid: list[int], topk: int, scale: float
) -> Tensor:
    o = _allocate(q)
    if o.numel():
        tensors = (x if x is None else x[None] for x in (q, k, v, gate, o))
        _stages(*tensors, grid=tuple(grid), topk=topk, scale=scale)
    return o


_vsa = launch.register(
    "vsa(Tensor q, Tensor k, Tensor v, Tensor? gate, SymInt[] grid, SymInt topk, float scale) "
    "-> Tensor",
    _run,
    _allocate,
)
