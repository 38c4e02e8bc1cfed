"""What the runner tests and times for this family."""

from tirx_kernels.moe import cases_layers, cases_routing, cases_topk

OPERATORS = (*cases_layers.OPERATORS, *cases_routing.OPERATORS, *cases_topk.OPERATORS)
