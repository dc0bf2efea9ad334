"""The kernel's outer loop, in which a lane runs a job until it stops, stores the result and claims the next job.

It calls the solver's `init`, `step` and `result` for all lanes at once. A lane that finds no job repeats the thread's
last one, so that its inputs stay valid. All arrays are 64-bit words, with these rows:

- `starts`, `instance_ids`, `results`: one for each job.
- `instances`: one for each instance, whose last word is its row in `data_tables`.
- `data_tables`: one for each group. With several lanes, each lane's row is interleaved in `scratch`.

A lane's inputs are its instance, its start, and the index of its job, which is -1 if it found none.

A float32 solver's state has 32-bit words, and `scratch` then holds each word both as a float32 and as an int32.
"""

from typing import NamedTuple

POINTER_PARAMETERS = (
    "starts",
    "instance_ids",
    "instances",
    "data_tables",
    "results",
    "counter",
    "stop_flag",
    "scratch",
    "objective",
)
INTEGER_PARAMETERS = ("job_count", "table_size")


class WordCounts(NamedTuple):
    """Sizes for one lane, in words. The first word of a state says whether its run has stopped."""

    start: int
    instance: int
    state: int
    result: int
    state_word_size: int = 8  # in bytes


def format_parameters() -> str:
    return ", ".join(
        [*(f"ptr %{name}" for name in POINTER_PARAMETERS), *(f"i64 %{name}" for name in INTEGER_PARAMETERS)]
    )


def write_job_loop(counts: WordCounts, width: int, calling_convention: str = "") -> str:
    """Return the LLVM function `run`, for `width` lanes."""
    vector = "i64" if width == 1 else f"<{width} x i64>"
    state_word = f"i{8 * counts.state_word_size}"
    state_vector, state_size = vector.replace("i64", state_word), counts.state_word_size * width
    sizes = {
        "inputs": counts.instance + counts.start + 1,
        "state": counts.state,
        "next": counts.state,
        "result": counts.result,
        "groups": 1,
    }
    allocations = "\n".join(
        f"%{name} = alloca [{size} x {state_vector if name in ('state', 'next') else vector}], align {8 * width}"
        for name, size in sizes.items()
    )

    copied_words = {"state": (state_word, state_word), "table": (state_word, "i64")}
    copy_functions = dict.fromkeys(_write_strided_copy(*words) for words in (("i64", "i64"), *copied_words.values()))

    def write_copy(
        name: str, target: str, target_stride: int, source: str, source_stride: int, count: int | str
    ) -> str:
        """Return IR that copies `count` words. `target` and `source` are each a base and an offset."""
        target_word, source_word = copied_words.get(name, ("i64", "i64"))
        addresses = f"%{name}.to = getelementptr {target_word}, ptr {target}\n"
        addresses += f"%{name}.from = getelementptr {source_word}, ptr {source}\n"
        if width == 1:
            operands = (
                f"ptr align 8 %{name}.to, ptr align 8 %{name}.from, i64 {int(source_word[1:]) // 8 * int(count)}, i1 0"
            )
            return f"{addresses}call void @llvm.memcpy({operands})"
        operands = f"ptr %{name}.to, i64 {target_stride}, ptr %{name}.from, i64 {source_stride}, i64 {count}"
        return f"{addresses}call void @copy.{source_word}.{target_word}({operands})"

    def write_any_test(name: str, buffer: str, comparison: str, vector: str = vector) -> str:
        """Return IR that sets `name` to whether any lane's first word of `buffer` has `comparison` with zero."""
        reduction = f"call i1 @llvm.vector.reduce.or(<{width} x i1> %{name}.lanes)"
        return f"""%{name}.words = load {vector}, ptr {buffer}
%{name}.lanes = icmp {comparison} {vector} %{name}.words, zeroinitializer
%{name} = {reduction if width > 1 else f"or i1 %{name}.lanes, 0"}"""

    def write_call(function: str, output: str, table: str = "null") -> str:
        return f"call void @{function}(ptr %state, ptr {output}, ptr %inputs, ptr {table}, ptr %objective)"

    minus_one = "-1" if width == 1 else "splat (i64 -1)"
    lane, new_lane = ("0", "0") if width == 1 else ("%lane", "%new_lane")
    if width == 1:
        load_table = ""
        find_table = """%lane_group = load i64, ptr %groups
%lane_offset = mul i64 %lane_group, %table_size
%lane_table = getelementptr i64, ptr %data_tables, i64 %lane_offset"""
    else:
        load_table = f"""%is_loaded = icmp eq i64 %group, %old_group
%copied_count = select i1 %is_loaded, i64 0, i64 %table_size
%table_offset = mul i64 %group, %table_size
{write_copy("table", "%scratch, i64 %lane", width, "%data_tables, i64 %table_offset", 1, "%copied_count")}"""
        find_table = "%lane_table = getelementptr i64, ptr %scratch, i64 0"
    return f"""
define {calling_convention} void @run({format_parameters()}) nounwind {{
entry:
{allocations}
%last_job = alloca i64
%jobs = getelementptr {vector}, ptr %inputs, i64 {counts.instance + counts.start}
store i64 -1, ptr %last_job
store {vector} {minus_one}, ptr %jobs
store {vector} {minus_one}, ptr %groups
store {state_vector} {minus_one.replace("i64", state_word)}, ptr %state
br label %visit_lane
collect:
{write_call("result", "%result")}
br label %visit_lane
visit_lane:
%lane = phi i64 [0, %entry], [0, %collect], [%following_lane, %leave_lane]
%stopped_address = getelementptr {state_word}, ptr %state, i64 {lane}
%job_address = getelementptr i64, ptr %jobs, i64 {lane}
%group_address = getelementptr i64, ptr %groups, i64 {lane}
%stopped = load {state_word}, ptr %stopped_address
%is_running = icmp eq {state_word} %stopped, 0
br i1 %is_running, label %leave_lane, label %finish
finish:
%old_job = load i64, ptr %job_address
%had_job = icmp sge i64 %old_job, 0
br i1 %had_job, label %store, label %claim
store:
%result_offset = mul i64 %old_job, {counts.result}
{write_copy("result", "%results, i64 %result_offset", 1, f"%result, i64 {lane}", width, counts.result)}
br label %claim
claim:
%claimed = atomicrmw add ptr %counter, i64 1 monotonic
%is_available = icmp slt i64 %claimed, %job_count
%new_job = select i1 %is_available, i64 %claimed, i64 -1
store i64 %new_job, ptr %job_address
%previous_job = load i64, ptr %last_job
%job = select i1 %is_available, i64 %claimed, i64 %previous_job
store i64 %job, ptr %last_job
%has_inputs = icmp sge i64 %job, 0
br i1 %has_inputs, label %load, label %exit
load:
%id_address = getelementptr i64, ptr %instance_ids, i64 %job
%id = load i64, ptr %id_address
%instance_offset = mul i64 %id, {counts.instance + 1}
{write_copy("instance", f"%inputs, i64 {lane}", width, "%instances, i64 %instance_offset", 1, counts.instance)}
%start_offset = mul i64 %job, {counts.start}
%start_position = add i64 {lane}, {counts.instance * width}
{write_copy("start", "%inputs, i64 %start_position", width, "%starts, i64 %start_offset", 1, counts.start)}
%group_source = getelementptr i64, ptr %instance.from, i64 {counts.instance}
%group = load i64, ptr %group_source
%old_group = load i64, ptr %group_address
store i64 %group, ptr %group_address
{load_table}
br label %leave_lane
leave_lane:
%following_lane = add i64 {lane}, 1
%is_last_lane = icmp eq i64 %following_lane, {width}
br i1 %is_last_lane, label %check_jobs, label %visit_lane
check_jobs:
{write_any_test("has_jobs", "%jobs", "sge")}
br i1 %has_jobs, label %initialize, label %exit
initialize:
{write_call("init", "%next")}
br label %visit_new_lane
visit_new_lane:
%new_lane = phi i64 [0, %initialize], [%following_new_lane, %leave_new_lane]
%new_address = getelementptr {state_word}, ptr %state, i64 {new_lane}
%new = load {state_word}, ptr %new_address
%is_old = icmp eq {state_word} %new, 0
br i1 %is_old, label %leave_new_lane, label %reset
reset:
{write_copy("state", f"%state, i64 {new_lane}", width, f"%next, i64 {new_lane}", width, counts.state)}
br label %leave_new_lane
leave_new_lane:
%following_new_lane = add i64 {new_lane}, 1
%is_last_new_lane = icmp eq i64 %following_new_lane, {width}
br i1 %is_last_new_lane, label %check_stop, label %visit_new_lane
check_stop:
%stop = load volatile i64, ptr %stop_flag
%may_continue = icmp eq i64 %stop, 0
br i1 %may_continue, label %advance, label %exit
advance:
{find_table}
{write_call("step", "%next", "%lane_table")}
call void @llvm.memcpy(ptr align {8 * width} %state, ptr align {8 * width} %next, i64 {state_size * counts.state}, i1 0)
{write_any_test("has_stopped", "%state", "ne", state_vector)}
br i1 %has_stopped, label %collect, label %check_stop
exit:
ret void
}}
{"".join(copy_functions) if width > 1 else ""}"""


def _write_strided_copy(target_word: str, source_word: str) -> str:
    """Return the function that copies words. A narrower target gets each as a float, followed by an integer."""
    store = f"store {target_word} %word, ptr %to" if target_word == source_word else _NARROWING_STORE
    parameters = "ptr %target, i64 %target_stride, ptr %source, i64 %source_stride, i64 %count"
    return f"""
define internal void @copy.{source_word}.{target_word}({parameters}) nounwind {{
entry:
br label %header
header:
%k = phi i64 [0, %entry], [%next, %body]
%is_done = icmp eq i64 %k, %count
br i1 %is_done, label %exit, label %body
body:
%source_offset = mul i64 %k, %source_stride
%target_offset = mul i64 %k, %target_stride
%from = getelementptr {source_word}, ptr %source, i64 %source_offset
%to = getelementptr {source_word}, ptr %target, i64 %target_offset
%word = load {source_word}, ptr %from
{store}
%next = add i64 %k, 1
br label %header
exit:
ret void
}}
"""


#: A small integer has the bits of a subnormal float, which some processors take a hundred cycles to convert.
_NARROWING_STORE = f"""%is_subnormal = icmp ult i64 %word, {2**52}
%bits = select i1 %is_subnormal, i64 0, i64 %word
%double = bitcast i64 %bits to double
%float = fptrunc double %double to float
store float %float, ptr %to
%integer = trunc i64 %word to i32
%integer_address = getelementptr i32, ptr %to, i64 %target_stride
store i32 %integer, ptr %integer_address"""
