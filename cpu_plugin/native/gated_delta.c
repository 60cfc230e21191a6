// The convolution and the rule of `kernels.gated_delta`, a token at a time and in fp32.

#include <math.h>

#include "vectors.h"

enum { MAX_TAPS = 8, MAX_HEAD_SIZE = 512 };

typedef struct { void *values; int64_t stride, type; } Rows;

// gated_delta.py writes these in the same order.
typedef struct {
  Rows qkv, b, a, output, windows, states, taps, a_log, dt_bias;
  // A row of `mixed` is a token's convolved channels, then each head's decay and beta.
  float *mixed;
  const int64_t *tokens, *read, *write;  // as in `Sequences`; the last two may be absent
  int64_t count, length, num_rows, num_blocks;
  int64_t key_heads, key_size, heads, value_size, num_taps;
} Step;

INLINE void *row_of(Rows rows, int64_t row) {
  return at(rows.values, row * rows.stride, rows.type);
}

INLINE Floats load_from(Rows rows, int64_t row, int64_t index) {
  return load(row_of(rows, row), index, index + LANES, rows.type);
}

INLINE float scalar_from(Rows rows, int64_t row, int64_t index) {
  return load(row_of(rows, row), index, index + 1, rows.type)[0];
}

INLINE int64_t count_channels(const Step *step) {
  return 2 * step->key_heads * step->key_size + step->heads * step->value_size;
}

INLINE float *mixed_row(const Step *step, int64_t sequence, int64_t t) {
  return step->mixed + (sequence * step->length + t) * (count_channels(step) + 2 * step->heads);
}

static void convolve(const Step *step, int64_t sequence, int64_t channel) {
  const int num_taps = step->num_taps, past = num_taps - 1;
  const int64_t channels = count_channels(step);
  Floats by_channel[MAX_TAPS], taps[MAX_TAPS], window[MAX_TAPS] = {0};
  for (int i = 0; i < num_taps; i++) by_channel[i] = load_from(step->taps, channel, i * LANES);
  for (int i = 0; i < num_taps; i++) {
    Floats tap;
    UNROLL for (int lane = 0; lane < LANES; lane++)
      tap[lane] = ((float *)by_channel)[lane * num_taps + i];
    taps[i] = tap;
  }
  for (int i = 0; step->read && i < past; i++)
    window[i] = load_from(step->windows, step->read[sequence], i * channels + channel);
  for (int64_t t = 0; t < step->length; t++) {
    window[past] = load_from(step->qkv, step->tokens[sequence * step->length + t], channel);
    Floats sum = window[0] * taps[0];
    for (int i = 1; i < num_taps; i++) sum += (window[i - 1] = window[i]) * taps[i];
    *(Floats *)(mixed_row(step, sequence, t) + channel) = silu(sum);
  }
  for (int i = 0; step->write && i < past; i++)
    store(row_of(step->windows, step->write[sequence]), i * channels + channel,
          past * channels, step->windows.type, window[i]);
}

INLINE float dot(const Floats *x, const Floats *y, int num_vectors) {
  Floats sums = {0};
  for (int v = 0; v < num_vectors; v++) sums += x[v] * y[v];
  return sum_lanes(sums);
}

// One head of queries or of keys, which come in that order.
static void mix_key_head(const Step *step, int64_t sequence, int64_t head) {
  const int size = step->key_size;
  for (int i = 0; i < size; i += LANES) convolve(step, sequence, head * size + i);
  for (int64_t t = 0; t < step->length; t++) {
    Floats *x = (Floats *)(mixed_row(step, sequence, t) + head * size);
    const float squares = dot(x, x, size / LANES) + 1e-6f;
    const float factor = 1 / sqrtf(head < step->key_heads ? squares * size : squares);
    for (int v = 0; v < size / LANES; v++) x[v] *= factor;
  }
}

static void mix_value_head(const Step *step, int64_t sequence, int64_t head, float beta_scale) {
  const int64_t first = 2 * step->key_heads * step->key_size + head * step->value_size;
  for (int i = 0; i < step->value_size; i += LANES) convolve(step, sequence, first + i);
  const float rate = expf(scalar_from(step->a_log, head, 0));
  for (int64_t t = 0; t < step->length; t++) {
    const int64_t token = step->tokens[sequence * step->length + t];
    const float a = scalar_from(step->a, token, head) + scalar_from(step->dt_bias, head, 0);
    float *gates = mixed_row(step, sequence, t) + count_channels(step) + 2 * head;
    gates[0] = expf(-rate * (a > 20 ? a : log1pf(expf(a))));
    gates[1] = beta_scale / (1 + expf(-scalar_from(step->b, token, head)));
  }
}

// LANES rows of one head's state, which no other row affects.
static void advance_rows(const Step *step, int64_t sequence, int64_t first_row) {
  const int64_t size = step->key_size, head = first_row / step->value_size;
  const int64_t key_width = step->key_heads * size, start = first_row * size;
  const int64_t key_head = head / (step->heads / step->key_heads);
  const int num_vectors = size / LANES;
  _Alignas(64) Floats state[MAX_HEAD_SIZE];
  for (int i = 0; i < size; i++)
    state[i] = step->read ? load_from(step->states, step->read[sequence], start + i * LANES)
                          : (Floats){0};
  for (int64_t t = 0; t < step->length; t++) {
    const float *row = mixed_row(step, sequence, t), *gates = row + count_channels(step);
    const Floats *query = (const Floats *)(row + key_head * size);
    const Floats *key = query + key_width / LANES;
    const Floats value = *(const Floats *)(row + 2 * key_width + first_row);
    const float decay = gates[2 * head], beta = gates[2 * head + 1];
    Floats recalled[LANES] = {0}, outputs[LANES] = {0};
    for (int v = 0; v < num_vectors; v++)
      UNROLL for (int r = 0; r < LANES; r++) recalled[r] += state[r * num_vectors + v] * key[v];
    const Floats change = beta * (value - decay * sum_each(recalled));
    for (int v = 0; v < num_vectors; v++)
      UNROLL for (int r = 0; r < LANES; r++) {
        Floats *entry = state + r * num_vectors + v;
        *entry = *entry * decay + key[v] * change[r];
        outputs[r] += *entry * query[v];
      }
    store(row_of(step->output, step->tokens[sequence * step->length + t]), first_row,
          first_row + LANES, step->output.type, sum_each(outputs));
  }
  for (int i = 0; step->write && i < size; i++)
    store(row_of(step->states, step->write[sequence]), start + i * LANES, start + size * LANES,
          step->states.type, state[i]);
}

INLINE int are_below(const int64_t *indices, int64_t count, uint64_t limit) {
  for (int64_t i = 0; indices && i < count; i++)
    if ((uint64_t)indices[i] >= limit) return 0;
  return 1;
}

// Returns 1, and does nothing, if an index is out of range.
int gated_delta(const Step *step, float beta_scale, int num_threads) {
  if (!are_below(step->tokens, step->count * step->length, step->num_rows) ||
      !are_below(step->read, step->count, step->num_blocks) ||
      !are_below(step->write, step->count, step->num_blocks)) return 1;
  const int64_t normed = 2 * step->key_heads, num_heads = normed + step->heads;
  const int64_t num_strips = step->heads * step->value_size / LANES;
#pragma omp parallel num_threads(num_threads)
  {
#pragma omp for
    for (int64_t job = 0; job < step->count * num_heads; job++) {
      const int64_t sequence = job / num_heads, head = job % num_heads;
      if (head < normed) mix_key_head(step, sequence, head);
      else mix_value_head(step, sequence, head - normed, beta_scale);
    }
#pragma omp for
    for (int64_t job = 0; job < step->count * num_strips; job++)
      advance_rows(step, job / num_strips, job % num_strips * LANES);
  }
  return 0;
}
