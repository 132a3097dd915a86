"""PyTorch's OpInfo samples for each fusible function. Exactly those in `UNSUPPORTED_SAMPLES` raise FusionError."""

from itertools import filterfalse

import pytest
import torch

import minigrad as mg
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.minigrad.fusion.checks import fuse_or_interpret, trace_call
from tests.minigrad.samples import RUN_ALL_SAMPLES, compare_on_sample, get_op_infos, load_samples

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore")]

FUNCTIONAL = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign logsigmoid hardtanh hardsigmoid
    hardswish tanhshrink threshold normalize layer_norm rms_norm mse_loss l1_loss huber_loss smooth_l1_loss"""
TORCH_OPS = """add sub mul div.no_rounding_mode div.trunc_rounding div.floor_rounding true_divide floor_divide remainder
    fmod pow eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_not clamp clamp_min clamp_max where
    masked_fill lerp abs neg sign sgn reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin
    acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv floor ceil trunc round frac minimum maximum
    logaddexp xlogy addcmul addcdiv isnan isinf isfinite logical_and logical_or logical_xor logical_not sigmoid logit
    nan_to_num sum mean amax amin max.reduction_no_dim min.reduction_no_dim max.binary min.binary any all var std
    var.unbiased std.unbiased norm linalg.vector_norm logsumexp softmax softmax.with_dtype log_softmax
    log_softmax.with_dtype dot mv outer matmul permute transpose squeeze squeeze.multiple unsqueeze expand expand_as
    __getitem__"""
NAMES = [*TORCH_OPS.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())]


def has_unsupported_order(sample):
    order = sample.args[0] if sample.args else sample.kwargs.get("p", sample.kwargs.get("ord", 2))
    return order not in (1, 2)


def has_list_or_mask(sample):
    keys = sample.args[0] if isinstance(sample.args[0], tuple) else sample.args
    return any(isinstance(key, list) or (torch.is_tensor(key) and key.dtype == torch.bool) for key in keys)


# Per op: the error message, and a predicate for the samples that raise it. Every other sample must fuse.
UNSUPPORTED_SAMPLES = {
    **dict.fromkeys(
        ["norm", "linalg.vector_norm", "nn.functional.normalize"], ("a norm of order", has_unsupported_order)
    ),
    "matmul": ("a matmul of two matrices", lambda sample: min(sample.input.ndim, sample.args[0].ndim) > 1),
    "__getitem__": ("indexing by a (list|mask)", has_list_or_mask),
}


def check_samples(name, device):
    """Trace every sample. Run the first that fuses in each dtype, or all with `RUN_ALL_SAMPLES`."""
    info = get_op_infos()[name]
    op = (lambda x, key: x[key]) if name == "__getitem__" else info.op
    fused = fuse_or_interpret(device, op)
    message, is_unsupported = UNSUPPORTED_SAMPLES.get(name, ("", lambda sample: False))
    for dtype_samples in load_samples(name, device, 1):
        for sample in filter(is_unsupported, dtype_samples):
            with pytest.raises(mg.FusionError, match=message):
                fused(sample.input, *sample.args, **sample.kwargs)
        accepted = list(filterfalse(is_unsupported, dtype_samples))
        assert accepted
        for index, sample in enumerate(accepted):
            if RUN_ALL_SAMPLES or index == 0:
                compare_on_sample(fused, info.op, sample, info.supports_autograd)
            else:
                trace_call(op, (sample.input, *sample.args), sample.kwargs)


@pytest.mark.parametrize("name", NAMES[::8] if INTERPRETED and not RUN_ALL_SAMPLES else NAMES)
def test_samples(name, device):
    check_samples(name, device)
