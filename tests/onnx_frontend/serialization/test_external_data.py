import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import minigrad as mg
from minigrad.onnx_frontend import OnnxImportError
from tests.onnx_frontend.graphs import parse_model, randn, run_model


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "directory" / "model.onnx"
    path.parent.mkdir()
    proto = parse_model("(float[4] x) => (y) { y = Mul(x, w) }", w=randn(4))
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_in_a_read_only_directory(model_path, monkeypatch, device):
    for path in [*model_path.parent.iterdir(), model_path.parent]:
        path.chmod(0o555)
    monkeypatch.chdir(model_path.parent.parent)
    np.testing.assert_array_equal(run_model("directory/model.onnx", device, x=np.ones(4)), randn(4))
    model_path.parent.chmod(0o755)


def test_missing_external_data_errors(model_path):
    with pytest.raises(OnnxImportError, match="by its path"):
        mg.load_onnx(onnx.load(model_path, load_external_data=False))
    (model_path.parent / "weights.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.bin"):
        mg.load_onnx(model_path)


def set_external_data_entries(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize("path_kind", ["relative", "absolute", "linked file", "linked directory"])
def test_external_data_outside_the_model_directory_is_rejected(path_kind, model_path, tmp_path, monkeypatch):
    directory = model_path.parent
    outside = (directory / "weights.bin").rename(tmp_path / "weights.bin")
    (directory / "link.bin").symlink_to(outside)
    (directory / "up").symlink_to(tmp_path)
    locations = {
        "relative": "../weights.bin",
        "absolute": outside,
        "linked file": "link.bin",
        "linked directory": "up/weights.bin",
    }
    set_external_data_entries(model_path, location=locations[path_kind])
    monkeypatch.chdir(directory)
    with pytest.raises(OnnxImportError, match="outside the model's directory"):
        mg.load_onnx("model.onnx")


def test_hugging_face_cache_layout(model_path, tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "main" / "onnx", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for index, file in enumerate(list(model_path.parent.iterdir())):
        file.rename(blobs / str(index))
        (snapshot / file.name).symlink_to(f"../../../blobs/{index}")
    np.testing.assert_array_equal(run_model(snapshot / "model.onnx", "cpu", x=np.ones(4)), randn(4))


@pytest.mark.parametrize(("entries", "message"), [({"offset": 4}, "does not contain"), ({"length": 8}, "requires 16")])
def test_truncated_external_data(entries, message, model_path):
    set_external_data_entries(model_path, **entries)
    with pytest.raises(OnnxImportError, match=message):
        mg.load_onnx(model_path)


def test_external_constants_in_subgraphs(tmp_path):
    proto = parse_model("""(bool c) => (y) { y = If(c) <
        then_branch = yes () => (a) { a = Constant<value = float[2] {1, 2}>() },
        else_branch = no () => (b) { b = Constant<value = float[2] {3, 4}>() }> }""")
    for branch in proto.graph.node[0].attribute:
        tensor = branch.g.node[0].attribute[0].t
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), branch.name))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert len(os.listdir(tmp_path)) == 2
    assert run_model(tmp_path / "m.onnx", "cpu", c=False).tolist() == [3, 4]


@pytest.mark.skipif(sys.platform != "linux", reason="assumes that ru_maxrss is in KiB")
def test_peak_memory_for_a_model_over_2_gb_is_close_to_its_size(tmp_path):
    """Half of the data is a weight, and half an integer table, which is a constant. The file is sparse on disk."""
    tensor_bytes = 2**30 + 2**26
    proto = parse_model("(int64 i) => (a, b) { a = Gather(weight, i) b = Gather(table, i) }")
    for name, data_type, offset in [
        ("weight", onnx.TensorProto.FLOAT, 0),
        ("table", onnx.TensorProto.INT32, tensor_bytes),
    ]:
        tensor = proto.graph.initializer.add(
            name=name, data_type=data_type, dims=[tensor_bytes // 4], data_location="EXTERNAL"
        )
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(offset))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with open(tmp_path / "weights.bin", "wb") as file:
        file.seek(2 * tensor_bytes - 4)
        file.write(np.int32(7).tobytes())
    script = """if True:
        import resource, sys
        from minigrad import load_onnx
        get_max_rss = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = get_max_rss()
        print(load_onnx(sys.argv[1]).run({"i": -1})["b"], get_max_rss() - before)
    """
    last, rss_growth = map(
        int, subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx"]).split()
    )
    assert last == 7
    assert rss_growth < 1.1 * 2 * tensor_bytes
