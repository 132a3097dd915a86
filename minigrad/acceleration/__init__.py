"""`accelerate`: overrides the kernels of PyTorch's indexing ops, so that unchanged code uses minigrad's."""
