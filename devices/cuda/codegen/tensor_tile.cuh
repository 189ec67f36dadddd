// A block of four warps computes ROWS x COLUMNS elements of a product on tensor cores.
//
// The terms go through shared memory in stages of WIDTH chunks a line, where a line is a row of the
// left operand or a column of the right. STAGES - 1 of them are on their way while one is used.

constexpr int TILE_THREADS = 128;

// Brings one operand's stages, in runs of CHUNKS chunks. If WORDS is 0, `fetch` starts a copy.
// Otherwise it loads that many words, from which `decode` later makes the chunks.
template <int LINES, int WIDTH, int CHUNKS, int WORDS, class Fetch, class Decode> struct Feeder {
  static constexpr int ACROSS = WIDTH / CHUNKS, DOWN = TILE_THREADS / ACROSS, TURNS = LINES / DOWN;
  static_assert(TURNS * DOWN == LINES, "each thread has as many runs as any other");
  const idx first, lines, runs;
  Fetch fetch;
  Decode decode;
  u32 raw[TURNS][WORDS ? WORDS : 1];

  // Positions past the edge are clamped, not skipped: the work of finding a line is then
  // unconditional, and the compiler can lift it out of the loop over stages.
  template <class Visit> __device__ __forceinline__ void each(idx stage, bool wanted, Visit visit) {
    const int across = threadIdx.x % ACROSS;
    const idx run = stage * ACROSS + across;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int line = threadIdx.x / ACROSS + turn * DOWN;
      const bool exists = wanted && run < runs && first + line < lines;
      visit(raw[turn], line, across * CHUNKS, least<idx>(first + line, lines - 1),
            least<idx>(run, runs - 1), exists);
    }
  }

  __device__ __forceinline__ void start(Chunk* tile, idx stage, bool wanted) {
    each(stage, wanted, [&](u32* words, int line, int chunk, idx place, idx run, bool exists) {
      fetch(words, tile + swizzled<WIDTH>(line, chunk), place, run, exists);
    });
  }

  __device__ __forceinline__ void finish(Chunk* tile, idx stage, bool wanted) {
    if constexpr (WORDS > 0)
      each(stage, wanted, [&](u32* words, int line, int chunk, idx place, idx run, bool exists) {
        Chunk made[CHUNKS] = {};
        decode(words, made, place, run, exists);
#pragma unroll
        for (int n = 0; n < CHUNKS; ++n) tile[swizzled<WIDTH>(line, chunk + n)] = made[n];
      });
  }
};

template <int LINES, int WIDTH, int CHUNKS, int WORDS, class Fetch, class Decode>
INLINE auto feeder(idx tile, idx lines, idx runs, Fetch fetch, Decode decode) {
  return Feeder<LINES, WIDTH, CHUNKS, WORDS, Fetch, Decode>{
      tile * LINES, lines, runs, fetch, decode, {}};
}

// Copies a chunk, which is all `fill` unless it is `wanted`. A caller's tensor may start anywhere.
template <class T> INLINE void copy_chunk(Chunk* to, const T* from, bool wanted, bool aligned,
                                          u32 fill) {
  if (fill && !wanted) {
    *to = Chunk{{fill, fill, fill, fill}};
  } else if (aligned || !wanted) {
    start_copy(to, wanted ? from : reinterpret_cast<const T*>(u64(from) & ~15ull), wanted);
  } else {
#pragma unroll 1
    for (int n = 0; n < int(16 / sizeof(T)); ++n) reinterpret_cast<T*>(to)[n] = from[n];
  }
}

// Sums the stages from `begin` to `end`. write(row, pack, sums) gets four neighbouring columns.
template <class Kind, int ROWS, int COLUMNS, int WARPS_DOWN, int WIDTH, int STAGES, class Left,
          class Right, class Write>
INLINE void multiply_on_tensor_cores(idx begin, idx end, Left left, Right right, Write write) {
  typedef typename Kind::Sum Sum;
  constexpr int WARPS_ACROSS = TILE_THREADS / 32 / WARPS_DOWN, STAGE = (ROWS + COLUMNS) * WIDTH;
  constexpr int TALL = ROWS / WARPS_DOWN, WIDE = COLUMNS / WARPS_ACROSS;
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  const int top = warp / WARPS_ACROSS * TALL, side = warp % WARPS_ACROSS * WIDE;
  Chunk* const shared = shared_chunks();

  auto start = [&](Chunk* tile, idx stage) {
    left.start(tile, stage, stage < end);
    right.start(tile + ROWS * WIDTH, stage, stage < end);
    commit_copies();
  };
  auto finish = [&](Chunk* tile, idx stage) {
    left.finish(tile, stage, stage < end);
    right.finish(tile + ROWS * WIDTH, stage, stage < end);
  };
#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
    start(shared + ahead * STAGE, begin + ahead);
    finish(shared + ahead * STAGE, begin + ahead);
  }

  Sum sums[TALL / 16][WIDE / 8][4] = {};
  int used = 0, vacant = STAGES - 1;
#pragma unroll 1
  for (idx stage = begin; stage < end; ++stage) {
    wait_copies<STAGES - 2>();
    __syncthreads();
    start(shared + vacant * STAGE, stage + STAGES - 1);
    const Chunk* const tile = shared + used * STAGE;
#pragma unroll
    for (int chunk = 0; chunk < WIDTH; chunk += 2) {
      Chunk b[WIDE / 16];
#pragma unroll
      for (int j = 0; j < WIDE / 16; ++j)
        b[j] = load_columns<WIDTH>(tile + ROWS * WIDTH, side + 16 * j, chunk);
#pragma unroll
      for (int i = 0; i < TALL / 16; ++i) {
        const Chunk a = load_rows<WIDTH>(tile, top + 16 * i, chunk);
#pragma unroll
        for (int j = 0; j < WIDE / 8; ++j)
          Kind::mma(sums[i][j], a, b[j / 2].at[j % 2 * 2], b[j / 2].at[j % 2 * 2 + 1]);
      }
    }
    finish(shared + vacant * STAGE, stage + STAGES - 1);
    vacant = used, used = used == STAGES - 1 ? 0 : used + 1;
  }
  wait_copies<0>();
  __syncthreads();

  // Each warp's sums go through shared memory, 16 rows at a time. That makes the stores coalesced,
  // and the epilogue appear only once. The two extra packs spread a column over the banks.
  struct alignas(8) Pair { Sum at[2]; };
  constexpr int PACKS = WIDE / 4, PITCH = PACKS + 2;
  static_assert(TILE_THREADS / 32 * 16 * PITCH <= STAGES * STAGE, "the sums fit");
  Pack<Sum>* const own = reinterpret_cast<Pack<Sum>*>(shared) + warp * 16 * PITCH;
  const idx pack = (right.first + side) / 4 + lane % PACKS;
#pragma unroll 1
  for (int band = 0; band < TALL / 16; ++band) {
#pragma unroll
    for (int j = 0; j < WIDE / 8; ++j)
#pragma unroll
      for (int low = 0; low < 2; ++low) {
        Pair* const row = reinterpret_cast<Pair*>(own + (lane / 4 + 8 * low) * PITCH);
        row[4 * j + lane % 4] = Pair{{sums[0][j][2 * low], sums[0][j][2 * low + 1]}};
      }
    // Registers cannot be indexed, so the next band moves up.
#pragma unroll
    for (int n = 0; n < (TALL / 16 - 1) * WIDE / 2; ++n)
      sums[n / (WIDE / 2)][n / 4 % (WIDE / 8)][n % 4] =
          sums[n / (WIDE / 2) + 1][n / 4 % (WIDE / 8)][n % 4];
    __syncwarp();
#pragma unroll 2
    for (int line = lane / PACKS; line < 16; line += 32 / PACKS) {
      const idx row = left.first + top + 16 * band + line;
      if (row < left.lines) write(row, pack, own[line * PITCH + lane % PACKS]);
    }
    __syncwarp();
  }
}
