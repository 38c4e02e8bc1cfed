"""Without a process group: bad arguments, and what the runner's cases do not reach."""

import pytest
import torch

from tirx_kernels import comm, sim
from tirx_kernels.bench_suite.spec import random_draw
from tirx_kernels.comm import cases, peers

BF16 = torch.bfloat16
A, W, IDS = torch.ones(4, 32, dtype=BF16), torch.ones(2, 32, dtype=BF16), torch.tensor([[0, 1]] * 4)
WEIGHTS, EXPERTS = torch.ones(4, 2), cases.experts_of(random_draw("cpu", 0), 2, 32, 32)


def route():
    return comm.ep_dispatch(A, IDS, 2).handle


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: comm.allgather_gemm(A.float(), W), TypeError, "a must be torch.bfloat16"),
        (lambda: comm.allgather_gemm(A, W[:, :8]), ValueError, r"w must have shape \(any, 32\)"),
        (lambda: comm.allgather_gemm(A, W, transport="nccl"), ValueError, "transport must be"),
        (lambda: comm.allgather_gemm(A, W, timeout=0), ValueError, "timeout must be from"),
        (lambda: comm.allgather_gemm(A, W, timeout=torch.nan), ValueError, "timeout must be from"),
        (lambda: comm.allgather_gemm(A, W, timeout=None), TypeError, "timeout must be seconds"),
        (lambda: comm.allgather_gemm(A, W, group=0), TypeError, "group must be None or"),
        (lambda: comm.allgather_gemm(A.clone().requires_grad_(), W), ValueError, "no gradient"),
        (
            lambda: comm.allgather_gemm(A[:1].expand(2**22 + 1, 32), W, transport="peer"),
            ValueError, "4194304 rows in all",
        ),
        (lambda: comm.gemm_reduce_scatter(A, W, rows=[3]), ValueError, "share a's 4 rows"),
        (lambda: comm.gemm_reduce_scatter(A, W, rows=[2, 2]), ValueError, "among 1 rank"),
        (lambda: comm.gemm_reduce_scatter(A, W, rows=4), TypeError, "sequence of ints"),
        (lambda: comm.ep_dispatch(A, IDS[:3], 2), ValueError, "ids must have shape"),
        (lambda: comm.ep_dispatch(A, IDS.float(), 2), TypeError, "ids must be"),
        (lambda: comm.ep_dispatch(A, IDS, 0), ValueError, "experts must be from 1"),
        (lambda: comm.ep_dispatch(A, IDS, 2, weights=WEIGHTS.T), ValueError, "weights must have"),
        (lambda: comm.ep_dispatch(A, IDS, 2, scales=WEIGHTS[:1]), ValueError, "scales must have"),
        (lambda: comm.ep_dispatch_again(A[:3], route()), ValueError, r"x must have shape \(4, any"),
        (lambda: comm.ep_combine(A, None), TypeError, "handle must come from ep_dispatch"),
        (lambda: comm.ep_combine(A[:3], route()), ValueError, r"y must have shape \(4, any"),
        (lambda: comm.ep_combine(A, route(), bias=W), ValueError, "bias must have shape"),
        (lambda: comm.ep_combine(A, route(), bias=[A] * 3), ValueError, "up to 2 tensors"),
        (lambda: comm.mega_moe(A, IDS, None, *EXPERTS), TypeError, "weights must be a torch"),
        (lambda: comm.mega_moe(A[:, :8], IDS, WEIGHTS, *EXPERTS), ValueError, "whole blocks of 32"),
        (lambda: comm.mega_moe(A, IDS, WEIGHTS, *EXPERTS[::-1]), ValueError, "w1 must have shape"),
        (lambda: comm.mega_moe(A, IDS, WEIGHTS, *EXPERTS, clamp=0), ValueError, "above 0"),
        (lambda: comm.mega_moe(A, IDS, WEIGHTS, *EXPERTS, x_scales=W), ValueError, "only then"),
    ],
)  # fmt: skip
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_ids_that_name_no_expert_are_skipped_and_a_repeated_rank_gets_one_row():
    ids = torch.tensor([[3, 3], [4, -1], [-(2**63), 2**63 - 1], [2**32, 0]])
    x = torch.arange(4.0, dtype=BF16)[:, None]
    came = comm.ep_dispatch(x, ids, 4)
    assert came.x.tolist() == [[0], [3]] and came.ids.tolist() == [[3, 3], [-1, 0]]
    total, _ = comm.ep_combine(came.x + 1, came.handle, bias=(x.float() * 10, x.half()))
    assert total.flatten().tolist() == [1, 11, 22, 37]


def test_the_layer_decodes_its_weights_only_if_every_expert_has_a_tile_of_rows():
    def decodings(ids):
        with sim.simulate() as records:
            y = comm.mega_moe(A.half(), ids, WEIGHTS, *EXPERTS)
        assert y.dtype == torch.float16
        return sum("dequant" in record.name for record in records)

    assert (decodings(IDS), decodings(IDS * 0 - IDS)) == (3, 0)


def test_the_layers_peer_computes_the_same():
    case = cases.layer(9, 64, 32, 3, 2, "peer", 0.7, timed=True)
    inputs = case.inputs(random_draw("cpu", 0))
    ours, theirs = (case.bind(f)(*inputs).float() for f in (comm.mega_moe, peers.mega_moe))
    assert (ours - theirs).norm() < 0.03 * ours.norm()  # it rounds g and u, which moves some codes
