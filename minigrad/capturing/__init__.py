"""`capture`: calls replayed as CUDA graphs."""
