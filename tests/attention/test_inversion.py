import pytest
import torch
import triton.language as tl

from tirx_kernels import sim
from tirx_kernels.attention import inversion


@pytest.mark.parametrize(
    ("shape", "blocks"),
    [((2, 140, 5), 19), ((1, 3, 50), 1030)],
    ids=["several steps to a chunk", "several spans of blocks"],
)
def test_pairs_are_sorted_by_block_and_keep_their_order(shape, blocks, monkeypatch):
    monkeypatch.setattr(inversion, "CHUNKS", tl.constexpr(2))
    monkeypatch.setattr(inversion, "COLUMNS", tl.constexpr(512))
    lists = torch.randint(-2, blocks + 2, shape, dtype=torch.int32)
    lists[0, 0, 0] = blocks - 1
    starts, entries = lists.new_empty(shape[0], blocks + 1), torch.full_like(lists, -7).flatten(1)
    with sim.simulate():
        inversion.prepare(*shape, blocks)(lists, None, starts, entries)
    for head, ids in enumerate(lists.flatten(1).tolist()):
        pairs = sorted((block, pair) for pair, block in enumerate(ids) if 0 <= block < blocks)
        assert entries[head].tolist() == [pair for _, pair in pairs] + [-1] * (
            len(ids) - len(pairs)
        )
        assert starts[head].tolist() == [
            sum(b < end for b, _ in pairs) for end in range(blocks + 1)
        ]
