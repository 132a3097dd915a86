"""The CUDA graphs that `OnnxModule.run` replays."""

from collections.abc import Callable

import torch
from torch import Tensor

from minigrad.capturing.api import CaptureError, capture

MAX_GRAPH_COUNT, MAX_SEEN_SIGNATURE_COUNT = 8, 1024

_Signature = tuple[tuple[torch.Size, torch.dtype], ...]


class CudaGraphCache:
    """Captures `function` for the first `MAX_GRAPH_COUNT` input signatures that repeat, and runs the others eagerly.

    No graph is evicted, so varying input shapes cannot cause repeated captures.
    """

    def __init__(self, function: Callable[[list[Tensor]], tuple[Tensor, ...]]) -> None:
        self._function, self.captured = function, capture(function, max_graphs=MAX_GRAPH_COUNT)
        self._seen: set[_Signature] = set()
        self._admitted: dict[_Signature, bool] = {}  # The value becomes False if the capture fails.

    def __call__(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        signature = tuple([(x.shape, x.dtype) for x in tensors])
        if signature in self._seen and len(self._admitted) < MAX_GRAPH_COUNT:
            self._admitted.setdefault(signature, True)
        elif len(self._seen) == MAX_SEEN_SIGNATURE_COUNT:
            self._seen.clear()
        self._seen.add(signature)
        if self._admitted.get(signature):
            try:
                return self.captured(tensors)
            except CaptureError:
                self._admitted[signature] = False
            except IndexError:
                pass  # The eager call raises it again, with a note that names the node.
        return self._function(tensors)
