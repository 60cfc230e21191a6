// RMSNorm, SwiGLU and the rotary embedding: each computes in fp32 and narrows once.

#include "vectors.h"

// out = norm(x + residual) * weight, and total = x + residual.
// `weight` may be absent, and so may `residual` and `total` together.
void rms_norm(const void *x, const void *residual, const void *weight, void *out,
              void *total, int64_t num_rows, int64_t width, Type type, Type weight_type,
              float epsilon, int num_threads) {
#pragma omp parallel for num_threads(num_threads) if (num_rows * width > WORTH_THREADS)
  for (int64_t row = 0; row < num_rows; row++) {
    const int64_t start = row * width, stop = start + width;
    Floats squares = {0};
    for (int64_t i = start; i < stop; i += LANES) {
      Floats values = load(x, i, stop, type);
      if (residual) store(total, i, stop, type, values += load(residual, i, stop, type));
      squares += values * values;
    }
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
    for (int64_t i = start; i < stop; i += LANES) {
      Floats values = load(x, i, stop, type);
      if (residual) values += load(residual, i, stop, type);
      values *= factor;
      if (weight) values *= load(weight, i - start, width, weight_type);
      store(out, i, stop, type, values);
    }
  }
}

// A row of x is `width` gates, and then as many values.
void swiglu(const void *x, void *out, int64_t num_rows, int64_t width, Type type,
            int num_threads) {
  enum { WORK = 4 };  // of an exponential and a division, in simple steps
#pragma omp parallel for num_threads(num_threads) if (num_rows * width * WORK > WORTH_THREADS)
  for (int64_t row = 0; row < num_rows; row++) {
    const void *gates = at(x, 2 * row * width, type), *ups = at(gates, width, type);
    for (int64_t i = 0; i < width; i += LANES)
      store(at(out, row * width, type), i, width, type,
            silu(load(gates, i, width, type)) * load(ups, i, width, type));
  }
}

INLINE Floats turn_neighbours(Floats x) {
  Floats turned;
  UNROLL for (int i = 0; i < LANES; i += 2) turned[i] = -x[i + 1], turned[i + 1] = x[i];
  return turned;
}

// Turns channel i of each head with channel i + half, or else with its neighbour, and
// copies those past 2 * half.
// A token has 2 * half cosines, and as many sines. `out` is [tokens, heads, head_size].
void rotate(const void *x, const void *cos, const void *sin, void *out,
            int64_t num_tokens, int64_t num_heads, int64_t head_size, int64_t half,
            int64_t token_stride, int64_t head_stride, int interleaved, Type type,
            int num_threads) {
  const int64_t end = 2 * half;
#pragma omp parallel for num_threads(num_threads) \
    if (num_tokens * num_heads * head_size > WORTH_THREADS)
  for (int64_t token = 0; token < num_tokens; token++) {
    const void *cosines = at(cos, end * token, type);
    const void *sines = at(sin, end * token, type);
    for (int64_t head = 0; head < num_heads; head++) {
      const void *from = at(x, token * token_stride + head * head_stride, type);
      void *to = at(out, (token * num_heads + head) * head_size, type);
      for (int64_t i = 0; interleaved && i < end; i += LANES) {
        const Floats a = load(from, i, end, type), b = turn_neighbours(a);
        store(to, i, end, type,
              a * load(cosines, i, end, type) + b * load(sines, i, end, type));
      }
      for (int64_t i = 0, j = half; !interleaved && i < half; i += LANES, j += LANES) {
        const Floats a = load(from, i, half, type), b = load(from, j, end, type);
        store(to, i, half, type,
              a * load(cosines, i, half, type) - b * load(sines, i, half, type));
        store(to, j, end, type,
              b * load(cosines, j, end, type) + a * load(sines, j, end, type));
      }
      memcpy(at(to, end, type), at(from, end, type), (head_size - end) * size_of(type));
    }
  }
}
