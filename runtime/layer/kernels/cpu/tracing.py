"""Integers, memory and control flow that write LLVM IR, and the compiler for it.

A kernel is a Python function of these values, run once. Python's own `if` and `for` choose what
is written; `Emitter.when` and `Emitter.range` are the branches and loops of the machine code.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from llvmlite import binding, ir

from normfold.runtime.layer.kernels.cpu.formulas import FLOATS, INT32, LANES, Traced, call, splat

INT64, POINTER = ir.IntType(64), ir.PointerType()

_ENGINES: list[Any] = []  # Each owns the memory of its machine code.


def _operator(instruction: str) -> Callable[["Whole", "Whole | int"], "Whole"]:
    def emit(self: "Whole", other: "Whole | int") -> "Whole":
        return Whole(self.builder, getattr(self.builder, instruction)(self.value, _integer(other)))

    return emit


def _comparison(symbol: str) -> Callable[["Whole", Any], Any]:
    return lambda self, other: self.builder.icmp_signed(symbol, self.value, _integer(other))


class Whole:
    """A 64-bit integer. Only those that are not negative may be divided."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = _operator("sub"), _operator("udiv"), _operator("urem")
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    __eq__ = _comparison("==")

    def at_most(self, limit: "Whole | int") -> "Whole":
        return Whole(self.builder, self.builder.select(self < limit, self.value, _integer(limit)))

    def first_lanes(self) -> Any:
        """The mask of that many lanes."""
        count = splat(self.builder, self.builder.trunc(self.value, INT32))
        return self.builder.icmp_signed("<", count.type(list(range(LANES))), count)

    def as_lanes(self) -> Traced:
        return Traced(self.builder, splat(self.builder, self.builder.sitofp(self.value, FLOATS[8])))


def _integer(number: Whole | int) -> Any:
    return number.value if isinstance(number, Whole) else INT64(number)


class Address:
    """Points to floats of `size` bytes, or to integers. Float16 is float32 once loaded."""

    def __init__(self, builder: Any, value: Any, size: int = 8) -> None:
        self.builder, self.value, self.size = builder, value, size
        self._vector = ir.VectorType(FLOATS[size], LANES)
        self._suffix = f"v{LANES}f{8 * size}.p0"

    def __add__(self, count: Whole | int) -> "Address":
        moved = self.builder.gep(self.value, [_integer(count)], source_etype=FLOATS[self.size])
        return Address(self.builder, moved, self.size)

    def of_size(self, size: int) -> "Address":
        return Address(self.builder, self.value, size)

    def as_whole(self) -> Whole:
        return Whole(self.builder, self.builder.ptrtoint(self.value, INT64))

    def to_boundary(self) -> Whole:
        """How many values lie before the start of the next aligned vector."""
        return self.as_whole() // self.size * -1 % LANES

    def load(self, live: Whole | None = None) -> Traced:
        """A vector, or its first `live` values and then zeros."""
        if live is None:
            return self._loaded(self.builder.load(self.value, typ=self._vector, align=self.size))
        operands = self.value, INT32(self.size), live.first_lanes(), self._vector(None)
        name = f"llvm.masked.load.{self._suffix}"
        return self._loaded(call(self.builder, name, self._vector, *operands))

    def broadcast(self) -> Traced:
        one = self.builder.load(self.value, typ=FLOATS[self.size])
        return self._loaded(splat(self.builder, one))

    def store(self, values: Traced, live: Whole | None = None, stream: bool = False) -> None:
        """A vector, or its first `live` values. To `stream` past the caches, it must be aligned."""
        builder, vector = self.builder, values.resized(self.size).value
        if live is not None:
            operands = vector, self.value, INT32(self.size), live.first_lanes()
            call(builder, f"llvm.masked.store.{self._suffix}", ir.VoidType(), *operands)
        elif stream:
            written = builder.store(vector, self.value, align=LANES * self.size)
            written.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        else:
            builder.store(vector, self.value, align=self.size)

    def store_first(self, values: Traced) -> None:
        first = self.builder.extract_element(values.resized(self.size).value, INT32(0))
        self.builder.store(first, self.value)

    def prefetch(self) -> None:
        """Start to bring it into the second-level cache. Any address is harmless."""
        hints = INT32(0), INT32(2), INT32(1)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.value, *hints)

    def integer(self) -> Whole:
        return Whole(self.builder, self.builder.load(self.value, typ=INT64))

    def peek(self) -> Whole:
        """An integer that other threads change."""
        return Whole(self.builder, self.builder.load_atomic(self.value, "acquire", 8, typ=INT64))

    def atomic(self, operation: str, operand: Whole | int) -> Whole:
        """Apply `add` or `xchg` to an integer, and give its old value."""
        old = self.builder.atomic_rmw(operation, self.value, _integer(operand), "seq_cst")
        return Whole(self.builder, old)

    def replace(self, old: Whole | int, new: Whole | int) -> Any:
        """Whether the integer was `old`, in which case it is now `new`."""
        pair = self.builder.cmpxchg(self.value, _integer(old), _integer(new), "seq_cst")
        return self.builder.extract_value(pair, 1)

    def _loaded(self, vector: Any) -> Traced:
        if self.size == 2:
            vector = self.builder.fpext(vector, ir.VectorType(FLOATS[4], LANES))
        return Traced(self.builder, vector)


_Value = TypeVar("_Value", Whole, Traced)


class Mutable(Generic[_Value]):
    """A value that a loop or a branch changes."""

    def __init__(self, start: _Value) -> None:
        self._start: _Value = start
        with start.builder.goto_entry_block():
            self._slot = start.builder.alloca(start.value.type)
        self.set(start)

    def get(self) -> _Value:
        builder = self._start.builder
        return type(self._start)(builder, builder.load(self._slot))

    def set(self, value: _Value) -> None:
        self._start.builder.store(value.value, self._slot)


class Emitter:
    """The function that is being written. Its `arguments` are integers, and it returns nothing."""

    def __init__(self, arguments: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [INT64] * arguments)
        function = ir.Function(ir.Module(), signature, "kernel")
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Whole(self.builder, argument) for argument in function.args]
        self.builder.branch(body := function.append_basic_block())
        self.builder.position_at_end(body)

    def whole(self, number: Whole | int) -> Whole:
        return Whole(self.builder, _integer(number))

    def address(self, number: Whole, size: int = 8) -> Address:
        return Address(self.builder, self.builder.inttoptr(number.value, POINTER), size)

    def zeros(self, size: int) -> Traced:
        return Traced(self.builder, ir.VectorType(FLOATS[size], LANES)(None))

    def choose(self, condition: Any, true: Whole | int, false: Whole | int) -> Whole:
        return Whole(self.builder, self.builder.select(condition, *map(_integer, (true, false))))

    def either(self, condition: Any, true: Address, false: Address) -> Address:
        chosen = self.builder.select(condition, true.value, false.value)
        return Address(self.builder, chosen, true.size)

    def when(self, condition: Any) -> Any:
        """A context for what runs only then."""
        return self.builder.if_then(condition)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        """A while loop."""
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition(), body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def range(
        self, start: Whole | int, stop: Whole | int, step: Whole | int = 1
    ) -> Iterator[Whole]:
        """A rising loop, for a `for` statement that does not break."""
        index = Mutable(self.whole(start))
        with self.repeat(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def run(self, function: Whole, *arguments: Whole | int) -> None:
        """Call what `compiled` gave."""
        kind = ir.FunctionType(ir.VoidType(), [INT64] * len(arguments)).as_pointer()
        self.builder.call(self.builder.inttoptr(function.value, kind), [*map(_integer, arguments)])

    def compiled(self) -> int:
        """End the function, and give the address of its machine code for this processor."""
        self.builder.ret_void()
        machine = _machine()
        module = binding.parse_assembly(str(self.builder.module), binding.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # The loops are as they should be: LLVM need only tidy up.
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(machine, options))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _ENGINES.append(engine)
        return int(engine.get_function_address("kernel"))


@functools.cache
def processor() -> tuple[str, str, str]:
    """LLVM's triple, name and features for it."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # On some systems the name says it all.
        features = ""
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = processor()
    return binding.Target.from_triple(triple).create_target_machine(name, features, jit=True)
