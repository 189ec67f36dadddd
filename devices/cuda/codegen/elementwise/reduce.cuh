// Reductions and scans by a group of `lanes` neighbouring threads, where `lanes` is a power of two.
// A group of more than 32 is a whole block.

INLINE u32 group_mask(int lanes) {
  return lanes >= 32 ? ~0u : ((1u << lanes) - 1) << (threadIdx.x & 31 & -lanes);
}

// Shuffles move 32 or 64 bits, so narrower integers travel as int.
template <class T> INLINE T from_lane(u32 mask, T value, int source) {
  return T(__shfl_sync(mask, +value, source));
}

// Every thread of the group gets the result.
template <class T, class Combine> INLINE T group_reduce(T value, int lanes, Combine combine) {
  const u32 mask = group_mask(lanes);
  const int in_warp = threadIdx.x & 31;
#pragma unroll
  for (int distance = 16; distance > 0; distance >>= 1)
    if (distance < lanes) value = combine(value, from_lane(mask, value, in_warp ^ distance));
  if (lanes > 32) {
    __shared__ T of_warp[16];
    if (in_warp == 0) of_warp[threadIdx.x >> 5] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < lanes >> 5; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();
  }
  return value;
}

// Calls write(i, the reduction of `carry` and of read(first) to read(i)) for each i below `length`.
template <class T, class Read, class Write, class Combine>
INLINE void group_scan(idx first, idx length, int lanes, T neutral, T carry,
                       Read read, Write write, Combine combine) {
  const u32 mask = group_mask(lanes);
  const int lane = threadIdx.x & (lanes - 1), in_warp = threadIdx.x & 31;
  const int width = least(lanes, 32);
  for (idx start = first; start < length; start += lanes) {
    const idx at = start + lane;
    T value = at < length ? T(read(at)) : neutral;
    for (int distance = 1; distance < width; distance <<= 1) {
      const bool has_earlier = (lane & 31) >= distance;
      const T earlier = from_lane(mask, value, has_earlier ? in_warp - distance : in_warp);
      if (has_earlier) value = combine(earlier, value);
    }
    T before = carry;
    if (lanes > 32) {
      __shared__ T of_warp[16];
      if (in_warp == 31) of_warp[lane >> 5] = value;
      __syncthreads();
      for (int warp = 0; warp < lanes >> 5; ++warp) {
        if (warp == lane >> 5) before = carry;
        carry = combine(carry, of_warp[warp]);
      }
      __syncthreads();
    } else {
      carry = combine(carry, from_lane(mask, value, in_warp | (width - 1)));
    }
    if (at < length) write(at, combine(before, value));
  }
}
