"""Findings about what goes into a method's batches."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from corkserve.observability.findings import frames
from corkserve.observability.findings.evidence import (
    ENOUGH,
    WORTHWHILE_GAIN,
    mostly_waits,
    ms,
    share,
)
from corkserve.observability.snapshot import Activity, Curve, Finding, MethodStatus


def no_rows(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    if activity.no_rows_error is not None:
        yield Finding(
            "unbatchable_type",
            "warning",
            method.name,
            "A parameter's type cannot be batched",
            f"Requests were refused: {activity.no_rows_error}",
            "Make the batched parameter a list, array, tensor or data frame, or teach corkserve "
            "the type with a BatchContainer.",
        )


def fragmented(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    parted = max(recent.parted_by_options, recent.parted_by_shapes)
    if not method.is_batched or recent.calls < ENOUGH or parted < recent.calls / 2:
        return
    what, fix = "shapes", "Set pad_value on the method, so that unequal lengths share a batch."
    cause = ""
    if parted == recent.parted_by_options:
        what = "options"
        fix = (
            "Requests merge only if all their other arguments are equal. Have callers send the "
            "same values, or take one value a row in a list that is marked Batched."
        )
        if method.is_step:
            fix = (
                "Steps merge only if all their other arguments are equal, or are the same object. "
                "Put whatever differs between sequences in the row."
            )
    elif (columns := activity.frame_columns) is not None:
        what, fix = "columns", frames.fix(columns, method.section.startswith("runners"))
        cause = f" {frames.cause(columns)}" if columns else ""
    yield Finding(
        "fragmented",
        "warning",
        method.name,
        f"Different {what} fragment the batches",
        f"{parted} of the last {recent.calls} calls held requests that a batch with room had left "
        f"behind, for their {what}. The mean batch is {recent.rows / recent.calls:.1f} rows."
        + cause,
        fix,
    )


def never_overlap(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    can_merge = method.is_batched and recent.full_calls < recent.calls / 2
    has_waited = recent.late or mostly_waits(activity)  # As behind another method.
    if can_merge and recent.calls >= 2 * ENOUGH and not (recent.overlapping_calls or has_waited):
        yield Finding(
            "never_overlap",
            "note",
            method.name,
            "Requests never overlap",
            f"None of the last {recent.requests} requests met another of this method, so there was "
            "nothing to batch it with.",
            "No setting can merge them. Send requests concurrently, or several rows in each. "
            "`corkserve bench URL --concurrency 1,8,64` shows what that gains.",
        )


def at_the_cap(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent, curve, size = activity.recent, activity.curve, method.max_batch_size
    if curve is None or method.max_latency_ms is None or recent.calls < ENOUGH:
        return
    # Without a wait beyond the batch ahead, there are no more rows to put in a larger one.
    is_pressed = recent.full_calls >= 0.8 * recent.calls and recent.wait_s > recent.latency_s / 3
    # A curve that was fitted to one size is flat, which is a guess and not a measurement.
    is_known = curve.per_row_ms > 0 or any(rows <= size / 2 for rows, _ in activity.timings)
    doubled_ms = curve.line_ms(2 * size) if is_known else 2 * curve.line_ms(size)
    gain = 2 * curve.line_ms(size) / doubled_ms
    has_room = 2 * doubled_ms < min(method.max_latency_ms, 1000 * method.timeout_s)
    if not (is_pressed and has_room) or (is_known and gain < WORTHWHILE_GAIN):
        return
    forecast = (
        f"By the fitted curve, {2 * size} rows would take {ms(doubled_ms)} and serve {gain:.1f} "
        "times as many a second."
        if is_known
        else f"{2 * size} rows should take at most {ms(doubled_ms)}. No smaller batch has run to "
        "show what they would gain."
    )
    yield Finding(
        "at_the_cap",
        "warning",
        method.name,
        "Batches are always full, and there is room for larger ones",
        f"{recent.full_calls} of the last {recent.calls} batches had all {size} rows, while more "
        f"waited. {forecast}",
        "Raise max_batch_size, if memory allows.",
        {method.key("max_batch_size"): 2 * size},
    )


def no_gain(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    # The times of batches that overlap include their waiting for each other.
    if not method.is_batched or (activity.concurrency or 1) > 1 or activity.recent.calls < ENOUGH:
        return
    # A step that each sequence takes once, such as a prefill, often fills the device alone.
    if activity.recent.repeated_steps < activity.recent.steps / 2:
        return
    largest = max(rows for rows, _ in activity.timings)
    curve = _median_line(activity.timings, largest / 2)
    # A model that takes microseconds gains from batches all the same, in the server around it.
    if curve is None or curve.line_ms(1) < 0.5:
        return
    gain = largest * curve.line_ms(1) / curve.line_ms(largest)
    if gain < WORTHWHILE_GAIN:
        yield Finding(
            "no_gain",
            "note",
            method.name,
            "Batching cannot help this model",
            f"A batch costs {ms(curve.fixed_ms)} plus {ms(curve.per_row_ms)} a row, so "
            f"{largest} rows together are only {gain - 1:.0%} faster than one by one.",
            "Make the model work on all its rows at once, not in a loop. Otherwise only more "
            "workers add throughput.",
            {f"{method.section}.workers": method.workers + 1},
        )


def _median_line(timings: list[tuple[int, float]], middle_rows: float) -> Curve | None:
    """The line through the usual small batch and the usual large one.

    The dispatcher's curve follows the latest batches, so a few stalls look like a fixed cost in it.
    """
    small = [each for each in timings if each[0] <= middle_rows]
    large = [each for each in timings if each[0] > middle_rows]
    if min(len(small), len(large)) < 3:
        return None
    few, few_ms = map(median, zip(*small, strict=True))
    many, many_ms = map(median, zip(*large, strict=True))
    if many < 2 * few:  # Sizes this close cannot separate the fixed cost from a row's.
        return None
    per_row_ms = min(max((many_ms - few_ms) / (many - few), 0), many_ms / many)
    return Curve(max(many_ms - per_row_ms * many, 0), per_row_ms, 0, [])


def bucket_waste(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent, buckets = activity.recent, method.batching["buckets"]
    computed = recent.rows + recent.padding_rows
    # The buckets may have been changed since those batches.
    padded = sorted(rows for rows, _ in activity.timings if buckets and rows not in buckets)
    if not padded or recent.calls < ENOUGH or recent.padding_rows <= 0.3 * computed:
        return
    usual = padded[len(padded) // 2]
    yield Finding(
        "bucket_waste",
        "warning",
        method.name,
        "Buckets waste the model on padding",
        f"{share(recent.padding_rows, computed)} of the rows computed were padding. A batch often "
        f"has {usual}, and the buckets are {list(buckets)}.",
        "Add a bucket of that size.",
        {method.key("buckets"): sorted({*buckets, usual})},
    )


def length_waste(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    if recent.calls >= ENOUGH and recent.length < 0.5 * recent.padded_length:
        yield Finding(
            "length_waste",
            "note",
            method.name,
            "Unequal lengths waste the model on padding",
            f"Padding each row to its batch's longest made up "
            f"{share(recent.padded_length - recent.length, recent.padded_length)} of the input.",
            "Cap rows times longest length, so that a long row takes few others with it, or "
            "truncate the longest inputs.",
            {method.key("max_batch_cost"): max(1, 2 * recent.length // recent.calls)},
        )


def requests_split(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    is_usual = recent.split_requests >= max(3, recent.requests / 5)
    if is_usual and recent.largest_request_rows > method.max_batch_size:
        yield Finding(
            "requests_split",
            "note",
            method.name,
            "Requests that are already batches are being split",
            f"{recent.split_requests} of the last {recent.requests} requests had more rows than "
            f"max_batch_size, {method.max_batch_size}. The largest had "
            f"{recent.largest_request_rows}.",
            "Raise max_batch_size, if memory allows.",
            {method.key("max_batch_size"): recent.largest_request_rows},
        )


CHECKS = (
    no_rows,
    fragmented,
    never_overlap,
    at_the_cap,
    no_gain,
    bucket_waste,
    length_waste,
    requests_split,
)
