"""What the runner tests and times for this family."""

from tirx_kernels.mla import cases_decode, cases_indexer, cases_prefill

OPERATORS = (*cases_prefill.OPERATORS, *cases_decode.OPERATORS, *cases_indexer.OPERATORS)
