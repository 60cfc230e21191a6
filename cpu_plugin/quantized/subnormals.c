// Multiplies and adds as lone.h does, so that library.py can time it on subnormals.

#include "vectors.h"

enum { SUMS = 8, ROUNDS = 2048 };

float add_products(uint32_t bits) {
  const Floats value = (Floats)((Words){0} + bits);
  Floats sums[SUMS], total = {0};
  UNROLL for (int i = 0; i < SUMS; i++) sums[i] = (Floats){0} + i * 0x1p-40f;
  for (int round = 0; round < ROUNDS; round++) {
    Floats factor = (Floats){0} + 0x1p100f;
    UNROLL for (int i = 0; i < SUMS; i++) {
      __asm__ volatile("" : "+v"(factor));  // or one product would serve for all
      sums[i] += value * factor;
    }
  }
  UNROLL for (int i = 0; i < SUMS; i++) total += sums[i] - i * 0x1p-40f;
  return sum_lanes(total);
}
