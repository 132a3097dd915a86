"""Matmul, convolution and pooling kernels with generated epilogues."""
