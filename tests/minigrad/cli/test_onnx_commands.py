import argparse
import os

import numpy as np
import onnx
import pytest

from minigrad.cli import comparison
from minigrad.cli.onnx_commands import add_commands
from tests.onnx_frontend.graphs import make_tiny_transformer, make_tokens, parse_model, rename_values, run_ort, to_i64


@pytest.fixture
def minigrad(capfd):
    def run_command(*argv):
        parser = argparse.ArgumentParser()
        add_commands(parser.add_subparsers())
        args = parser.parse_args(list(map(str, argv)))
        return args.run(args), *capfd.readouterr()

    return run_command


@pytest.fixture
def minigrad_import(minigrad):
    return lambda *argv: minigrad("import", *argv)


@pytest.fixture
def path(tmp_path):
    onnx.save(make_tiny_transformer(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_import_prints_a_summary_and_a_comparison(minigrad_import, path, device):
    pytest.importorskip("onnxruntime")
    exit_code, stdout, stderr = minigrad_import(path, "--device", device, "--dim", "T=7")
    assert (exit_code, stderr) == (0, "")
    for part in ["ids: int64 [B, T]", "embed.words.weight", "minigrad kernels: Gather", "ids: [2, 7]"]:
        assert part in stdout
    assert "ONNX Runtime: matches" in stdout
    assert ("CPU reference: matches" in stdout) == (device.type == "cuda")


def test_import_fails_on_an_output_mismatch(minigrad_import, path, monkeypatch):
    pytest.importorskip("onnxruntime")
    run_onnxruntime = comparison._run_onnxruntime
    monkeypatch.setattr(comparison, "_run_onnxruntime", lambda *args: {"y": run_onnxruntime(*args)["y"] * 1.001})
    exit_code, stdout, stderr = minigrad_import(path)
    assert (exit_code, stderr) == (1, "minigrad import: the outputs differ\n")
    assert "ONNX Runtime: DIFFERS in y" in stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an ONNX model"),
        (b"version https://git-lfs", "not an ONNX model"),
        (parse_model("(float x) => (y) { y = Mystery(x) }"), "Mystery"),
        (parse_model("(float x) => (y) { y = Neg(ghost) }"), "ghost"),
        (parse_model("(float[N] x) => (y) { [fold] y = Reshape(x, s) }", s=to_i64([3])), "in the Reshape node 'fold'"),
    ],
    ids=["missing", "empty", "text", "unsupported", "dangling", "fails to run"],
)
def test_invalid_file_prints_a_one_line_error(content, message, minigrad_import, tmp_path):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    exit_code, _, stderr = minigrad_import(tmp_path / "bad.onnx")
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert message in stderr


@pytest.mark.parametrize(("option", "message"), [("--dim=Q=3", "named 'Q'"), ("--device=cuda:99", "no device")])
def test_invalid_option_prints_a_one_line_error(option, message, minigrad_import, path):
    exit_code, _, stderr = minigrad_import(path, option)
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert message in stderr


@pytest.fixture
def feeds(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    ids, mask = make_tokens(2, 5)
    np.save("ids.npy", ids.astype(np.int32))
    np.save("mask.npy", mask)
    np.savez("both.npz", ids=ids, mask=mask)
    np.save("objects.npy", np.array([{}]))
    path.with_name("cut.npz").write_bytes(path.with_name("both.npz").read_bytes()[:100])
    return {"ids": ids, "mask": mask}


@pytest.mark.parametrize("inputs", ["both.npz", "ids.npy mask.npy", "mask.npy ids=ids.npy"])
@pytest.mark.parametrize("output", ["out.npy", "out.npz"])
def test_run_reads_and_writes_arrays(inputs, output, minigrad, path, feeds, device):
    assert minigrad("run", path, "-o", output, *inputs.split(), "--device", device) == (0, "y: float32 [2, 5, 8]\n", "")
    actual = np.load(output) if output.endswith("npy") else dict(np.load(output))["y"]
    np.testing.assert_allclose(actual, run_ort(path, feeds)["y"], atol=1e-5)


def test_run_prints_outputs_and_keeps_their_names(minigrad, tmp_path):
    proto = rename_values(parse_model("() => (file, b) { file = Neg(n) b = Abs(n) }", n=to_i64([-3, 4])), b="/b\x1b")
    onnx.save(proto, tmp_path / "m.onnx")
    assert minigrad("run", tmp_path / "m.onnx")[1] == "file: int64 [2]\n[ 3 -4]\n/b\\x1b: int64 [2]\n[3 4]\n"
    assert "use .npz" in minigrad("run", tmp_path / "m.onnx", "-o", tmp_path / "out.npy")[2]
    minigrad("run", tmp_path / "m.onnx", "-o", tmp_path / "out.npz")
    assert dict(np.load(tmp_path / "out.npz")).keys() == {"file", "/b\x1b"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("ids.npy", "missing inputs ['mask']"),
        ("idz=ids.npy", "unknown input 'idz'"),
        ("both.npz ids=ids.npy", "given twice"),
        ("both.npz ids.npy", "got 3 inputs"),
        ("absent.npy", "No such file"),
        ("objects.npy", "'objects.npy' is not"),
        ("cut.npz", "'cut.npz' is not"),
    ],
)
def test_run_reports_invalid_inputs_and_writes_nothing(inputs, message, minigrad, path, feeds):
    initial_files = sorted(os.listdir())
    exit_code, _, stderr = minigrad("run", path, *inputs.split(), "-o", "out.npz")
    assert (exit_code, stderr.count("\n"), sorted(os.listdir())) == (1, 1, initial_files)
    assert message in stderr


def test_the_profile_accounts_for_each_step(minigrad_import, path, device):
    exit_code, stdout, _ = minigrad_import(path, "--device", device, "--profile", "--no-compare", "--dtype", "bfloat16")
    rows = [line.split() for line in stdout.partition("step\n")[2].splitlines()]
    assert exit_code == 0 and "Comparison" not in stdout and ("captured:" in stdout) == (device.type == "cuda")
    assert {name: int(count) for _, _, count, name in rows}.items() >= {"Attention": 1, "Reshape": 2}.items()
    assert sum(int(percentage.rstrip("%")) for _, percentage, _, _ in rows) == pytest.approx(100, abs=5)
