"""The autograd definition of each op: its kernel launcher, its reference and its gradient."""
