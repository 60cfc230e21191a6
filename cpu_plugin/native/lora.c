// One matrix of each token's own LoRA adapter. It sums in fp32 and narrows once.

#include "vectors.h"

INLINE Floats multiply_rows(const void *x, Type x_type, const void *rows, Type type,
                            int64_t num_rows, int64_t width) {
  Floats sums[LANES] = {0};
  for (int64_t i = 0; i < width; i += LANES) {
    const Floats inputs = load(x, i, width, x_type);
    UNROLL for (int row = 0; row < LANES; row++)
      sums[row] += inputs * load(at(rows, MIN(row, num_rows - 1) * width, type), i, width, type);
  }
  return sum_each(sums);
}

// lora.py writes these in the same order.
typedef struct {
  int64_t num_tokens, num_outputs, width, num_slots;
  int64_t y_stride, x_stride, slot_stride, y_type, x_type, type;
} Adapters;

// y[t] = scale * stack[slots[t]] @ x[t], plus y[t] if it `adds`. A slot of -1 leaves y[t] alone.
int apply_adapters(const Adapters *sizes, void *y, const void *x, const void *stack,
                   const int64_t *slots, float scale, int adds, int num_threads) {
  const Adapters a = *sizes;
  for (int64_t t = 0; t < a.num_tokens; t++)
    if (slots[t] < -1 || slots[t] >= a.num_slots) return 1;
#pragma omp parallel for collapse(2) num_threads(num_threads) \
    if (a.num_tokens * a.num_outputs * a.width > WORTH_THREADS)
  for (int64_t t = 0; t < a.num_tokens; t++)
    for (int64_t i = 0; i < a.num_outputs; i += LANES) {
      if (slots[t] == -1) continue;
      const void *in = at(x, t * a.x_stride, a.x_type);
      const void *rows = at(stack, slots[t] * a.slot_stride + i * a.width, a.type);
      const int64_t left = a.num_outputs - i;
      Floats sums = a.type == FLOAT16    ? multiply_rows(in, a.x_type, rows, FLOAT16, left, a.width)
                    : a.type == BFLOAT16 ? multiply_rows(in, a.x_type, rows, BFLOAT16, left, a.width)
                                         : multiply_rows(in, a.x_type, rows, FLOAT32, left, a.width);
      void *out = at(y, t * a.y_stride, a.y_type);
      sums *= scale;
      if (adds) sums += load(out, i, a.num_outputs, a.y_type);
      store(out, i, a.num_outputs, a.y_type, sums);
    }
  return 0;
}
