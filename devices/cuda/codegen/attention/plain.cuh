// Attention with an online softmax: the scores of only 32 keys exist at a time.
// It reads the keys of `span`, and needs online_softmax.cuh.
// Each warp has ROWS queries. A lane has one key while scoring, and then every 32nd output column.

template <int DEPTH, int WIDTH, int ROWS, int WARPS, bool NAN_TO_ZERO,
          class Query, class Key, class Value, class Score, class Sink, class Write>
INLINE void attend(idx first, idx queries, idx keys, KeyRange span,
                   Query query, Key key, Value value, Score score, Sink sink, Write write) {
  constexpr int THREADS = 32 * WARPS, PACKS = DEPTH ? (DEPTH + 3) / 4 : 1;
  constexpr int COLUMNS = (WIDTH + 31) / 32;
  constexpr int KEY_PITCH = PACKS | 1;  // Odd, so that the lanes' keys start in different banks.
  constexpr int TILE_PITCH = KEY_PITCH > 8 * COLUMNS ? KEY_PITCH : 8 * COLUMNS;
  __shared__ Pack<float> query_tile[WARPS * ROWS * PACKS];
  __shared__ Pack<float> tile_packs[32 * TILE_PITCH];  // Keys, and then their values.
  __shared__ Pack<float> weights[WARPS * ROWS * 8];
  float* const key_tile = reinterpret_cast<float*>(tile_packs);
  float* const value_tile = key_tile;

  const int lane = threadIdx.x & 31, own = (threadIdx.x >> 5) * ROWS;

  for (int at = threadIdx.x; at < WARPS * ROWS * PACKS * 4; at += THREADS) {
    const int row = at / (PACKS * 4), d = at % (PACKS * 4);
    query_tile[at / 4].at[at % 4] = first + row < queries && d < DEPTH ? query(first + row, d) : 0;
  }

  float highest[ROWS], total[ROWS] = {}, sums[ROWS][COLUMNS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    highest[r] = sink(least(first + own + r, queries - 1));
    total[r] = lane == 0 && highest[r] != -INFINITE;
  }

  for (idx start = span.start; start < span.stop; start += 32) {
    for (int at = threadIdx.x; at < 32 * PACKS * 4; at += THREADS) {
      const int n = at / (PACKS * 4), d = at % (PACKS * 4);
      key_tile[n * KEY_PITCH * 4 + d] = start + n < keys && d < DEPTH ? key(start + n, d) : 0;
    }
    __syncthreads();

    float dots[ROWS] = {};
#pragma unroll 4
    for (int pack = 0; pack < PACKS; ++pack) {
      const Pack<float> k = tile_packs[lane * KEY_PITCH + pack];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Pack<float> q = query_tile[(own + r) * PACKS + pack];
#pragma unroll
        for (int d = 0; d < 4; ++d) dots[r] = fmaf(q.at[d], k.at[d], dots[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const idx row = first + own + r, n = start + lane;
      const float mine = row < queries && n < keys ? score(row, n, dots[r]) : -INFINITE;
      float high = fmaxf(highest[r], mine);
#pragma unroll
      for (int distance = 16; distance > 0; distance >>= 1)
        high = fmaxf(high, __shfl_sync(~0u, high, lane ^ distance));
      // A score of NaN or +inf gives a weight of NaN, which stays in the total.
      const float base = high == -INFINITE ? 0 : high;
      const float weight = expf(mine - base), shrink = expf(highest[r] - base);
      highest[r] = high;
      total[r] = fmaf(total[r], shrink, weight);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) sums[r][c] *= shrink;
      weights[(own + r) * 8 + lane / 4].at[lane % 4] = weight;
    }
    __syncthreads();

    for (int at = threadIdx.x; at < 32 * COLUMNS * 32; at += THREADS) {
      const int n = at / (COLUMNS * 32), e = at % (COLUMNS * 32);
      value_tile[at] = start + n < keys && e < WIDTH ? value(start + n, e) : 0;
    }
    __syncthreads();

#pragma unroll 2
    for (int pack = 0; pack < 8; ++pack) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Pack<float> w = weights[(own + r) * 8 + pack];
#pragma unroll
        for (int n = 0; n < 4; ++n)
#pragma unroll
          for (int c = 0; c < COLUMNS; ++c) {
            const float v = value_tile[((4 * pack + n) * COLUMNS + c) * 32 + lane];
            sums[r][c] = fmaf(w.at[n], v, sums[r][c]);
          }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
#pragma unroll
    for (int distance = 16; distance > 0; distance >>= 1)
      total[r] += __shfl_sync(~0u, total[r], lane ^ distance);
    const idx row = first + own + r;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c)
      if (row < queries && 32 * c + lane < WIDTH) {
        float result = total[r] > 0 ? sums[r][c] / total[r] : NAN_TO_ZERO || keys == 0 ? 0 : NOT_A_NUMBER;
        if (NAN_TO_ZERO && !(total[r] > 0))  // Weights of zero still pass NaN on.
#pragma unroll 1
          for (idx n = 0; n < keys; ++n) result += 0.0f * value(n, 32 * c + lane);
        write(row, 32 * c + lane, result);
      }
  }
}
