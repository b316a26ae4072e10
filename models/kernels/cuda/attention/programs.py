"""Hold attention's Triton kernels. Scores are kept as logarithms to the base 2, and all sums in float32."""

# Triton's language does not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportAssignmentType=false

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def write(
    qkv: tl.tensor, queries: tl.tensor, cache: tl.tensor, slots: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    norms: tl.tensor, epsilon: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and rotate a few heads of one token, and put its queries apart, and its keys and values in the cache."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    real = (head < QUERIES + 2 * KEYS) & (d < SIZE)
    source = qkv + (token * (QUERIES + 2 * KEYS) + head) * SIZE
    x = tl.load(source + d, real, 0.0).to(tl.float32)
    if cos is not None:
        partner = (d + SIZE // 2) % SIZE
        own = x
        other = tl.load(source + partner, real, 0.0).to(tl.float32)
        if norms is not None:
            factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
            weights = norms + tl.where(head < QUERIES, 0, SIZE)
            own = own * factor * tl.load(weights + d, real, 0.0).to(tl.float32)
            other = other * factor * tl.load(weights + partner, real, 0.0).to(tl.float32)
        c = tl.load(cos + token * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        s = tl.load(sin + token * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        x = tl.where(head < QUERIES + KEYS, own * c + other * tl.where(d < SIZE // 2, -s, s), x)
    x = x.to(queries.dtype.element_ty)
    slot = tl.load(slots + token + tl.zeros_like(head)).to(tl.int64)
    tl.store(queries + (token * QUERIES + head) * SIZE + d, x, real & (head < QUERIES))
    if MOST is not None:  # FP8 has no infinity to round to
        x = tl.clamp(x.to(tl.float32), -MOST, MOST).to(cache.dtype.element_ty)
    tl.store(cache + (slot * 2 * KEYS + head - QUERIES) * SIZE + d, x, real & (head >= QUERIES) & (slot >= 0))


@triton.jit
def _add_block(
    query: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor, cache: tl.tensor, table: tl.tensor,
    key: tl.tensor, end: tl.tensor, position: tl.tensor, window: tl.tensor,
    slope: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, MASKED: tl.constexpr,
) -> tuple:  # fmt: skip
    """Add a block of keys to a running softmax. Unless it is MASKED, every row sees every one of them."""
    d = tl.arange(0, WIDTH)[None, :]
    if MASKED:  # what is not yet written may be NaN, which a weight of zero would not hide
        page = tl.load(table + key // PAGE, key < end, 0)
        written = (key < end)[:, None] & (d < SIZE)
    else:
        page = tl.load(table + key // PAGE)
        written = d < SIZE
    where = cache + (page * PAGE + key % PAGE).to(tl.int64)[:, None] * (2 * KEYS * SIZE) + d
    scores = tl.dot(query, tl.trans(tl.load(where, written, 0.0).to(query.dtype)), input_precision="ieee")
    factor = scale * LOG2_E  # which is applied as late as it can be, where it fuses with a subtraction
    if softcap is not None:
        scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap / scale)
    distance = position[:, None] - key[None, :]
    if slope is not None:
        scores -= (slope / scale)[:, None] * distance
    if MASKED:
        scores = tl.where((distance >= 0) & (distance < window) & (key < end)[None, :], scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights = tl.exp2(scores * factor - higher[:, None])
    shrink = tl.exp2(peak - higher)
    values = tl.load(where + KEYS * SIZE, written, 0.0).to(query.dtype)
    sums = tl.dot(weights.to(query.dtype), values, sums * shrink[:, None], input_precision="ieee")
    return higher, total * shrink + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=["window", "shares"])
def attend(
    queries: tl.tensor, cache: tl.tensor, spans: tl.tensor, pages: tl.tensor, sharers: tl.tensor, positions: tl.tensor,
    shared: tl.tensor, shared_log_weights: tl.tensor, out: tl.tensor, log_weights: tl.tensor,
    slopes: tl.tensor, sinks: tl.tensor, scale: tl.tensor, softcap: tl.tensor, window: tl.tensor, shares: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    COLUMNS: tl.constexpr, TOKENS: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from one tile of a span's rows to one split of its keys.

    The rows are one KV head's query heads, token by token, so a group of any size packs with no gaps.
    With `sharers`, the spans are passes over prefixes. Otherwise `shares` is 1 if those have run, and else 0.
    """
    GROUP: tl.constexpr = QUERIES // KEYS
    index = tl.program_id(0) // (KEYS * TILES)
    kv_head = tl.program_id(0) // TILES % KEYS
    top = tl.program_id(0) % TILES * ROWS
    split = tl.program_id(1)
    span = spans + index * COLUMNS  # whose columns are named in spans.py
    rows = tl.load(span + 1) * GROUP
    if top >= rows:
        return
    first, start, table = tl.load(span), tl.load(span + 2), pages + tl.load(span + 3)
    begin, part = tl.load(span + 4), tl.load(span + 5)
    row = tl.minimum(top + tl.arange(0, ROWS), rows - 1)  # spare rows repeat the last, and are not stored
    offset, head = row // GROUP, kv_head * GROUP + row % GROUP
    d = tl.arange(0, WIDTH)[None, :]
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)

    if sharers is not None:
        token = tl.load(sharers + 2 * (first + offset))
        position = tl.load(positions + token)
        earliest, latest, end = start, start, start
    else:
        token, position = first + offset, start + offset
        earliest, latest = start + top // GROUP, start + (tl.minimum(top + ROWS, rows) - 1) // GROUP
        begin, end = tl.maximum(begin * shares, earliest - window + 1), latest + 1
        if TOKENS == 1:
            each = tl.cdiv(tl.maximum(tl.cdiv(end - begin, tl.num_programs(1)), SPLIT_KEYS), BLOCK) * BLOCK
            begin += split * each
            end = tl.minimum(end, begin + each)
        # Only the first split counts the sink, which is a key with no value, and what the passes have found.
        if sinks is not None:
            peak = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, peak)
            total += (split == 0).to(tl.float32)
        parts = tl.load(span + 6)
        for number in range(tl.where(split == 0, parts * shares, 0)):
            found = (part + offset * parts + number).to(tl.int64) * QUERIES + head
            log_weight = tl.load(shared_log_weights + found)
            higher = tl.maximum(peak, log_weight)
            shrink, weight = tl.exp2(peak - higher), tl.exp2(log_weight - higher)
            values = tl.load(shared + found[:, None] * SIZE + d, d < SIZE, 0.0).to(tl.float32)
            sums = sums * shrink[:, None] + values * weight[:, None]
            peak, total = higher, total * shrink + weight

    query = tl.load(queries + (token.to(tl.int64) * QUERIES + head)[:, None] * SIZE + d, d < SIZE, 0.0)
    slope = slopes
    if slopes is not None:
        slope = tl.load(slopes + head)
    keys = begin + tl.arange(0, BLOCK)
    # Only the blocks on a window's edge and on the diagonal are masked. A single token is bound by memory instead,
    # and does better with one unbroken loop.
    edge, clear = 0, 0
    if TOKENS > 1:
        edge = tl.cdiv(tl.maximum(latest - window + 1 - begin, 0), BLOCK)
        clear = tl.maximum((tl.minimum(earliest + 1, end) - begin) // BLOCK - edge, 0)
        for block in range(edge, edge + clear):
            peak, total, sums = _add_block(
                query, peak, total, sums, cache + kv_head * SIZE, table, keys + block * BLOCK, end, position, window,
                slope, scale, softcap, KEYS, SIZE, WIDTH, PAGE, False,
            )  # fmt: skip
    for turn in range(tl.cdiv(end - begin, BLOCK) - clear):
        key = keys + (turn + tl.where(turn < edge, 0, clear)) * BLOCK
        peak, total, sums = _add_block(
            query, peak, total, sums, cache + kv_head * SIZE, table, key, end, position, window,
            slope, scale, softcap, KEYS, SIZE, WIDTH, PAGE, True,
        )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may have no keys
    real = top + tl.arange(0, ROWS) < rows
    if sharers is not None:
        target = (tl.load(sharers + 2 * (first + offset) + 1) + part).to(tl.int64) * QUERIES + head
        tl.store(log_weights + target, peak + tl.log2(total), real)
    elif TOKENS == 1:
        splits = tl.num_programs(1)
        target = tl.where(splits > 1, index * splits + split, first).to(tl.int64) * QUERIES + head
        if splits > 1:
            tl.store(log_weights + target, peak + tl.log2(total), real)
    else:
        target = token.to(tl.int64) * QUERIES + head
    answers = (sums * (1 / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + target[:, None] * SIZE + d, answers, real[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge(
    values: tl.tensor, log_weights: tl.tensor, out: tl.tensor, spans: tl.tensor, splits: tl.tensor,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, MAX_SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh the splits of one head of one token by how much attention each drew."""
    span, head = spans + tl.program_id(0) * COLUMNS, tl.program_id(1)
    if tl.load(span + 1) > 0:
        split = tl.arange(0, MAX_SPLITS)
        d = tl.arange(0, WIDTH)
        found = (tl.program_id(0) * splits + split).to(tl.int64) * QUERIES + head
        weights = tl.load(log_weights + found, split < splits, -float("inf"))
        weights = tl.exp2(weights - tl.max(weights, 0))
        cells = (split < splits)[:, None] & (d < SIZE)[None, :]
        sums = tl.load(values + found[:, None] * SIZE + d[None, :], cells, 0.0).to(tl.float32)
        merged = tl.sum(sums * weights[:, None], 0) / tl.sum(weights, 0)
        target = out + (tl.load(span).to(tl.int64) * QUERIES + head) * SIZE
        tl.store(target + d, merged.to(out.dtype.element_ty), d < SIZE)
