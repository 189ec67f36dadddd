// A stable merge sort of positions, and the selection of the least keys. It needs reduce.cuh.

// Whether position `a` comes before `b`. NaN is the greatest key, and ties keep their order.
template <bool DESCENDING, class T> INLINE bool precedes(T key_a, idx a, T key_b, idx b) {
  const bool less = key_a < key_b || (key_a == key_a && key_b != key_b);
  const bool more = key_b < key_a || (key_b == key_b && key_a != key_a);
  return less || more ? less != DESCENDING : a < b;
}

// One pass, in which each thread finds the place of one element. Rows have `length` of the `size`
// keys. With a `width` of 0, this orders runs of FIRST_RUN; otherwise it merges the ordered runs of
// that width in `from`, two by two. Only the first `kept` of a run are read or written.
template <bool DESCENDING, int FIRST_RUN, class T, class Write>
INLINE void sort_pass(idx size, idx length, idx kept, idx width, const T* keys, const i64* from,
                      Write write) {
  if (thread_index() >= size) return;
  const idx row = thread_index() / length, at = thread_index() - row * length;
  keys += row * length, from += row * length;
  if (width == 0) {
    const idx start = at - at % FIRST_RUN, end = least<idx>(start + FIRST_RUN, length);
    const T key = keys[at];
    idx rank = 0;
    for (idx other = start; other < end; ++other)
      rank += precedes<DESCENDING>(keys[other], other, key, at);
    if (rank < kept) write(row, start + rank, at);
    return;
  }
  if (at % width >= kept) return;
  const idx position = from[at], run = at / width;
  const T key = keys[position];
  const idx sibling = least<idx>((run ^ 1) * width, length);
  idx low = sibling, high = sibling + least<idx>(least<idx>(width, kept), length - sibling);
  while (low < high) {
    const idx middle = low + (high - low) / 2, other = from[middle];
    if (precedes<DESCENDING>(keys[other], other, key, position)) low = middle + 1;
    else high = middle;
  }
  const idx rank = at % width + (low - sibling);
  if (rank < kept) write(row, (run & ~idx(1)) * width + rank, position);
}

template <int BYTES> struct BitsOf { typedef u32 Type; };
template <> struct BitsOf<8> { typedef u64 Type; };

// An unsigned integer that is the less, the earlier that `precedes` puts the key.
template <bool DESCENDING, class T> INLINE typename BitsOf<sizeof(T)>::Type ordered_bits(T key) {
  typedef typename BitsOf<sizeof(T)>::Type Bits;
  constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);
  Bits bits;
  if constexpr (sizeof(T) >= 4 && T(0.5) != T(0)) {
    bits = bit_cast<Bits>(key);
    bits = key != key ? ~Bits(0) : key < 0 ? ~bits : bits | SIGN;  // Both zeros give SIGN.
  } else {
    bits = Bits(key) ^ (T(-1) < T(0) ? SIGN : 0);
  }
  return DESCENDING ? ~bits : bits;
}

// Of read(first) and those that follow, EACH for each lane and padding from `length` on, this finds
// the `wanted` least. It calls keep(0, n, read(n)) and so on for them, in the order of n.
template <int EACH, class Read, class Keep>
INLINE void select_least(idx first, idx length, int wanted, int lanes, Read read, Keep keep) {
  typedef decltype(read(first)) Bits;
  const auto add = [](int a, int b) { return a + b; };
  const idx own = first + EACH * (threadIdx.x & (lanes - 1));
  Bits keys[EACH];  // The padding loses every tie, since it comes last.
#pragma unroll
  for (int n = 0; n < EACH; ++n) keys[n] = own + n < length ? read(own + n) : ~Bits(0);
  const auto below = [&](Bits bound) {
    int found = 0;
#pragma unroll
    for (int n = 0; n < EACH; ++n) found += keys[n] < bound;
    return found;
  };

  // The greatest key that is wanted, bit by bit, and how many that equal it are.
  Bits last = 0;
  int ties = wanted;
#pragma unroll 1
  for (Bits bit = Bits(1) << (8 * sizeof(Bits) - 1); bit; bit >>= 1)
    if (const int less = group_reduce(below(last | bit), lanes, add); less < wanted)
      last |= bit, ties = wanted - less;

  // One scan counts the lesser keys in its low 16 bits, and the equal ones above them.
  int counts = below(last), earlier = 0;
#pragma unroll
  for (int n = 0; n < EACH; ++n) counts += (keys[n] == last) << 16;
  group_scan<int>(0, lanes, lanes, 0, 0, [&](idx) { return counts; },
                  [&](idx, int sum) { earlier = sum - counts; }, add);
  int place = (earlier & 0xffff) + least(earlier >> 16, ties);
  ties -= earlier >> 16;
#pragma unroll
  for (int n = 0; n < EACH; ++n)
    if (keys[n] < last || (keys[n] == last && ties-- > 0)) keep(place++, own + n, keys[n]);
}
