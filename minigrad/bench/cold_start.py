"""Times the first calls of each implementation, in a new process with empty caches."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection

import torch

# The clock starts after `import torch`, and includes `import minigrad`.
_PROLOGUE = """
import json, sys, time, torch
device, seconds, start = torch.device(sys.argv[1]), {}, time.perf_counter()
def record_step(step, result):
    global start
    result.cpu()
    seconds[step], start = time.perf_counter() - start, time.perf_counter()
"""
_GATHER_PROGRAM = """
import minigrad as mg
x = torch.ones(64, 16).to(device).requires_grad_()
record_step("first result", out := mg.gather_rows(x, torch.zeros(8, dtype=torch.int64).to(device)))
record_step("its gradient", torch.autograd.grad(out, x, out.detach())[0])
"""
_FUSE_PROGRAM = """
import minigrad as mg
from minigrad.bench.fusion_cases import FUNCTIONS, FUSE_SUITE_FUNCTIONS
from minigrad.bench.inputs import Inputs
for name in FUSE_SUITE_FUNCTIONS:
    fn, cpu_inputs = FUNCTIONS[name].decomposition, Inputs(torch.device("cpu"), 16, 256)
    inputs = [getattr(cpu_inputs, role).to(device).requires_grad_() for role in FUNCTIONS[name].roles]
    out = {wrapper}(fn)(*inputs)
    record_step(name, torch.autograd.grad(out, inputs, out.detach())[0])
"""


def time_program(program: str, device: torch.device) -> dict[str, float]:
    """Run `program` in a new process, and return the seconds of each step that it passes to `record_step`."""
    with tempfile.TemporaryDirectory() as cache_directory:
        cache_variables = {
            "TRITON_CACHE_DIR": f"{cache_directory}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{cache_directory}/inductor",
        }
        command = [sys.executable, "-c", f"{_PROLOGUE}{program}print(json.dumps(seconds))", str(device)]
        return json.loads(
            subprocess.check_output(command, env=os.environ | cache_variables, text=True).splitlines()[-1]
        )


def measure_cold_starts(suites: Collection[str], device: torch.device, compile: bool) -> dict[str, dict[str, float]]:
    """Return the seconds of each step of each program that belongs to `suites`."""
    programs = {"gather_rows": _GATHER_PROGRAM} if "host" in suites else {}
    if "fuse-small" in suites:
        wrappers = ["mg.fuse", "torch.compile"] if compile else ["mg.fuse"]
        programs |= {wrapper: _FUSE_PROGRAM.format(wrapper=wrapper) for wrapper in wrappers}
    return {name: time_program(program, device) for name, program in programs.items()}
