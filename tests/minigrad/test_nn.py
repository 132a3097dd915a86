"""minigrad's modules against PyTorch's, which run on the CPU in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.embeddings import embedding_bag
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.oracles import LAYOUTS, apply_layout, assert_equal, assert_matches_torch, create_sample, run_with_gradients

pytestmark = pytest.mark.kernels
each_mode = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


@pytest.fixture
def bags(device):
    """Four bags, of which the second is empty and the last holds only row 2."""
    return torch.tensor([1, 2, 1, 4, 0, 2], device=device), torch.tensor([0, 3, 3, 5], device=device)


def create_module_pair(name, device, *args, **options):
    torch_module = getattr(torch.nn, name)(*args, **options, dtype=torch.float64)
    module = getattr(mg.nn, name)(*args, **options, dtype=torch.float64, device=device)
    module.load_state_dict(torch_module.state_dict())
    return module, torch_module


def assert_same_step(module, torch_module, *inputs):
    outputs = module(*inputs), torch_module(*(x.cpu() for x in inputs))
    for output in outputs:
        output.sin().sum().backward()
    assert module.weight.grad.layout == torch_module.weight.grad.layout
    results = [
        (output, m.weight, m.weight.grad.to_dense()) for output, m in zip(outputs, (module, torch_module), strict=True)
    ]
    torch.testing.assert_close(*results, check_device=False)


OPTIONS = [{}, {"padding_idx": -3}, {"max_norm": 1.0, "norm_type": 1.0}, {"sparse": True, "padding_idx": 2}]


@pytest.mark.parametrize("options", [*OPTIONS, {"scale_grad_by_freq": True}], ids=str)
def test_embedding(device, bags, options):
    assert_same_step(*create_module_pair("Embedding", device, 5, 3, **options), bags[0].view(2, 3))


@pytest.mark.parametrize(
    ("mode", "options"),
    [(m, o) for m in ("sum", "mean", "max") for o in OPTIONS if m != "max" or "sparse" not in o],
    ids=str,
)
def test_embedding_bag(device, bags, mode, options):
    assert_same_step(*create_module_pair("EmbeddingBag", device, 5, 3, mode=mode, **options), *bags)


@each_mode
def test_rows_of_a_matrix_are_bags(device, bags, mode):
    assert_same_step(
        *create_module_pair("EmbeddingBag", device, 5, 3, mode=mode, include_last_offset=True), bags[0].view(2, 3)
    )


def test_a_jagged_tensor_holds_bags(device, bags):
    table, (items, offsets) = torch.randn(5, 3, device=device), bags
    jagged = torch.nested.nested_tensor_from_jagged(items, F.pad(offsets, (0, 1), value=6))
    assert_equal(embedding_bag(jagged, table), embedding_bag(items, table, offsets))


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 40]), min_size=1, max_size=6),
    st.sampled_from([1, 3, 8, 70]),
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.sampled_from(LAYOUTS),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_random_bags(device, lengths, width, mode, padding, include_last_offset, layout, index_dtype):
    """The table has many ties, of which the first gets a maximum's gradient."""
    table = apply_layout(create_sample((6, width), torch.float64, device), layout)
    items = apply_layout(torch.randint(6, (sum(lengths),), dtype=index_dtype).to(device), layout)
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).to(index_dtype)[: len(lengths) + include_last_offset]
    weights = [apply_layout(create_sample(items.shape, torch.float64, device), layout)] if mode == "weighted" else []
    options = {"mode": "sum" if weights else mode, "padding_idx": padding, "include_last_offset": include_last_offset}

    def bind_options(bag):
        return lambda x, i, o, w=None: bag(i, x, o, per_sample_weights=w, **options)

    assert_matches_torch(
        bind_options(embedding_bag),
        bind_options(F.embedding_bag),
        table,
        items,
        offsets,
        *weights,
        rtol=1e-12,
        atol=1e-12,
    )


@each_mode
def test_no_bags_no_items_and_items_after_the_last_bag(device, bags, mode):
    table, (items, offsets) = torch.randn(5, 3, device=device), bags

    def compute_bags(items, offsets, include_last_offset=False):
        return run_with_gradients(
            lambda x: embedding_bag(items, x, offsets, mode=mode, include_last_offset=include_last_offset), table
        )

    for arguments, count in [
        ((items, offsets[:0]), 0),
        ((items[:0], offsets[:1]), 1),
        ((items[:0].view(2, 0), None), 2),
    ]:
        torch.testing.assert_close(compute_bags(*arguments), [table.new_zeros(count, 3), torch.zeros_like(table)])
    torch.testing.assert_close(
        compute_bags(F.pad(items[:5], (0, 2), value=-1), offsets, True), compute_bags(items[:5], offsets[:3])
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_scale_by_frequency(device, sparse):
    bag = mg.nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True, sparse=sparse, device=device)
    (bag(torch.tensor([[3, 3], [3, 0]], device=device))[:, 0] @ torch.tensor([1.0, 7], device=device)).backward()
    assert_equal(bag.weight.grad.to_dense()[:, 0], [7, 0, 0, 3])


def test_a_maximum_keeps_nan_and_minus_infinity(device):
    table = torch.tensor([[1, -torch.inf], [torch.nan, -torch.inf], [torch.inf, -torch.inf]], device=device)
    assert_equal(
        embedding_bag(torch.tensor([[0, 2, 1, 0, 2]], device=device), table, mode="max"), [[torch.nan, -torch.inf]]
    )


def test_16_bit_sums_accumulate_in_float32(device):
    bag = mg.nn.EmbeddingBag.from_pretrained(torch.ones(2, 4, dtype=torch.bfloat16, device=device), False, mode="sum")
    output = bag(torch.ones(1, 1024, dtype=torch.int64, device=device))
    output.sum().backward()
    assert_equal(torch.stack([output[0, 0], *bag.weight.grad[:, 0]]), [1024, 0, 1024])


@pytest.mark.parametrize(
    ("items", "offsets", "options", "error", "message"),
    [
        ([0, 5], [0], {}, IndexError, "embedding_bag: index 5"),
        ([0, -1], [0], {"mode": "max"}, IndexError, "embedding_bag: index -1"),
        ([0, 1], [1], {}, ValueError, "first offset must be 0"),
        ([0, 1], [0, 2, 1], {}, ValueError, "must not decrease"),
        ([0, 1], [0, 3], {}, ValueError, "offset 3 is past the end"),
        ([0, 1], None, {}, ValueError, "needs offsets"),
        ([[0, 1]], [0], {}, ValueError, "offsets must be None"),
        ([[[0]]], None, {}, ValueError, "1 or 2 dimensions"),
        ([0.0], [0], {}, TypeError, "int32 or int64"),
        ([0], [0], {"mode": "min"}, ValueError, "mode must be"),
        ([0], [0], {"mode": "max", "sparse": True}, ValueError, "neither sparse"),
        ([0], [0], {"padding_idx": 5}, IndexError, "padding_idx 5"),
        ([0], [0], {"per_sample_weights": torch.ones(1)}, NotImplementedError, "needs mode 'sum'"),
        ([0], [0], {"per_sample_weights": torch.ones(2), "mode": "sum"}, ValueError, "per_sample_weights has shape"),
        ([0], [0], {"per_sample_weights": torch.ones(1).double(), "mode": "sum"}, TypeError, "must be torch.float32"),
    ],
)
def test_invalid_arguments(device, items, offsets, options, error, message):
    offsets = offsets and torch.tensor(offsets, device=device)
    with mg.checked(), pytest.raises(error, match=message):
        embedding_bag(torch.tensor(items, device=device), torch.ones(5, 2, device=device), offsets, **options)


@pytest.mark.parametrize("mode", ["sum"] if INTERPRETED else ["sum", "mean", "max"])
def test_bags_under_pytorchs_transforms(device, bags, mode):
    table = torch.randn(5, 2, dtype=torch.float64, device=device, requires_grad=True)
    weights = torch.randn(6, dtype=torch.float64, device=device, requires_grad=True)

    def compute_loss(x, w):
        output = embedding_bag(
            bags[0], x, bags[1], mode=mode, per_sample_weights=w if mode == "sum" else None, padding_idx=4
        )
        return output.sin().sum() + w.sum()

    expected = run_with_gradients(compute_loss, table, weights)
    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(run_with_gradients(compiled, table, weights), expected)
    torch.testing.assert_close(torch.func.grad(compute_loss, (0, 1))(table, weights), [g / -2 for g in expected[1:]])
    assert torch.autograd.gradgradcheck(
        compute_loss, (table, weights), fast_mode=True, check_undefined_grad=not INTERPRETED
    )


@pytest.mark.parametrize("inplace", [False, True])
def test_relu(device, inplace):
    def wrap_module(module):
        def run_module(x):
            hidden = x * 2
            output = module(hidden)
            assert (output is hidden) == inplace
            return output, hidden

        return run_module

    assert_matches_torch(
        wrap_module(mg.nn.ReLU(inplace)),
        wrap_module(torch.nn.ReLU(inplace)),
        create_sample((4, 5), torch.float32, device),
    )


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_modules_subclass_pytorchs(device, bags, name):
    module_class, torch_class, items = getattr(mg.nn, name), getattr(torch.nn, name), bags[0].view(2, 3)
    module = module_class.from_pretrained(torch.randn(5, 3, device=device), padding_idx=1)
    assert type(module) is module_class and isinstance(module, torch_class) and not module.weight.requires_grad
    torch_copy = torch_class(5, 3, padding_idx=1, device=device)
    torch_copy.load_state_dict(module.state_dict())
    assert repr(torch_copy) == repr(module)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch_copy):
        torch.testing.assert_close(other(items), module(items))


def test_checkpointing_and_autocast(device, bags):
    def compute_gradients(nn, wrap):
        torch.manual_seed(0)
        parts = nn.Embedding(5, 4), torch.nn.Linear(4, 1), nn.ReLU(), nn.EmbeddingBag(5, 3, mode="sum")
        rows, gate, relu, bag = model = torch.nn.ModuleList(parts).to(device)

        def forward(items, offsets):
            weights = relu(gate(rows(items)) + 1)[:, 0]
            return bag(items, offsets, weights if nn is mg.nn else weights.float())

        with torch.autocast(device.type, torch.bfloat16):
            output = wrap(forward, *bags)
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    expected = compute_gradients(torch.nn, lambda f, *args: f(*args))
    torch.testing.assert_close(compute_gradients(mg.nn, lambda *args: checkpoint(*args, use_reentrant=False)), expected)


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("count", [40, 3000, 100_000])
def test_large_bags_need_no_sync_and_no_row_per_item(device, mode, count):
    item_count, width = 400_000, 64
    module, torch_module = create_module_pair("EmbeddingBag", device, 1000, width, mode=mode, padding_idx=3)
    items, offsets = (
        (torch.rand(item_count, device=device) ** 3 * 999).long(),
        torch.randint(item_count, (count,), device=device).sort()[0],
    )
    offsets[0] = 0
    assert_same_step(module, torch_module, items, offsets)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (torch.autograd.grad(module(items, offsets).sin().sum(), module.weight)[0] for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < (item_count // 8 + 10 * count) * width * 8


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("Embedding", {}),
        ("Embedding", {"padding_idx": 1, "scale_grad_by_freq": True}),
        ("EmbeddingBag", {"mode": "sum"}),
        ("EmbeddingBag", {"mode": "mean", "padding_idx": 1, "scale_grad_by_freq": True}),
    ],
)
def test_sparse_layers_compile_to_one_graph(device, backend, layer, options):
    torch.compiler.reset()
    module = getattr(mg.nn, layer)(10, 4, sparse=True, device=device, **options)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for indices in ([[1, 1, 2], [3, 2, 1]], [[9, 0, 4], [1, 5, 5]]):
        index = torch.tensor(indices, device=device)
        actual, expected = compiled(index), module(index)
        torch.testing.assert_close(actual, expected)
        compute_gradients = [
            torch.autograd.grad(output.square().sum(), module.weight)[0] for output in (actual, expected)
        ]
        assert compute_gradients[0].is_sparse
        torch.testing.assert_close(*compute_gradients)
