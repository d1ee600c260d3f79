"""The native side of an XLA custom call: reading its buffers, and running tasks on XLA's thread pool.

A kernel is two functions. `plan(frame, stage)` runs on the calling thread and returns `tasks_for`
that stage, or 0 when the kernel is done. `task(frame, stage, index, worker)` runs one of them.
"""

from typing import Any

from numba import types

from jboost.kernels.cpu import abi
from jboost.kernels.cpu.native.intrinsics import I64, atomic_add, atomic_read, call_address, clear, emits, helper, i32, i64, load
from jboost.kernels.sizes import REMEMBERED_SEATS

_SPINS = 10_000
_WORK_WORTH_A_THREAD = 10_000  # simple steps that take about as long as waking a thread


def _buffer_reader(table_offset: int) -> Any:
    @emits(types.int64, types.int64, types.int64)
    def read(builder: Any, frame: Any, index: Any) -> Any:
        return load(builder, builder.add(load(builder, frame, offset=table_offset), builder.mul(index, I64(8))))

    return read


operand = _buffer_reader(abi.CallFrame__args + abi.Args__args)
result = _buffer_reader(abi.CallFrame__rets + abi.Rets__rets)
_attribute = _buffer_reader(abi.CallFrame__attrs + abi.Attrs__attrs)


@emits(types.int64, types.int64)
def data(builder: Any, buffer: Any) -> Any:
    return load(builder, buffer, offset=abi.Buffer__data)


@emits(types.int64, types.int64, int)
def dim(builder: Any, buffer: Any, axis: int) -> Any:
    return load(builder, load(builder, buffer, offset=abi.Buffer__dims), offset=8 * axis)


@helper
def thread_count(frame: int) -> int:
    """The call's only attribute. Workers are numbered below it."""
    return i64(i64(_attribute(frame, 0) + abi.Scalar__value)[0])[0]


@helper
def slots_in_use(slots: int) -> int:
    count = 0
    for node in range(dim(slots, 0)):
        count += i32(data(slots))[node] >= 0
    return count


@helper
def threads_for(frame: int, work: int) -> int:
    return max(min(thread_count(frame), work // _WORK_WORTH_A_THREAD), 1)


@helper
def tasks_for(count: int, work: int) -> int:
    """What `plan` returns for `count` tasks. Its high word has the most threads that they are worth."""
    return (count | min(max(work // _WORK_WORTH_A_THREAD, 1), count) << 32) * (count > 0)


_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))

_yield = types.ExternalFunction("sched_yield", types.int32())
_this_thread = types.ExternalFunction("pthread_self", types.int64())


@helper
def wait_for(counter: int, count: int) -> None:
    """Spin briefly, then give way: the thread that is waited for may need this very core."""
    turns = 0
    while atomic_read(counter) < count:
        turns += 1
        if turns > _SPINS:
            _yield()


@helper
def take_turn(tickets: int, sums: int, n_bytes: int) -> None:
    """Wait to add to `sums` alone. The first to arrive clears them. `tickets` are two words that start at 0."""
    ticket = atomic_add(tickets, 1)
    wait_for(tickets + 8, ticket)
    clear(sums, n_bytes * (ticket == 0))


@helper
def end_turn(tickets: int) -> None:
    atomic_add(tickets + 8, 1)


# The words of a job. It is on the heap because a helper may start after the call has returned.
_DONE, _HOLDERS, _COUNT, _TASK, _FRAME, _STAGE, _N_SEATS, _SITTERS, _SCHEDULE_ARGS = range(9)
_JOB_BYTES, _SEAT_BYTES = 128, 64  # a seat has the number of threads that tried it, and of its tasks that are claimed


@helper
def _take_seat(job: int) -> int:
    """The one that this thread last had, if it is free. Each seat has its share of the tasks, whose data is then in the cache."""
    sitters, n_seats, thread, seat = i64(i64(job)[_SITTERS]), i64(job)[_N_SEATS], _this_thread(), 0
    for other in range(min(n_seats, REMEMBERED_SEATS)):
        seat = other if sitters[other] == thread else seat
    while atomic_add(job + _JOB_BYTES + _SEAT_BYTES * seat, 1) != 0:
        seat = (seat + 1) % n_seats
    if sitters[seat % REMEMBERED_SEATS] != thread:
        sitters[seat % REMEMBERED_SEATS] = thread
    return seat


@helper
def _work_on(job: int, worker: int) -> None:
    words, n_done = i64(job), 0
    for turn in range(words[_N_SEATS]):
        seat = (worker + turn) % words[_N_SEATS]
        first, end = words[_COUNT] * seat // words[_N_SEATS], words[_COUNT] * (seat + 1) // words[_N_SEATS]
        while True:
            index = first + atomic_add(job + _JOB_BYTES + _SEAT_BYTES * seat + 8, 1)
            if index >= end:
                break
            call_address(words[_TASK], words[_FRAME], words[_STAGE], index, worker)
            n_done += 1
    atomic_add(job + 8 * _DONE, n_done)


@helper
def _release(job: int) -> None:
    if atomic_add(job + 8 * _HOLDERS, -1) == 1:
        _free(job)


@helper
def _run_stage(frame: int, stage: int, task: int, planned: int, assist: int, sitters: int) -> None:
    """The caller takes tasks too, so a busy pool slows the stage but cannot block it."""
    count, helpers = planned & 0xFFFFFFFF, min(planned >> 32, thread_count(frame)) - 1
    job = _calloc(_JOB_BYTES + _SEAT_BYTES * (1 + helpers), 1) if helpers > 0 else 0
    if job == 0:
        for index in range(count):
            call_address(task, frame, stage, index, 0)
        return
    words, request = i64(job), job + 8 * _SCHEDULE_ARGS
    words[_HOLDERS], words[_COUNT], words[_TASK], words[_FRAME], words[_STAGE] = 1 + helpers, count, task, frame, stage
    words[_N_SEATS], words[_SITTERS] = 1 + helpers, sitters
    seat = _take_seat(job)
    i64(request)[0] = abi.SCHEDULE_ARGS_SIZE
    i64(request + abi.ThreadPool_Schedule_Args__ctx)[0] = i64(frame + abi.CallFrame__ctx)[0]
    i64(request + abi.ThreadPool_Schedule_Args__task)[0] = assist
    i64(request + abi.ThreadPool_Schedule_Args__data)[0] = job
    schedule = i64(i64(frame + abi.CallFrame__api)[0] + abi.Api__XLA_FFI_ThreadPool_Schedule)[0]
    for _ in range(helpers):
        if call_address(schedule, request, 0, 0, 0) != 0:  # no pool: this helper will never run
            atomic_add(job + 8 * _HOLDERS, -1)
    _work_on(job, seat)
    wait_for(job + 8 * _DONE, count)
    _release(job)


def runner() -> tuple[Any, Any]:
    """The handler that every kernel shares, and the function that it schedules on the pool."""

    def handle(frame: int, plan: int, task: int, assist: int, sitters: int) -> int:
        extension = i64(frame + abi.CallFrame__extension_start)[0]
        if extension != 0 and i32(extension + abi.EXTENSION_TYPE)[0] == abi.METADATA_EXTENSION:
            version = i64(extension + abi.Metadata_Extension__metadata)[0] + abi.Metadata__api_version
            i32(version + abi.Api_Version__major_version)[0] = abi.API_VERSION[0]
            i32(version + abi.Api_Version__minor_version)[0] = abi.API_VERSION[1]
        elif i32(frame + abi.CallFrame__stage)[0] == abi.EXECUTE_STAGE:
            stage, count = 0, call_address(plan, frame, 0, 0, 0)
            while count != 0:
                _run_stage(frame, stage, task, count, assist, sitters)
                stage += 1
                count = call_address(plan, frame, stage, 0, 0)
        return 0

    def assist(job: int) -> int:
        _work_on(job, _take_seat(job))
        _release(job)
        return 0

    return handle, assist


def do_nothing() -> tuple[Any, Any]:
    """A kernel that leaves its result as XLA hands it over."""

    def plan(frame: int, stage: int) -> int:
        return 0

    return plan, plan
