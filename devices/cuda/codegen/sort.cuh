// One pass of a stable merge sort of positions. Each thread finds the place of one element.

// Whether position `a` comes before `b`. NaN is the greatest key, and ties keep their order.
template <bool DESCENDING, class T> INLINE bool precedes(T key_a, idx a, T key_b, idx b) {
  const bool less = key_a < key_b || (key_a == key_a && key_b != key_b);
  const bool more = key_b < key_a || (key_b == key_b && key_a != key_a);
  return less || more ? less != DESCENDING : a < b;
}

// Rows have `length` of the `size` keys. With a `width` of 0, this orders runs of FIRST_RUN;
// otherwise it merges the ordered runs of that width in `from`, two by two.
template <bool DESCENDING, int FIRST_RUN, class T>
INLINE void sort_pass(idx size, idx length, idx width, const T* keys, const i64* from, i64* to) {
  if (thread_index() >= size) return;
  const idx at = thread_index() % length, row = thread_index() - at;
  keys += row, from += row, to += row;
  if (width == 0) {
    const idx start = at - at % FIRST_RUN, end = least<idx>(start + FIRST_RUN, length);
    const T key = keys[at];
    idx place = start;
    for (idx other = start; other < end; ++other)
      place += precedes<DESCENDING>(keys[other], other, key, at);
    to[place] = at;
    return;
  }
  const idx position = from[at], run = at / width;
  const T key = keys[position];
  const idx sibling = least<idx>((run ^ 1) * width, length);
  idx low = sibling, high = sibling + least<idx>(width, length - sibling);
  while (low < high) {
    const idx middle = low + (high - low) / 2, other = from[middle];
    if (precedes<DESCENDING>(keys[other], other, key, position)) low = middle + 1;
    else high = middle;
  }
  to[(run & ~idx(1)) * width + at % width + (low - sibling)] = position;
}
