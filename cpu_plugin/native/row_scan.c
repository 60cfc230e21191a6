// kernels/row_scan.py in one pass. Its several operators would be 1% of a small step.

#include <math.h>

#include "vectors.h"

// As RowState.
enum { HEALTHY = 0, NOT_A_NUMBER = -1, INFINITE = -2, ALL_MASKED = -3, FLAT = -4, NUM_STATES = 5 };
enum { NUM_TOKENS = 1 << 18, LEAST_READING = 1 << 25, LOGPROB_STEPS = 8, ENTROPY_STEPS = 4 };
enum { STRETCH = 16 * LANES, TOGETHER = 6 };

// A healthy row differs within its first few.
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

// `b`, if either is NaN.
INLINE Floats higher(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return choose_floats(a > b, a, b);
#endif
}

typedef struct {
  float value;
  int64_t token;
} Peak;

INLINE Floats highest_in(const void *stretch, Type type) {
  Floats highs[4];
  UNROLL for (int i = 0; i < 4; i++) highs[i] = load(stretch, i * LANES, STRETCH, type);
  UNROLL for (int i = 4; i < STRETCH / LANES; i++)
    highs[i % 4] = higher(highs[i % 4], load(stretch, i * LANES, STRETCH, type));
  return higher(higher(highs[0], highs[1]), higher(highs[2], highs[3]));
}

// Each lane remembers only the stretch of its highest value, which is then searched.
INLINE Peak peak_of(const void *row, int64_t width, Type type) {
  Floats highs = (Floats){0} - __builtin_inff();
  Words starts = {0};
  for (int64_t done = 0; done < width;) {
    const int is_whole = done + STRETCH <= width;
    const Floats values = is_whole ? highest_in(at(row, done, type), type)
                                   : load_logits(row, done, width, type);
    starts = choose(values > highs, (Words){0} + (uint32_t)done, starts);
    highs = higher(values, highs);
    done += is_whole ? STRETCH : LANES;
  }
  int best = 0;
  for (int lane = 1; lane < LANES; lane++) best = highs[lane] > highs[best] ? lane : best;
  int64_t start = starts[best];
  while (start + LANES < width && load_logits(row, start, width, type)[best] != highs[best])
    start += LANES;
  return (Peak){highs[best], start + best};
}

typedef struct {
  Floats totals, roots;
} Sums;

// Adds exp(x / 2) and its square, for x <= 0. That is within 0.3%, which is finer than a
// reading, and twice as fast as exp_of_negative. A NaN stays one.
// Each stage takes every vector, or a core would wait on one long chain at a time.
INLINE void add_to(Sums *sums, Floats *x, int count) {
  const float to_power = 0.72134752f, rounder = 0x1.8p23f + 127;
  Floats shifted[TOGETHER];
  UNROLL for (int i = 0; i < count; i++) x[i] = higher((Floats){0} - 80, x[i]);
  UNROLL for (int i = 0; i < count; i++) shifted[i] = x[i] * to_power + rounder;
  UNROLL for (int i = 0; i < count; i++) x[i] = x[i] * to_power - (shifted[i] - rounder);
  UNROLL for (int i = 0; i < count; i++) x[i] = (x[i] * 0.23985f + 0.70294f) * x[i] + 1;
  UNROLL for (int i = 0; i < count; i++) x[i] *= (Floats)((Words)shifted[i] << 23);
  UNROLL for (int i = 0; i < count; i++) sums->totals += x[i] * x[i];
  UNROLL for (int i = 0; i < count; i++) sums->roots += x[i];
}

INLINE int32_t read_row(const void *row, int64_t width, Type type, int flat) {
  const Peak peak = peak_of(row, width, type);
  Sums sums = {0};
  Floats x[TOGETHER];
  int64_t done = 0;
  for (; done + TOGETHER * LANES <= width; done += TOGETHER * LANES) {
    UNROLL for (int i = 0; i < TOGETHER; i++)
      x[i] = load(at(row, done, type), i * LANES, TOGETHER * LANES, type) - peak.value;
    add_to(&sums, x, TOGETHER);
  }
  for (; done < width; done += LANES) {
    x[0] = load_logits(row, done, width, type) - peak.value;
    add_to(&sums, x, 1);
  }
  const float surprisal = logf(sum_lanes(sums.totals));
  // A NaN makes it so, as does a peak of either infinity. So a healthy row needs no scan.
  if (isnan(surprisal)) return scan_row(row, width, type, flat);
  if (flat && is_flat(row, width, type)) return FLAT;
  const float entropy = 2 * logf(sum_lanes(sums.roots)) - surprisal;
  return peak.token % NUM_TOKENS +
         (int32_t)(surprisal * LOGPROB_STEPS + 0.5f) * NUM_TOKENS +
         (int32_t)(entropy * ENTROPY_STEPS + 1.5f) * LEAST_READING;
}

INLINE int32_t flag_of(const void *row, int64_t width, Type type, int flat, int read) {
  return read ? read_row(row, width, type, flat) : scan_row(row, width, type, flat);
}

static int32_t flag_row(const void *row, int64_t width, Type type, int flat, int read) {
  return type == FLOAT32   ? flag_of(row, width, FLOAT32, flat, read)
         : type == FLOAT16 ? flag_of(row, width, FLOAT16, flat, read)
                           : flag_of(row, width, BFLOAT16, flat, read);
}

// `raw` may be null.
void scan_rows(void *logits, void *raw, int32_t *flags, int64_t num_rows, int64_t width,
               int64_t stride, int64_t raw_stride, Type type, Type raw_type, int blank,
               int flat, int read, int num_threads) {
#pragma omp parallel for num_threads(num_threads) if (num_rows > 2)
  for (int64_t index = 0; index < num_rows; index++) {
    void *row = at(logits, index * stride, type);
    const int32_t flag = flags[index] = flag_row(row, width, type, flat && !raw, read && !raw);
    if (raw) {  // as pack_flags
      const int32_t from_model =
          flag_row(at(raw, index * raw_stride, raw_type), width, raw_type, flat, read);
      flags[index] = flag == HEALTHY ? from_model : MIN(from_model, 0) + NUM_STATES * flag;
    }
    if (blank && flag < HEALTHY) memset(row, 0, width * size_of(type));
  }
}
