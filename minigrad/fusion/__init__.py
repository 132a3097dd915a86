"""`fuse` and `sapply`: a Python function is traced on proxies, and the resulting graph is compiled to kernels."""
