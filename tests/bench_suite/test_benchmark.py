import dataclasses
import functools
from unittest.mock import patch

import torch

from tirx_kernels.bench_suite import benchmark, jobs
from tirx_kernels.bench_suite.spec import Case, compiled


def test_a_peer_is_compiled_for_more_cases_than_pytorch_would_by_itself():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    operator = dataclasses.replace(jobs.find("softmax"), peers=compiled(lambda x: x + 1))
    sizes = range(1, torch._dynamo.config.recompile_limit + 3)
    with patch("torch.compile", functools.partial(torch.compile, backend=backend)):
        for size in sizes:
            case = Case("", lambda draw: (), 0, 0)
            ((work, _),) = benchmark.stage_peers(operator, case, (torch.zeros(size),)).values()
            assert work().tolist() == [1] * size
    assert len(graphs) == len(sizes)
