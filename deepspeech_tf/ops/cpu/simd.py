"""What Numba kernels are written with: a float32 vector as wide as the processor's, and tasks that threads share.

LLVM's own vectoriser gives up on short loops, on exponentials and on bfloat16, so the vectors are explicit. Everything
here but `compiled` and `new_tasks` can be called only from compiled code.
"""

import operator
import platform
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from deepspeech_tf import compiling, private_api

cgutils = private_api.numba_code_generation()

_FEATURES = private_api.numba_cpu_features()
_MACHINE = platform.machine().lower()
LANES = 16 if "+avx512f" in _FEATURES else 8  # on Arm, two registers make a vector
MULTIPLIES_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_AMX = "+amx-bf16" in _FEATURES  # Intel's matrix unit, which only TensorFlow's own products use
PANEL = 2 * LANES  # the columns that `multiply_tile` takes
TILE_ROWS = 8 if LANES == 16 else 6  # and the rows whose sums then fit in registers

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _I32, _I16))
_HALVINGS = [LANES >> n for n in range(1, LANES.bit_length())]
_VERSION = f"{zlib.crc32(Path(__file__).read_bytes()):x}"


def compiled(function: Callable[..., Any]) -> Any:
    """A kernel: compiled on first use, kept on disk, and run without the GIL. It cannot allocate."""
    # Numba renews what it keeps only when the function's own file changes. This makes it follow this file too.
    function.__qualname__ += f"_{_VERSION}"
    return compiling.compiled(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel, in the kernel's own file. It may take and return vectors."""
    return register_jitable(forceinline=True, **compiling.OPTIONS)(function)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _repeated(builder: Any, value: Any) -> Any:
    nothing = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(nothing, value, _I32(0)), nothing, _WORDS(None))


def _words(value: int) -> Any:
    return _WORDS([value] * LANES)


def _lane_by_lane(function: Any, emit: Callable[..., Any], operands: int) -> None:
    """Defines `function` for vectors. Any operand may be a number instead, which stands for every lane."""

    def result(*kinds: Any) -> Any:
        own = getattr(function, "__module__", "") == __name__
        return _VECTOR if (own or _VECTOR in kinds) and all(map(is_operand, kinds)) else None

    def is_operand(kind: Any) -> bool:
        return isinstance(kind, _VectorType | types.Number)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value if kind == _VECTOR else _repeated(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 4: lambda a, b, c, d: result(a, b, c, d)}
    type_callable(function)(lambda _: typers[operands])
    if function.__module__ == __name__:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    else:
        for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *kinds)(lower)


def _primitive(emit: Callable[..., Any]) -> Any:
    """Turns `emit(builder, *vectors)` into a function of vectors."""
    _lane_by_lane(emit, emit, emit.__code__.co_argcount - 1)
    return emit


def _arithmetic(instruction: str, *functions: Any) -> None:
    for function in functions:
        _lane_by_lane(function, lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]), 2)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)


@_primitive
def vector(builder: Any, number: Any) -> Any:
    return number


@_primitive
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_primitive
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """A NaN in `a` stays."""
    return if_less(builder, a, b, b, a)


@_primitive
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """A NaN in `a` stays."""
    return if_less(builder, b, a, b, a)


@_primitive
def counting(builder: Any, first: Any) -> Any:
    """first, first + 1, and so on."""
    return builder.fadd(first, _FLOATS([float(lane) for lane in range(LANES)]))


@_primitive
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes, in every lane."""
    for distance in _HALVINGS:
        x = builder.fadd(x, _exchanged(builder, x, distance))
    return x


@_primitive
def largest(builder: Any, x: Any) -> Any:
    """The largest of the lanes, in every lane."""
    for distance in _HALVINGS:
        x = maximum(builder, x, _exchanged(builder, x, distance))
    return x


def _exchanged(builder: Any, x: Any, distance: int) -> Any:
    return builder.shuffle_vector(x, x, _WORDS([lane ^ distance for lane in range(LANES)]))


@_primitive
def square_root(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, x)


@_primitive
def nearest(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.rint.v{LANES}f32", _FLOATS, x)


@_primitive
def power_of_two(builder: Any, whole: Any) -> Any:
    """Of a whole number up to 127. From -127 down it is 0."""
    # Adding 2**23 leaves the biased exponent in the lowest bits.
    biased = builder.fadd(maximum(builder, whole, _FLOATS([-127.0] * LANES)), _FLOATS([2.0**23 + 127] * LANES))
    return builder.bitcast(builder.shl(builder.bitcast(biased, _WORDS), _words(23)), _FLOATS)


@_primitive
def exponent(builder: Any, positive: Any) -> Any:
    """The logarithm to base two, rounded down."""
    return builder.sitofp(
        builder.sub(builder.lshr(builder.bitcast(positive, _WORDS), _words(23)), _words(127)), _FLOATS
    )


def _to_bfloat16(builder: Any, x: Any) -> Any:
    """Rounded to the nearest even, in the low half of each word."""
    bits = builder.bitcast(x, _WORDS)
    half = builder.add(builder.and_(builder.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
    rounded = builder.lshr(builder.add(bits, half), _words(16))
    return builder.select(builder.fcmp_unordered("uno", x, x), _words(0x7FC0), rounded)


@_primitive
def bfloat16_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Two bfloat16 in each lane, as `multiply_tile` wants its weights."""
    high = builder.shl(_to_bfloat16(builder, second), _words(16))
    return builder.bitcast(builder.or_(_to_bfloat16(builder, first), high), _FLOATS)


@inlined
def exp2_less_one(x: Any) -> Any:
    """2**x - 1 for x within 0.5 of zero, by Taylor's series."""
    x = x * 0.6931471805599453
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))


@inlined
def exp(x: Any) -> Any:
    """For x up to 88. From -88 down it is 0."""
    x = maximum(x * 1.4426950408889634, -127.0)
    whole = nearest(x)
    power = power_of_two(whole)
    return power * exp2_less_one(x - whole) + power


@inlined
def _expm1(x: Any) -> Any:
    x = minimum(maximum(x * 1.4426950408889634, -100.0), 100.0)
    whole = nearest(x)
    power = power_of_two(whole)
    return power * exp2_less_one(x - whole) + (power - 1.0)


@inlined
def sigmoid(x: Any) -> Any:
    return 1.0 / (2.0 + _expm1(0.0 - x))


@inlined
def tanh(x: Any) -> Any:
    grown = _expm1(x + x)
    return grown / (grown + 2.0)


def _address(context: Any, builder: Any, kinds: Any, values: Any) -> tuple[Any, Any]:
    """Of an array at a tuple of indices, and how many elements its last axis has from there on."""
    array = context.make_array(kinds[0])(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), kinds[1], strict=True)
    index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
    left = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return cgutils.get_item_pointer(context, builder, kinds[0], array, index), left


def _access(context: Any, builder: Any, signature: Any, values: Any, whole: Any, part: Any) -> None:
    """Emits `whole(pointer)`, and `part(pointer, mask, suffix)` for a vector that the row's end cuts short."""
    pointer, left = _address(context, builder, signature.args, values)
    stored, name = (_FLOATS, "f32") if signature.args[0].dtype == types.float32 else (_HALVES, "i16")
    pointer = builder.bitcast(pointer, stored.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", left, _I64(LANES)), likely=True) as (then, otherwise):
        with then:
            whole(pointer)
        with otherwise:
            mask = builder.icmp_signed("<", _WORDS(list(range(LANES))), _repeated(builder, builder.trunc(left, _I32)))
            part(pointer, mask, f"v{LANES}{name}.p0")


def _holds(array: Any, index: Any, *dtypes: Any) -> bool:
    return array.layout == "C" and array.ndim == len(index) and array.dtype in dtypes


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at a tuple of indices, with zeros past the end of the last axis.

    The array is float32, int16, or uint16 that stands for bfloat16.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = _FLOATS if array.dtype == types.float32 else _HALVES
        slot = cgutils.alloca_once(builder, stored)

        def part(pointer: Any, mask: Any, suffix: str) -> None:
            builder.store(
                _call(builder, f"llvm.masked.load.{suffix}", stored, pointer, _I32(1), mask, stored(None)), slot
            )

        _access(context, builder, signature, values, lambda at: builder.store(builder.load(at, align=1), slot), part)
        found = builder.load(slot)
        if array.dtype == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(found, _WORDS), _words(16)), _FLOATS)
        return builder.sitofp(found, _FLOATS) if array.dtype == types.int16 else found

    return (_VECTOR(array, index), emit) if _holds(array, index, types.float32, types.uint16, types.int16) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """The reverse of `load`. Nothing is written past the end of the last axis."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        new = values[2] if array.dtype == types.float32 else builder.trunc(_to_bfloat16(builder, values[2]), _HALVES)

        def part(pointer: Any, mask: Any, suffix: str) -> None:
            _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), new, pointer, _I32(1), mask)

        _access(context, builder, signature, values, lambda at: builder.store(new, at, align=1), part)

    return (types.void(array, index, _VECTOR), emit) if _holds(array, index, types.float32, types.uint16) else None


@intrinsic
def multiply_tile(
    _: Any, sums: Any, left: Any, panel: Any, row: Any, rows: Any, start: Any, stop: Any, ahead: Any
) -> Any:
    """sums[row : row + rows] += left[row : row + rows, start:stop] @ panel[start:stop], for up to TILE_ROWS rows.

    `sums` and `panel` are float32 with PANEL columns. If `left` is bfloat16, the panel holds `bfloat16_pairs` of two
    rows, and `start` and `stop` count pairs. Each step prefetches a vector of the panel, from row `ahead` on.
    `left` may have any strides if each element is a whole word: a float32, or a pair as a uint32.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [context.make_array(kind)(context, builder, values[n]) for n, kind in enumerate(signature.args[:3])]
        row, rows, start, stop, ahead = values[3:]
        sums_at, panel_at = (builder.bitcast(arrays[n].data, _FLOATS.as_pointer()) for n in (0, 2))
        row_bytes, step_bytes = cgutils.unpack_tuple(builder, arrays[1].strides)
        word_step = _I64(1) if left.layout == "C" else builder.ashr(step_bytes, _I64(2))

        def vectors_of(at: Any, row: Any) -> list[Any]:
            return [builder.gep(at, [builder.add(builder.add(row, row), _I64(half))]) for half in (0, 1)]

        def multiply_add(so_far: Any, weights: Any, factor: Any) -> Any:
            if left.dtype == types.float32:
                return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, weights, factor, so_far)
            pairs = (builder.bitcast(each, ir.VectorType(_BrainFloat(), 32)) for each in (weights, factor))
            return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, so_far, *pairs)

        def tile(height: int) -> None:
            numbers = [builder.add(row, _I64(n)) for n in range(height)]
            words = ir.FloatType().as_pointer()
            bytes_at = builder.bitcast(arrays[1].data, _I8.as_pointer())
            factors = [builder.bitcast(builder.gep(bytes_at, [builder.mul(n, row_bytes)]), words) for n in numbers]
            homes = [at for n in numbers for at in vectors_of(sums_at, n)]
            totals = [cgutils.alloca_once_value(builder, builder.load(at, align=4)) for at in homes]
            later = builder.gep(vectors_of(panel_at, ahead)[0], [builder.neg(start)])
            with cgutils.for_range(builder, stop, start) as loop:
                line = builder.bitcast(builder.gep(later, [loop.index]), _I8.as_pointer())
                _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(2), _I32(1))
                weights = [builder.load(at, align=4) for at in vectors_of(panel_at, loop.index)]
                for n, factors_at in enumerate(factors):
                    word_at = builder.gep(factors_at, [builder.mul(loop.index, word_step)])
                    factor = _repeated(builder, builder.load(word_at, align=2))
                    for so_far, each in zip(totals[2 * n : 2 * n + 2], weights, strict=True):
                        builder.store(multiply_add(builder.load(so_far), each, factor), so_far)
            for so_far, at in zip(totals, homes, strict=True):
                builder.store(builder.load(so_far), at, align=4)

        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, _I64(height))):
                tile(height)

    return types.void(sums, left, panel, *[types.int64] * 5), emit


class _BrainFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BrainFloat)

    def __hash__(self) -> int:
        return hash(_BrainFloat)


@intrinsic
def _exchange_float_mode(_: Any, mode: Any) -> Any:
    """Sets this thread's floating-point control register, and returns what it held. -1 flushes denormals to zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def wanted(old: Any, flushing: int) -> Any:
            return builder.select(
                builder.icmp_signed("<", values[0], _I64(0)), builder.or_(old, _I64(flushing)), values[0]
            )

        if _MACHINE in {"aarch64", "arm64"}:
            old = _call(builder, "llvm.aarch64.get.fpcr", _I64)
            _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), wanted(old, 1 << 24))
        elif _MACHINE in {"x86_64", "amd64"}:
            slot = cgutils.alloca_once(builder, _I32)
            _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
            old = builder.zext(builder.load(slot), _I64)
            builder.store(builder.trunc(wanted(old, 0x8040), _I32), slot)
            _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        else:
            old = _I64(0)
        return old

    return types.int64(types.int64), emit


@compiled
def exchange_float_mode(mode: int) -> int:
    return _exchange_float_mode(mode)


_TAKEN, _FINISHED, _THREADS = 0, 16, 32  # each counter has its own cache lines


def new_tasks() -> np.ndarray:
    return np.zeros(_THREADS + 1, np.int64)


@intrinsic
def _counter(_: Any, tasks: Any, index: Any, increase: Any) -> Any:
    """Its value, before it grows by `increase`. What other threads wrote before they raised it can then be read."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        at = builder.gep(context.make_array(tasks)(context, builder, values[0]).data, [values[1]])
        if not increase.literal_value:
            return builder.load_atomic(at, "acquire", 8)
        return builder.atomic_rmw("add", at, values[2], "acq_rel")

    return (types.int64(tasks, types.int64, increase), emit) if isinstance(increase, types.IntegerLiteral) else None


@intrinsic
def _yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _I32)

    return types.void(), emit


@inlined
def thread_number(tasks: np.ndarray) -> int:
    """0 for the first thread that asks, and so on: its row in an array of scratch space."""
    return _counter(tasks, _THREADS, 1)


@inlined
def take(tasks: np.ndarray) -> int:
    """The number of a task that no other thread has. Stop when it is past the last."""
    return _counter(tasks, _TAKEN, 1)


@inlined
def _await_round(tasks: np.ndarray, task: int, per_round: int, total: int) -> None:
    spins = 0
    while task < total and _counter(tasks, _FINISHED, 0) < task - task % per_round:
        spins += 1
        if spins > 50_000:  # the thread that is awaited may need this core
            _yield_core()


@inlined
def take_in_rounds(tasks: np.ndarray, per_round: int, total: int) -> int:
    """Like `take`, but returns only when `finish` has been called for every task of the earlier rounds."""
    # Waiting comes first, so that a thread that loses its core meanwhile holds up nobody.
    _await_round(tasks, _counter(tasks, _TAKEN, 0), per_round, total)
    task = take(tasks)
    _await_round(tasks, task, per_round, total)
    return task


@inlined
def finish(tasks: np.ndarray) -> None:
    _counter(tasks, _FINISHED, 1)
