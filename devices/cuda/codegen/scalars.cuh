// Types, scalar operations and packed memory access, for every kernel. `idx` is defined before.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__

INLINE idx thread_index() { return idx(blockIdx.x) * idx(blockDim.x) + idx(threadIdx.x); }

template <class To, class From> INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

INLINE float plus(float a, float b) { return a + b; }
INLINE i32 plus(i32 a, i32 b) { return i32(u32(a) + u32(b)); }
INLINE float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
INLINE i32 multiply_add(i32 a, i32 b, i32 sum) { return i32(u32(a) * u32(b) + u32(sum)); }

// Both keep NaN.
template <class T> INLINE T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T greatest(T a, T b) { return a > b || a != a ? a : b; }

INLINE idx floor_divide(idx a, idx b) {
  if (b == 0) return 0;
  const idx whole = a / b;
  return whole - (whole * b != a && (a < 0) != (b < 0));
}

template <class T> INLINE bool is_minus_one(T x) { return T(-1) < T(0) && x == T(-1); }

template <class T> INLINE T quotient(T a, T b) {
  return b == 0 ? T(0) : is_minus_one(b) ? T(0 - u64(a)) : T(a / b);
}

template <class T> INLINE T remainder_of(T a, T b) {
  return b == 0 || is_minus_one(b) ? T(0) : T(a % b);
}

template <class T> INLINE T power(T base, T exponent) {
  if (exponent < T(1) && exponent != 0)  // A fraction, truncated.
    return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : T(1)) : T(0);
  u64 total = 1, square = base;
  for (u64 bits = exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) total *= square;
  return T(total);
}

template <class T> INLINE T shift_left(T a, T by) {
  return u64(by) < 8 * sizeof(T) ? T(u64(a) << by) : T(0);
}

template <class T> INLINE T shift_right(T a, T by) {
  return u64(by) < 8 * sizeof(T) ? T(a >> by) : T(a < T(1) && a != 0 ? -1 : 0);
}

// Four neighbouring elements. They move in one instruction when all are wanted and their address
// allows it, so that any view and any length will do.
template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Pack { T at[4]; };

template <class T> INLINE bool is_whole_pack(const T* address, int count) {
  return count == 4 && u64(address) % alignof(Pack<T>) == 0;
}

template <class T> INLINE Pack<T> load_pack(const T* address, int count) {
  if (is_whole_pack(address, count)) return *reinterpret_cast<const Pack<T>*>(address);
  Pack<T> pack = {};
#pragma unroll
  for (int n = 0; n < 4; ++n)
    if (n < count) pack.at[n] = address[n];
  return pack;
}

template <class T> INLINE void store_pack(T* address, const Pack<T>& pack, int count) {
  if (is_whole_pack(address, count)) {
    *reinterpret_cast<Pack<T>*>(address) = pack;
    return;
  }
#pragma unroll
  for (int n = 0; n < 4; ++n)
    if (n < count) address[n] = pack.at[n];
}
