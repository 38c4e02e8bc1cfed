"""What would make the host wait for a GPU is seen in the simulator, and nothing else is."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from grader.worker import watch
from tirx_kernels import toolchain


@triton.jit
def fill(ptr):
    tl.store(ptr, 1)


def filled():
    fill[(1,)](result := torch.empty(1, dtype=torch.int32))
    return result


def waits_of(host_code):
    given = torch.tensor([1, 2], dtype=torch.int32)
    with watch.watching(toolchain.architecture("sm_90a")) as seen:
        seen.waits.place(given)
        host_code(given)
    return seen.waits.found


@pytest.mark.parametrize(
    ("host_code", "words"),
    [
        (lambda x: x[0].item(), ".item()"),
        (lambda x: x.tolist(), ".tolist()"),
        (lambda x: x.numpy(), ".numpy()"),
        (lambda x: x.cpu(), ".cpu()"),
        (lambda x: int(x[1]), "int()"),
        (lambda x: 1 if x[0] else 2, "condition"),
        (lambda x: range(x[1]), "a tensor as a"),
        (lambda x: torch.empty(4)[: x[1]], "a tensor as a"),
        (lambda x: torch.empty(x[1]), "a tensor as a"),
        (lambda x: fill[(x[0],)](torch.empty(1)), "a tensor as a"),
        (np.asarray, "NumPy"),
        (str, "printing"),
        (lambda x: torch.cuda.synchronize(), "synchronize"),
        (lambda x: x.long().tolist(), ".tolist()"),
        (lambda x: torch.empty(2).copy_(x).tolist(), ".tolist()"),
        (lambda x: filled().item(), ".item()"),
    ],
)
def test_a_read_of_the_devices_values_is_a_wait(host_code, words):
    (found,) = set(waits_of(host_code))
    assert words in found


@pytest.mark.parametrize(
    "host_code",
    [
        lambda x: (len(x), x.shape, x.numel(), x.stride(), x.data_ptr(), x.is_cuda),
        lambda x: fill[(1,)](x.clone().to(x.device)[1:]),
        lambda x: torch.tensor(2.0).item(),
    ],
)
def test_shapes_launches_and_the_hosts_own_tensors_are_not(host_code):
    assert waits_of(host_code) == []
