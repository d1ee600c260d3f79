"""The kernels that send a node's rows to its children. Rows stay in ascending order within each node."""

from typing import Any

from jboost.kernels.cpu.native.bridge import data, dim, operand, result, tasks_for, thread_count
from jboost.kernels.cpu.native.dealing import deal
from jboost.kernels.cpu.native.intrinsics import (
    clear,
    fill,
    first_at_least,
    first_cell_from,
    helper,
    i32,
    pieces_of,
    prefetch,
    read_code,
    u8,
    u32,
)
from jboost.kernels.sizes import MARKED_ROWS, PIECE_ROWS, PIECE_WORDS, WALK_ROWS

_ORDER, _START, _STOP, _CODES, _ROW_STARTS, _ABSENT_CODES, _COLUMN_STARTS, _COLUMN_ROWS, _COLUMN_CODES = range(9)
_OFFSETS, _N_VALUES, _IS_CATEGORICAL, _FEATURE, _BIN, _MISSING_LEFT, _CATEGORIES, _IS_TIP, _LEFT, _N_ROWS = range(9, 19)
_MIDDLE, _STAGED, _PIECES, _MARKS = range(1, 5)
_NODE, _FIRST, _END, _N_LEFT, _LEFT_TARGET = range(5)
_WINDOW_ROWS = 1 << 16
_AHEAD = 32  # rows


@helper
def _source(frame: int) -> tuple[int, int, Any, Any, Any]:
    row_starts, offsets = i32(data(operand(frame, _ROW_STARTS))), i32(data(operand(frame, _OFFSETS)))
    return (
        data(operand(frame, _CODES)),
        dim(operand(frame, _ORDER), 0),
        row_starts,
        offsets,
        i32(data(operand(frame, _ABSENT_CODES))),
    )


def _code_reader(code_bytes: int) -> Any:
    """Sparse bins have no `code_bytes`: each row lists its cells in ascending order."""

    def from_columns(source: Any, feature: int, row: int) -> int:
        return read_code(source[0], feature * source[1] + row, code_bytes)

    def from_cells(source: Any, feature: int, row: int) -> int:
        cells, _, row_starts, offsets, absent_codes = source
        place = first_cell_from(cells, row_starts[row] + 0, row_starts[row + 1] + 0, offsets[feature])
        is_listed = (place < row_starts[row + 1]) & (i32(cells)[place] < offsets[feature + 1])
        return absent_codes[feature] + is_listed * (i32(cells)[place] - offsets[feature] - absent_codes[feature])

    return helper(from_columns if code_bytes else from_cells)


@helper
def _rule_tables(frame: int) -> tuple[Any, ...]:
    by_node = i32(data(operand(frame, _FEATURE))), i32(data(operand(frame, _BIN))), u8(data(operand(frame, _MISSING_LEFT)))
    n_values, categories = operand(frame, _N_VALUES), operand(frame, _CATEGORIES)
    return (
        by_node,
        i32(data(n_values)),
        dim(n_values, 0),
        u8(data(operand(frame, _IS_CATEGORICAL))),
        data(categories),
        dim(categories, 1),
    )


@helper
def _read_rule(tables: Any, node: int) -> tuple[int, tuple[int, int, int, int]]:
    """A node's feature; and its bin, the code that also goes left, its categories (or 0) and their last word."""
    (features, bins, missing_left), n_values, n_features, is_categorical, categories, words = tables
    feature = min(max(features[node], 0), n_features - 1)
    members = categories + 4 * node * words if words > 0 and is_categorical[feature] != 0 else 0
    return feature, (bins[node] + 0, (n_values[feature] + 1) * missing_left[node] - 1, members, words - 1)


@helper
def _goes_left(code: int, rule: tuple[int, int, int, int]) -> int:
    bin_, also_left, members, last_word = rule
    if members != 0:
        return (u32(members)[min(code >> 5, last_word)] >> (code & 31)) & 1
    return int((code < bin_) | (code == also_left))


@helper
def _mark_sides(frame: int, feature: int, rule: Any, first: int, end: int, marks: int) -> tuple[int, int]:
    """Note which way some rows go, from their sparse column.

    Gives the row of the first mark, or -1 if searching each row would be faster; and where the stretch ends in the order.
    """
    order, rows = i32(data(operand(frame, _ORDER))), i32(data(operand(frame, _COLUMN_ROWS)))
    starts, low = i32(data(operand(frame, _COLUMN_STARTS))), order[first] + 0
    end = first_at_least(order, first, end, low + MARKED_ROWS)
    span = order[end - 1] + 1 - low
    entry = first_at_least(rows, starts[feature] + 0, starts[feature + 1] + 0, low)
    last = first_at_least(rows, entry, starts[feature + 1] + 0, low + span)
    if last - entry + span // 32 > 8 * (end - first):
        return -1, end
    fill(marks, _goes_left(i32(data(operand(frame, _ABSENT_CODES)))[feature], rule), span)
    for place in range(entry, last):
        u8(marks)[rows[place] - low] = _goes_left(i32(data(operand(frame, _COLUMN_CODES)))[place], rule)
    return low, end


def _side_readers(code_bytes: int) -> tuple[Any, Any]:
    """The first function prepares a stretch of the order, as `_mark_sides` does. The second says if one of its rows goes left."""
    code_of = _code_reader(code_bytes)

    def whole(frame: int, feature: int, rule: Any, first: int, end: int, marks: int) -> tuple[int, int]:
        return -1, end

    def side_of(source: Any, feature: int, rule: Any, row: int, marks: int, low: int) -> int:
        return u8(marks)[row - low] + 0 if low >= 0 else _goes_left(code_of(source, feature, row), rule)

    return helper(whole) if code_bytes else _mark_sides, helper(side_of)


def partition(code_bytes: int) -> tuple[Any, Any]:
    """Stage 0 sorts out each piece of a node into a staging area, and stage 1 copies the pieces back."""
    prepare, side_of = _side_readers(code_bytes)

    def plan(frame: int, stage: int) -> int:
        starts, stops = i32(data(operand(frame, _START))), i32(data(operand(frame, _STOP)))
        middles, pieces = i32(data(result(frame, _MIDDLE))), data(result(frame, _PIECES))
        if stage > 1:
            return 0
        count = work = 0
        for node in range(dim(operand(frame, _START), 0)):
            first_piece, n_pieces = count, pieces_of(stops[node] - starts[node], PIECE_ROWS)
            count += n_pieces
            work += (stops[node] - starts[node]) * (stage == 0 or n_pieces > 1)
            left_target = starts[node] + 0
            for number in range(n_pieces):
                piece = i32(pieces + 4 * PIECE_WORDS * (first_piece + number))
                if stage == 0:
                    piece[_NODE], piece[_FIRST] = node, starts[node] + number * PIECE_ROWS
                    piece[_END] = min(piece[_FIRST] + PIECE_ROWS, stops[node])
                else:
                    piece[_LEFT_TARGET] = left_target
                    left_target += piece[_N_LEFT]
            middles[node] = left_target
        return tasks_for(count, 2 * work if stage == 0 else work // 4) if work > 0 else 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        order, staged = i32(data(result(frame, _ORDER))), i32(data(result(frame, _STAGED)))
        piece = i32(data(result(frame, _PIECES)) + 4 * PIECE_WORDS * index)
        node, first, end = piece[_NODE], piece[_FIRST] + 0, piece[_END] + 0
        start = i32(data(operand(frame, _START)))[node]
        is_whole = first == start and end == i32(data(operand(frame, _STOP)))[node]
        if stage == 0:
            source, (feature, rule) = _source(frame), _read_rule(_rule_tables(frame), node)
            column, done = source[0] + feature * source[1] * code_bytes, first
            # Else the processor fetches ahead by itself.
            is_scattered = code_bytes > 0 and order[end - 1] - order[first] > 12 * (end - first)
            sides = data(result(frame, _MARKS)) + (PIECE_ROWS + MARKED_ROWS) * worker
            marks, low_end = sides + PIECE_ROWS, data(result(frame, _STAGED)) + 4 * first
            while done < end:
                low, reach = prepare(frame, feature, rule, done, end, marks)
                for position in range(done, reach):
                    if is_scattered:
                        prefetch(column + order[min(position + _AHEAD, end - 1)] * code_bytes, 1)
                    u8(sides - first)[position] = side_of(source, feature, rule, order[position], marks, low)
                done = reach
            left = deal(data(result(frame, _ORDER)) + 4 * first, sides, end - first, low_end, low_end + 4 * (end - first))
            piece[_N_LEFT] = (left - low_end) >> 2
        if is_whole != (stage == 0):
            return 0
        n_left = piece[_N_LEFT] + 0
        left_target = first if is_whole else piece[_LEFT_TARGET] + 0
        right_target = first + n_left if is_whole else i32(data(result(frame, _MIDDLE)))[node] + first - left_target
        for step in range(n_left):
            order[left_target + step] = staged[first + step]
        for step in range(end - first - n_left):
            order[right_target + step] = staged[end - 1 - step]
        return 0

    return plan, task


@helper
def _window_count(frame: int) -> int:
    """Windows of rows that fit the cache, but not so many that finding them in every node dominates."""
    n_rows, n_nodes = dim(operand(frame, _ORDER), 0), dim(operand(frame, _START), 0)
    threads = thread_count(frame)
    return pieces_of(max(min(n_rows // _WINDOW_ROWS, n_rows // (16 * n_nodes)), 1), threads) * threads


def label_rows(code_bytes: int) -> tuple[Any, Any]:
    code_of, (prepare, side_of) = _code_reader(code_bytes), _side_readers(code_bytes)

    def plan(frame: int, stage: int) -> int:
        return tasks_for(_window_count(frame), dim(operand(frame, _ORDER), 0)) if stage == 0 else 0

    def task(frame: int, stage: int, index: int, worker: int) -> int:
        order, leaves = i32(data(operand(frame, _ORDER))), i32(data(result(frame, 0)))
        n_rows, n_windows = dim(operand(frame, _ORDER), 0), _window_count(frame)
        first_row, end_row = n_rows * index // n_windows, n_rows * (index + 1) // n_windows
        clear(data(result(frame, 0)) + 4 * first_row, 4 * (end_row - first_row))
        source, tables, lefts = _source(frame), _rule_tables(frame), i32(data(operand(frame, _LEFT)))
        marks = data(result(frame, 1)) + MARKED_ROWS * worker
        for node in range(dim(operand(frame, _START), 0)):
            if not u8(data(operand(frame, _IS_TIP)))[node]:
                continue
            stop = i32(data(operand(frame, _STOP)))[node] + 0
            first = first_at_least(order, i32(data(operand(frame, _START)))[node] + 0, stop, first_row)
            end, left = first_at_least(order, first, stop, end_row), lefts[node]
            feature, rule = _read_rule(tables, node)
            for position in range(first, first if left > 0 else end):
                leaves[order[position]] = node
            while left > 0 and first < end:
                low, reach = prepare(frame, feature, rule, first, end, marks)
                for position in range(first, reach):
                    leaves[order[position]] = left + 1 - side_of(source, feature, rule, order[position], marks, low)
                first = reach

        stop = i32(data(operand(frame, _N_ROWS)))[0] + 0
        first = first_at_least(order, i32(data(operand(frame, _STOP)))[0] + 0, stop, first_row)
        end = first_at_least(order, first, stop, end_row)
        for block in range(first, end, WALK_ROWS):
            unfinished = lefts[0] + 0
            while unfinished != 0:
                unfinished = 0
                for position in range(block, min(block + WALK_ROWS, end)):
                    row = order[position]
                    node = leaves[row] + 0
                    feature, rule = _read_rule(tables, node)
                    node = max(node, (lefts[node] + 1 - _goes_left(code_of(source, feature, row), rule)) * (lefts[node] != 0))
                    leaves[row] = node
                    unfinished |= lefts[node]
        return 0

    return plan, task
