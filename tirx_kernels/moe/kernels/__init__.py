"""The Triton kernels of the mixture-of-experts operators."""
