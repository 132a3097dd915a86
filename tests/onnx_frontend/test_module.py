"""An imported model behaves like any other torch.nn.Module."""

import copy
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
import torch
from torch.overrides import TorchFunctionMode

import minigrad as mg
from tests.onnx_frontend.graphs import (
    assert_matches_ort,
    make_tiny_transformer,
    make_tokens,
    parse_model,
    randn,
    rename_values,
    run_ort,
    to_f32,
)


def make_feeds(batch=2, length=5):
    return dict(zip(["ids", "mask"], make_tokens(batch, length), strict=True))


def make_inputs(device, batch=2, length=5):
    return tuple(torch.tensor(array, device=device) for array in make_tokens(batch, length))


def assert_output_matches_ort(output, batch=2, length=5, tolerance=1e-5):
    expected = run_ort(make_tiny_transformer(), make_feeds(batch, length))["y"]
    np.testing.assert_allclose(output.detach().float().cpu(), expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture
def module(device):
    return mg.load_onnx(make_tiny_transformer(), device)


@pytest.mark.kernels
def test_matches_onnx_runtime(device):
    assert not assert_matches_ort(make_tiny_transformer(), device, make_feeds(1, 3), make_feeds(2, 5)).training


def test_inputs_by_position_or_name(module, device):
    ids, mask = make_inputs(device)
    assert_output_matches_ort(module(ids, mask))
    assert_output_matches_ort(module(ids, mask=mask))
    assert_output_matches_ort(module(mask=mask, ids=ids))


def test_multiple_outputs_are_in_graph_order():
    module = mg.load_onnx(parse_model("(float x) => (b, a) { a = Neg(x) b = Add(x, x) }"))
    assert module(torch.tensor(1.0)) == (2, -1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, ids, mask: m(ids), TypeError, r"missing inputs \['mask'\]"),
        (lambda m, ids, mask: m(ids, mask, mask), TypeError, "got 3 inputs"),
        (lambda m, ids, mask: m(ids, masks=mask), TypeError, r"unknown input 'masks'.*\['ids', 'mask'\]"),
        (lambda m, ids, mask: m(ids, mask, ids=ids), TypeError, "'ids' was given twice"),
        (lambda m, ids, mask: m(ids.float(), mask), TypeError, "'ids' must be int64, got float32"),
        (lambda m, ids, mask: m(ids[0], mask), ValueError, r"'ids' must have shape \[B, T\], got \[5\]"),
        (lambda m, ids, mask: m(ids.to("meta"), mask), ValueError, "'ids' is on meta"),
        (lambda m, ids, mask: m(ids.tolist(), mask), TypeError, "must be a tensor"),
        (lambda m, ids, mask: m.run({"ids": [[0.5]], "mask": [[1]]}), TypeError, "'ids' must be int64"),
        (lambda m, ids, mask: m.run({"ids": [["a"]], "mask": [[1]]}), TypeError, "'ids' must be int64"),
        (lambda m, ids, mask: m.run({"ids": [[1], [1, 2]], "mask": [[1]]}), ValueError, "'ids' is not an array"),
        (lambda m, ids, mask: m.run([ids, mask]), TypeError, "takes a dict"),
    ],
)
def test_invalid_input_errors(call, error, message, module, device):
    with pytest.raises(error, match=message):
        call(module, *make_inputs(device))


def test_run_converts_array_likes(device):
    module = mg.load_onnx(parse_model("(float[2, 2] x) => (y) { y = Neg(x) }"), device)
    read_only = np.frombuffer(to_f32([1, 2, 3, 4]).tobytes(), np.float32)
    for x in ([1, 2, 3, 4], read_only, np.array([[3.0, 4], [1, 2]])[::-1], torch.tensor([[1, 2], [3, 4]])):
        np.testing.assert_array_equal(module.run({"x": x})["y"], to_f32([[-1, -2], [-3, -4]]), strict=True)
    with pytest.raises(ValueError, match=r"\[2, 2\], got \[3\]"):
        module.run({"x": [1, 2, 3]})
    with pytest.raises(TypeError, match="cannot represent its float64 values"):
        module.run({"x": [1, 2, 3, 1e300]})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 5e-2), (torch.float64, 1e-5)])
def test_dtype_conversion(dtype, tolerance, module, device):
    for converted in (module.to(dtype), mg.load_onnx(make_tiny_transformer(), device, dtype)):
        output = converted(*make_inputs(device))
        assert output.dtype == dtype
        assert_output_matches_ort(output, tolerance=tolerance)


def test_downcast_constants_stay_finite_and_nonzero():
    module = mg.load_onnx(
        parse_model("(float x) => (a, b) { a = Mul(x, big) b = Mul(x, tiny) }", big=to_f32(1e30), tiny=to_f32(1e-12))
    )
    assert module.half()(torch.tensor(1.0).half()) == (65504, 2**-24)
    assert module.float()(torch.tensor(1.0)) == (to_f32(1e30), to_f32(1e-12))


def test_moves_between_devices(device):
    module = mg.load_onnx(make_tiny_transformer())
    assert_output_matches_ort(module.to(device)(*make_inputs(device)))
    assert_output_matches_ort(module.cpu()(*make_inputs("cpu")))
    parent = torch.nn.Sequential(mg.load_onnx(parse_model("(float[N] x) => (y) { y = Shape(x) }"))).to("meta")
    assert parent(torch.empty(3, device="meta")).is_meta


def test_autocast(module, device):
    with torch.autocast(device.type, torch.bfloat16):
        assert_output_matches_ort(module(*make_inputs(device)), tolerance=5e-2)


@pytest.mark.parametrize("copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_equal_and_independent(copy_module, module, device):
    clone = copy_module(module)
    for weight in module.parameters():
        weight.data.zero_()
    assert_output_matches_ort(clone(*make_inputs(device)))
    assert not module(*make_inputs(device)).any()


def test_torch_load_may_change_the_device(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    assert_output_matches_ort(torch.load(file, "cpu", weights_only=False)(*make_inputs("cpu")))


def test_unpickling_drops_legacy_cache_attributes(module, device):
    restored = object.__new__(type(module))
    restored.__setstate__(module.__getstate__() | {"_memory": None, "_replays": None})
    assert vars(restored).keys() == vars(module).keys()
    assert_output_matches_ort(restored(*make_inputs(device)))


def test_pickle_and_state_dict_load_in_a_new_process(module, device, tmp_path):
    for weight in module.parameters():
        weight.data.mul_(0.5)
    onnx.save(make_tiny_transformer(), tmp_path / "model.onnx")
    torch.save((module, module.state_dict(), make_inputs(device), module(*make_inputs(device))), tmp_path / "saved.pt")
    script = """if True:
        import sys, torch, minigrad as mg
        unpickled, state, inputs, expected = torch.load(sys.argv[1] + "/saved.pt", weights_only=False)
        reloaded = mg.load_onnx(sys.argv[1] + "/model.onnx", expected.device)
        reloaded.load_state_dict(state)
        assert torch.equal(reloaded(*inputs), expected) and torch.equal(unpickled(*inputs), expected)
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 0


def test_functional_call_gives_the_same_gradients(module, device):
    module(*make_inputs(device)).sum().backward()
    weights = dict(module.named_parameters())
    gradients = torch.func.grad(lambda w: torch.func.functional_call(module, w, make_inputs(device)).sum())(weights)
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in weights.items()})


def test_fullgraph_compile_with_gradients(module, device):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for size in [(2, 5), (3, 7)]:
        output = compiled(*make_inputs(device, *size))
        assert_output_matches_ort(output, *size)
        expected = torch.autograd.grad(module(*make_inputs(device, *size)).sum(), list(module.parameters()))
        torch.testing.assert_close(torch.autograd.grad(output.sum(), list(module.parameters())), expected)


def test_export_with_dynamic_shapes(module, device):
    dynamic_dims = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(module, make_inputs(device), dynamic_shapes=((dynamic_dims, dynamic_dims),))
    assert_output_matches_ort(exported.module()(*make_inputs(device, 3, 7)), 3, 7)


def test_model_names_cannot_inject_code():
    injection = '"); raise SystemExit(\x1b[2J\n'
    proto = parse_model("(float[2] x) => (y) { t = Mul(x, w) y = Neg(t) }", w=to_f32([2, 3]))
    module = mg.load_onnx(rename_values(proto, x="self", w="w" + injection, t="t" + injection, y="y" + injection))
    assert module.run({"self": [1, 1]})["y" + injection].tolist() == [-2, -3]
    assert "SystemExit" not in module.source
    assert "\x1b" not in module.summary()
    assert torch.export.export(module, (torch.ones(2),)).module()(torch.ones(2)).tolist() == [-2, -3]


def test_intermediates_are_freed_at_their_last_use():
    results, live_counts = [], []

    class LivenessRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.neg:
                live_counts.append(sum(earlier() is not None for earlier in results))
                results.append(weakref.ref(result))
            return result

    module = mg.load_onnx(parse_model("(float[3] x) => (y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Neg(c) }"))
    with LivenessRecorder():
        module(torch.tensor(randn(3)))
    assert live_counts == [0, 1, 1, 1]


def test_summary(module):
    summary = module.summary()
    assert "ids: int64 [B, T]" in summary
    assert "trainable: 272 values in 3 tensors" in summary
    assert "minigrad kernels: Gather x2, Relu x1" in summary
    assert "host: Shape x2, Gather x1, Concat x1" in summary
