// kernels/row_scan.py in one pass. Its several operators would be 1% of a small step.

#include <math.h>

#include "vectors.h"

// As RowState.
enum { HEALTHY = 0, NOT_A_NUMBER = -1, INFINITE = -2, ALL_MASKED = -3, FLAT = -4 };
enum { LEAST_READING = 1 << 20, STEPS_PER_NAT = 128 };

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

// Of a healthy row, which its scan has left in the cache.
INLINE int32_t read_row(const void *row, int64_t width, Type type) {
  Floats highs = (Floats){0} - __builtin_inff(), totals = {0};
  Words starts = {0};
  for (int64_t i = 0; i < width; i += LANES) {
    const Floats values = load_logits(row, i, width, type);
    starts = choose(values > highs, (Words){0} + (uint32_t)i, starts);
    highs = choose_floats(values > highs, values, highs);
  }
  int best = 0;
  for (int lane = 1; lane < LANES; lane++)
    if (highs[lane] > highs[best]) best = lane;
  const float peak = highs[best];
  for (int64_t i = 0; i < width; i += LANES)
    totals += exp_of_negative(load_logits(row, i, width, type) - peak);
  const int32_t steps = 1.5f + STEPS_PER_NAT * logf(sum_lanes(totals));
  return steps * LEAST_READING + starts[best] + best;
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
