"""The objective function of the row-parallel layout, which sums blocks of rows on all threads that have no job.

A thread that runs jobs has a *slot*. For each evaluation, it publishes its lanes' points there, and any thread claims
blocks from the slot's counter. A block is evaluated at all those points while it is in cache, with its rows in the
lanes. Each block has its own partial sums, which are added in order, so no result depends on which thread ran it.

The job loop's data table for a group is the address of the thread's slot, the group's index, and then the table of
`RowSums.output_function`.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

from jaxmle.backends.native import cpu
from jaxmle.compiler.codegen import FUNCTION_PARAMETERS

#: Checks of a counter before a waiting thread yields its core. They take about as long as a block, or 20 us.
SPIN_COUNT = 2**15
#: The size of a slot in words, which keeps the counters of different slots in different cache lines.
SLOT_SIZE = 32
#: How many words precede the table of the output function.
TABLE_PREFIX_SIZE = 2

_YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


class SlotSizes(NamedTuple):
    """The constant integers of a slot."""

    block_count: int  # for each group
    block_table_size: int  # in words for one lane, as are the following
    point_size: int
    input_size: int
    sum_count: int


class SlotAddresses(NamedTuple):
    """The constant addresses of a slot."""

    sum_function: int
    output_function: int
    block_tables: int  # as in `BlockTables`
    lane_counts: int  # as in `BlockTables`
    stop_flag: int
    partial_sums: int  # with the axes (blocks, sums, lanes of the job loop)


_CALL_ARGUMENTS = ("state", "inputs", "table")
#: The words of a slot. The host initializes those from `is_running` on.
SLOT_FIELDS = (
    *("unclaimed_count", "finished_count", *_CALL_ARGUMENTS),
    *("is_running", *SlotSizes._fields, *SlotAddresses._fields),
)


class BlockLoop(NamedTuple):
    """Machine code that serves every model, as it reads all sizes at run time. Its arguments are addresses and counts.

    Attributes:
        code: Its `address` is that of the objective function for the job loop.
        assist_threads: Takes the slots and their count. It sums the blocks of any slot until none `is_running`.
        transpose_rows: Takes a target of shape (groups, iterations, columns, lanes), the columns, and then the counts
            of groups, iterations, columns and rows, and the first and the end iteration to store. A column is an
            address, and its strides in bytes by group and by row. The last row also fills the lanes after it.
    """

    code: cpu.MachineCode
    assist_threads: Callable[..., None]
    transpose_rows: Callable[..., None]


@functools.cache
def compile_block_loop() -> BlockLoop:
    with cpu.LLVM_LOCK:
        code = cpu.MachineCode(_write_module(cpu.WIDTH), "evaluate")
        return BlockLoop(
            code,
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.get_address("assist_threads")),
            ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 6)(code.get_address("transpose_rows")),
        )


def _write_module(width: int) -> str:
    floats, words, alignment = f"<{width} x double>", f"<{width} x i64>", f"align {8 * width}"
    lane_indices = ", ".join(f"i64 {lane}" for lane in range(width))
    argument_stores = "\n".join(f"store ptr %{name}, ptr %{name}.address" for name in _CALL_ARGUMENTS)
    return f"""
declare i32 @{_YIELD_FUNCTION}()

define void @evaluate({FUNCTION_PARAMETERS}) nounwind {{
%slot = load ptr, ptr %table
{_write_addresses("unclaimed_count", "finished_count", *_CALL_ARGUMENTS)}
{_write_loads("block_count", "sum_count", "partial_sums", "output_function")}
{argument_stores}
store atomic i64 0, ptr %finished_count.address monotonic, align 8
store atomic i64 %block_count, ptr %unclaimed_count.address release, align 8
call void @claim_blocks(ptr %slot)
{_write_loop_start("spin", -1)}
  %finished_count = load atomic i64, ptr %finished_count.address acquire, align 8
  %is_pending = icmp ne i64 %finished_count, %block_count
  br i1 %is_pending, label %wait, label %spin.exit
  wait:
  call void @yield_periodically(i64 %spin, i64 1)
{_write_loop_end("spin")}
{_write_loop_start("block", "%block_count", start=1)}
  %offset = mul i64 %block, %sum_count
  {_write_loop_start("k", "%sum_count")}
    %total.address = getelementptr {floats}, ptr %partial_sums, i64 %k
    %part.address = getelementptr {floats}, ptr %total.address, i64 %offset
    %total = load {floats}, ptr %total.address
    %part = load {floats}, ptr %part.address
    %new_total = fadd {floats} %total, %part
    store {floats} %new_total, ptr %total.address
  {_write_loop_end("k")}
{_write_loop_end("block")}
%output_table = getelementptr {words}, ptr %table, i64 {TABLE_PREFIX_SIZE}
call void %output_function(ptr %state, ptr %out, ptr %inputs, ptr %output_table, ptr %partial_sums)
ret void
}}

define void @assist_threads(ptr %slots, i64 %slot_count) nounwind {{
%running_count.address = alloca i64
{_write_loop_start("spin", -1)}
  store i64 0, ptr %running_count.address
  {_write_loop_start("k", "%slot_count")}
    %slot = getelementptr [{SLOT_SIZE} x i64], ptr %slots, i64 %k
    call void @claim_blocks(ptr %slot)
    {_write_addresses("is_running")}
    %is_running = load atomic i64, ptr %is_running.address monotonic, align 8
    %count = load i64, ptr %running_count.address
    %new_count = add i64 %count, %is_running
    store i64 %new_count, ptr %running_count.address
  {_write_loop_end("k")}
  %running_count = load i64, ptr %running_count.address
  %is_pending = icmp ne i64 %running_count, 0
  br i1 %is_pending, label %wait, label %spin.exit
  wait:
  call void @yield_periodically(i64 %spin, i64 %slot_count)
{_write_loop_end("spin")}
ret void
}}

define internal void @yield_periodically(i64 %spin, i64 %checks_per_spin) nounwind {{
%check_count = mul i64 %spin, %checks_per_spin
%phase = urem i64 %check_count, {SPIN_COUNT}
%is_new_period = icmp ult i64 %phase, %checks_per_spin
%has_waited = icmp ne i64 %spin, 0
%must_yield = and i1 %is_new_period, %has_waited
br i1 %must_yield, label %yield, label %exit
yield:
call i32 @{_YIELD_FUNCTION}()
br label %exit
exit:
ret void
}}

define internal void @claim_blocks(ptr %slot) nounwind {{
{_write_addresses("unclaimed_count", "finished_count")}
br label %check
check:
%unclaimed_count = load atomic i64, ptr %unclaimed_count.address monotonic, align 8
%has_blocks = icmp sgt i64 %unclaimed_count, 0
br i1 %has_blocks, label %claim, label %exit
claim:
%old_count = atomicrmw sub ptr %unclaimed_count.address, i64 1 acquire
%is_claimed = icmp sgt i64 %old_count, 0
br i1 %is_claimed, label %run, label %exit
run:
call void @sum_block(ptr %slot, i64 %old_count)
atomicrmw add ptr %finished_count.address, i64 1 release
br label %check
exit:
ret void
}}

define internal void @sum_block(ptr %slot, i64 %unclaimed_count) nounwind {{
{_write_loads(*_CALL_ARGUMENTS, *SlotSizes._fields, *SlotAddresses._fields)}
%lane_state = alloca {words}, i64 %point_size, {alignment}
%lane_inputs = alloca {words}, i64 %input_size, {alignment}
%sums = alloca {floats}, i64 %sum_count, {alignment}
%block = sub i64 %block_count, %unclaimed_count
%block_offset = mul i64 %block, %sum_count
%block_sums = getelementptr {floats}, ptr %partial_sums, i64 %block_offset
{_write_loop_start("lane", width)}
  %job.address = getelementptr [{width} x i64], ptr %inputs, i64 %input_size, i64 %lane
  %job = load i64, ptr %job.address
  %group.address = getelementptr [{width} x i64], ptr %table, i64 1, i64 %lane
  %group = load i64, ptr %group.address
  %group_offset = mul i64 %group, %block_count
  %index = add i64 %group_offset, %block
  %lane_count.address = getelementptr i64, ptr %lane_counts, i64 %index
  %lane_count = load i64, ptr %lane_count.address
  %stop = load volatile i64, ptr %stop_flag
  %may_continue = icmp eq i64 %stop, 0
  %has_job = icmp sge i64 %job, 0
  %is_active = and i1 %has_job, %may_continue
  %summed_count = select i1 %is_active, i64 %lane_count, i64 0
  %has_rows = icmp sgt i64 %summed_count, 0
  br i1 %has_rows, label %sum_rows, label %sum_lanes
  sum_rows:
  call void @broadcast_lane(ptr %lane_state, ptr %state, i64 %lane, i64 %point_size)
  call void @broadcast_lane(ptr %lane_inputs, ptr %inputs, i64 %lane, i64 %input_size)
  %table_offset = mul i64 %index, %block_table_size
  %block_table = getelementptr {words}, ptr %block_tables, i64 %table_offset
  call void %sum_function(ptr %lane_state, ptr %sums, ptr %lane_inputs, ptr %block_table, ptr null)
  br label %sum_lanes
  sum_lanes:
  {_write_splat("summed_count", width)}
  %is_summed = icmp slt {words} <{lane_indices}>, %summed_count.lanes
  {_write_loop_start("k", "%sum_count")}
    %sum.address = getelementptr {floats}, ptr %sums, i64 %k
    %sum = load {floats}, ptr %sum.address
    %terms = select <{width} x i1> %is_summed, {floats} %sum, {floats} zeroinitializer
    %total = call double @llvm.vector.reduce.fadd(double -0.0, {floats} %terms)
    %total.address = getelementptr [{width} x double], ptr %block_sums, i64 %k, i64 %lane
    store double %total, ptr %total.address
  {_write_loop_end("k")}
{_write_loop_end("lane")}
ret void
}}

define internal void @broadcast_lane(ptr %target, ptr %source, i64 %lane, i64 %count) nounwind {{
{_write_loop_start("k", "%count")}
  %from = getelementptr [{width} x i64], ptr %source, i64 %k, i64 %lane
  %to = getelementptr {words}, ptr %target, i64 %k
  %word = load i64, ptr %from
  {_write_splat("word", width)}
  store {words} %word.lanes, ptr %to
{_write_loop_end("k")}
ret void
}}

define void @transpose_rows(ptr %target, ptr %columns, i64 %group_count, i64 %iteration_count, i64 %column_count,
    i64 %row_count, i64 %start, i64 %stop) nounwind {{
%last_row = sub i64 %row_count, 1
{_write_loop_start("group", "%group_count")}
  %group_start = mul i64 %group, %iteration_count
  {_write_loop_start("iteration", "%stop", start="%start")}
    %position = add i64 %group_start, %iteration
    %offset = mul i64 %position, %column_count
    %vectors = getelementptr {words}, ptr %target, i64 %offset
    %first_row = mul i64 %iteration, {width}
    {_write_loop_start("lane", width)}
      %unclamped_row = add i64 %first_row, %lane
      %row = call i64 @llvm.smin(i64 %unclamped_row, i64 %last_row)
      {_write_loop_start("k", "%column_count")}
        %column.address = getelementptr {{ptr, i64, i64}}, ptr %columns, i64 %k
        %column = load {{ptr, i64, i64}}, ptr %column.address
        %source = extractvalue {{ptr, i64, i64}} %column, 0
        %group_stride = extractvalue {{ptr, i64, i64}} %column, 1
        %row_stride = extractvalue {{ptr, i64, i64}} %column, 2
        %group_offset = mul i64 %group, %group_stride
        %row_offset = mul i64 %row, %row_stride
        %source_offset = add i64 %group_offset, %row_offset
        %from = getelementptr i8, ptr %source, i64 %source_offset
        %to = getelementptr [{width} x i64], ptr %vectors, i64 %k, i64 %lane
        %word = load i64, ptr %from, align 1
        store i64 %word, ptr %to
      {_write_loop_end("k")}
    {_write_loop_end("lane")}
  {_write_loop_end("iteration")}
{_write_loop_end("group")}
ret void
}}
"""


def _write_addresses(*fields: str) -> str:
    return "\n".join(
        f"%{name}.address = getelementptr i64, ptr %slot, i64 {SLOT_FIELDS.index(name)}" for name in fields
    )


def _write_loads(*fields: str) -> str:
    loads = [f"%{name} = load {'i64' if name in SlotSizes._fields else 'ptr'}, ptr %{name}.address" for name in fields]
    return "\n".join([_write_addresses(*fields), *loads])


def _write_splat(name: str, width: int) -> str:
    """Return IR that sets every element of the vector `name.lanes` to the integer `name`."""
    words = f"<{width} x i64>"
    return f"""%{name}.first = insertelement {words} poison, i64 %{name}, i32 0
%{name}.lanes = shufflevector {words} %{name}.first, {words} poison, <{width} x i32> zeroinitializer"""


def _write_loop_start(index: str, stop: str | int, start: str | int = 0) -> str:
    """Return IR that starts a loop from `start` until `index` equals `stop`. Its body may branch to `index.exit`."""
    return f"""br label %{index}.entry
{index}.entry:
br label %{index}.header
{index}.header:
%{index} = phi i64 [{start}, %{index}.entry], [%{index}.next, %{index}.latch]
%{index}.is_done = icmp eq i64 %{index}, {stop}
br i1 %{index}.is_done, label %{index}.exit, label %{index}.body
{index}.body:"""


def _write_loop_end(index: str) -> str:
    return f"""br label %{index}.latch
{index}.latch:
%{index}.next = add i64 %{index}, 1
br label %{index}.header
{index}.exit:"""
