"""Quantisers: FP8 in blocks, the MX formats and NVFP4, and their inverses."""
