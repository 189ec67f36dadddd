// A block of four warps computes ROWS x COLUMNS elements of a product on tensor cores.
//
// The terms go through shared memory in stages of WIDTH chunks a line. STAGES - 1 of them are on
// their way while one is used.

constexpr int TILE_THREADS = 128;

// Brings the stages of LINES lines of a `Loader` to shared memory, from the line `first` on.
template <int LINES, int WIDTH, class Source> struct Pipeline {
  static constexpr int CHUNKS = Source::CHUNKS, WORDS = Source::WORDS;
  static constexpr int ACROSS = WIDTH / CHUNKS, DOWN = TILE_THREADS / ACROSS, TURNS = LINES / DOWN;
  static_assert(TURNS * DOWN == LINES && DOWN % 8 == 0, "turns are whole, and swizzled alike");
  Source source;
  const idx first;
  u32 raw[TURNS][WORDS ? WORDS : 1];

  // Lines past the edge are clamped, not skipped: the work of finding a line is then
  // unconditional, and the compiler can lift it out of the loop over stages.
  template <class Visit> __device__ __forceinline__ void each(idx stage, bool wanted, Visit visit) {
    const idx fragment = stage * ACROSS + threadIdx.x % ACROSS;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const idx line = first + threadIdx.x / ACROSS + turn * DOWN;
      visit(turn, least<idx>(line, source.lines - 1), fragment, wanted && fragment < source.fragments);
    }
  }

  __device__ __forceinline__ Chunk* place(Chunk* tile, int turn, int chunk) {
    const int own = swizzled<WIDTH>(threadIdx.x / ACROSS, threadIdx.x % ACROSS * CHUNKS + chunk);
    return tile + own + turn * DOWN * WIDTH;
  }

  __device__ __forceinline__ void start(Chunk* tile, idx stage, bool wanted) {
    auto fetch = [&](bool aligned) {
      each(stage, wanted, [&](int turn, idx line, idx fragment, bool exists) {
        source.fetch(raw[turn], place(tile, turn, 0), line, fragment, exists, aligned);
      });
    };
    if (source.aligned) fetch(true);
    else fetch(false);
  }

  __device__ __forceinline__ void finish(Chunk* tile, idx stage, bool wanted) {
    if constexpr (WORDS > 0)
      each(stage, wanted, [&](int turn, idx line, idx fragment, bool exists) {
        Chunk made[CHUNKS] = {};
        source.decode(raw[turn], made, line, fragment, exists);
#pragma unroll
        for (int n = 0; n < CHUNKS; ++n) *place(tile, turn, n) = made[n];
      });
  }
};

// Sums the stages from `begin` to `end`. write(row, pack, sums) gets four neighbouring columns.
template <class Mma, int ROWS, int COLUMNS, int WARPS_DOWN, int WIDTH, int STAGES, class Left,
          class Right, class Write>
INLINE void gemm_mma(idx down, idx across, idx begin, idx end, Left rows,
                                     Right columns, Write write) {
  typedef typename Mma::Sum Sum;
  constexpr int WARPS_ACROSS = TILE_THREADS / 32 / WARPS_DOWN, STAGE = (ROWS + COLUMNS) * WIDTH;
  constexpr int TALL = ROWS / WARPS_DOWN, WIDE = COLUMNS / WARPS_ACROSS;
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  const int top = warp / WARPS_ACROSS * TALL, side = warp % WARPS_ACROSS * WIDE;
  Chunk* const shared = shared_chunks();
  Pipeline<ROWS, WIDTH, Left> left = {rows, down * ROWS, {}};
  Pipeline<COLUMNS, WIDTH, Right> right = {columns, across * COLUMNS, {}};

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
          Mma::mma(sums[i][j], a, b[j / 2].at[j % 2 * 2], b[j / 2].at[j % 2 * 2 + 1]);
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
      if (row < rows.lines) write(row, pack, own[line * PITCH + lane % PACKS]);
    }
    __syncwarp();
  }
}
