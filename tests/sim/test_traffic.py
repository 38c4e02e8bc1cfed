"""Sectors, wavefronts, active lanes and owners, by source line."""

import numpy as np
import pytest
import tilelang.language as T
import torch
from hypothesis import given
from hypothesis import strategies as st

from tirx_kernels import sim
from tirx_kernels.tirx_lite import per_thread

LANES = np.arange(32)


def observe(body, threads=64, blocks=1):
    macro = T.macro(body)

    @per_thread
    def build():
        @T.prim_func
        def kernel(X: T.Tensor((4096,), "float32"), Y: T.Tensor((4096,), "float32")):
            with T.Kernel(blocks, threads=threads):
                macro(X, Y, T.get_thread_binding())

        return kernel

    with sim.simulate() as records:
        build()(torch.arange(4096.0), torch.zeros(4096))
    return records[0]


def access(record, buffer, direction="load"):
    (found,) = (a for a in record.accesses if (a.buffer, a.direction) == (buffer, direction))
    return found


@pytest.mark.parametrize(
    ("addresses", "width", "sectors"),
    [
        (4 * LANES, 4, 4),
        (4 * LANES + 4, 4, 5),
        (0 * LANES, 4, 1),
        (8 * LANES, 4, 8),
        (4096 * LANES, 4, 32),
        (16 * LANES, 16, 16),
        ([0, -1, 64], 4, 2),
    ],
)
def test_sectors(addresses, width, sectors):
    assert sim.sectors(addresses, width) == sectors


@pytest.mark.parametrize(
    ("addresses", "width", "wavefronts"),
    [
        (4 * LANES, 4, 1),
        (0 * LANES, 4, 1),
        (2 * LANES, 2, 1),
        (8 * LANES, 4, 2),
        (128 * LANES, 4, 32),
        (132 * LANES, 4, 1),
        (8 * LANES, 8, 2),
        (8 * (LANES // 2), 8, 1),
        (16 * LANES, 16, 4),
        (16 * (LANES // 2), 16, 2),
        (128 * LANES, 16, 32),
    ],
)
def test_wavefronts(addresses, width, wavefronts):
    assert sim.wavefronts(addresses, width) == wavefronts


@pytest.mark.parametrize(
    ("addresses", "width", "words"),
    [([0], 3, "width must be"), (range(33), 1, "at most 32"), ([6], 4, "multiple of the width")],
)
def test_impossible_requests_are_refused(addresses, width, words):
    with pytest.raises(ValueError, match=words):
        sim.sectors(addresses, width)


@given(st.integers(0, 40), st.integers(0, 9), st.integers(1, 96))
def test_a_drawn_stride_costs_what_numpy_counts(stride, offset, active):
    def body(X, Y, t):
        if t < active:
            Y[t] = X[t * stride + offset]

    record = observe(body, threads=96)
    sectors = (np.arange(active) * stride + offset) // 8
    load = access(record, "X")
    assert load.transactions == len(set(zip(np.arange(active) // 32, sectors, strict=True)))
    assert (load.requests, load.lanes, load.bytes) == (-(-active // 32), active, 4 * active)
    assert load.text == "Y[t] = X[t * stride + offset]"
    assert record.lines[load.where] == sim.Activity(load.requests, active)


def vector_loop(X, Y, t):
    for v in T.vectorized(4):
        Y[4 * t + v] = X[4 * t + v]


def vector_slice(X, Y, t):
    Y[4 * t : 4 * t + 4] = X[4 * t : 4 * t + 4]


def half_aligned(X, Y, t):
    for v in T.vectorized(4):
        Y[4 * t + v] = X[4 * t + 2 + v]


def scalar_loop(X, Y, t):
    for v in T.unroll(4):
        Y[4 * t + v] = X[4 * t + v]


@pytest.mark.parametrize(
    ("body", "width", "requests"),
    [(vector_loop, 16, 2), (vector_slice, 16, 2), (half_aligned, 8, 4), (scalar_loop, 4, 8)],
)
def test_a_vector_is_one_wide_request(body, width, requests):
    load = access(observe(body), "X")
    assert (load.width, load.requests, load.bytes) == (width, requests, 1024)


@pytest.mark.parametrize(("padding", "wavefronts"), [(0, 32), (1, 1), (2, 2)])
def test_padding_spreads_a_column_over_the_banks(padding, wavefronts):
    def body(X, Y, t):
        tile = T.alloc_shared((32, 32 + padding), "float32")
        tile[t, 0] = X[t]

    record = observe(body, threads=32)
    store = access(record, "tile", "store")
    assert (store.space, store.transactions, store.ideal) == ("shared", wavefronts, 1)
    assert store.worst[:2] == (0, 4 * (32 + padding))
    assert f"{wavefronts} wavefront{'s' * (wavefronts > 1)} each" in sim.report(record)
    assert "tile[t, 0] = X[t]" in sim.report(record)


def test_owners_and_idle_lanes():
    def body(X, Y, t):
        if t % 2 == 0:
            Y[T.get_block_binding() * 64 + 63 - t] = 1

    record = observe(body, blocks=2)
    owners = record.arguments["Y"].owners
    assert owners.thread[[0, 1, 63, 127, 128]].tolist() == [-1, 62, 0, 0, -1]
    assert owners.block[[0, 63, 127]].tolist() == [-1, 0, 1]
    assert owners.turn[63] < owners.turn[127]
    assert "16 of 32 lanes active" in sim.report(record)


def test_what_the_compiler_shares_out_is_not_counted_as_threads():
    def body(X, Y, t):
        for i in T.Parallel(64):
            Y[i] = X[i]

    record = observe(body)
    assert (record.accesses, record.tile_accesses, record.bytes_read) == ([], 2, 256)


@per_thread(out_idx=[-1])
def build_tiled(tile, micro):
    M, N, K = T.dynamic("M, N, K")
    side = tile // micro

    @T.prim_func
    def tiled(
        A: T.Tensor((M, K), "float32"),
        B: T.Tensor((K, N), "float32"),
        C: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(M, tile), T.ceildiv(N, tile), threads=side * side) as (y, x):
            t = T.get_thread_binding()
            a, b = T.alloc_shared((tile, side), "float32"), T.alloc_shared((side, tile), "float32")
            acc = T.alloc_local((micro, micro), "float32")
            T.clear(acc)
            for step in T.serial(T.ceildiv(K, side)):
                for i in T.serial(micro):
                    row, col = y * tile + i * side + t // side, x * tile + i * side + t % side
                    k_a, k_b = step * side + t % side, step * side + t // side
                    a[i * side + t // side, t % side] = T.if_then_else(
                        row < M and k_a < K, A[row, k_a], 0
                    )
                    b[t // side, i * side + t % side] = T.if_then_else(
                        k_b < K and col < N, B[k_b, col], 0
                    )
                T.sync_threads()
                for k, i, j in T.grid(side, micro, micro):
                    acc[i, j] += a[i * side + t // side, k] * b[k, j * side + t % side]
                T.sync_threads()
            for i, j in T.grid(micro, micro):
                if y * tile + i * side + t // side < M and x * tile + j * side + t % side < N:
                    C[y * tile + i * side + t // side, x * tile + j * side + t % side] = acc[i, j]

    return tiled


@given(*[st.integers(1, 50)] * 3, st.sampled_from([(8, 1), (16, 1), (16, 2), (24, 3), (32, 2)]))
def test_drawn_shapes_and_tilings_agree_with_numpy(m, n, k, tiling):
    a, b = torch.randn(m, k), torch.randn(k, n)
    with sim.simulate() as records:
        c = build_tiled(*tiling)(a, b)
    np.testing.assert_allclose(c.numpy(), a.numpy() @ b.numpy(), atol=1e-4)
    assert access(records[0], "A").bytes == a.nbytes * -(-n // tiling[0])
    assert access(records[0], "B").bytes == b.nbytes * -(-m // tiling[0])
    assert records[0].bytes_written == c.nbytes
