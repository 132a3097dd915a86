import platform

import numpy as np
import pytest
import torch

from minigrad.cli import main


def test_demo_converges_and_matches_the_reference(capsys):
    assert main(["demo"]) == 0
    assert "the same weights" in capsys.readouterr().out


def test_version_lists_python_the_libraries_and_the_gpus(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("minigrad-triton ")
    assert f"numpy {np.__version__}" in lines
    assert any(line.startswith(f"Python {platform.python_version()} ") for line in lines)
    assert (
        torch.cuda.get_device_name(torch.cuda.device_count() - 1) if torch.cuda.is_available() else "No GPU"
    ) in lines[-1]
