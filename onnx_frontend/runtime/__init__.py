"""Running an imported graph: its optimized program, shape constants and CUDA graphs."""
