"""Subprocesses that start quickly, for tests of first calls and of device-side asserts, which end a CUDA context."""

import multiprocessing


def run_in_subprocess(function, *args):
    """Return the exit code of `function(*args)` in a process that has imported minigrad but not initialized CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["minigrad", "pytest", "triton"])
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    process.join()
    return process.exitcode
