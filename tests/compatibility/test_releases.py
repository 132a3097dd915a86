"""What users stored with an earlier release loads, and the programs in its manual run. See `create_fixtures.py`."""

from pathlib import Path

import pytest
import torch

import minigrad as mg
from minigrad.onnx_frontend.registry import LOWERINGS
from tests.compatibility.create_fixtures import compute_result, create_stateful_objects

FIXTURES = Path(__file__).parent / "fixtures-0.2.0"
RESULTS = torch.load(FIXTURES / "results.pt", weights_only=False)
STATE_DICTS = torch.load(FIXTURES / "state_dicts.pt")


@pytest.mark.parametrize("name", RESULTS)
def test_a_pickle_gives_the_stored_result(name):
    stored = torch.load(FIXTURES / "objects.pt", weights_only=False)[name]
    torch.testing.assert_close(compute_result(stored), RESULTS[name])
    if isinstance(stored, torch.nn.Module):
        torch.testing.assert_close(stored.state_dict(), STATE_DICTS[name], rtol=0, atol=0)


@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict_gives_the_stored_result(name):
    target = create_stateful_objects()[name]
    target.load_state_dict(STATE_DICTS[name])
    torch.testing.assert_close(compute_result(target), RESULTS[name])


def test_pickled_references_to_public_functions_resolve():
    """A module that holds one, as in `self.activation = mg.relu`, stores the name of the function's module."""
    functions = torch.load(FIXTURES / "functions.pt", weights_only=False)
    assert functions == {name: getattr(mg, name) for name in functions}


def test_registered_ops_keep_their_schemas():
    """Exported programs store them."""
    schemas = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert set((FIXTURES / "schemas.txt").read_text().splitlines()) <= schemas


@pytest.mark.kernels
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("manual/*.txt")), ids=lambda path: path.stem)
def test_the_programs_of_the_manual_run(path, tmp_path, monkeypatch):
    """The programs hold their own asserts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(LOWERINGS, ("com.example", "Roll"), [])  # which a program registers
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), {"__name__": "__main__"})
