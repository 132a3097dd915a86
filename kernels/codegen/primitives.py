"""The scalar ops of fused kernels, keyed by ATen's names.

Each is a format string for a Triton expression: `{0}`, `{1}` and `{2}` are the operands, already promoted to one dtype,
and `{dtype}` is the dtype of the result.
"""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBDEVICE_FUNCTIONS = """acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor log
    log10 log1p log2 rsqrt sin sinh tan tanh trunc"""

PRIMITIVES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE_FUNCTIONS.split()},
    # These call `runtime/device_math.py`.
    **{name: f"{name}({{0}}, {{1}})" for name in ("div", "fmod", "maximum", "minimum")},
    "pow": "power({0}, {1})",
    **{name: f"{name}({{0}})" for name in ("sqrt", "gelu_erf", "gelu_tanh")},
    "abs": "tl.abs({0})",
    "atan2": "libdevice.atan2({0}, {1})",
    "round": "libdevice.rint({0})",
    "where": "tl.where({0}, {1}, {2})",
    "nonzero": "{0} != 0",
    "cast": "round_to_dtype({0}, {dtype})",
    "to_float16": "round_to_dtype({0}, tl.float16).to({dtype})",
    "to_bfloat16": "round_to_dtype({0}, tl.bfloat16).to({dtype})",
}
