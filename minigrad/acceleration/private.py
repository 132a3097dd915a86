"""The private PyTorch names that `accelerate` relies on."""

from collections.abc import Callable
from typing import Any

import torch

# The ATen op behind every variant of `index_put`, and behind the gradient of `x[index]`.
INDEX_PUT_OP_NAME = "_index_put_impl_"


def destroy_library(library: torch.library.Library) -> None:
    """Remove the registrations of `library` immediately, not when it is garbage collected."""
    library._destroy()


def disable_dynamo_tracing(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing `function`, and its callees, when it runs at a graph break.

    `torch.compiler.disable` does the same, but it takes seconds to import and microseconds on each call.
    """
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
