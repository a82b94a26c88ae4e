"""Triton kernels of the operations in `torchbandit.ops`, under the same names."""
