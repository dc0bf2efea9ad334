"""Lower `scan` and `while` to loops of the scalar IR.

A loop is instantiated when one of its results is read. The stacked outputs of a scan are never stored: reading one at
the index of a loop runs the scan in that loop.
"""

import functools
from collections.abc import Callable, Sequence

from jaxmle.compiler.arrays import MAX_UNROLLED_SIZE, Array, Context, Index, get_scope, wrap_buffer
from jaxmle.compiler.elementwise import get_kind
from jaxmle.compiler.graph import (
    INT,
    POINTER,
    Loop,
    Node,
    UnsupportedError,
    get_loop,
    make_carry,
    make_constant,
    make_final,
    select_value,
    split_offset,
)
from jaxmle.compiler.jax_compat import JaxprEqn, Literal, Program, decode_loop, get_aval

#: A scan of up to this many iterations is unrolled. Each one is a copy of the body in the code.
MAX_UNROLLED_ITERATIONS = 8

type LowerProgram = Callable[[Context, Program, Sequence[Array]], list[Array]]


class _LoopInstance:
    """One loop's variables, each of which is created when it is first read.

    Args:
        context: The context of the loop's body.
        loop: The loop that carries the variables.
        initial: The arrays of the initial carry.
    """

    def __init__(self, context: Context, loop: Loop, initial: Sequence[Array]) -> None:
        self.context, self.loop, self.initial = context, loop, initial
        self.outputs: list[Array] = []
        self._incomplete_carries: list[tuple[Node, int, Index]] = []
        self.carried = [self._make_carried_array(position) for position in range(len(initial))]

    def _make_carried_array(self, position: int) -> Array:
        initial, scope = self.initial[position], self.context.scope
        if self.context.is_buffered(initial.shape):
            assert initial.buffer is not None
            self._incomplete_carries.append((make_carry(self.loop, initial.buffer, scope), position, ()))
            return wrap_buffer(self._incomplete_carries[-1][0], 0, initial.shape, initial.kind)

        def compute_element(index: Index) -> Node:
            for axis, entry in enumerate(index):
                if isinstance(entry, Node) and entry.scope & ~(scope & ~self.loop.bit):
                    return array.select_along_axis(axis, index)
            self._incomplete_carries.append((make_carry(self.loop, initial.get_element(index), scope), position, index))
            return self._incomplete_carries[-1][0]

        array = Array(initial.shape, initial.kind, compute_element)
        return self.context.evaluate_small_array(array)

    def complete_carries(self, node: Node) -> Node:
        """Give every new carry its next value, and return `node`."""
        while self._incomplete_carries:
            carry, position, index = self._incomplete_carries.pop()
            output, condition = self.outputs[position], self.loop.condition
            buffer = self.context.store_matrix(output).buffer if carry.kind == POINTER else None
            next_value = buffer or output.get_element(index)
            carry.args = [*carry.args, next_value if condition is None else select_value(condition, next_value, carry)]
        return node


def _make_final_arrays(
    context: Context, initial: Sequence[Array], instantiate_loop: Callable[[int, Index], _LoopInstance]
) -> list[Array]:
    """Return the carried arrays after the loop that `instantiate_loop(scope, index)` gives."""

    def compute_element(position: int, index: Index) -> Node:
        instance = instantiate_loop(context.scope | get_scope(index), index)
        return make_final(instance.complete_carries(instance.carried[position].get_element(index)))

    finals = [Array(array.shape, array.kind, functools.partial(compute_element, k)) for k, array in enumerate(initial)]
    for k, array in enumerate(initial):
        if context.is_buffered(array.shape):
            instance = instantiate_loop(context.scope, ())
            buffer = instance.carried[k].buffer
            assert buffer is not None
            finals[k] = wrap_buffer(make_final(instance.complete_carries(buffer)), 0, array.shape, array.kind)
    return finals


def lower_while(lower_program: LowerProgram, context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    """Return the outputs of a `while`. A lane whose condition is false keeps its values while the others continue.

    Under `vmap` the condition is an array, and each of its elements gets a separate loop.
    """
    structure, arrays = decode_loop(eqn), list(map(context.store_matrix, arrays))
    condition_program = structure.condition
    assert condition_program is not None

    @functools.cache
    def instantiate_loop(scope: int, batch_index: Index) -> _LoopInstance:
        loop = Loop(None, scope.bit_length() + 1)
        instance = _LoopInstance(context.enter_scope(scope | loop.bit), loop, arrays[structure.carry])
        condition_args = [*arrays[structure.condition_constants], *instance.carried]
        condition = lower_program(instance.context, condition_program, condition_args)[0].get_element(batch_index)
        loop.condition = condition & context.guard if context.guard else condition
        body_args = [*arrays[structure.body_constants], *instance.carried]
        instance.outputs = lower_program(instance.context.restrict_lanes(condition), structure.body, body_args)
        return instance

    batch_rank = get_aval(condition_program.jaxpr.outvars[0]).ndim
    return _make_final_arrays(
        context, arrays[structure.carry], lambda scope, index: instantiate_loop(scope, index[:batch_rank])
    )


class _ScanLowering:
    """The carry and the stacked outputs of one `scan` equation, each unrolled or computed in a loop when it is read."""

    def __init__(self, lower_program: LowerProgram, context: Context, eqn: JaxprEqn, arrays: list[Array]) -> None:
        self.lower_program, self.context, self.structure = lower_program, context, decode_loop(eqn)
        self.length, self.is_reversed = eqn.params["length"], eqn.params["reverse"]
        self.arrays = [*map(context.store_matrix, arrays[: self.structure.carry.stop]), *arrays[self.structure.scanned]]
        avals = [get_aval(var) for var in eqn.outvars]
        self.is_over_rows = context.is_looped((self.length,), 0)
        self.has_buffers = any(context.is_buffered(aval.shape) for aval in avals)
        self.unroll_iteration = functools.cache(self._unroll_iteration)
        self.get_carry_after = functools.cache(self._get_carry_after)
        self.instantiate_loop = functools.cache(self._instantiate_loop)
        self.stacked_outputs = {
            position: Array(
                aval.shape, get_kind(aval.dtype), functools.partial(self._compute_stacked_element, position)
            )
            for position, aval in enumerate(avals)
            if position >= self.structure.carry_count
        }

    def _is_unrolled(self, count: int) -> bool:
        is_loop_over_rows = count == self.length and self.is_over_rows
        return not count or (count <= MAX_UNROLLED_ITERATIONS and not self.has_buffers and not is_loop_over_rows)

    def _lower_body(self, context: Context, carried: Sequence[Array], iteration: Node | int) -> list[Array]:
        row = self.length - 1 - iteration if self.is_reversed else iteration
        slices = [_get_slice(array, row) for array in self.arrays[self.structure.scanned]]
        carried = [self._get_counter(position, iteration) or array for position, array in enumerate(carried)]
        constants = self.arrays[self.structure.body_constants]
        return self.lower_program(context, self.structure.body, [*constants, *carried, *slices])

    def _get_counter(self, position: int, iteration: Node | int) -> Array | None:
        """Return a carried integer in terms of the iteration, if it only counts from a constant, as in `fori_loop`."""
        jaxpr, initial = self.structure.body.jaxpr, self.arrays[self.structure.carry][position]
        if initial.shape or initial.kind != INT or not initial.is_data or initial.get_element(()).op != "constant":
            return None
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "add" and eqn.outvars[0] is jaxpr.outvars[position]:
                counter, step = eqn.invars
                if counter is jaxpr.invars[self.structure.carry][position] and isinstance(step, Literal):
                    value = initial.get_element(()) + iteration * int(step.val)
                    return Array((), INT, {(): value}.__getitem__, is_data=True)
        return None

    def _get_carry_after(self, count: int) -> list[Array]:
        """Return the carried arrays after `count` iterations."""
        initial = self.arrays[self.structure.carry]
        if self._is_unrolled(count):
            return self.unroll_iteration(count - 1)[: self.structure.carry_count] if count else initial
        return _make_final_arrays(
            self.context, initial, lambda scope, _: self.instantiate_loop(get_loop(count, scope), scope, 0)
        )

    def _unroll_iteration(self, iteration: int) -> list[Array]:
        """Return the outputs of one iteration, in a chain of unrolled ones if the scan is not over the rows."""
        if iteration and not self.is_over_rows:
            carried = self.unroll_iteration(iteration - 1)[: self.structure.carry_count]
        else:
            carried = self.get_carry_after(iteration)
        return self._lower_body(self.context, carried, iteration)

    def _instantiate_loop(self, loop: Loop, scope: int, first_iteration: int) -> _LoopInstance:
        initial = self.get_carry_after(first_iteration)
        instance = _LoopInstance(self.context.enter_scope(scope | loop.bit), loop, initial)
        instance.outputs = self._lower_body(instance.context, instance.carried, loop.index + first_iteration)
        return instance

    def _compute_stacked_element(self, position: int, index: Index) -> Node:
        """Return the element at `index` of the output `position`, whose first axis is the iterations."""
        row, inner_index, stack = index[0], index[1:], self.stacked_outputs[position]
        if not isinstance(row, Node):
            iteration = self.length - 1 - row if self.is_reversed else row
            return self.unroll_iteration(iteration)[position].get_element(inner_index)
        base, offset = split_offset(row)
        if (
            base.op == "index"
            and self.context.scope < base.scope
            and not (self.is_reversed or self._is_unrolled(self.length))
        ):
            loop, scope = base.detail[0], self.context.scope | get_scope(inner_index) & base.scope - 1
            if offset >= 0:
                instance = self.instantiate_loop(loop, scope, offset)
                return instance.complete_carries(instance.outputs[position].get_element(inner_index))
            if get_scope(inner_index) < base.scope and offset >= -MAX_UNROLLED_SIZE:
                # The consumer masks the first iterations, in which the lagged output does not exist.
                lagged = make_carry(loop, make_constant(0, stack.kind), scope)
                lagged.args = [*lagged.args, stack.get_element((row + 1, *inner_index))]
                return lagged
        if self.length > (MAX_UNROLLED_ITERATIONS if self.is_over_rows else MAX_UNROLLED_SIZE):
            raise UnsupportedError(f"the outputs of a `scan` of length {self.length:,}, read out of order")
        return stack.select_along_axis(0, index)


def lower_scan(lower_program: LowerProgram, context: Context, eqn: JaxprEqn, arrays: list[Array]) -> list[Array]:
    scan = _ScanLowering(lower_program, context, eqn, arrays)
    return [*scan.get_carry_after(scan.length), *scan.stacked_outputs.values()]


def _get_slice(array: Array, row: Node | int) -> Array:
    return Array(array.shape[1:], array.kind, lambda index: array.get_element((row, *index)), array.is_data)
