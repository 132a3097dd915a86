"""The catalog's implementations agree with each other, as the suites, the matrix and the CPU benchmark select them."""

import pytest
import torch

import minigrad as mg
from minigrad.bench import cpu, harness, inputs, matrix, suites

CPU = torch.device("cpu")


def test_zipf_indices_have_exponent_one():
    counts = inputs.draw_index("zipf", 200_000, 100, CPU).bincount().sort(descending=True).values
    assert (counts[0] / counts[[1, 3]]).tolist() == pytest.approx([2, 4], rel=0.05)


def test_suite_implementations_agree():
    for case in suites.generate_cases(shrink=2**14, seed=0, sweep_count=4):
        workload = case.build(CPU, *case.args)
        # PyTorch's 16-bit sums accumulate rounding errors.
        if workload.implementations.pop(harness.COMPILED, None) and "f16" not in case.name:
            results = [create_run()() for create_run in workload.implementations.values()]
            torch.testing.assert_close(results[1:], results[:-1], rtol=1e-4, atol=1e-4)


def test_matrix_sample_covers_every_option():
    configs = list(matrix.sample_configs(0, 160, compile=True))
    assert configs == list(matrix.sample_configs(0, 160, compile=True))
    non_ops = {"CaptureError", "FusionError", "ReplayBuffer", "checked", "gradcheck", "reference"}
    entry_points = {"accelerate", "capture", "load_onnx"}
    assert {config.op_name.split()[0].split(".")[0] for config in configs} == set(mg.__all__) - non_ops - entry_points
    assert len({(config.entry_point, config.requires_grad, config.size) for config in configs}) >= 28
    assert {config.dtype for config in configs} == set(matrix.ALL_DTYPES)
    assert len({(config.width, config.layout) for config in configs}) == len(matrix.WIDTHS) * len(inputs.LAYOUTS)


@pytest.mark.parametrize("name", matrix.OPS)
def test_matrix_implementations_agree(name):
    op = matrix.OPS[name]
    requires_grad = op.differentiable and "none" not in name  # PyTorch gives overwritten duplicates a gradient
    entry_point = "ONNX" if op.onnx_op else "eager"
    config = matrix.Config(name, entry_point, requires_grad, "tiny", 5, "strided", torch.float64, "zipf", 2)
    workload = matrix.build_workload(CPU, config, 40)
    assert len(workload.implementations) == 1 + len(op.baselines)
    for create_run in workload.implementations.values():
        torch.testing.assert_close(create_run()(), workload.compute_expected())


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_cpu_benchmark_checks_and_times_every_case(capsys):
    thread_count = torch.get_num_threads()
    try:
        cpu.main(["--sizes", "tiny", "--dtypes", "float32", "int32", "--repeats", "1"])
    finally:
        torch.set_num_threads(thread_count)
    stdout = capsys.readouterr().out
    assert all(stdout.count(f"\n| {name} |") == 2 for name in cpu.CASES)
