import os

import numpy as np
import onnx
import pytest
import torch

import minigrad as mg
from minigrad.onnx_frontend.serialization import writer
from tests.onnx_frontend.graphs import (
    make_tiny_transformer,
    make_tokens,
    parse_model,
    randn,
    run_model,
    run_ort,
    to_f32,
)

FEEDS = dict(zip(["ids", "mask"], make_tokens(2, 5), strict=True))


@pytest.fixture(params=["one file", "external data"])
def layout(request, monkeypatch):
    if request.param == "external data":
        monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
        monkeypatch.setattr(writer, "_MIN_EXTERNAL_TENSOR_BYTES", 100)
    return request.param


def test_saved_model_matches_the_fine_tuned_module(layout, device, tmp_path):
    module = mg.load_onnx(make_tiny_transformer(), device)
    before = module.run(FEEDS)["y"]
    module(*(torch.tensor(array, device=device) for array in FEEDS.values())).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    module.save_onnx(path := tmp_path / "tuned.onnx")
    after = module.run(FEEDS)["y"]
    assert np.abs(after - before).max() > 0.01
    assert len(os.listdir(tmp_path)) == (1 if layout == "one file" else 2)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(run_ort(path, FEEDS)["y"], after, atol=1e-5)
    torch.testing.assert_close(mg.load_onnx(path, device).state_dict(), module.state_dict(), rtol=0, atol=0)


def test_weights_in_constants_and_subgraphs_are_saved_in_the_original_dtype(layout, tmp_path):
    proto = parse_model(
        """(bool c, float[1, 30] x) => (float[1] y) {
        t = MatMul(x, table)
        v = Constant<value_floats = [1.0, 1.0]>()
        u = MatMul(t, v)
        y = If(c) <then_branch = yes () => (float[1] a) <float[1] w = {2}> { a = Mul(u, w) },
                   else_branch = no () => (float[1] b) <float[1] w = {5}> { b = Mul(u, w) }>
    }""",
        table=np.ones((30, 2), np.float32),
    )
    module = mg.load_onnx(proto, dtype=torch.bfloat16)
    for weight in module.parameters():
        weight.data.mul_(2)
    module.save_onnx(tmp_path / "saved.onnx")
    actual = [run_ort(tmp_path / "saved.onnx", {"c": np.array(c), "x": to_f32([[1] * 30])})["y"] for c in (True, False)]
    np.testing.assert_array_equal(actual, to_f32([[60 * 2 * 8], [60 * 5 * 8]]), strict=True)


def test_failed_save_leaves_existing_files_unchanged(layout, tmp_path):
    module = mg.load_onnx(parse_model("(float[40] x) => (y) { t = Mul(x, a) y = Add(t, b) }", a=randn(40), b=randn(40)))
    module.save_onnx(path := tmp_path / "model.onnx")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    module.a.data.zero_()
    module.b = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match=r"'b' has shape \[3\]"):
        module.save_onnx(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        module.save_onnx(tmp_path / "missing" / "model.onnx")


def test_saving_over_the_loaded_file_keeps_its_permissions(layout, tmp_path):
    onnx.save(parse_model("(float[40] x) => (y) { y = Mul(x, w) }", w=randn(40)), path := tmp_path / "model.onnx")
    path.chmod(0o600)
    for _ in range(2):
        module = mg.load_onnx(path)
        module.w.data.mul_(2)
        module.save_onnx(path)
    np.testing.assert_array_equal(run_model(path, "cpu", x=np.ones(40)), 4 * randn(40))
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
