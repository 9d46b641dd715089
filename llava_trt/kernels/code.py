"""Writes a kernel's LLVM code with Python's operators and loops. A loop's body runs once, to be written down."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS = ir.PointerType()
KERNEL = ir.FunctionType(ir.VoidType(), [ADDRESS, I64, ADDRESS])
"""Its arguments as 64-bit words, the number of a task, and the thread's scratch memory."""
WIDTH = 16
"""The floats in a vector. LLVM splits it over narrower registers, so that every CPU adds in the same order."""
_Operator = Callable[["Value", "Value | float"], "Value"]


def _element(kind: Any) -> Any:
    return getattr(kind, "element", kind)


def _mangled(kind: Any) -> str:
    return f"v{kind.count}{_mangled(kind.element)}" if isinstance(kind, ir.VectorType) else str(kind.intrinsic_name)


def _operator(on_integers: str, on_floats: str = "") -> _Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        left, right = self.code.alike(self, other)
        return self.code.emit(on_floats if self.is_float else on_integers, left.raw, right.raw)

    return apply


def _comparison(symbol: str) -> _Operator:
    def apply(self: "Value", other: "Value | float") -> "Value":
        left, right = self.code.alike(self, other)
        return self.code.emit("fcmp_ordered" if self.is_float else "icmp_signed", symbol, left.raw, right.raw)

    return apply


class Value:
    """A number or a vector. Integers are signed."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __xor__, __lshift__, __rshift__ = _operator("and_"), _operator("xor"), _operator("shl"), _operator("ashr")
    __lt__, __gt__, __ge__ = map(_comparison, ("<", ">", ">="))

    @property
    def element(self) -> Any:
        return _element(self.raw.type)

    @property
    def is_float(self) -> bool:
        return bool(self.element == F32)

    @property
    def lanes(self) -> int:
        """0 for a number."""
        return int(getattr(self.raw.type, "count", 0))

    def to(self, element: Any) -> "Value":
        """From integers, keeping their value."""
        how = "sitofp" if element == F32 else "sext" if element.width > self.element.width else "trunc"
        return self.code.emit(how, self.raw, ir.VectorType(element, self.lanes) if self.lanes else element)

    def view(self, element: Any) -> "Value":
        """The same bits."""
        before, after = (getattr(kind, "width", 32) for kind in (self.element, element))
        kind = ir.VectorType(element, self.lanes * before // after) if self.lanes else element
        return self.code.emit("bitcast", self.raw, kind)

    def pick(self, lanes: Sequence[int]) -> "Value":
        return self.code.emit("shuffle_vector", self.raw, self.raw, self.code.constant(lanes, I32).raw)

    def spread(self, lanes: int) -> "Value":
        blank = ir.Constant(ir.VectorType(self.element, 1), None)
        return self.code.emit("insert_element", blank, self.raw, I32(0)).pick([0] * lanes)

    def folded(self, join: Any) -> "Value":
        """All lanes as one number."""
        values = self
        while (half := values.lanes // 2) >= 1:
            values = join(values.pick(range(half)), values.pick(range(half, 2 * half)))
        return self.code.emit("extract_element", values.raw, I32(0))

    def where(self, condition: "Value", other: "Value | float") -> "Value":
        left, right = self.code.alike(self, other)
        return self.code.emit("select", condition.raw, left.raw, right.raw)

    def at_least(self, other: "Value | float") -> "Value":
        """NaN stays."""
        left, right = self.code.alike(self, other)
        return right.where(left < right, left)

    def at_most(self, other: "Value | float") -> "Value":
        left, right = self.code.alike(self, other)
        return right.where(left > right, left)

    def times_plus(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.code.intrinsic("fmuladd", *self.code.alike(self, factor, term))

    def pointer(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.code.builder.inttoptr(self.raw, ADDRESS), element)


class Pointer:
    def __init__(self, code: "Code", raw: Any, element: Any) -> None:
        self.code, self.raw, self.element = code, raw, element

    def __add__(self, count: Value | int) -> "Pointer":
        offset = count.raw if isinstance(count, Value) else I64(count)
        return Pointer(self.code, self.code.builder.gep(self.raw, [offset], source_etype=self.element), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(0)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.code.builder.store(value.raw, (self + index).raw, align=1)

    def load(self, lanes: int = WIDTH) -> Value:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return self.code.emit("load", self.raw, typ=kind, align=1)

    def view(self, element: Any) -> "Pointer":
        return Pointer(self.code, self.raw, element)

    def prefetch(self) -> None:
        """Safe past the end of an array."""
        reading, near, data = (self.code.constant(flag, I32) for flag in (0, 3, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), Value(self.code, self.raw), reading, near, data)


class Variable:
    def __init__(self, first: Value) -> None:
        self._code, self._kind = first.code, first.raw.type
        with self._code.builder.goto_entry_block():
            self._place = self._code.builder.alloca(self._kind)
        self.value = first

    @property
    def value(self) -> Value:
        return self._code.emit("load", self._place, typ=self._kind)

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.raw, self._place)


class Code:
    """One kernel. It declares each argument by using it."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, KERNEL, "kernel")
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        arguments, task, scratch = function.args
        self.task, self.scratch = Value(self, task), Pointer(self, scratch, F32)
        self.names: list[str] = []
        self._arguments = Pointer(self, arguments, I64)

    def integer(self, name: str) -> Value:
        self.names.append(name)
        return self._arguments[len(self.names) - 1]

    def real(self, name: str) -> Value:
        return self.integer(name).to(I32).view(F32)

    def array(self, name: str, element: Any = F32) -> Pointer:
        return self.integer(name).pointer(element)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(*operands, **options))

    def constant(self, value: float | Sequence[float], element: Any = F32) -> Value:
        if isinstance(value, Sequence):
            return Value(self, ir.Constant(ir.VectorType(element, len(value)), list(map(element, value))))
        return Value(self, element(value))

    def alike(self, first: Value, *others: Value | float) -> list[Value]:
        """With the first one's type, and as vectors if any is one."""
        values = [one if isinstance(one, Value) else self.constant(one, first.element) for one in (first, *others)]
        lanes = max(value.lanes for value in values)
        return [value if value.lanes == lanes else value.spread(lanes) for value in values]

    def call(self, name: str, result: Any, *values: Value) -> Value:
        kind = ir.FunctionType(result, [value.raw.type for value in values])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.emit("call", function, [value.raw for value in values])

    def intrinsic(self, name: str, *values: Value) -> Value:
        return self.call(f"llvm.{name}.{_mangled(values[0].raw.type)}", values[0].raw.type, *values)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def repeat(self, condition: Any) -> Iterator[None]:
        """While `condition()` holds."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, stop: Value | int, step: Value | int = 1, start: Value | int = 0) -> Iterator[Value]:
        index = Variable(self.constant(0, I64) + start)
        for _ in self.repeat(lambda: index.value < stop):
            yield (now := index.value)
            index.value = now + step

    def pieces(self, count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Cover `count` things with as many pieces of each size as fit. Yield a piece's start and size."""
        start = self.constant(0, I64)
        for size in sizes:
            stop = count - (count - start) % size
            yield from ((at, size) for at in self.range(stop, size, start))
            start = stop
