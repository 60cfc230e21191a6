// Matmuls on weights in the layout of panels.py. Sums are fp32, and are narrowed once.
//
// A vector holds one column of a panel, with a row in each lane. Decoding is then the
// same few shifts in every lane, and no sum crosses lanes. The file is compiled once for
// each format of weights, which leaves no test of the format in any loop.

#include <stdlib.h>

#include "vectors.h"

enum {
  TILE_PANELS = TILE_VECTORS,
  TILE_TOKENS = 6,
  CHUNK = 32,         // columns whose codes fill whole words
  HALF_CHUNK = CHUNK / 2,
  SLAB = 128,         // columns decoded at a time, so that they stay in the L1 cache
  BATCH = 120,        // tokens that share one decoding
  CACHE_LINE = 64,
};

// A format's kind is the width of its codes, or one of these.
enum {
  LEVELS = -1,  // four bits that index Layout.levels
  BOOK = -2,    // the same, but picked from Layout.book: only their top bits are stored
  FLOAT8 = -3,  // E4M3, interleaved by bytes instead of words
  FLOAT4 = -4,  // LEVELS whose top bit is a sign
  PLAIN = -5,   // float16 or float32, interleaved by values
  PAIRED = -6,  // bfloat16, in pairs as integer codes are
};

// A number for each array in a row's header.
typedef struct {
  int32_t scales, offsets, zeros, steps, offset_steps, picks_low, picks_high;
} Arrays;

// panels.py defines FORMAT.
static const struct {
  int kind, code_bits, picks_per_word, log2_block_groups, zero, step_stride, first_step;
  int scale_is_half, steps_are_float8;
  int span;  // the columns that are summed before a scale applies: a chunk, or half of one
  int group_is_span;
  Arrays bits;  // an array with none is absent
} format = {FORMAT};

// What differs among weights of one format. panels.py writes these in the same order.
typedef struct {
  int32_t out_features, in_features, header_words, group_size;
  Arrays first_words;
  float levels[16];
  uint32_t book[];
} Layout;

typedef struct { int first_word, bits; } Field;
#define FIELD(layout, name) ((Field){(layout)->first_words.name, format.bits.name})

typedef struct { const Layout *layout; const Words *codes, *header; } Panel;

// A scale or an offset: first + stride * step, where only the step changes in a block.
typedef struct { Floats first, stride; } Line;

// The current group of a panel's rows, and what makes the next one quick to read.
typedef struct {
  Floats scale, offset, zero;
  Line scales, offsets;
  int index, block;
  int left;  // columns
} Group;

typedef uint16_t Shorts __attribute__((vector_size(4 * LANES), aligned(4)));

// Of a token's inputs in a span. They lie after its row.
typedef struct { float unit, sum; } Span;

// Up to BATCH rows of the input that use one expert.
typedef struct { int64_t expert, num_tokens; const int64_t *tokens; } Batch;

// The panels that give up to TILE_ROWS outputs, and a batch's rows of the input.
typedef struct {
  int num_panels, num_tokens;
  int num_strips, strip_tokens, longer_strips;
  Panel panels[TILE_PANELS];
  const float *inputs[BATCH];
} Tile;

INLINE int64_t count_panels(const Layout *layout) {
  return (layout->out_features + LANES - 1) / LANES;
}

INLINE Span *spans_of(const Layout *layout, const float *row) {
  return (Span *)(row + layout->in_features);
}

// Of a code once it has been read, or picked from a book.
INLINE int code_width(void) { return format.kind == BOOK ? 4 : format.code_bits; }

INLINE Panel panel_at(Panel first, int64_t expert, int64_t row) {
  const Layout *layout = first.layout;
  int64_t index = expert * count_panels(layout) + row / LANES;
  first.codes += index * (layout->in_features / CHUNK * format.code_bits);
  first.header += index * layout->header_words;
  return first;
}

INLINE Words read_field(Panel panel, Field field, uint32_t index) {
  uint32_t bit = index * field.bits;
  Words word = panel.header[field.first_word + bit / 32];
  return (word >> bit % 32) & (~0u >> (32 - field.bits));
}

INLINE Line read_line(Panel panel, Field bases, Field steps, int block) {
  const Words raw = read_field(panel, bases, block);
  // A bfloat16 is the top half of a float32.
  const Floats base = format.scale_is_half ? widen_half(__builtin_convertvector(raw, Halves))
                                           : (Floats)(raw << (32 - bases.bits));
  if (!steps.bits) return (Line){base};
  return (Line){base * (float)format.first_step, base * (float)format.step_stride};
}

// The E4M3 float in each lane's lowest byte.
INLINE Floats widen_float8(Words codes) {
  const Words size = codes & 127, subnormal = (Words)(to_floats(size) * 0x1p-9f);
  return (Floats)(choose((Ints)size < 8, subnormal, (size << 20) + (120 << 23)) |
                  (codes & 128) << 24);
}

// A column of E4M3 floats over 256. The sign lands on bits 15 and 14, so one is cleared.
INLINE Floats float8_column(const Words *words, int column) {
  const int8_t *bytes = (const int8_t *)words + column * LANES;
#if defined(__AVX512F__)
  const Halves wide = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)bytes));
#elif defined(__AVX2__)
  const Halves wide = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)bytes));
#else
  Halves wide;
  for (int lane = 0; lane < LANES; lane++) wide[lane] = bytes[lane];
#endif
  return widen_half(wide << 7 & 0xbf80);
}

INLINE Floats on_line(Panel panel, Line line, Field steps, int index) {
  if (!steps.bits) return line.first;
  const Words step = read_field(panel, steps, index);
  if (format.steps_are_float8) return line.stride * widen_float8(step);
  if (!format.first_step) return line.stride * to_floats(step);
  return line.first + line.stride * to_floats(step);
}

INLINE void read_group(Panel panel, Group *group) {
  const Layout *layout = panel.layout;
  const Field steps = FIELD(layout, steps), offset_steps = FIELD(layout, offset_steps);
  const int index = group->index, block = index >> format.log2_block_groups;
  if (!format.log2_block_groups || block != group->block) {
    group->block = block;
    group->scales = read_line(panel, FIELD(layout, scales), steps, block);
    if (format.bits.offsets)
      group->offsets = read_line(panel, FIELD(layout, offsets), offset_steps, block);
  }
  group->scale = on_line(panel, group->scales, steps, index);
  if (format.bits.offsets) group->offset = on_line(panel, group->offsets, offset_steps, index);
  if (format.bits.zeros) group->zero = to_floats(read_field(panel, FIELD(layout, zeros), index));
}

// Ready for `next_span` to reach the span that starts at this column.
INLINE Group before_span(Panel panel, int column) {
  const int size = format.group_is_span ? format.span : panel.layout->group_size;
  Group group = {.zero = (Floats){0} + (float)format.zero, .block = -1,
                 .index = column / size - format.group_is_span, .left = size - column % size};
  if (!format.group_is_span) read_group(panel, &group);
  return group;
}

INLINE void next_span(Panel panel, Group *group) {
  if (format.group_is_span || group->left == 0) {
    group->index++, group->left = panel.layout->group_size;
    read_group(panel, group);
  }
  group->left -= format.span;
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

// AVX2 looks up eight levels in one step, and sixteen in three.
INLINE Floats look_up_float4(const float *levels, Words codes) {
#if LANES == 8 && defined(__AVX2__)
  const Floats sizes = _mm256_permutevar8x32_ps(*(const Floats *)levels, (__m256i)codes);
  return (Floats)((Words)sizes | (codes << 28 & 0x80000000));
#else
  return look_up_levels(levels, codes & 15);
#endif
}

// The four-bit codes of eight columns, from a code book. One copy compiles sooner.
__attribute__((noinline))
static Words pick_codes(const Layout *layout, const Words *header, int column) {
  const Panel panel = {.header = header};
  Words codes = {0};
  for (int i = 0; i < format.picks_per_word; i++) {
    int place = column / 8 * format.picks_per_word + i;
    Words index = read_field(panel, FIELD(layout, picks_low), place);
    if (format.bits.picks_high)
      index |= read_field(panel, FIELD(layout, picks_high), place) << 8;
    Words entries;
    UNROLL for (int lane = 0; lane < LANES; lane++)
      entries[lane] = layout->book[index[lane]];
    codes |= entries << 16 * i;
  }
  return codes;
}

// Columns i and i + 4 of every eight are a pair. The lower halves of a chunk's words hold
// the pairs' first codes end to end, and the upper halves their second.
INLINE int pair_of(int column) { return column / 8 * 4 + column % 4; }
INLINE int half_of(int column) { return column / 4 % 2; }

// Both codes, in the lowest bits of their halves. Those above them are not cleared.
INLINE Shorts pair_at(const Words *words, int pair) {
  const int word = pair * code_width() / 16, shift = pair * code_width() % 16;
  const Shorts codes = (Shorts)words[word] >> shift;
  return shift + code_width() > 16 ? codes | (Shorts)words[word + 1] << (16 - shift) : codes;
}

// Likewise, for one column.
INLINE Words code_at(const Words *words, int column) {
  const int bit = pair_of(column) * code_width(), half = 16 * half_of(column);
  if (bit % 16 + code_width() > 16) return (Words)pair_at(words, pair_of(column)) >> half;
  return words[bit / 16] >> (half + bit % 16);
}

// How far above the lowest bit a column's code lies, in its half of a word.
INLINE int place_in_half(int column) {
  const int shift = pair_of(column) * code_width() % 16;
  return shift + code_width() > 16 ? 0 : shift;
}

// A column's code, left at that place, which saves most of the shifts.
INLINE Words code_in_place(const Words *words, int column) {
  const int bits = code_width(), place = place_in_half(column);
  const Words code = place ? words[pair_of(column) * bits / 16] >> 16 * half_of(column)
                           : code_at(words, column);
  return code & ((1 << bits) - 1) << place;
}

INLINE Floats integer_weights(const Words *words, int column, const Group *group) {
  const int bits = code_width();
  const Floats code = to_floats(code_at(words, column) & ((1 << bits) - 1));
  if (format.bits.scales == 32) return (code - group->zero) * group->scale;
  // With a 16-bit scale, each of these products is exact.
  const Floats offset = format.bits.offsets ? group->offset : -group->zero * group->scale;
  if (bits % 4) return code * group->scale + offset;  // too many places for the registers
  const Floats scale = group->scale * (1.f / (1 << place_in_half(column)));
  return to_floats(code_in_place(words, column)) * scale + offset;
}

INLINE Floats float_weights(const Layout *layout, const Words *words, int column) {
  if (format.kind == FLOAT8) return float8_column(words, column);
  if (format.kind == PLAIN)
    return load(words, column * LANES, CHUNK * LANES, format.code_bits == 16 ? FLOAT16 : FLOAT32);
  if (format.kind == PAIRED) {
    const Words pair = words[pair_of(column)];
    return (Floats)(half_of(column) ? pair & 0xffff0000 : pair << 16);
  }
  const Words code = code_at(words, column);
  return format.kind == FLOAT4 ? look_up_float4(layout->levels, code)
                               : look_up_levels(layout->levels, code & 15);
}

// A tile's panels are read in turn, so this fetches the same chunk of the next tile.
INLINE void prefetch_later(Panel panel, int panels_ahead, int chunk) {
  const int num_chunks = panel.layout->in_features / CHUNK, words = panel.layout->header_words;
  const Words *codes = panel.codes + (panels_ahead * num_chunks + chunk) * format.code_bits;
  UNROLL for (int i = 0; i < format.code_bits; i++)
    if (i * sizeof(Words) % CACHE_LINE == 0) __builtin_prefetch(codes + i, 0, 2);
  __builtin_prefetch(panel.header + panels_ahead * words + MIN(chunk, words), 0, 2);
}

// Decodes columns [start, stop).
static void decode(Panel panel, int start, int stop, Floats *restrict columns) {
  const Layout *layout = panel.layout;
  const int kind = format.kind, stored = format.code_bits;
  const Words *next = panel.codes + start / CHUNK * stored;
  Group group = before_span(panel, start);
  for (int k = start; k < stop; k += CHUNK, next += stored) {
    prefetch_later(panel, TILE_PANELS, k / CHUNK);
    Words picked[4];
    UNROLL for (int i = 0; kind == BOOK && i < 4; i++) {
      const Words signs = stored ? *next << (3 - i) & 0x88888888 : (Words){0};
      picked[i] = pick_codes(layout, panel.header, k + 8 * i) | signs;
    }
    const Words *words = kind == BOOK ? picked : next;
    UNROLL for (int i = 0; i < CHUNK; i++) {
      if (i % format.span == 0) next_span(panel, &group);
      columns[k - start + i] =
          kind > 0 ? integer_weights(words, i, &group)
                   : float_weights(layout, words, i) * group.scale;
    }
  }
}

INLINE void add_products(int num_tokens, const float *const *x, int start, int width,
                         Floats slab[][SLAB], Floats totals[][TILE_PANELS]) {
  Floats sums[TILE_TOKENS][TILE_PANELS] = {0};
  for (int k = 0; k < width; k++)
    UNROLL for (int t = 0; t < num_tokens; t++)
      UNROLL for (int p = 0; p < TILE_PANELS; p++)
        sums[t][p] += slab[p][k] * (x[t] + start)[k];
  UNROLL for (int t = 0; t < num_tokens; t++)
    UNROLL for (int p = 0; p < TILE_PANELS; p++) totals[t][p] += sums[t][p];
}

// Calls add(count, ...) on the tokens from each `t` on, with a constant for the count.
// The strips are of even sizes, since a short one waits for its own sums.
#define FOR_TOKEN_STRIPS(tile, add, ...)                                                  \
  for (int t = 0, left = (tile)->num_strips, count; left; t += count, left--)             \
    switch (count = (tile)->strip_tokens + (left <= (tile)->longer_strips)) {             \
      case 1: add(1, __VA_ARGS__); break;                                                 \
      case 2: add(2, __VA_ARGS__); break;                                                 \
      case 3: add(3, __VA_ARGS__); break;                                                 \
      case 4: add(4, __VA_ARGS__); break;                                                 \
      case 5: add(5, __VA_ARGS__); break;                                                 \
      default: add(TILE_TOKENS, __VA_ARGS__);                                             \
    }

static void sum_tile(const Tile *tile, Floats totals[][TILE_PANELS]) {
  const int in_features = tile->panels[0].layout->in_features;
  _Alignas(64) Floats slab[TILE_PANELS][SLAB];
  memset(totals, 0, tile->num_tokens * sizeof totals[0]);
  if (tile->num_panels < TILE_PANELS) memset(slab, 0, sizeof slab);
  for (int k = 0; k < in_features; k += SLAB) {
    const int width = MIN(SLAB, in_features - k);
    for (int p = 0; p < tile->num_panels; p++)
      decode(tile->panels[p], k, k + width, slab[p]);
    FOR_TOKEN_STRIPS(tile, add_products, tile->inputs + t, k, width, slab, totals + t);
  }
}

#include "pairs.h"
#include "lone.h"

// One call's arguments, with its input as the tiles read it.
typedef struct {
  Panel first;
  float *inputs;
  const void *bias;
  void *out;
  Type bias_type, out_type;
  int is_16_bit;
  Words level_bytes;
} Product;

// Looking a code book up takes far longer than anything that lone.h would save.
INLINE int is_lone(Batch batch) { return batch.num_tokens <= LONE_TOKENS && format.kind != BOOK; }

// Pairs would round float32 inputs more coarsely than their own type does.
INLINE int is_in_pairs(const Product *product) { return can_pair() && product->is_16_bit; }

// The spare floats hold the spans, and spread the rows over the cache's sets.
INLINE int64_t input_stride(const Layout *layout) {
  return (layout->in_features + 2 * layout->in_features / format.span + 15) / 16 * 16 | 16;
}

static void prepare_input(const Product *product, Batch batch, int64_t token, const void *x,
                          Type type) {
  const Layout *layout = product->first.layout;
  const void *source = at(x, token * layout->in_features, type);
  float *row = product->inputs + token * input_stride(layout);
  for (int k = 0; k < layout->in_features; k += LANES)
    *(Floats *)(row + k) = load(source, k, k + LANES, type);
  if (is_in_pairs(product)) round_to_pairs(layout, row);
  else if (is_lone(batch)) arrange_lone(layout, row);
}

// Writes TILE_ROWS outputs, from `row` on, for each token of the batch.
static void multiply_tile(const Product *product, Batch batch, int row) {
  const Layout *layout = product->first.layout;
  const int64_t width = layout->out_features;
  Tile tile;
  tile.num_panels = MIN(TILE_PANELS, count_panels(layout) - row / LANES);
  tile.num_tokens = batch.num_tokens;
  tile.num_strips = (tile.num_tokens + TILE_TOKENS - 1) / TILE_TOKENS;
  tile.strip_tokens = tile.num_tokens / tile.num_strips;
  tile.longer_strips = tile.num_tokens % tile.num_strips;
  for (int p = 0; p < tile.num_panels; p++)
    tile.panels[p] = panel_at(product->first, batch.expert, row + p * LANES);
  for (int t = 0; t < tile.num_tokens; t++)
    tile.inputs[t] = product->inputs + batch.tokens[t] * input_stride(layout);

  _Alignas(64) Floats totals[BATCH][TILE_PANELS];
  const int in_pairs = is_in_pairs(product);
  if (is_lone(batch)) sum_lone_tile(&tile, in_pairs, product->level_bytes, totals);
  else if (in_pairs) sum_tile_in_pairs(&tile, product->level_bytes, totals);
  else sum_tile(&tile, totals);
  for (int t = 0; t < tile.num_tokens; t++) {
    void *out = at(product->out, batch.tokens[t] * width, product->out_type);
    for (int p = 0, i = row; p < tile.num_panels; p++, i += LANES) {
      if (product->bias) totals[t][p] += load(product->bias, i, width, product->bias_type);
      store(out, i, width, product->out_type, totals[t][p]);
    }
  }
}

enum { OK, BAD_INDEX, NO_MEMORY };

// out[t] = weight[expert_ids[t]] @ x[t] + bias. No ids means expert 0; -1 gives zeros.
int multiply(const Layout *layout, const Words *codes, const Words *headers,
             const void *x, const void *bias, void *out, const int64_t *expert_ids,
             int64_t num_tokens, int64_t num_experts, Type x_type, Type bias_type,
             Type out_type, int num_threads) {
  for (int64_t t = 0; expert_ids && t < num_tokens; t++) {
    if (expert_ids[t] < -1 || expert_ids[t] >= num_experts) return BAD_INDEX;
    if (expert_ids[t] == -1)
      memset(at(out, t * layout->out_features, out_type), 0,
             layout->out_features * size_of(out_type));
  }
  // Room for a batch for each token, the tokens sorted by expert, and their inputs.
  const int64_t input_bytes = input_stride(layout) * sizeof(float);
  Batch *batches = malloc((num_tokens + 1) * (sizeof(Batch) + sizeof(int64_t) + input_bytes));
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

  float *inputs = (float *)(((uintptr_t)next + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
  Product product = {{layout, codes, headers}, inputs, bias, out, bias_type, out_type,
                     x_type != FLOAT32};
  if (reads_levels()) product.level_bytes = as_bytes(layout->levels);
#pragma omp parallel num_threads(num_threads) if (num_tokens * layout->in_features > WORTH_THREADS / 4)
  for (int64_t i = 0; i < num_batches; i++)
#pragma omp for nowait
    for (int t = 0; t < batches[i].num_tokens; t++)
      prepare_input(&product, batches[i], batches[i].tokens[t], x, x_type);

  const int64_t num_tiles = (layout->out_features + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp parallel for schedule(guided) num_threads(num_threads)
  for (int64_t job = 0; job < num_batches * num_tiles; job++)
    multiply_tile(&product, batches[job / num_tiles], job % num_tiles * TILE_ROWS);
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
