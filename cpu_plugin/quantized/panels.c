// Matmuls on weights in the layout of panels.py. Activations and sums are fp32.
//
// A vector holds one column of a panel, with a row in each lane. Decoding is then the
// same few shifts in every lane, and no sum crosses lanes. The vector types are GCC's
// and Clang's own, so one source serves AVX-512, AVX2 and Arm.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

// On x86, a tile's sums fill three quarters of the vector registers.
#if defined(__AVX512F__)
#define LANES 16
#define TILE_PANELS 4
#elif defined(__AVX2__)
#define LANES 8
#define TILE_PANELS 2
#else
#define LANES 4
#define TILE_PANELS 2
#endif

enum {
  TILE_ROWS = TILE_PANELS * LANES,
  TILE_TOKENS = 6,
  CHUNK = 32,         // columns whose codes fill whole words
  SLAB = 128,         // columns decoded at a time, so that they stay in the L1 cache
  BATCH = 120,        // tokens that share one decoding
  AHEAD = 4096,       // bytes of codes to prefetch
  CACHE_LINE = 64,
};

// A layout's kind is the width of its codes, or one of these.
enum {
  LEVELS = -1,  // four bits that index Layout.levels
  BOOK = -2,    // the same, but picked from Layout.book: only their top bits are stored
};

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

// An array in each row's header. With no bits it is absent.
typedef struct { int32_t first_word, bits; } Field;

// panels.py writes these in the same order.
typedef struct {
  int32_t out_features, in_features, kind, code_bits, header_words, picks_per_word;
  int32_t group_size, log2_block_groups, zero, step_stride, first_step, scale_is_half;
  Field scales, offsets, zeros, steps, offset_steps, picks_low, picks_high;
  float levels[16];
  uint32_t book[];
} Layout;

typedef struct { const Layout *layout; const Words *codes, *header; } Panel;
typedef struct { Floats scale, zero, offset; } Group;

// Up to BATCH rows of the input that use one expert.
typedef struct { int64_t expert, num_tokens; const int64_t *tokens; } Batch;

const int32_t lanes = LANES;

INLINE int64_t count_panels(const Layout *layout) {
  return (layout->out_features + LANES - 1) / LANES;
}

INLINE Panel panel_at(Panel first, int64_t expert, int64_t row) {
  const Layout *layout = first.layout;
  int64_t index = expert * count_panels(layout) + row / LANES;
  first.codes += index * (layout->in_features / CHUNK * layout->code_bits);
  first.header += index * layout->header_words;
  return first;
}

INLINE Floats to_floats(Words words) {
  return __builtin_convertvector((Ints)words, Floats);
}

INLINE Floats widen_half(Words half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)half));
#elif defined(__AVX2__)
  __m128i top = _mm256_extracti128_si256((__m256i)half, 1);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128((__m256i)half), top));
#else
  Words magnitude = half & 0x7fff;
  Words tiny = (Words)((Ints)magnitude < 0x400);
  Words special = (Words)((Ints)magnitude > 0x7bff);
  Words normal = ((magnitude << 13) + (112 << 23)) | (special & 0x7f800000);
  // Through an integer, because arithmetic on subnormals is slow or flushed to zero.
  Words subnormal = (Words)(to_floats(magnitude) * 0x1p-24f);
  return (Floats)((tiny & subnormal) | (~tiny & normal) | (half & 0x8000) << 16);
#endif
}

INLINE Words read_field(Panel panel, Field field, uint32_t index) {
  uint32_t bit = index * field.bits;
  Words word = panel.header[field.first_word + bit / 32];
  return (word >> bit % 32) & (~0u >> (32 - field.bits));
}

INLINE Floats read_scale(Panel panel, Field bases, Field steps, int group) {
  const Layout *layout = panel.layout;
  Words raw = read_field(panel, bases, group >> layout->log2_block_groups);
  // A bfloat16 is the top half of a float32.
  Floats base = layout->scale_is_half ? widen_half(raw)
                                      : (Floats)(raw << (32 - bases.bits));
  if (!steps.bits) return base;
  Floats step = to_floats(read_field(panel, steps, group));
  return base * (step * (float)layout->step_stride + (float)layout->first_step);
}

INLINE Group read_group(Panel panel, int index) {
  const Layout *layout = panel.layout;
  Group group = {.scale = read_scale(panel, layout->scales, layout->steps, index)};
  group.zero += 0x1p23f + layout->zero;
  if (layout->zeros.bits)
    group.zero += to_floats(read_field(panel, layout->zeros, index));
  if (layout->offsets.bits)
    group.offset = read_scale(panel, layout->offsets, layout->offset_steps, index);
  return group;
}

INLINE Floats look_up_levels(const float *levels, Words codes) {
#if LANES == 16 && !defined(__clang__)
  return __builtin_shuffle(*(const Floats *)levels, codes);
#elif LANES == 8 && !defined(__clang__)
  const Floats *halves = (const Floats *)levels;
  return __builtin_shuffle(halves[0], halves[1], codes);
#else
  Floats values;
  for (int lane = 0; lane < LANES; lane++) values[lane] = levels[codes[lane]];
  return values;
#endif
}

// The four-bit codes of eight columns, from a code book. One copy compiles sooner.
__attribute__((noinline))
static Words pick_codes(const Layout *layout, const Words *header, int column) {
  const Panel panel = {.header = header};
  Words codes = {0};
  for (int i = 0; i < layout->picks_per_word; i++) {
    int place = column / 8 * layout->picks_per_word + i;
    Words index = read_field(panel, layout->picks_low, place);
    if (layout->picks_high.bits)
      index |= read_field(panel, layout->picks_high, place) << 8;
    Words entries;
    UNROLL for (int lane = 0; lane < LANES; lane++)
      entries[lane] = layout->book[index[lane]];
    codes |= entries << 16 * i;
  }
  return codes;
}

// Decodes columns [start, stop). When `fused` it returns their product with x, and
// otherwise it stores them. `kind` and `fused` are constants wherever it is inlined, and
// so then are all the shifts.
INLINE Floats decode_as(int kind, int fused, Panel panel, int start, int stop,
                        const float *x, Floats *restrict columns) {
  const Layout *layout = panel.layout;
  const int bits = kind > 0 ? kind : 4;
  const int stored = kind == BOOK ? layout->code_bits : bits;
  const Words *next = panel.codes + start / CHUNK * stored;
  // Slabs visit a tile's panels in turn, so they fetch the same place in the next tile.
  const int panels_ahead = fused ? 1 : TILE_PANELS;
  const int64_t ahead = fused ? AHEAD / (int)sizeof(Words)
                              : layout->in_features / CHUNK * stored * TILE_PANELS;
  const Words *later_header = panel.header + panels_ahead * layout->header_words;
  int index = start / layout->group_size;
  int left = (index + 1) * layout->group_size - start;
  Group group = read_group(panel, index);
  Floats sums[4] = {0};  // several, to hide the latency of each addition
  for (int k = start; k < stop; k += CHUNK, next += stored) {
    Words words[8];
    UNROLL for (int i = 0; i < bits; i++) {
      if (kind == BOOK) {
        Words signs = stored ? *next << (3 - i) & 0x88888888 : (Words){0};
        words[i] = pick_codes(layout, panel.header, k + 8 * i) | signs;
        continue;
      }
      if (i * sizeof(Words) % CACHE_LINE == 0) __builtin_prefetch(next + ahead + i, 0, 2);
      words[i] = next[i];
    }
    __builtin_prefetch(later_header + MIN(k / CHUNK, layout->header_words), 0, 2);
    UNROLL for (int i = 0; i < CHUNK; i++) {
      if (i % 16 == 0) {
        if (left == 0) group = read_group(panel, ++index), left = layout->group_size;
        left -= 16;
      }
      int word = i * bits / 32, shift = i * bits % 32;
      Words code = words[word] >> shift;
      if (shift + bits > 32) code |= words[word + 1] << (32 - shift);
      code &= (1 << bits) - 1;
      // Under this exponent the bits read as 2^23 + code. The zero has 2^23 added too.
      Floats value = kind < 0 ? look_up_levels(layout->levels, code)
                              : (Floats)(code | 0x4b000000) - group.zero;
      Floats weight = value * group.scale + group.offset;
      if (fused) sums[i % 4] += weight * (x + k)[i];
      else columns[k - start + i] = weight;
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINE Floats decode_any(int fused, Panel panel, int start, int stop, const float *x,
                         Floats *columns) {
  switch (panel.layout->kind) {
    case 2: return decode_as(2, fused, panel, start, stop, x, columns);
    case 3: return decode_as(3, fused, panel, start, stop, x, columns);
    case 4: return decode_as(4, fused, panel, start, stop, x, columns);
    case 5: return decode_as(5, fused, panel, start, stop, x, columns);
    case 6: return decode_as(6, fused, panel, start, stop, x, columns);
    case 8: return decode_as(8, fused, panel, start, stop, x, columns);
    case LEVELS: return decode_as(LEVELS, fused, panel, start, stop, x, columns);
    default: return decode_as(BOOK, fused, panel, start, stop, x, columns);
  }
}

static Floats multiply_panel(Panel panel, const float *x) {
  return decode_any(1, panel, 0, panel.layout->in_features, x, NULL);
}

static void decode(Panel panel, int start, int stop, Floats *columns) {
  decode_any(0, panel, start, stop, NULL, columns);
}

INLINE void add_products(int num_tokens, const float **x, int start, int width,
                         Floats slab[][SLAB], Floats totals[][TILE_PANELS]) {
  Floats sums[TILE_TOKENS][TILE_PANELS] = {0};
  for (int k = 0; k < width; k++)
    UNROLL for (int t = 0; t < num_tokens; t++)
      UNROLL for (int p = 0; p < TILE_PANELS; p++)
        sums[t][p] += slab[p][k] * (x[t] + start)[k];
  UNROLL for (int t = 0; t < num_tokens; t++)
    UNROLL for (int p = 0; p < TILE_PANELS; p++) totals[t][p] += sums[t][p];
}

// Writes TILE_ROWS outputs, from `row` on, for each token of the batch.
static void multiply_tile(Panel first, Batch batch, int row, const float *x, float *out) {
  const int64_t in_features = first.layout->in_features;
  const int64_t out_features = first.layout->out_features;
  const int num_rows = MIN(TILE_ROWS, out_features - row);
  _Alignas(64) Floats slab[TILE_PANELS][SLAB], totals[BATCH][TILE_PANELS];
  const float *inputs[BATCH];
  for (int t = 0; t < batch.num_tokens; t++)
    inputs[t] = x + batch.tokens[t] * in_features;

  if (batch.num_tokens == 1) {
    for (int p = 0; p * LANES < num_rows; p++) {
      Panel panel = panel_at(first, batch.expert, row + p * LANES);
      totals[0][p] = multiply_panel(panel, inputs[0]);
    }
  } else {
    memset(totals, 0, batch.num_tokens * sizeof totals[0]);
    if (num_rows < TILE_ROWS) memset(slab, 0, sizeof slab);
    for (int k = 0; k < in_features; k += SLAB) {
      int width = MIN(SLAB, in_features - k);
      for (int p = 0; p * LANES < num_rows; p++)
        decode(panel_at(first, batch.expert, row + p * LANES), k, k + width, slab[p]);
      for (int t = 0; t < batch.num_tokens; t += TILE_TOKENS) {
        switch (batch.num_tokens - t) {
          case 1: add_products(1, inputs + t, k, width, slab, totals + t); break;
          case 2: add_products(2, inputs + t, k, width, slab, totals + t); break;
          case 3: add_products(3, inputs + t, k, width, slab, totals + t); break;
          case 4: add_products(4, inputs + t, k, width, slab, totals + t); break;
          case 5: add_products(5, inputs + t, k, width, slab, totals + t); break;
          default: add_products(TILE_TOKENS, inputs + t, k, width, slab, totals + t);
        }
      }
    }
  }
  for (int t = 0; t < batch.num_tokens; t++)
    memcpy(out + batch.tokens[t] * out_features + row, totals[t],
           num_rows * sizeof(float));
}

enum { OK, BAD_INDEX, NO_MEMORY };

// out[t] = weight[expert_ids[t]] @ x[t], where no ids means expert 0 and -1 gives zeros.
int multiply(const Layout *layout, const Words *codes, const Words *headers,
             const float *x, float *out, int64_t num_tokens, const int64_t *expert_ids,
             int64_t num_experts, int num_threads) {
  for (int64_t t = 0; expert_ids && t < num_tokens; t++) {
    if (expert_ids[t] < -1 || expert_ids[t] >= num_experts) return BAD_INDEX;
    if (expert_ids[t] == -1)
      memset(out + t * layout->out_features, 0, layout->out_features * sizeof(float));
  }
  // Room for a batch for each token, and then for the tokens sorted by expert.
  Batch *batches = malloc((num_tokens + 1) * (sizeof(Batch) + sizeof(int64_t)));
  if (!batches) return NO_MEMORY;
  int64_t *next = (int64_t *)(batches + num_tokens), num_batches = 0;
  for (int64_t expert = 0; expert < num_experts; expert++) {
    for (int64_t t = 0, seen = 0; t < num_tokens; t++) {
      if (expert_ids && expert_ids[t] != expert) continue;
      if (seen++ % BATCH == 0) batches[num_batches++] = (Batch){expert, 0, next};
      batches[num_batches - 1].num_tokens++;
      *next++ = t;
    }
  }

  const Panel first = {layout, codes, headers};
  const int64_t num_tiles = (layout->out_features + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp parallel for schedule(guided) num_threads(num_threads)
  for (int64_t job = 0; job < num_batches * num_tiles; job++)
    multiply_tile(first, batches[job / num_tiles], job % num_tiles * TILE_ROWS, x, out);
  free(batches);
  return OK;
}

// out[t] = weight[rows[t]]
int look_up(const Layout *layout, const Words *codes, const Words *headers,
            const int64_t *rows, float *out, int64_t num_tokens) {
  const Panel first = {layout, codes, headers};
  _Alignas(64) Floats slab[SLAB];
  for (int64_t t = 0; t < num_tokens; t++) {
    if (rows[t] < 0 || rows[t] >= layout->out_features) return BAD_INDEX;
    for (int k = 0; k < layout->in_features; k += SLAB) {
      int width = MIN(SLAB, layout->in_features - k);
      decode(panel_at(first, 0, rows[t]), k, k + width, slab);
      for (int i = 0; i < width; i++) *out++ = slab[i][rows[t] % LANES];
    }
  }
  return OK;
}
