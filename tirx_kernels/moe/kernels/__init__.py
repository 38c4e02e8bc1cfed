"""The kernels of the mixture-of-experts operators."""
