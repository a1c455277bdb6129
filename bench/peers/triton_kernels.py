"""Plain Triton kernels, as a user would write them, with their sizes known at compile time as ours are."""

import triton
import triton.language as tl


@triton.jit
def gemm(
    x,
    w,
    bias,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    X_TRANSPOSED: tl.constexpr,
    W_TRANSPOSED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    # Blocks go down raster groups of eight tile rows, so that neighbours share operands in the L2.
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    tile_m, tile_n = tl.swizzle2d(tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n, tiles_m, tiles_n, 8)
    m, n, k = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN), tl.arange(0, BK)
    # Rows and columns past the edge wrap around, which needs no mask in the loop.
    rows, columns, batch = (m % M)[:, None], (n % N)[None, :], tl.program_id(1)
    x += batch * M * K + (k[None, :] * M + rows if X_TRANSPOSED else rows * K + k[None, :])
    w += batch * N * K + (columns * K + k[:, None] if W_TRANSPOSED else k[:, None] * N + columns)
    total = tl.zeros((BM, BN), tl.int32 if out.dtype.element_ty == tl.int32 else tl.float32)
    for start in range(0, K, BK):
        if K % BK == 0:
            a, b = tl.load(x), tl.load(w)
        else:
            a, b = tl.load(x, k[None, :] < K - start, 0), tl.load(w, k[:, None] < K - start, 0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
        x += BK * M if X_TRANSPOSED else BK
        w += BK if W_TRANSPOSED else BK * N
    result = tl.maximum(total + tl.load(bias + columns), 0)
    tl.store(out + batch * M * N + m[:, None] * N + n[None, :], result, (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def scaled_gemm(
    x,
    w,
    rows,
    columns,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """BK divides K."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, K, BK):
        a, b = tl.load(x + m % M * K + start + k[None, :]), tl.load(w + n % N * K + start + k[:, None])
        total = tl.dot(a, b.to(a.dtype), total, max_num_imprecise_acc=BK, out_dtype=total.dtype)
    tl.store(out + m * N + n, total * tl.load(rows + m % M) * tl.load(columns + n % N), (m < M) & (n < N))


@triton.jit
def int4_gemm(
    x,
    packed,
    scale,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """BK divides K. A zero point of 7, and a scale for each 32."""
    m, n = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)
    line, shifts = (n % N)[:, None], tl.arange(0, 8)[None, None, :] * 4
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        words = tl.load(packed + line * (K // 8) + start // 8 + tl.arange(0, BK // 8)[None, :]).to(tl.int32)
        scales = tl.load(scale + line * (K // 32) + start // 32 + tl.arange(0, BK // 32)[None, :])
        codes = tl.reshape(words[:, :, None] >> shifts & 15, (BN, BK // 32, 32)) - 7
        weights = tl.reshape(codes.to(tl.float16) * scales[:, :, None], (BN, BK))
        total = tl.dot(tl.load(x + m % M * K + start + tl.arange(0, BK)[None, :]), tl.trans(weights), total)
    tl.store(out + m * N + n[None, :], total, (m < M) & (n[None, :] < N))


@triton.jit
def attention(
    q,
    k,
    v,
    out,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD: tl.constexpr,
    SHARING: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """An online softmax, with no split of the keys. SHARING matrices of queries have the same keys."""
    m, d = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, HEAD)[None, :]
    own, shared = tl.program_id(1) * ROWS * HEAD, tl.program_id(1) // SHARING * KEYS * HEAD
    queries, sums = tl.load(q + own + m % ROWS * HEAD + d), tl.zeros((BM, HEAD), tl.float32)
    peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, tl.minimum((tl.program_id(0) + 1) * BM, KEYS) if IS_CAUSAL else KEYS, BN):
        n = start + tl.arange(0, BN)
        lines = shared + (n if KEYS % BN == 0 else tl.minimum(n, KEYS - 1))[:, None] * HEAD + d
        scores = tl.dot(queries, tl.trans(tl.load(k + lines))) * (1.44269504 / HEAD**0.5)
        if IS_CAUSAL:
            scores = tl.where(n[None, :] <= m, scores, -float("inf"))
        if KEYS % BN != 0:
            scores = tl.where(n[None, :] < KEYS, scores, -float("inf"))
        most = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - most[:, None]), tl.exp2(peak - most)
        peak, total = most, total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(queries.dtype), tl.load(v + lines), sums * decay[:, None])
    tl.store(out + own + m * HEAD + d, sums / total[:, None], m < ROWS)


@triton.jit
def attention_variant(
    q,
    k,
    v,
    first,
    second,
    out,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HEAD: tl.constexpr,
    SHARING: tl.constexpr,
    HEADS: tl.constexpr,
    KIND: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Each KIND of the catalogue's `AttentionVariant`, for whole tiles of keys. Scores are in base 2."""
    m, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, HEAD)[None, :]
    row, first_key = tl.program_id(1) * ROWS + m % ROWS, tl.program_id(1) // SHARING * KEYS
    queries, sums = tl.load(q + row[:, None] * HEAD + d), tl.zeros((BM, HEAD), tl.float32)
    peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    half = tl.arange(0, HEAD // 2)[None, :]
    if KIND == "rotary":
        rotary = tl.load(first + row[:, None] * (HEAD // 2) + half)
    for start in range(0, KEYS, BN):
        n = start + tl.arange(0, BN)
        key = first_key + n[:, None]
        scores = tl.dot(queries, tl.trans(tl.load(k + key * HEAD + d)))
        if KIND == "rotary":
            scores = tl.dot(rotary, tl.trans(tl.load(second + key * (HEAD // 2) + half)), scores)
        scores *= 1.44269504 / HEAD**0.5
        if KIND == "biased":
            by_row = tl.load(first + row[:, None] * (KEYS // 64) + n[None, :] // 64).to(tl.float32)
            scores += (by_row + tl.load(second + row[:, None] * 64 + n[None, :] % 64)) * 1.44269504
        most = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - most[:, None]), tl.exp2(peak - most)
        peak, total = most, total * decay + tl.sum(weights, 1)
        if KIND == "masked":
            weights = tl.where(tl.load(first + (m % ROWS)[:, None] * KEYS + n[None, :]) > 0, weights, 0)
        sums = tl.dot(weights.to(queries.dtype), tl.load(v + key * HEAD + d), sums * decay[:, None])
    if KIND == "sinks":
        total += tl.exp2(tl.load(first + tl.program_id(1) % HEADS) * 1.44269504 - peak)
    sums /= total[:, None]
    if KIND == "sinks" or KIND == "masked":
        sums *= tl.load(second + tl.program_id(1) % HEADS)
    if KIND == "merged":
        partial = tl.load(first + row[:, None] * HEAD + d)
        share = tl.sigmoid((peak + tl.log2(total)) / 1.44269504 - tl.load(second + row))
        sums = partial + (sums - partial) * share[:, None]
    tl.store(out + row[:, None] * HEAD + d, sums, m[:, None] < ROWS)


@triton.jit
def conv_nhwc(
    x,
    w,
    bias,
    out,
    PIXELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    TAPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Implicit GEMM for a square window that keeps the image's size. BK divides the channels."""
    pixel = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    f, k = tl.program_id(1) * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    row, column = pixel // WIDTH % HEIGHT, pixel % WIDTH
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, TAPS * TAPS * CHANNELS, BK):
        tap, channel = start // CHANNELS, tl.multiple_of(start % CHANNELS, BK)
        dy, dx = tap // TAPS - TAPS // 2, tap % TAPS - TAPS // 2
        inside = (pixel < PIXELS) & (row + dy >= 0) & (row + dy < HEIGHT) & (column + dx >= 0) & (column + dx < WIDTH)
        a = tl.load(x + (pixel + dy * WIDTH + dx) * CHANNELS + channel + k[None, :], inside, 0)
        b = tl.load(w + (start + k[:, None]) * FILTERS + f % FILTERS)
        total = tl.dot(a, b, total)
    result = tl.maximum(total + tl.load(bias + f % FILTERS), 0)
    tl.store(out + pixel * FILTERS + f, result, (pixel < PIXELS) & (f < FILTERS))


@triton.jit
def softmax(x, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * COLUMNS + column, column < COLUMNS
    values = tl.load(x + at, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), inside)


@triton.jit
def layer_norm(x, gamma, beta, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * COLUMNS + column, column < COLUMNS
    values = tl.load(x + at, inside, 0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 0) / COLUMNS, 0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / COLUMNS + 1e-5)
    tl.store(out + at, normal * tl.load(gamma + column, inside) + tl.load(beta + column, inside), inside)


@triton.jit
def add_silu(x, residual, out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = (tl.load(x + at, at < SIZE, 0) + tl.load(residual + at, at < SIZE, 0)).to(tl.float32)
    tl.store(out + at, total * tl.sigmoid(total), at < SIZE)


@triton.jit
def transpose(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < ROWS) & (column < COLUMNS)
    tl.store(out + column * ROWS + row, tl.load(x + row * COLUMNS + column, inside), inside)
