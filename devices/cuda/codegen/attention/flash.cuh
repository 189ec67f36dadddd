// Attention on tensor cores. It needs mma.cuh and online_softmax.cuh.
//
// A warp has STRIPS times 16 queries, and takes KEYS keys at a time. Their scores are the sums of
// one product and, as weights, the rows of the next, so they never leave the registers. Values
// arrive while the scores are made, and the next keys while the values are weighed.

// Gives an operand's packs. If its items can be copied as they are, it gives their addresses too.
template <bool COPIED, class Read, class Address> struct Source {
  static constexpr bool copied = COPIED;
  Read read;
  Address address;
};

template <bool COPIED, class Read, class Address>
INLINE Source<COPIED, Read, Address> source_of(Read read, Address address) {
  return {read, address};
}

// Shared rows of SIZE items, padded with zeros to a multiple of 16, and PITCH chunks apart.
template <class Mma, int SIZE, int PITCH> struct Rows {
  static constexpr int ITEMS = sizeof(Chunk) / sizeof(typename Mma::Item);
  static constexpr int CHUNKS = (SIZE + 15) / 16 * 16 / ITEMS;

  // Starts to fill ROWS of them from `first` on. Those from `stop` on are zeros.
  template <int ROWS, int THREADS, class From>
  INLINE void fill(Chunk* tile, idx first, idx stop, bool aligned, From operand) {
    const auto put = [&](auto flag, auto source, int at) {
      const int row = at / CHUNKS, chunk = at % CHUNKS;
      const bool wanted = first + row < stop && (CHUNKS * ITEMS == SIZE || chunk * ITEMS < SIZE);
      // What is not wanted is read from a place that is, so that no load is under a branch.
      const idx from = wanted ? first + row : first, column = wanted ? chunk * ITEMS : 0;
      Chunk* const to = tile + swizzled<PITCH>(row, chunk);
      if constexpr (From::copied && decltype(flag)::holds) {
        start_copy(to, source.address(from, column), wanted);
      } else if constexpr (ITEMS == 4) {
        const Pack<float> got = source.read(flag, from, column);
        *to = wanted ? bit_cast<Chunk>(got) : Chunk{};
      } else {
        const Pack<float> low = source.read(flag, from, column);
        Pack<float> high = {};
        if (SIZE % 8 == 0 || column + 4 < SIZE) high = source.read(flag, from, column + 4);
        const Chunk got = {{
            Mma::pair(low.at[0], low.at[1]), Mma::pair(low.at[2], low.at[3]),
            Mma::pair(high.at[0], high.at[1]), Mma::pair(high.at[2], high.at[3])}};
        *to = wanted ? got : Chunk{};
      }
    };
    constexpr int TURNS = (ROWS * CHUNKS + THREADS - 1) / THREADS;
    constexpr int AT_ONCE = From::copied && ARCH >= 80 ? 8 : 4;
    if (aligned) {
#pragma unroll AT_ONCE
      for (int turn = 0; turn < TURNS; ++turn)
        if (const int at = turn * THREADS + threadIdx.x;
            ROWS * CHUNKS % THREADS == 0 || at < ROWS * CHUNKS)
          put(Flag<true>{}, operand, at);
    } else {
#pragma unroll 1
      for (int at = threadIdx.x; at < ROWS * CHUNKS; at += THREADS) put(Flag<false>{}, operand, at);
    }
    commit_copies();
  }
};

// Adds the values of a tile, times the weights, to the sums.
template <class Mma, int PITCH, int STRIPS, int KEY_TILES, int COLUMN_TILES>
INLINE void weigh(const float (&weights)[STRIPS][KEY_TILES][4], const Chunk* values,
                  float (&sums)[STRIPS][COLUMN_TILES][4]) {
  Chunk rows[STRIPS];
  if constexpr (sizeof(typename Mma::Item) == 2) {
#pragma unroll
    for (int k = 0; k < KEY_TILES; k += 2) {
#pragma unroll
      for (int s = 0; s < STRIPS; ++s)
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const float (&tile)[4] = weights[s][k + n / 2];
          rows[s].at[n] = Mma::pair(tile[n % 2 * 2], tile[n % 2 * 2 + 1]);
        }
#pragma unroll
      for (int c = 0; c < COLUMN_TILES; c += 2) {
        const Chunk columns = load_columns_across<PITCH>(values, 8 * k, c);
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) {
          Mma::mma(sums[s][c], rows[s], columns.at[0], columns.at[1]);
          Mma::mma(sums[s][c + 1], rows[s], columns.at[2], columns.at[3]);
        }
      }
    }
  } else {
    // A lane has the weights of keys 2t and 2t + 1, so those stand for the terms t and t + 4.
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int k = 0; k < KEY_TILES; ++k) {
#pragma unroll
      for (int s = 0; s < STRIPS; ++s)
#pragma unroll
        for (int n = 0; n < 4; ++n) rows[s].at[n] = bit_cast<u32>(weights[s][k][n % 2 * 2 + n / 2]);
#pragma unroll
      for (int c = 0; c < COLUMN_TILES; ++c) {
        const u32 even = values[swizzled<PITCH>(8 * k + 2 * t, 2 * c + g / 4)].at[g % 4];
        const u32 odd = values[swizzled<PITCH>(8 * k + 2 * t + 1, 2 * c + g / 4)].at[g % 4];
#pragma unroll
        for (int s = 0; s < STRIPS; ++s) Mma::mma(sums[s][c], rows[s], even, odd);
      }
    }
  }
}

// With MASK_IS_DATA, a warp looks whether its scores leave it anything to weigh.
template <class Mma, int DEPTH, int WIDTH, int DEPTH_PITCH, int WIDTH_PITCH, int WARPS, int STRIPS,
          int KEYS, bool MASK_IS_DATA,
          class Query, class Key, class Value, class Score, class Visible, class Emit>
INLINE void flash(idx first, idx queries, idx split, idx splits, bool aligned,
                  Query query, Key key, Value value, Score score, Visible visible, Emit emit) {
  typedef Rows<Mma, DEPTH, DEPTH_PITCH> Deep;
  typedef Rows<Mma, WIDTH, WIDTH_PITCH> Wide;
  constexpr int THREADS = 32 * WARPS, ROWS = 16 * STRIPS * WARPS;
  constexpr int KEY_TILES = KEYS / 8, COLUMN_TILES = (WIDTH + 15) / 16 * 2;
  constexpr float LOG2_E = 1.44269504f, NEGLIGIBLE = 88;  // exp(-88) is flushed to zero.
  Chunk* const query_tile = shared_chunks();
  Chunk* const key_tile = query_tile + ROWS * DEPTH_PITCH;
  Chunk* const value_tile = key_tile + KEYS * DEPTH_PITCH;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int own = threadIdx.x / 32 * 16 * STRIPS;

  const Visibility seen = visibility<ROWS>(first, queries, visible);
  const KeyRange span = share_of<KEYS>(seen.by_some, split, splits);
  if (span.start < span.stop) {
    Deep::template fill<ROWS, THREADS>(query_tile, first, queries, aligned, query);
    Deep::template fill<KEYS, THREADS>(key_tile, span.start, span.stop, aligned, key);
  }

  // A lane has two rows of each strip: r = 2 * strip + half. Past the last query, it has the last.
  const auto row_of = [&](int r) { return least(first + own + 8 * r + g, queries - 1); };
  float highest[2 * STRIPS], total[2 * STRIPS] = {}, sums[STRIPS][COLUMN_TILES][4] = {};
#pragma unroll
  for (int r = 0; r < 2 * STRIPS; ++r) highest[r] = -INFINITE;

#pragma unroll 1
  for (idx start = span.start; start < span.stop; start += KEYS) {
    wait_copies<0>();
    __syncthreads();
    Wide::template fill<KEYS, THREADS>(value_tile, start, span.stop, aligned, value);

    const bool is_idle = first + own >= queries;
    float scores[STRIPS][KEY_TILES][4] = {};
    if (!is_idle) {
#pragma unroll
      for (int chunk = 0; chunk < Deep::CHUNKS; chunk += 2) {
        Chunk rows[STRIPS];
#pragma unroll
        for (int s = 0; s < STRIPS; ++s)
          rows[s] = load_rows<DEPTH_PITCH>(query_tile, own + 16 * s, chunk);
#pragma unroll
        for (int k = 0; k < KEY_TILES; k += 2) {
          const Chunk columns = load_columns<DEPTH_PITCH>(key_tile, 8 * k, chunk);
#pragma unroll
          for (int s = 0; s < STRIPS; ++s) {
            Mma::mma(scores[s][k], rows[s], columns.at[0], columns.at[1]);
            Mma::mma(scores[s][k + 1], rows[s], columns.at[2], columns.at[3]);
          }
        }
      }
    }

    wait_copies<0>();
    __syncthreads();
    if (start + KEYS < span.stop)
      Deep::template fill<KEYS, THREADS>(key_tile, start + KEYS, span.stop, aligned, key);
    if (is_idle) continue;

    const auto score_all = [&](auto all_seen) {
#pragma unroll
      for (int r = 0; r < 2 * STRIPS; ++r) {
        const idx row = row_of(r);
        const KeyRange own_span = decltype(all_seen)::holds ? KeyRange{} : visible(row);
#pragma unroll
        for (int k = 0; k < 2 * KEY_TILES; ++k) {
          const idx n = start + k / 2 * 8 + 2 * t + k % 2;
          float& item = scores[r / 2][k / 2][r % 2 * 2 + k % 2];
          if constexpr (decltype(all_seen)::holds) {
            item = score(row, n, item);
          } else {
            item = score(row, least(n, span.stop - 1), item);
            if (!is_within(n, own_span)) item = -INFINITE;
          }
        }
      }
    };
    if (start >= seen.by_all.start && start + KEYS <= seen.by_all.stop) score_all(Flag<true>{});
    else score_all(Flag<false>{});

    if constexpr (MASK_IS_DATA) {
      bool counts = false;
#pragma unroll
      for (int r = 0; r < 2 * STRIPS; ++r)
#pragma unroll
        for (int k = 0; k < 2 * KEY_TILES; ++k)
          counts |= !(scores[r / 2][k / 2][r % 2 * 2 + k % 2] < highest[r] - NEGLIGIBLE);
      if (!__any_sync(~0u, counts)) continue;
    }

#pragma unroll
    for (int r = 0; r < 2 * STRIPS; ++r) {
      float high = highest[r];
#pragma unroll
      for (int k = 0; k < 2 * KEY_TILES; ++k)
        high = fmaxf(high, scores[r / 2][k / 2][r % 2 * 2 + k % 2]);
      high = fmaxf(high, __shfl_xor_sync(~0u, high, 1));
      high = fmaxf(high, __shfl_xor_sync(~0u, high, 2));
      // The difference comes first: a mask of the least float would overflow if it were scaled.
      const float base = base_for(high), shrink = fast_exp2((highest[r] - base) * LOG2_E);
      highest[r] = high, total[r] *= shrink;
#pragma unroll
      for (int k = 0; k < 2 * KEY_TILES; ++k) {
        float& item = scores[r / 2][k / 2][r % 2 * 2 + k % 2];
        total[r] += item = fast_exp2((item - base) * LOG2_E);
      }
#pragma unroll
      for (int c = 0; c < 2 * COLUMN_TILES; ++c) sums[r / 2][c / 2][r % 2 * 2 + c % 2] *= shrink;
    }
    weigh<Mma, WIDTH_PITCH>(scores, value_tile, sums);
  }

  // Eight rows at a time go through shared memory, so that neighbouring lanes store neighbouring
  // packs. Behind a row's sums are its highest score and its total.
  constexpr int PITCH = 8 * COLUMN_TILES + 8, PACKS = (WIDTH + 3) / 4;
  float* const staged = reinterpret_cast<float*>(shared_chunks()) + threadIdx.x / 32 * 8 * PITCH;
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < 2 * STRIPS; ++turn) {
    float* const line = staged + g * PITCH;
#pragma unroll
    for (int r = 0; r < 2 * STRIPS; ++r) {
      if (r != turn) continue;
      total[r] += __shfl_xor_sync(~0u, total[r], 1);
      total[r] += __shfl_xor_sync(~0u, total[r], 2);
      if (t == 0) line[PITCH - 8] = highest[r], line[PITCH - 7] = total[r];
#pragma unroll
      for (int c = 0; c < 2 * COLUMN_TILES; ++c)
        line[c / 2 * 8 + 2 * t + c % 2] = sums[r / 2][c / 2][r % 2 * 2 + c % 2];
    }
    __syncwarp();
#pragma unroll 1
    for (int at = lane; at < 8 * PACKS; at += 32) {
      const float* const from = staged + at / PACKS * PITCH;
      const Pack<float> pack = reinterpret_cast<const Pack<float>*>(from)[at % PACKS];
      if (const idx row = first + own + 8 * turn + at / PACKS; row < queries)
        emit(row, 4 * (at % PACKS), Partial{pack, from[PITCH - 8], from[PITCH - 7]});
    }
    __syncwarp();
  }
}
