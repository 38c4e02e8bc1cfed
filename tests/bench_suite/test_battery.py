import torch

from tirx_kernels.bench_suite import battery


def test_an_expanded_input_can_be_given_new_values():
    x, new = torch.zeros(3, 1).expand(3, 4), torch.arange(3.0)[:, None].expand(3, 4)
    battery.overwrite(x, new)
    assert torch.equal(x, new)
