"""Random graphs of the patterns that passes match. Any value may be shared, broadcast, a weight, empty or an output."""

import math

import numpy as np

from tests.onnx_frontend.graphs import parse_model, randn, to_f32, to_i64

UNARY_OPS = "Tanh Sigmoid Neg Erf Sin Softplus Gelu Identity Dropout Cast<to=1> Elu Sum Clip".split()


class RandomGraphBuilder:
    def __init__(self, random):
        self.random, self.choose = random, lambda *options: random.choice(options)
        self.lines, self.initializers, self.feeds, self.shapes = [], {}, {}, {}
        self.name_count = 0

    def make_name(self):
        self.name_count += 1
        return f"v{self.name_count}"

    def draw_bool(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def draw_size(self):
        return 0 if self.draw_bool(0.02) else self.choose(8, 8, 8, 1, 2, 3)

    def add_node(self, op, *inputs, shape=None):
        """Return the name of the new output. With `shape`, it is a float value that later steps may use."""
        self.lines.append(f"{(name := self.make_name())} = {op}({', '.join(inputs)})")
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def add_initializer(self, array):
        self.initializers[name := self.make_name()] = array
        return name

    def add_input(self, array):
        self.feeds[name := self.make_name()] = array
        return name

    def add_scalar(self, value):
        return self.add_initializer(to_f32(value))

    def add_ints(self, values):
        """Add an int64 tensor: a constant, or the result of arithmetic on an input."""
        if self.draw_bool(0.15):
            return self.add_node("Neg", self.add_input(-to_i64(values)))
        return self.add_initializer(to_i64(values))

    def draw_tensor(self, shape, is_weight=False):
        """Return a value of this shape: an existing one, or a new input, weight or constant."""
        candidates = [name for name, value_shape in self.shapes.items() if value_shape == tuple(shape)]
        if candidates and not is_weight and self.draw_bool(0.6):
            return self.choose(*candidates)
        array = to_f32(randn(*shape, seed=self.name_count) / 2)
        if 0 < array.size <= 16 and self.draw_bool(0.15):
            values = ", ".join(f"{value:.3f}" for value in array.flat)
            return self.add_node(f"Constant<value = float{list(shape) or ''} {{{values}}}>", shape=shape)
        name = self.add_initializer(array) if is_weight or self.draw_bool(0.3) else self.add_input(array)
        self.shapes[name] = tuple(shape)
        return name

    def draw_value(self, min_rank=0):
        candidates = [name for name, shape in self.shapes.items() if len(shape) >= min_rank]
        if candidates and self.draw_bool(0.85):
            name = candidates[-1] if self.draw_bool(0.6) else self.choose(*candidates)
        else:
            name = self.draw_tensor([self.draw_size() for _ in range(self.random.randint(min_rank, 4))])
        return name, self.shapes[name]

    def draw_broadcast_shape(self, shape):
        suffix = [1 if self.draw_bool(0.3) else size for size in shape[self.random.randint(0, len(shape)) :]]
        return [2, *[1] * len(shape)] if len(shape) < 4 and self.draw_bool(0.05) else suffix

    def add_binary(self, op, x, other):
        shape = np.broadcast_shapes(self.shapes[x], self.shapes.get(other, ()))
        return self.add_node(op, *self.choose((x, other), (other, x)), shape=shape)

    def add_mask(self, shape):
        array = np.asarray(randn(*shape, seed=self.name_count) > -0.5)
        return self.add_initializer(array) if self.draw_bool(0.3) else self.add_input(array)

    def add_unary(self):
        x, shape = self.draw_value()
        self.add_node(self.choose(*UNARY_OPS), x, shape=shape)

    def add_arithmetic(self):
        x, shape = self.draw_value()
        self.add_binary(self.choose("Add", "Mul", "Sub", "Sum"), x, self.draw_tensor(self.draw_broadcast_shape(shape)))

    def add_where(self):
        x, shape = self.draw_value()
        other, flags = self.draw_tensor(self.draw_broadcast_shape(shape)), self.draw_broadcast_shape(shape)
        self.add_node(
            "Where", self.add_mask(flags), x, other, shape=np.broadcast_shapes(shape, flags, self.shapes[other])
        )

    def add_reduction(self):
        x, shape = self.draw_value(1)
        axis, keepdims = self.random.randrange(-len(shape), len(shape)), self.choose(0, 1)
        if self.draw_bool(0.3):
            return self.add_node(f"Softmax<axis={axis}>", x, shape=shape)
        op = self.choose("ReduceMean", "ReduceSumSquare") if shape[axis] else "ReduceSum"
        reduced = np.zeros(shape).sum(axis, keepdims=bool(keepdims)).shape
        return self.add_node(f"{op}<keepdims={keepdims}>", x, self.add_ints([axis]), shape=reduced)

    def add_view(self):
        x, shape = self.draw_value(1)
        axis = self.random.randrange(len(shape))
        match self.choose("transpose", "select", "expand", "swap", "constant of shape"):
            case "select" if shape[axis]:
                index = self.add_initializer(to_i64(self.random.randrange(-shape[axis], shape[axis])))
                self.add_node(f"Gather<axis={axis}>", x, index, shape=shape[:axis] + shape[axis + 1 :])
            case "expand":
                expanded_shape = [3 if size == 1 else size for size in shape]
                self.add_node("Expand", x, self.add_ints(expanded_shape), shape=expanded_shape)
            case "swap" if len(shape) > 1 and all(shape):
                reshaped = self.add_node("Reshape", x, self.add_ints([-1, *self.choose(shape[-2:], shape[:-3:-1])]))
                swapped, transposed = self.add_node("Transpose<perm=[0,2,1]>", reshaped), (*shape[:-2], *shape[:-3:-1])
                self.add_node("Reshape", swapped, self.add_ints(transposed), shape=transposed)
            case "constant of shape":
                self.add_node("ConstantOfShape<value = float[1] {0.5}>", self.add_node("Shape", x), shape=shape)
            case _:
                order = self.random.sample(range(len(shape)), len(shape))
                self.add_node(f"Transpose<perm={order}>", x, shape=[shape[axis] for axis in order])

    def add_lookup(self):
        shape, width = [self.draw_size() for _ in range(self.choose(0, 1, 2))], self.draw_size()
        indices = np.asarray(np.random.default_rng(self.name_count).integers(-5, 5, shape))
        self.add_node(
            "Gather", self.draw_tensor((5, width), is_weight=True), self.add_ints(indices), shape=(*shape, width)
        )

    def add_gelu(self):
        x, shape = self.draw_value()

        def add_op(op, a, b):
            return self.add_binary(op, a, b if isinstance(b, str) else self.add_scalar(b))

        match self.choose("erf", "cubic", "factored"):
            case "erf":
                erf = self.add_node("Erf", self.add_node("Div", x, self.add_scalar(2**0.5), shape=shape), shape=shape)
            case "cubic":
                cubic = add_op(
                    "Add", x, add_op("Mul", self.add_node("Pow", x, self.add_scalar(3), shape=shape), 0.044715)
                )
                erf = self.add_node("Tanh", add_op("Mul", cubic, math.sqrt(2 / math.pi)), shape=shape)
            case _:
                factor = add_op("Add", add_op("Mul", add_op("Mul", x, 0.044715), x), 1)
                erf = self.add_node("Tanh", add_op("Mul", add_op("Mul", x, 0.79788456), factor), shape=shape)
        add_op("Mul", add_op("Mul", x, 0.5), add_op("Add", erf, 1))

    def add_norm(self):
        x, shape = self.draw_value(1)
        if self.draw_bool(0.2) and shape[-1]:
            return self.add_node("LayerNormalization<epsilon=0.1>", x, self.draw_tensor(shape[-1:]), shape=shape)
        axes = self.random.sample(range(-len(shape), 0), 1 + (len(shape) > 1 and self.draw_bool(0.3)))
        axes = self.add_initializer(to_i64([-1] if self.draw_bool(0.5) else axes))
        if self.draw_bool(0.6):
            x = self.add_node("Sub", x, self.add_node("ReduceMean", x, axes), shape=shape)
        mean = self.add_node("ReduceMean", self.add_node("Pow", x, self.add_scalar(2), shape=shape), axes)
        y = self.add_node(
            "Div", x, self.add_node("Sqrt", self.add_node("Add", mean, self.add_scalar(0.1))), shape=shape
        )
        for op in self.choose((), ("Mul",), ("Mul", "Add"), ("Add",)):
            y = self.add_binary(
                op, y, self.draw_tensor(self.choose(shape[-1:], self.draw_broadcast_shape(shape)), is_weight=True)
            )
        return y

    def add_matmuls(self):
        (x, shape), columns = self.draw_value(1), self.draw_size()
        transposed, biased = self.draw_bool(0.3), self.draw_bool(0.6)
        for _ in range(self.choose(1, 1, 2, 3)):
            weight = self.draw_tensor(
                (columns, shape[-1]) if transposed else (shape[-1], columns), is_weight=self.draw_bool(0.9)
            )
            bias = [self.draw_tensor(self.choose((columns,), (columns,), (1,), ()), is_weight=True)] * biased
            if len(shape) == 2 and self.draw_bool(0.4):
                self.add_node(f"Gemm<transB={int(transposed)}>", x, weight, *bias, shape=(shape[0], columns))
                continue
            weight = self.add_node("Transpose", weight) if transposed else weight
            y = self.add_node("MatMul", x, weight, shape=(*shape[:-1], columns))
            if bias:
                self.add_binary("Add", y, *bias)

    def add_convolution(self):
        x, shape = self.draw_value(3)
        if len(shape) > 4 or not all(shape):
            return
        kernel_size, rank = self.choose(1, 3), len(shape) - 2
        group, window = self.choose(1, shape[1]), f"pads={[kernel_size // 2] * 2 * rank}"
        if self.draw_bool(0.3):
            x = self.add_node(f"MaxPool<kernel_shape={[1] * rank}>", x, shape=shape)
        weight = self.draw_tensor((shape[1], shape[1] // group, *[kernel_size] * rank), is_weight=self.draw_bool(0.9))
        bias = [self.draw_tensor(shape[1:2])] * self.choose(0, 1)
        self.add_node(f"Conv<group={group}, {window}>", x, weight, *bias, shape=shape)

    def add_attention(self):
        q, shape = self.draw_value(1)
        batch = [self.choose(size, size, 1) for size in shape[:-2]] if self.draw_bool(0.8) else [*shape[:-2]] or [2]
        keys = self.draw_size()
        if self.draw_bool(0.5):
            order = [*range(len(batch)), len(batch) + 1, len(batch)]
            k = self.add_node(f"Transpose<perm={order}>", self.draw_tensor((*batch, keys, shape[-1])))
            k_shape = (*batch, shape[-1], keys)
        else:
            k = self.draw_tensor(k_shape := (shape[-1],) if self.draw_bool(0.1) else (*batch, shape[-1], keys))
        if self.draw_bool(0.3):
            q, k = (self.add_node("Mul", x, self.add_scalar(self.choose(0.5, -0.7))) for x in (q, k))
        scores = self.add_node("MatMul", q, k, shape=(np.zeros(shape) @ np.zeros(k_shape)).shape)
        for step in self.random.sample(
            ["scale", "temperature", "fill", "bias", "bias", "cast"], self.choose(0, 1, 2, 3)
        ):
            shape = self.shapes[scores]
            if step == "scale":
                scores = self.add_node(
                    self.choose("Mul", "Div"), scores, self.add_scalar(self.choose(2, -1.5)), shape=shape
                )
            elif step == "temperature":
                temperature = self.choose((1,), (*shape[:-2], 1, 1), (2, *[1] * max(len(shape), 2)))
                scores = self.add_binary("Mul", scores, self.draw_tensor(temperature, is_weight=True))
            elif step == "fill":
                flags, direction = self.draw_broadcast_shape(shape), self.choose(1, -1)
                pair = (scores, self.add_scalar(self.choose(-3, -1e9)))[::direction]
                scores = self.add_node("Where", self.add_mask(flags), *pair, shape=np.broadcast_shapes(shape, flags))
                del self.shapes[scores]  # later steps would lose precision by adding to -1e9
                scores = self.add_node("Softmax", scores, shape=np.broadcast_shapes(shape, flags)) if shape else q
                break
            elif step == "bias":
                scores = self.add_binary("Add", scores, self.draw_tensor(self.draw_broadcast_shape(shape)))
            else:
                scores = self.add_node("Cast<to=1>", scores, shape=shape)
        else:
            if shape := self.shapes[scores]:
                scores = self.add_node(f"Softmax<axis={self.choose(-1, -1, len(shape) - 1, 0)}>", scores, shape=shape)
        if not (shape := self.shapes.get(scores)):
            return
        if self.draw_bool(0.3):
            scores = self.add_node("Where", self.add_node("IsNaN", scores), self.add_scalar(0), scores)
        v = self.draw_tensor((*[self.choose(size, 1) for size in shape[:-2]], shape[-1], self.draw_size()))
        self.add_node("MatMul", scores, v, shape=(np.zeros(shape) @ np.zeros(self.shapes[v])).shape)

    def add_if(self):
        """Add an If whose branches capture outer values and have steps of their own."""
        (x, shape), outer, branches = self.draw_value(), (self.lines, self.shapes), []
        for branch in ("then", "else"):
            self.lines, self.shapes = [], dict(outer[1])
            self.choose(self.add_gelu, self.add_norm, self.add_arithmetic, self.add_matmuls)()
            inner = self.add_node("ReduceSum<keepdims=0>", self.add_node("Tanh", list(self.shapes)[-1]))
            result = self.add_node("Add", x, self.add_node("Sin", inner))
            branches.append(f"{branch}_branch = {branch}() => ({result}) {{ {' '.join(self.lines)} }}")
        self.lines, self.shapes = outer
        self.add_node(f"If<{', '.join(branches)}>", self.add_mask(()), shape=shape)


def draw_graph(random, max_step_count=6):
    """Return a model, and arrays for its inputs."""
    builder = RandomGraphBuilder(random)
    steps = "unary unary arithmetic arithmetic where reduction view view lookup gelu norm matmuls matmuls"
    steps += " convolution attention attention if"
    step_results = []
    for _ in range(random.randint(1, max_step_count)):
        getattr(builder, f"add_{random.choice(steps.split())}")()
        step_results += list(builder.shapes)[-1:]
    outputs = [
        name
        for name in builder.shapes
        if name == step_results[-1] or builder.draw_bool(0.4 if name in step_results else 0.05)
    ]
    types = {"f": "float", "i": "int64", "b": "bool"}
    inputs = ", ".join(f"{types[x.dtype.kind]}{list(x.shape) or ''} {name}" for name, x in builder.feeds.items())
    lines = "\n".join(builder.lines)
    return parse_model(f"({inputs}) => ({', '.join(outputs)}) {{ {lines} }}", 20, **builder.initializers), builder.feeds
