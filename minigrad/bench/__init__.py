"""The benchmarks.

`catalog` and `fusion_cases` define each op's minigrad call, PyTorch baselines and byte count, on tensors from `inputs`.
`suites` (through `workloads`), `matrix` and `cpu` choose ops, sizes and baselines from them. `harness` checks and times
a case, and `report` formats the results. `training`, `replay` and `dqn` time whole training steps.
"""
