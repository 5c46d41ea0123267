"""A numba type for LLVM's generic vectors, which compile to AVX-512, AVX2 or NEON alike.

Vectors take `+ - * /`, comparisons, `min`, `max`, `abs`, `math.sqrt` and `fma`, with each other
or with a scalar, which is cast to their element type. `min` and `max` give their second argument
where either is NaN. Comparisons give masks, which take `& | ~`.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

INT32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype} x {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(picks)), picks))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return shuffle(builder, first, empty, [0] * lanes)


def suffix(vector: Any) -> str:
    """An LLVM vector type as the names of intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Any) -> Any:
    if isinstance(kind, VectorType):
        return value
    return broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def common_vector(*kinds: Any) -> VectorType | None:
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def compare(symbol: str, builder: Any, left: Any, right: Any) -> Any:
    if isinstance(left.type.element, ir.IntType):
        return builder.icmp_signed(symbol, left, right)
    if symbol == "!=":
        return builder.fcmp_unordered(symbol, left, right)
    return builder.fcmp_ordered(symbol, left, right)


def lanewise(emit: Callable[..., Any], *functions: Any, gives_mask: bool = False) -> None:
    """Make `functions` work on vectors, through `emit(builder, *vectors)`.

    They are lowered in place: going through `overload` would compile a function for each.
    """

    class Typing(AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            vector = common_vector(*kinds)
            if vector is None:
                return None
            return (VectorType(types.boolean, vector.lanes) if gives_mask else vector)(*kinds)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = common_vector(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, *pair, vector) for pair in pairs))

    for function in functions:
        infer_global(function)(Typing)
        lower_builtin(function, VectorType, types.VarArg(types.Any))(generate)
        lower_builtin(function, types.Number, VectorType, types.VarArg(types.Any))(generate)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        integers = isinstance(left.type.element, ir.IntType)
        return getattr(builder, on_integers if integers else on_floats)(left, right)

    return emit


def _pick(symbol: str) -> Callable[..., Any]:
    return lambda builder, *pair: builder.select(compare(symbol, builder, *pair), *pair)


def _math(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *vectors: Any) -> Any:
        kind = vectors[0].type
        return call(builder, f"llvm.{name}.{suffix(kind)}", kind, list(vectors))

    return emit


def fma(left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, fused where the processor can. One of the first two is a vector."""
    raise TypeError("fma works on vectors, inside kernels")


emit_add, emit_min, emit_max = _arithmetic("fadd", "add"), _pick("<"), _pick(">")
emit_fma, emit_abs = _math("fmuladd"), _math("fabs")

lanewise(emit_add, operator.add, operator.iadd)
lanewise(_arithmetic("fsub", "sub"), operator.sub, operator.isub)
lanewise(_arithmetic("fmul", "mul"), operator.mul, operator.imul)
lanewise(_arithmetic("fdiv", "sdiv"), operator.truediv, operator.itruediv)
lanewise(ir.IRBuilder.fneg, operator.neg)
lanewise(ir.IRBuilder.not_, operator.invert)
lanewise(ir.IRBuilder.and_, operator.and_, operator.iand)
lanewise(ir.IRBuilder.or_, operator.or_, operator.ior)
lanewise(partial(compare, "<"), operator.lt, gives_mask=True)
lanewise(partial(compare, "<="), operator.le, gives_mask=True)
lanewise(partial(compare, ">"), operator.gt, gives_mask=True)
lanewise(partial(compare, ">="), operator.ge, gives_mask=True)
lanewise(partial(compare, "=="), operator.eq, gives_mask=True)
lanewise(partial(compare, "!="), operator.ne, gives_mask=True)
lanewise(emit_min, min)
lanewise(emit_max, max)
lanewise(emit_fma, fma)
lanewise(emit_abs, abs)
lanewise(_math("sqrt"), math.sqrt)
