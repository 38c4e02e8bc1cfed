"""Products over batches and groups, in 16 bits or with scales: one pair of kernels serves all."""
