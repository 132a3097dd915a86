"""Randomly mutated models either load or raise `OnnxImportError`."""

import contextlib
import random

import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor

import minigrad as mg
from minigrad.onnx_frontend import OnnxImportError
from tests.onnx_frontend.graphs import make_tiny_transformer, parse_model, randn, to_i64

MUTANT_COUNT = 300
NUMBERS = [0, 1, 2, 3, 5, 7, 8, 9, 13, 16, -1, -2, 100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]


def make_mixed_op_model():
    proto = parse_model(
        """(float[N, 4] x, bool c, uint32[2] u) => (y, z, v) <int64[1] one = {1}, int64 two = {2}, int64 zero = {0}> {
            a = local.Leak<slope = 0.5>(x)
            b = CenterCropPad(a, size)
            top = ReduceMax(b, one) d = Sub(b, top) e = Exp(d) t = ReduceSum(e, one) l = Log(t) f = Sub(d, l)
            k = Constant<value = int64[2, 1] {0, 1}>()
            g = GatherND(f, k)
            r = Range(zero, two, two)
            h = Gather<axis = 1>(g, r)
            s = Shape(h) half = Div(size, two) both = Concat<axis = 0>(s, half) cut = Slice(both, one, one)
            y = If(c) <then_branch = yes () => (p) { p = Mul(h, w) },
                       else_branch = no () => (q) { q = Reshape(h, cut) }>
            z = Loop(two, "", x) <body = step (int64 i, bool go, float[N, 4] m) => (on, n) {
                on = Identity(go) fill = ConstantOfShape<value = float[1] {2}>(one) n = Add(m, fill) }>
            v = BitShift<direction = "LEFT">(u, u)
        }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (a) => (b) { o = Constant<value_float = 1.0>() t = Add(a, o)
            b = LeakyRelu<alpha: float = @slope>(t) }
        """,
        size=to_i64([2, 4]),
        w=randn(1),
    )
    proto.opset_import.add(domain="local", version=1)
    return proto


def iterate_fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for item in value if hasattr(value, "add") else [value]:
                yield from iterate_fields(item)


def mutate_fields(proto, rng):
    """Clear, duplicate or overwrite a field. Strings are replaced with others from the model, so references resolve."""
    fields = list(iterate_fields(proto))
    strings = ["", *(text for owner, _ in fields for text in (getattr(owner, key, "") for key in ("name", "op_type")))]
    strings += [name for owner, _ in fields if isinstance(owner, onnx.NodeProto) for name in owner.output]
    owner, field = rng.choice(fields)
    value = getattr(owner, field.name)
    replacement = rng.choice(strings if field.type == FieldDescriptor.TYPE_STRING else NUMBERS)
    # Protobuf raises these for a value that the field's type cannot represent.
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        match rng.randrange(6), hasattr(value, "append"):
            case 0, _:
                owner.ClearField(field.name)
            case 1, True:
                value.append(rng.choice(list(value)))
            case 2, True:
                del value[rng.randrange(len(value))]
            case _, True:
                value[rng.randrange(len(value))] = replacement
            case _:
                setattr(owner, field.name, replacement)


def make_mutant(original, rng):
    if rng.random() < 0.3:
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(256)
        return data
    proto = onnx.load_from_string(original)
    for _ in range(rng.randint(1, 3)):
        mutate_fields(proto, rng)
    return proto.SerializeToString()


@pytest.mark.parametrize("make_model", [make_tiny_transformer, make_mixed_op_model])
def test_mutants_load_or_raise_import_error(make_model, tmp_path):
    original, path, loaded_count = make_model().SerializeToString(), tmp_path / "mutant.onnx", 0
    for seed in range(MUTANT_COUNT):
        path.write_bytes(make_mutant(original, random.Random(seed)))
        try:
            loaded_count += bool(mg.load_onnx(path).summary())
        except OnnxImportError:
            pass
        except Exception as error:
            error.add_note(f"for the mutant of seed {seed}")
            raise
    assert MUTANT_COUNT / 10 < loaded_count < MUTANT_COUNT * 9 / 10
