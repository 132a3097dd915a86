"""Imports follow the layers in docs/architecture.md, and libraries' private names stay in `private.py` files."""

import ast
from pathlib import Path

import pytest

import minigrad as mg

PACKAGE = Path(mg.__file__).parent
# From the bottom up. A module imports only from its own layer and those before it.
LAYERS = [
    "kernels.runtime",
    "kernels.segment",
    "kernels.indexing",
    "kernels.embedding",
    "kernels.codegen",
    "kernels.matmul",
    "kernels.attention",
    "kernels.replay",
    "core",
    "aten",
    "fusion",
    "ops",
    "plans indexing slicing elementwise embeddings messages",
    "acceleration",
    "capturing",
    "replay",
    "nn reference testing",
    "__init__",
    "onnx_frontend",
    "bench",
    "cli __main__",
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for directory, _, names in PACKAGE.walk(follow_symlinks=True)
    for name in names
    if (path := directory / name).suffix == ".py"
}


def get_layer_index(module_name):
    (index,) = (index for name, index in LAYER_INDICES.items() if f"{module_name}.".startswith(f"{name}."))
    return index


def resolve_module(dotted_name):
    """Return the key in `MODULES` of the module that holds `dotted_name`."""
    parts = dotted_name.split(".")[1:]
    for length in range(len(parts), -1, -1):
        for candidate in (parts[:length], [*parts[:length], "__init__"]):
            if ".".join(candidate) in MODULES:
                return ".".join(candidate)
    raise AssertionError(dotted_name)


def find_imports(path):
    """Yield each dotted name that the file imports, inside functions and through `LazyModule` too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "LazyModule":
            yield ast.literal_eval(node.args[0])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_no_later_layer(layer):
    members = [name for name in MODULES if LAYERS[get_layer_index(name)] == layer]
    assert members
    upward_imports = {
        (name, imported)
        for name in members
        for imported in find_imports(MODULES[name])
        if imported.partition(".")[0] == "minigrad"
        and get_layer_index(resolve_module(imported)) > get_layer_index(name)
    }
    # Type checkers see the two names that `minigrad.__getattr__` imports on first use.
    assert {pair for pair in upward_imports if not (pair[0] == "__init__" and "onnx_frontend" in pair[1])} == set()


def test_private_names_of_libraries_stay_in_private_modules():
    uses = []
    for name, path in MODULES.items():
        if path.stem != "private":
            tree = ast.parse(path.read_text(encoding="utf-8"))
            chains = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            for dotted_name in (*find_imports(path), *chains):
                library, *parts = dotted_name.split(".")
                is_private = any(part.startswith("_") and not part.startswith("__") for part in parts)
                if is_private and library in ("torch", "triton", "tl", "onnx", "onnx_ir"):
                    uses.append((name, dotted_name))
    assert uses == []


def test_kernel_packages_import_nothing():
    """`import minigrad` loads some kernel modules, and so their packages, but must not load Triton."""
    paths = [path for name, path in MODULES.items() if name.startswith("kernels.") and path.stem == "__init__"]
    assert len(paths) == sum(layer.startswith("kernels.") for layer in LAYERS)
    assert [list(find_imports(path)) for path in paths] == [[]] * len(paths)
