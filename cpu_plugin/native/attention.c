// Paged attention for a whole batch, with scores, softmax and sums in fp32.
//
// The heads that share a KV head are extra rows of one job: a request's row r is head
// r % group of its token r / group. Only slots that some row can see are ever read.

#include <float.h>

#include "vectors.h"

enum {
  MAX_HEAD_SIZE = 512,  // and a multiple of LANES
  KEYS = 32,            // widened and scored at a time
  FEW_ROWS = TILE_ROWS / 4,
  STRIP = 4,            // keys or channels whose sums stay in registers
};

// attention.py writes these two in the same order.
typedef struct {
  int64_t request, first_token, first_position;  // of the request's part in this step
  int64_t first_row, num_rows;                   // at most TILE_ROWS
} Span;

typedef struct {
  const Span *spans;
  const int32_t *block_table;
  const int64_t *slots;
  int64_t num_spans, num_slots, table_stride, group, num_kv_heads, head_size, window;
  int64_t block_size, block_stride, head_stride, slot_stride, type;
  int64_t is_causal;  // or else each row stands at its request's last position
} Plan;

typedef struct { void *values; int64_t token_stride; } Heads;

typedef struct {
  const Plan *plan;
  Span span;
  int64_t kv_head, first_key, end_key;
  Heads query, output;
  const void *cache;
  float scale;
} Job;

// One key and its value, side by side.
typedef float Entry[2 * MAX_HEAD_SIZE + LANES];  // the spare lanes spread cache sets

INLINE void *cache_entry(const Plan *plan, const void *cache, int64_t block,
                         int64_t offset, int64_t kv_head) {
  return at(cache, block * plan->block_stride + offset * plan->slot_stride +
                   kv_head * plan->head_stride, plan->type);
}

INLINE int64_t position_of(const Job *job, int row) {
  const int64_t token = (job->span.first_row + row) / job->plan->group;
  return job->span.first_position + job->plan->is_causal * token;
}

INLINE void *head_of(const Job *job, Heads heads, int row) {
  const Plan *plan = job->plan;
  const int64_t index = job->span.first_row + row;
  const int64_t token = job->span.first_token + index / plan->group;
  const int64_t head = job->kv_head * plan->group + index % plan->group;
  return at(heads.values, token * heads.token_stride + head * plan->head_size, plan->type);
}

// KEYS entries from `first` on. The CPU cannot guess where their blocks are.
static void prefetch_entries(const Job *job, int64_t first) {
  const Plan plan = *job->plan;
  const int32_t *blocks = plan.block_table + job->span.request * plan.table_stride;
  const int bytes = 2 * plan.head_size * size_of(plan.type);
  const int count = MIN(KEYS, job->end_key - first);
  int64_t block = first / plan.block_size, offset = first % plan.block_size;
  for (int k = 0; k < count; k++, offset++) {
    if (offset == plan.block_size) block++, offset = 0;
    const char *entry = cache_entry(&plan, job->cache, blocks[block], offset, job->kv_head);
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(entry + i, 0, 2);
  }
  __asm__ volatile("");  // or the compiler drops a function that has no effect
}

INLINE void widen_entry(const void *entry, int width, Type type, float *wide) {
  for (int i = 0; i < width; i += 2 * LANES)
    UNROLL for (int j = 0; j < 2 * LANES; j += LANES)
      *(Floats *)(wide + i + j) = load(at(entry, i, type), j, 2 * LANES, type);
}

// KEYS entries from `first` on. Those past the job's last key are zero.
static void widen_entries(const Job *job, int64_t first, Entry entries[KEYS]) {
  const Plan plan = *job->plan;
  const int32_t *blocks = plan.block_table + job->span.request * plan.table_stride;
  const int width = 2 * plan.head_size, count = MIN(KEYS, job->end_key - first);
  int64_t block = first / plan.block_size, offset = first % plan.block_size;
  for (int k = 0; k < count; k++, offset++) {
    if (offset == plan.block_size) block++, offset = 0;
    const void *entry = cache_entry(&plan, job->cache, blocks[block], offset, job->kv_head);
    if (plan.type == BFLOAT16) widen_entry(entry, width, BFLOAT16, entries[k]);
    else if (plan.type == FLOAT16) widen_entry(entry, width, FLOAT16, entries[k]);
    else widen_entry(entry, width, FLOAT32, entries[k]);
  }
  prefetch_entries(job, first + KEYS);
  for (int k = count; k < KEYS; k++) memset(entries[k], 0, width * sizeof(float));
}

INLINE Floats hide_unseen(Floats scores, Ints distances, int32_t window) {
  return choose_floats((Words)distances < (uint32_t)window, scores,
                       (Floats){0} - __builtin_inff());
}

// It passes over a NaN score, which still spoils its own weight.
INLINE Floats larger(Floats peak, Floats scores) {
  return choose_floats(scores > peak, scores, peak);
}

static void write_row(const Job *job, int row, const float *sums, float total) {
  const Plan *plan = job->plan;
  void *out = head_of(job, job->output, row);
  if (position_of(job, row) < 0) {  // padding, which has no key
    memset(out, 0, plan->head_size * size_of(plan->type));
    return;
  }
  for (int i = 0; i < plan->head_size; i += LANES)
    store(out, i, i + LANES, plan->type, *(const Floats *)(sums + i) / total);
}

// Decoding: a vector holds channels of one row.
static void attend_few(const Job *job) {
  const int num_rows = job->span.num_rows, num_vectors = job->plan->head_size / LANES;
  _Alignas(64) Entry entries[KEYS];
  _Alignas(64) Floats queries[FEW_ROWS][MAX_HEAD_SIZE / LANES], totals[FEW_ROWS],
      sums[FEW_ROWS][MAX_HEAD_SIZE / LANES];
  float peaks[FEW_ROWS];
  int32_t positions[FEW_ROWS];
  for (int r = 0; r < num_rows; r++) {
    const void *query = head_of(job, job->query, r);
    for (int v = 0; v < num_vectors; v++) {
      queries[r][v] = load(query, v * LANES, MAX_HEAD_SIZE, job->plan->type);
      sums[r][v] = (Floats){0};
    }
    peaks[r] = -FLT_MAX, totals[r] = (Floats){0}, positions[r] = position_of(job, r);
  }
  for (int32_t first = job->first_key; first < job->end_key; first += KEYS) {
    widen_entries(job, first, entries);
    for (int r = 0; r < num_rows; r++) {
      Floats weights[KEYS / LANES], highest = (Floats){0} + peaks[r];
      for (int k = 0; k < KEYS; k += LANES) {
        Floats products[LANES] = {0};
        for (int v = 0; v < num_vectors; v++)
          UNROLL for (int i = 0; i < LANES; i++)
            products[i] += queries[r][v] * ((Floats *)entries[k + i])[v];
        const Ints distances = positions[r] - first - k - lane_numbers();
        weights[k / LANES] =
            hide_unseen(sum_each(products) * job->scale, distances, job->plan->window);
        highest = larger(highest, weights[k / LANES]);
      }
      float peak = peaks[r];
      UNROLL for (int lane = 0; lane < LANES; lane++) peak = MAX(peak, highest[lane]);
      const Floats decay = exp_of_negative((Floats){0} + (peaks[r] - peak));
      peaks[r] = peak, totals[r] *= decay;
      for (int i = 0; i < KEYS / LANES; i++)
        totals[r] += weights[i] = exp_of_negative(weights[i] - peak);
      for (int v = 0; v < num_vectors; v++) {
        Floats parts[4] = {sums[r][v] * decay};  // several, to hide each one's latency
        UNROLL for (int k = 0; k < KEYS; k++)
          parts[k % 4] += ((float *)weights)[k] * ((Floats *)entries[k])[num_vectors + v];
        sums[r][v] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      }
    }
  }
  for (int r = 0; r < num_rows; r++)
    write_row(job, r, (float *)sums[r], sum_lanes(totals[r]));
}

// out[s] += the sum over i of tile[i] * factors[s * across + i * along]
INLINE void add_strip(Floats out[STRIP][TILE_VECTORS], Floats tile[][TILE_VECTORS],
                      int depth, const float *factors, int across, int along) {
  for (int i = 0; i < depth; i++)
    UNROLL for (int s = 0; s < STRIP; s++)
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        out[s][v] += tile[i][v] * factors[s * across + i * along];
}

// Prefill: a vector holds one channel of many rows, so no sum crosses lanes.
static void attend_many(const Job *job) {
  const int head_size = job->plan->head_size, entry = sizeof(Entry) / sizeof(float);
  _Alignas(64) Entry entries[KEYS];
  _Alignas(64) Floats queries[MAX_HEAD_SIZE][TILE_VECTORS], weights[KEYS][TILE_VECTORS],
      sums[MAX_HEAD_SIZE][TILE_VECTORS], peaks[TILE_VECTORS], totals[TILE_VECTORS] = {0};
  Ints positions[TILE_VECTORS];
  float *const row = entries[0];
  memset(sums, 0, head_size * sizeof sums[0]);
  for (int r = 0; r < TILE_ROWS; r++) {
    const int source = MIN(r, job->span.num_rows - 1);  // spare lanes repeat the last
    const void *query = head_of(job, job->query, source);
    for (int i = 0; i < head_size; i += LANES)
      *(Floats *)(row + i) = load(query, i, i + LANES, job->plan->type);
    for (int i = 0; i < head_size; i++) ((float *)queries[i])[r] = row[i];
    positions[r / LANES][r % LANES] = position_of(job, source);
    ((float *)peaks)[r] = -FLT_MAX;
  }
  for (int32_t first = job->first_key; first < job->end_key; first += KEYS) {
    widen_entries(job, first, entries);
    for (int k = 0; k < KEYS; k += STRIP) {
      Floats strip[STRIP][TILE_VECTORS] = {0};
      add_strip(strip, queries, head_size, entries[k], entry, 1);
      UNROLL for (int s = 0; s < STRIP; s++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          weights[k + s][v] = hide_unseen(strip[s][v] * job->scale,
                                          positions[v] - (first + k + s), job->plan->window);
    }
    Floats decays[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++) {
      Floats peak = peaks[v], total = {0};
      for (int k = 0; k < KEYS; k++) peak = larger(peak, weights[k][v]);
      for (int k = 0; k < KEYS; k++)
        total += weights[k][v] = exp_of_negative(weights[k][v] - peak);
      decays[v] = exp_of_negative(peaks[v] - peak);
      peaks[v] = peak, totals[v] = totals[v] * decays[v] + total;
    }
    for (int i = 0; i < head_size; i += STRIP) {
      Floats strip[STRIP][TILE_VECTORS] = {0};
      add_strip(strip, weights, KEYS, entries[0] + head_size + i, 1, entry);
      UNROLL for (int s = 0; s < STRIP; s++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
          sums[i + s][v] = sums[i + s][v] * decays[v] + strip[s][v];
    }
  }
  for (int r = 0; r < job->span.num_rows; r++) {
    for (int i = 0; i < head_size; i++) row[i] = ((float *)sums[i])[r];
    write_row(job, r, row, ((float *)totals)[r]);
  }
}

// Stores each token's keys and values in its slot. A slot of -1 is padding.
void write_cache(const Plan *plan, const void *keys, int64_t key_stride,
                 const void *values, int64_t value_stride, void *cache) {
  const int64_t bytes = plan->head_size * size_of(plan->type);
  for (int64_t token = 0; token < plan->num_slots; token++) {
    const int64_t slot = plan->slots[token];
    for (int64_t head = 0; slot >= 0 && head < plan->num_kv_heads; head++) {
      char *entry =
          cache_entry(plan, cache, slot / plan->block_size, slot % plan->block_size, head);
      const int64_t channel = head * plan->head_size;
      memcpy(entry, at(keys, token * key_stride + channel, plan->type), bytes);
      memcpy(entry + bytes, at(values, token * value_stride + channel, plan->type), bytes);
    }
  }
}

void attend(const Plan *plan, void *query, int64_t query_stride, void *output,
            int64_t output_stride, const void *cache, float scale, int num_threads) {
#pragma omp parallel for schedule(dynamic) num_threads(num_threads)
  for (int64_t index = 0; index < plan->num_spans * plan->num_kv_heads; index++) {
    Job job = {plan, plan->spans[index / plan->num_kv_heads], index % plan->num_kv_heads,
               .query = {query, query_stride}, {output, output_stride}, cache, scale};
    job.first_key = MAX(0, position_of(&job, 0) - plan->window + 1);
    job.end_key = position_of(&job, job.span.num_rows - 1) + 1;
    prefetch_entries(&job, job.first_key);
    if (job.span.num_rows <= FEW_ROWS) attend_few(&job);
    else attend_many(&job);
  }
}
