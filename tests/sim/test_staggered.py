import pytest
import tilelang
import tilelang.language as T
import torch

from tirx_kernels import sim
from tirx_kernels.tirx_lite import HAND_SYNCHRONISED, Roles, Turns


def count_in_turns(groups, bug=None):
    roles = Roles(groups)

    @T.prim_func
    def kernel(C: T.Tensor((roles.consumers,), "int32")):
        with T.Kernel(1, threads=roles.consumers):
            turns, total = Turns(roles), T.alloc_var("int32", init=0)
            shared, thread = T.alloc_shared((128,), "int32"), T.get_thread_binding()
            if bug != "nobody begins":
                turns.begin()
            for step in T.serial(1 if bug == "nobody gives" else 3):
                turns.take()
                total += step + 1
                if bug == "guards memory":
                    shared[thread % 128] = thread
                if bug != "nobody gives":
                    turns.give()
            C[thread] = total

    with sim.simulate("sm_90a"):
        return tilelang.compile(kernel, out_idx=[0], pass_configs=HAND_SYNCHRONISED)()


@pytest.mark.parametrize("groups", [1, 2, 3])
def test_the_turn_goes_round(groups):
    assert torch.equal(count_in_turns(groups), torch.full((128 * groups,), 6, dtype=torch.int32))


@pytest.mark.parametrize("bug", ["nobody begins", "nobody gives"])
def test_a_turn_that_never_comes_is_a_deadlock(bug):
    with pytest.raises(sim.Deadlock, match=r"wait at barrier 3, which has 128 of 256"):
        count_in_turns(3, bug)


def test_a_turn_guards_no_memory():
    with pytest.raises(sim.Race):
        count_in_turns(2, "guards memory")
