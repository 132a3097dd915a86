"""The kernel generator for elementwise ops and fused functions.

Elementwise ops: `formulas` -> `pointwise` -> `template`.
Fused functions: `ir` -> `lower_writes` -> `schedule` -> `tiling` -> `emitter` -> `template`, driven by `executor`.
"""
