import pytest
import torch

from minigrad.bench import harness, report


def test_an_incorrect_result_is_not_timed():
    def build_workload(device):
        return harness.Workload({harness.MINIGRAD: lambda: lambda: torch.ones(3)}, lambda: torch.full((3,), 1.001), 12)

    with pytest.raises(AssertionError, match="minigrad's maximum error"):
        harness.run_case(harness.Case("other", "incorrect", build_workload), torch.device("cpu"), compile=False)


def test_speedups_are_relative_to_the_fastest_baseline():
    def create_result(*times):
        names = [harness.MINIGRAD, "eager", harness.COMPILED, "Liger"]
        timings = {name: harness.Timing(time, 1, 1, None) for name, time in zip(names, times, strict=True)}
        return harness.Result("gradient", "case", 1, ("Liger",), timings)

    speedups = report.summarize_speedups([create_result(1, 8, 2, 1), create_result(1, 8, 32, 9)])
    assert [speedups[name] for name in ("best PyTorch", "best eager", "Liger")] == pytest.approx([4, 8, 3])
