"""The primitives that a scan's body may hold, by where they can run."""

IDENTITIES = {
    *("copy", "name", "optimization_barrier", "pvary", "reshard", "sharding_constraint"),
    *("stage", "stop_gradient"),
}

STRUCTURAL = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "tile", "transpose", "unstack"),
}

REDUCTIONS = {
    "reduce_sum": "add",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or")},
    "reduce_prod": "mul",
}

SUMS = {"add", "add_any"}

_LIBRARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "erf"),
    *(
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "log",
        "log1p",
        "log2",
        "sin",
        "sinh",
        "sqrt",
        "tan",
    ),
    *("rsqrt", "tanh"),
)
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}

ELEMENTWISE = {
    **{name: f"{name}({{0}})" for name in _LIBRARY},
    **{name: f"{{0}} {operator} {{1}}" for name, operator in (_OPERATORS | COMPARISONS).items()},
    "abs": "Abs({0})",
    "atan2": "atan2({0}, {1})",
    "clamp": "Min(Max({0}, {1}), {2})",
    "complex": "{{{0}, {1}}}",
    "conj": "Conjugate({0})",
    "convert_element_type": "Convert<{type}>({0})",
    "div": "Divide({0}, {1})",
    "fma": "fma({all})",
    "fmuladd": "{0} * {1} + {2}",
    "imag": "{0}.imag",
    "integer_pow": "Power<{detail}>({0})",
    "is_finite": "IsFinite({0})",
    "logistic": "Sigmoid({0})",
    "max": "Max({0}, {1})",
    "min": "Min({0}, {1})",
    "neg": "-{0}",
    "not": "Not({0})",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "polynomial": "Horner({all})",
    "pow": "pow({0}, {type}({1}))",
    "real": "{0}.real",
    "rem": "Remainder({0}, {1})",
    "round": "({detail} ? rint({0}) : round({0}))",
    "select_n": "Select({all})",
    "shift_left": "ShiftLeft({0}, {1})",
    "shift_right_arithmetic": "ShiftRight<true>({0}, {1})",
    "shift_right_logical": "ShiftRight<false>({0}, {1})",
    "sign": "Sign({0})",
    "square": "{0} * {0}",
}
"""Each in C++, with the functions of `scalars.cuh`."""

DETAILS = {"integer_pow": "y", "round": "rounding_method"}

ON_COMPLEX = {
    *("abs", "add", "add_any", "conj", "convert_element_type", "div", "eq", "exp", "imag", "mul"),
    *("integer_pow", "ne", "neg", "real", "select_n", "square", "sub"),
}

UNSET = {"empty", "empty2"}
"""A gradient of `cond` has these for the residuals of the other branches."""

CHEAP = {*IDENTITIES, *UNSET, *STRUCTURAL, *ELEMENTWISE}
"""Those that are quicker to compute again than to fetch from memory."""

LOOKUPS = {"dynamic_slice", "gather"}

MAPPABLE = {
    *CHEAP,
    *REDUCTIONS,
    *LOOKUPS,
    *("argmax", "argmin", "bitcast_convert_type", "conv_general_dilated", "cumprod", "cumsum"),
    *("digamma", "dot_general", "dynamic_update_slice", "erf_inv", "lgamma", "nextafter"),
    *("random_bits", "random_fold_in", "random_split", "random_unwrap"),
    *("random_wrap", "reduce_precision", "scatter", "scatter-add", "sort"),
}
"""Those that XLA may run on all steps at once, before the kernel or after it."""
