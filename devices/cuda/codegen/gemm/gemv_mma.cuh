// A block multiplies up to 8 rows by 16 columns of packed weights on tensor cores, with no stop in
// shared memory. The weights are the instruction's left operand, so that they fill it.
//
// A sum may take its terms in any order. So each of four lanes loads a whole fragment of its
// columns and the same fragment of its row, and offers them word by word. Warps take turns along
// the terms.

constexpr int MOST_GEMV_WARPS = 8;

// Sums the fragments from `begin` to `end`.
template <class Mma, class Left, class Right, class Write>
INLINE void gemv_mma(idx down, idx across, idx begin, idx end, Left left,
                                             Right right, Write write) {
  typedef typename Mma::Sum Sum;
  constexpr int CHUNKS = Right::CHUNKS, WORDS = Right::WORDS;
  const int warp = threadIdx.x >> 5, warps = blockDim.x >> 5;
  const int group = threadIdx.x >> 2 & 7, member = threadIdx.x & 3;
  const idx row = least<idx>(8 * down + group, left.lines - 1);
  auto column_of = [&](int low) { return least<idx>(16 * across + group + 8 * low, right.lines - 1); };

  // By the first or second four fragments of the warp's eight, and by the column. A fragment past
  // the end is decoded from zeros: a branch would keep all of its terms in registers at once.
  u32 raw[2][2][WORDS], next[2][2][WORDS];
  auto fetch_next = [&](idx first) {
    memset(next, 0, sizeof next);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const idx fragment = first + n / 2 * 4 + member;
      right.fetch(next[n / 2][n % 2], nullptr, column_of(n % 2), fragment, fragment < end, true);
    }
  };

  Sum sums[2][4] = {};
  fetch_next(begin + 8 * warp);
#pragma unroll 1
  for (idx first = begin + 8 * warp; first < end; first += 8 * warps) {
    memcpy(raw, next, sizeof raw);
    fetch_next(first + 8 * warps);
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      const idx fragment = first + 4 * four + member;
      u32 own[Left::WORDS] = {};
      if (left.aligned) left.fetch(own, nullptr, row, fragment, fragment < end, true);
      else left.fetch(own, nullptr, row, fragment, fragment < end, false);
      Chunk x[CHUNKS] = {}, high[CHUNKS] = {}, low[CHUNKS] = {};
      const idx real = least<idx>(fragment, end - 1);
      left.decode(own, x, row, real, true);
      right.decode(raw[four][0], high, column_of(0), real, true);
      right.decode(raw[four][1], low, column_of(1), real, true);
#pragma unroll
      for (int n = 0; n < 4 * CHUNKS; n += 2) {
        const int chunk = n / 4, at = n % 4;
        const Chunk a = {{high[chunk].at[at], low[chunk].at[at], high[chunk].at[at + 1],
                          low[chunk].at[at + 1]}};
        // Two sets of sums halve the chain of instructions that wait for one another.
        Mma::mma(sums[at / 2], a, x[chunk].at[at], x[chunk].at[at + 1]);
      }
    }
  }

  __shared__ Sum of_warp[MOST_GEMV_WARPS][8 * 16];
#pragma unroll
  for (int n = 0; n < 4; ++n)
    of_warp[warp][(2 * member + n % 2) * 16 + group + n / 2 * 8] = plus(sums[0][n], sums[1][n]);
  __syncthreads();
  for (int at = threadIdx.x; at < 8 * 16; at += blockDim.x) {
    const idx its_row = 8 * down + at / 16, column = 16 * across + at % 16;
    if (its_row >= left.lines || column >= right.lines) continue;
    Sum sum = of_warp[0][at];
    for (int other = 1; other < warps; ++other) sum = plus(sum, of_warp[other][at]);
    write(its_row, column, sum);
  }
}
