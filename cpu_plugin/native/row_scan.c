// kernels/row_scan.py in one pass. Its several operators would be 1% of a small step.

#include <math.h>

#include "vectors.h"

// As RowState.
enum { HEALTHY = 0, NOT_A_NUMBER = -1, INFINITE = -2, ALL_MASKED = -3, FLAT = -4 };
enum { NUM_TOKENS = 1 << 18, LEAST_READING = 1 << 25, LOGPROB_STEPS = 8, ENTROPY_STEPS = 4 };

// Of finite values. A healthy row differs within its first few.
INLINE int is_flat(const void *row, int64_t width, Type type) {
  const float first = load(row, 0, width, type)[0];
  for (int64_t i = 0; i < width; i += LANES) {
    const Ints real = lane_numbers() < (int32_t)MIN(LANES, width - i);
    if (sum_lanes(to_floats((Words)((load(row, i, width, type) != first) & real)))) return 0;
  }
  return 1;
}

INLINE int32_t scan_row(const void *row, int64_t width, Type type, int flat) {
  const float infinity = __builtin_inff();
  // Usually all are finite. Then each times zero is zero, and so is their sum.
  Floats zeros[4] = {0};
  int64_t done = 0;
  for (; done + 4 * LANES <= width; done += 4 * LANES)
    UNROLL for (int i = 0; i < 4; i++)
      zeros[i] += load(at(row, done, type), i * LANES, 4 * LANES, type) * 0.f;
  for (; done < width; done += LANES) zeros[0] += load(row, done, width, type) * 0.f;
  if (sum_lanes((zeros[0] + zeros[1]) + (zeros[2] + zeros[3])) == 0)
    return flat && is_flat(row, width, type) ? FLAT : HEALTHY;

  Words nans = {0}, infinities = {0}, unmasked = {0};
  for (int64_t i = 0; i < width; i += LANES) {
    const Floats values = load(row, i, width, type);
    const Ints real = lane_numbers() < (int32_t)MIN(LANES, width - i);
    nans |= (Words)(values != values);
    infinities |= (Words)(values == infinity);
    unmasked |= (Words)((values > -infinity) & real);
  }
  if (sum_lanes(to_floats(nans))) return NOT_A_NUMBER;
  if (sum_lanes(to_floats(infinities))) return INFINITE;
  return sum_lanes(to_floats(unmasked)) ? HEALTHY : ALL_MASKED;
}

// Lanes past the row's end are masked.
INLINE Floats load_logits(const void *row, int64_t index, int64_t width, Type type) {
  const Floats values = load(row, index, width, type);
  if (__builtin_expect(width - index >= LANES, 1)) return values;
  const Ints real = lane_numbers() < (int32_t)(width - index);
  return choose_floats(real, values, (Floats){0} - __builtin_inff());
}

INLINE Floats higher(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return choose_floats(a > b, a, b);
#endif
}

INLINE float peak_of(const void *row, int64_t width, Type type) {
  Floats highs[4];
  UNROLL for (int i = 0; i < 4; i++) highs[i] = (Floats){0} - __builtin_inff();
  int64_t done = 0;
  for (; done + 4 * LANES <= width; done += 4 * LANES)
    UNROLL for (int i = 0; i < 4; i++)
      highs[i] = higher(highs[i], load(at(row, done, type), i * LANES, 4 * LANES, type));
  Floats all = higher(higher(highs[0], highs[1]), higher(highs[2], highs[3]));
  for (; done < width; done += LANES) all = higher(all, load_logits(row, done, width, type));
  float peak = all[0];
  for (int lane = 1; lane < LANES; lane++) peak = MAX(peak, all[lane]);
  return peak;
}

// exp(x / 2) for x <= 0, within 0.3%. That is finer than a reading, and twice as fast as
// exp_of_negative.
INLINE Floats rough_root(Floats x) {
  const Floats power = higher(x * 0.72134752f, (Floats){0} - 60);
  const Floats shifted = power + 0x1.8p23f, rest = power - (shifted - 0x1.8p23f);
  const Floats series = (rest * 0.23985f + 0.70294f) * rest + 1;
  return (Floats)((Words)series + ((Words)shifted << 23));
}

typedef struct {
  Floats totals, roots;
  Words ends;  // just past the start of a vector in which this lane has the peak
} Sums;

INLINE void add_to(Sums *sums, Floats below_peak, uint32_t start) {
  const Floats root = rough_root(below_peak);
  sums->totals += root * root;
  sums->roots += root;
  sums->ends = choose(below_peak == 0, (Words){0} + start + 1, sums->ends);
}

// Of a healthy row, which its scan has left in the cache.
INLINE int32_t read_row(const void *row, int64_t width, Type type) {
  const float peak = peak_of(row, width, type);
  Sums sums = {0};
  int64_t done = 0;
  for (; done + LANES <= width; done += LANES)
    add_to(&sums, load(at(row, done, type), 0, LANES, type) - peak, done);
  if (done < width) add_to(&sums, load_logits(row, done, width, type) - peak, done);
  int lane = 0;
  while (!sums.ends[lane]) lane++;
  const float surprisal = logf(sum_lanes(sums.totals));
  const float entropy = 2 * logf(sum_lanes(sums.roots)) - surprisal;
  return (sums.ends[lane] - 1 + lane) % NUM_TOKENS +
         (int32_t)(surprisal * LOGPROB_STEPS + 0.5f) * NUM_TOKENS +
         (int32_t)(entropy * ENTROPY_STEPS + 1.5f) * LEAST_READING;
}

INLINE int32_t flag_row(const void *row, int64_t width, Type type, int flat, int read) {
  const int32_t state = scan_row(row, width, type, flat);
  return read && state == HEALTHY ? read_row(row, width, type) : state;
}

void scan_rows(void *logits, int32_t *states, int64_t num_rows, int64_t width,
               int64_t stride, Type type, int blank, int flat, int read, int num_threads) {
#pragma omp parallel for num_threads(num_threads) if (num_rows > 2)
  for (int64_t index = 0; index < num_rows; index++) {
    void *row = at(logits, index * stride, type);
    states[index] = type == FLOAT32   ? flag_row(row, width, FLOAT32, flat, read)
                    : type == FLOAT16 ? flag_row(row, width, FLOAT16, flat, read)
                                      : flag_row(row, width, BFLOAT16, flat, read);
    if (blank && states[index] < HEALTHY) memset(row, 0, width * size_of(type));
  }
}
