"""The package as users install it: from a wheel and from a git URL, used outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE_DIRECTORIES = {"minigrad": "minigrad", "kernels": "minigrad/kernels", "onnx_frontend": "minigrad/onnx_frontend"}
PYTHON = sys.executable

IMPORT_SCRIPT = """
import sys, torch, minigrad as mg, minigrad.kernels.indexing.gather
from huggingface_hub import hf_hub_download
for module in (mg, mg.onnx_frontend, minigrad.kernels.indexing.gather):
    assert module.__file__.startswith(sys.argv[1]), module
ids = torch.ones(1, 3, dtype=torch.int64)
print(mg.load_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))(ids, ids, ids).shape)
"""

pytestmark = pytest.mark.network


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_use(requirement, tmp_path):
    site = tmp_path / "site"
    run_command(PYTHON, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["bin", "minigrad", "minigrad_triton"]
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run_command(PYTHON, "-c", IMPORT_SCRIPT, site, **options) == "torch.Size([1, 3, 384])\n"
    assert "import" in run_command(site / "bin" / "minigrad", "--help", **options)


@pytest.fixture
def source_tree(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=ignored)


def test_a_wheel_holds_every_source_file_and_works(source_tree, tmp_path):
    sources = {
        f"{target}/{path.relative_to(source_tree / directory).as_posix()}"
        for directory, target in SOURCE_DIRECTORIES.items()
        for path in (source_tree / directory).rglob("*.py")
    }
    run_command(PYTHON, "-m", "build", "--wheel", "--outdir", tmp_path, source_tree)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == sources
    install_and_use(wheel, tmp_path)


def test_a_git_url_installs(source_tree, tmp_path):
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        run_command("git", *command, cwd=source_tree)
    install_and_use(f"git+{source_tree.as_uri()}", tmp_path)


def test_transformers_still_finds_hugging_faces_kernels():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    code = "import minigrad.kernels.indexing.gather, kernels\n"
    code += "from transformers import BertModel; print(kernels.get_kernel)"
    assert "get_kernel" in run_command(PYTHON, "-c", code, cwd=ROOT)
