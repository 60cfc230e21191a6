// Vectors of fp32, and the way to and from a tensor's own type. The vector types are
// GCC's and Clang's own, so one source serves AVX-512, AVX2 and Arm.

#include <stdint.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

// A tile is as wide as lets its sums stay in the vector registers.
#if defined(__AVX512F__)
#define LANES 16
#define TILE_VECTORS 4
#elif defined(__AVX2__)
#define LANES 8
#define TILE_VECTORS 2
#else
#define LANES 4
#define TILE_VECTORS 2
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
  TILE_ROWS = TILE_VECTORS * LANES,
  WORTH_THREADS = 1 << 15,  // values in a simple loop
};

// As TYPES in compiler.py.
typedef enum { FLOAT32, FLOAT16, BFLOAT16 } Type;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2)));

const int32_t lanes = LANES, tile_rows = TILE_ROWS;

INLINE int size_of(Type type) { return type == FLOAT32 ? 4 : 2; }

INLINE void *at(const void *values, int64_t index, Type type) {
  return (char *)values + index * size_of(type);
}

INLINE Floats to_floats(Words words) {
  return __builtin_convertvector((Ints)words, Floats);
}

INLINE Words choose(Ints mask, Words yes, Words no) {
  return ((Words)mask & yes) | (~(Words)mask & no);
}

INLINE Floats choose_floats(Ints mask, Floats yes, Floats no) {
  return (Floats)choose(mask, (Words)yes, (Words)no);
}

INLINE Words extend(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

INLINE Floats widen_half(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  Words half = extend(halves), magnitude = half & 0x7fff;
  Words special = (Words)((Ints)magnitude > 0x7bff);
  Words normal = ((magnitude << 13) + (112 << 23)) | (special & 0x7f800000);
  // Through an integer, because arithmetic on subnormals is slow or flushed to zero.
  Words subnormal = (Words)(to_floats(magnitude) * 0x1p-24f);
  return (Floats)(choose((Ints)magnitude < 0x400, subnormal, normal) |
                  (half & 0x8000) << 16);
#endif
}

// Both round to nearest even, overflow to infinity and keep a NaN, as torch does.
INLINE Halves narrow_to_half(Floats values) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  Words magnitude = (Words)values & 0x7fffffff;
  Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside a half, the last bit of a float32 is float16's smallest step.
  Words subnormal = (Words)((Floats)magnitude + 0.5f) & 0xffff;
  Words special = 0x7c00 | ((Words)(values != values) & 0x200);
  Words half = choose((Ints)magnitude < 113 << 23, subnormal, normal);
  half = choose((Ints)magnitude < 143 << 23, half, special);
  return __builtin_convertvector(half | ((Words)values >> 16 & 0x8000), Halves);
#endif
}

INLINE Halves narrow_to_bfloat(Floats values) {
  Words bits = (Words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
  rounded = choose(values != values, bits | 0x400000, rounded);
  return __builtin_convertvector(rounded >> 16, Halves);
}

// Values from `index` on, of a row of `width`. Lanes past its end are zero.
INLINE Floats load(const void *row, int64_t index, int64_t width, Type type) {
  const void *source = at(row, index, type);
  Floats padded;
  if (__builtin_expect(width - index < LANES, 0)) {
    padded = (Floats){0};
    source = memcpy(&padded, source, (width - index) * size_of(type));
  }
  if (type == FLOAT32) return *(const Floats *)source;
  Halves halves = *(const Halves *)source;
  return type == FLOAT16 ? widen_half(halves) : (Floats)(extend(halves) << 16);
}

INLINE void store(void *row, int64_t index, int64_t width, Type type, Floats values) {
  Floats padded;
  const int ragged = __builtin_expect(width - index < LANES, 0);
  void *target = ragged ? &padded : at(row, index, type);
  if (type == FLOAT32) *(Floats *)target = values;
  else if (type == FLOAT16) *(Halves *)target = narrow_to_half(values);
  else *(Halves *)target = narrow_to_bfloat(values);
  if (ragged) memcpy(at(row, index, type), &padded, (width - index) * size_of(type));
}

INLINE Ints lane_numbers(void) {
  Ints numbers;
  UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE float sum_lanes(Floats values) {
  float sums[4] = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) sums[lane % 4] += values[lane];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Lane i of the result is the sum of the lanes of vectors[i].
INLINE Floats sum_each(Floats vectors[LANES]) {
#if defined(__clang__)
  Floats sums;
  for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(vectors[i]);
  return sums;
#else
  const Ints even = 2 * lane_numbers();
  UNROLL for (int i = 0; i < LANES - 1; i++) {
    const Floats a = vectors[2 * i % LANES], b = vectors[(2 * i + 1) % LANES];
    vectors[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
  }
  return vectors[LANES - 2];
#endif
}

// For x <= 0, within two steps of float32. A NaN stays one.
INLINE Floats exp_of_negative(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
  const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;
  Floats series = rest * (1.f / 720) + 1.f / 120;
  series = ((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f;
  series = (series * rest + 1) * rest + 1;
  const Floats scale = (Floats)(((Words)shifted + 127) << 23);
  // Far enough above the subnormals that products with the result are not slow either.
  return choose_floats(x < -64.f, (Floats){0}, series * scale);
}

INLINE Floats silu(Floats x) {
  const Floats small = exp_of_negative((Floats)((Words)x | 0x80000000));
  return x * (choose_floats(x < 0, small, (Floats){0} + 1) / (1 + small));
}
