"""The family's Triton kernels. `dispatch.py` imports each when a call first needs it."""
