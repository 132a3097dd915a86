import json
import os
import random

import pytest
import torch

from minigrad.bench import harness, matrix, report, suites
from minigrad.cli import bench_command, main

# On a GPU each case compiles kernels, so only a seeded subset runs.
RUN_SUBSET = torch.cuda.is_available() and not os.environ.get("MINIGRAD_ALL_SAMPLES")


def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys, monkeypatch):
    def generate_one_case_per_suite(*args):
        cases = list(suites.generate_cases(*args))
        random.Random(0).shuffle(cases)
        return {case.suite: case for case in cases}.values()

    if RUN_SUBSET:
        monkeypatch.setattr(bench_command, "generate_cases", generate_one_case_per_suite)
    assert main(["bench", "elementwise", "graph", "--shrink", "2048", "--no-compile", "--out", str(tmp_path)]) == 0
    assert "Speed-up by geometric mean" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert [len(suite["cases"]) for suite in results.values()] == ([1, 1] if RUN_SUBSET else [5, 2])
    case = results["graph"]["cases"][0]
    assert list(case) == ["suite", "name", "floor_us", "third_party", "timings"]
    assert list(case["timings"]["minigrad"]) == ["device_us", "host_us", "wall_us", "peak_bytes"]
    assert case["timings"]["minigrad"]["wall_us"] > 0
    assert (tmp_path / "speedups.png").read_bytes().startswith(b"\x89PNG")


def test_matrix_reports_its_worst_cases_and_their_scaling(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(harness, "BUDGET_SECONDS", 0)
    case_count, worst_count = (3, 1) if RUN_SUBSET else (24, 10)
    if RUN_SUBSET:  # two of three cases are in the same suite, so one table is still truncated
        monkeypatch.setattr(matrix, "OPS", dict(random.Random(0).sample(list(matrix.OPS.items()), case_count)))
        monkeypatch.setattr(report, "WORST_CASE_COUNT", worst_count)
    options = ["--matrix", str(case_count), "--shrink", "4096", "--no-compile", "--out", str(tmp_path)]
    assert main(["bench", "matrix", *options]) == 0
    stdout = capsys.readouterr().out
    assert f"the worst {worst_count} of" in stdout
    assert "at ten times the size" in stdout
    results = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert sum(len(suite["cases"]) for suite in results.values()) == 2 * case_count


@pytest.mark.parametrize("arguments", [["gatherr"], ["--shrink", "0"], ["--out", __file__]])
def test_bench_rejects_invalid_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert arguments[-1] in capsys.readouterr().err
