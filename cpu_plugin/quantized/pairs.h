// The part of panels.c for a CPU that multiplies bfloat16 values in pairs.
//
// It rounds nothing more than the fp32 path does: a code less its zero is a small
// integer, which bfloat16 holds, products are summed in fp32, and the scales then apply
// to the sums. A pair is columns i and i + 4 of eight, which in four-bit codes are the
// same place in both halves of a word.

#pragma GCC push_options
#pragma GCC target("avx512bf16")

enum { AHEAD = 4096 };  // bytes of codes to prefetch

typedef uint16_t Shorts __attribute__((vector_size(64), aligned(2)));

INLINE int has_offsets(void) { return format.bits.offsets || format.bits.zeros; }

// What the lowest six bits of a code and its neighbours stand for.
static void fill_table(const Layout *layout, uint16_t table[64]) {
  for (int i = 0; i < 64; i++) {
    const int code = i & ((1 << format.code_bits) - 1);
    const float value = format.kind < 0 ? layout->levels[code] : code - format.zero;
    memcpy(table + i, (const char *)&value + 2, 2);
  }
}

INLINE Shorts pair_up(Floats first, Floats second) {
  static const Shorts top_halves = {1,  9,  3,  11, 5,  13, 7,  15, 17, 25, 19,
                                    27, 21, 29, 23, 31, 33, 41, 35, 43, 37, 45,
                                    39, 47, 49, 57, 51, 59, 53, 61, 55, 63};
  return __builtin_shuffle((Shorts)first, (Shorts)second, top_halves);
}

// A token's row becomes its pairs, what they leave of a float16 as pairs again, and the
// sum of each span. Two bfloat16 values hold any float16 between them.
static void arrange_pairs(const Layout *layout, const void *x, Type type, float *row) {
  const int width = layout->in_features, span = format.span;
  for (int k = 0; k < width; k += CHUNK) {
    const Floats a = load(x, k, width, type), b = load(x, k + HALF_CHUNK, width, type);
    *(Shorts *)(row + k / 2) = pair_up(a, b);
    if (type == FLOAT16)
      *(Shorts *)(row + (width + k) / 2) = pair_up(a - (Floats)((Words)a & 0xffff0000),
                                                   b - (Floats)((Words)b & 0xffff0000));
    if (!has_offsets()) continue;
    row[width + k / span] = _mm512_reduce_add_ps(span == CHUNK ? a + b : a);
    if (span != CHUNK) row[width + k / span + 1] = _mm512_reduce_add_ps(b);
  }
}

INLINE Floats add_pair(Floats sums, Words weights, const float *x) {
  const __m512 inputs = _mm512_set1_ps(*x);
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
}

// For a pair that is used once. GCC would spend an instruction on the broadcast.
INLINE Floats add_pair_once(Floats sums, Words weights, const float *x) {
  __asm__("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(*x));
  return sums;
}

INLINE Words decode_pair(int bits, const Words *words, int pair, const Shorts table[2],
                         float zero) {
  if (format.kind == PAIRED) return words[pair];
  const int column = pair / 4 * 8 + pair % 4;
  const Words low = code_at(words, bits, column), high = code_at(words, bits, column + 4);
  if (bits == 8) {
    const Floats a = (Floats)((low & 255) | 0x4b000000) - zero;
    const Floats b = (Floats)((high & 255) | 0x4b000000) - zero;
    return (Words)a >> 16 | (Words)b;
  }
  const Shorts codes = (Shorts)(bits == 4 ? low : (low & 0xffff) | high << 16);
  if (bits == 6) return (Words)__builtin_shuffle(table[0], table[1], codes);
  return (Words)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)table[0]);
}

// A row's own zero points cannot be in the table, so they join the offset.
INLINE Floats offset_of(const Group *group) {
  return format.bits.zeros ? -group->zero * group->scale : group->offset;
}

typedef struct {
  Words pairs[SLAB / 2];
  Floats scales[SLAB / HALF_CHUNK], offsets[SLAB / HALF_CHUNK];
} PairSlab;

// What is read once, and soon, need not push the interpreter out of the caches.
INLINE void prefetch(int once, const Words *address) {
  if (once) __builtin_prefetch(address, 0, 0);
  else __builtin_prefetch(address, 0, 2);
}

// As decode: it returns the product with `fused` parts of x, or else fills `slab`.
INLINE Floats decode_pairs(int fused, Panel panel, const uint16_t *entries, int start, int stop,
                           const float *x, PairSlab *restrict slab) {
  const Layout *layout = panel.layout;
  const Shorts table[2] = {((const Shorts *)entries)[0], ((const Shorts *)entries)[1]};
  const int span = format.span, bits = code_width();
  const float zero = 0x1p23f + format.zero;
  const Words *next = panel.codes + start / CHUNK * bits;
  const int64_t ahead = fused ? AHEAD / (int)sizeof(Words)
                              : layout->in_features / CHUNK * bits * TILE_PANELS;
  const Words *later_header = panel.header + (fused ? 1 : TILE_PANELS) * layout->header_words;
  int spans = 0;
  Group group = before_span(panel, start);
  Floats total = {0}, sums[4] = {0};
  for (int k = start; k < stop; k += CHUNK, next += bits) {
    UNROLL for (int i = 0; i < bits; i++) prefetch(fused, next + ahead + i);
    prefetch(fused, later_header + MIN(k / CHUNK, layout->header_words));
    UNROLL for (int pair = 0; pair < HALF_CHUNK; pair++) {
      const Words weights = decode_pair(bits, next, pair, table, zero);
      if (!fused) slab->pairs[(k - start) / 2 + pair] = weights;
      UNROLL for (int part = 0; part < fused; part++) {
        Floats *sum = sums + (pair * fused + part) % 4;
        *sum = add_pair_once(*sum, weights, x + (part * stop + k) / 2 + pair);
      }
      if (pair != HALF_CHUNK - 1 && (pair != HALF_CHUNK / 2 - 1 || span == CHUNK)) continue;

      next_span(panel, &group);
      if (fused) {
        total += ((sums[0] + sums[1]) + (sums[2] + sums[3])) * group.scale;
        if (has_offsets()) total += offset_of(&group) * x[stop + spans];
        sums[0] = sums[1] = sums[2] = sums[3] = (Floats){0};
      } else {
        slab->scales[spans] = group.scale, slab->offsets[spans] = offset_of(&group);
      }
      spans++;
    }
  }
  return total;
}

INLINE void add_pair_products(int num_tokens, const float *const *x, int start, int width,
                              int span, const PairSlab slabs[TILE_PANELS],
                              Floats totals[][TILE_PANELS]) {
  for (int s = 0, pair = 0; pair < width / 2; s++) {
    Floats sums[TILE_TOKENS][TILE_PANELS] = {0};
    for (const int end = pair + span / 2; pair < end; pair++)
      UNROLL for (int t = 0; t < num_tokens; t++)
        UNROLL for (int p = 0; p < TILE_PANELS; p++)
          sums[t][p] = add_pair(sums[t][p], slabs[p].pairs[pair], x[t] + start / 2 + pair);
    UNROLL for (int t = 0; t < num_tokens; t++)
      UNROLL for (int p = 0; p < TILE_PANELS; p++)
        totals[t][p] += sums[t][p] * slabs[p].scales[s];
    // Or GCC keeps the totals in registers too, and spills inside the loop above.
    __asm__ volatile("" ::: "memory");
  }
}

// Each span's offset, times the sum of its inputs.
static void add_offsets(const Tile *tile, int first_sum, int num_spans,
                        const PairSlab slabs[TILE_PANELS], Floats totals[][TILE_PANELS]) {
  for (int t = 0; t < tile->num_tokens; t++) {
    Floats sums[TILE_PANELS] = {0};
    for (int s = 0; s < num_spans; s++)
      UNROLL for (int p = 0; p < TILE_PANELS; p++)
        sums[p] += slabs[p].offsets[s] * tile->inputs[t][first_sum + s];
    UNROLL for (int p = 0; p < TILE_PANELS; p++) totals[t][p] += sums[p];
  }
}

// As sum_tile, for inputs that arrange_pairs wrote.
static void sum_tile_in_pairs(const Tile *tile, int parts, const uint16_t *table,
                              Floats totals[][TILE_PANELS]) {
  const Layout *layout = tile->panels[0].layout;
  const int in_features = layout->in_features, span = format.span;
  if (tile->num_tokens == 1) {
    const float *x = tile->inputs[0];
    for (int p = 0; p < tile->num_panels; p++)
      totals[0][p] = parts == 2
                         ? decode_pairs(2, tile->panels[p], table, 0, in_features, x, NULL)
                         : decode_pairs(1, tile->panels[p], table, 0, in_features, x, NULL);
    return;
  }
  _Alignas(64) PairSlab slabs[TILE_PANELS];
  memset(totals, 0, tile->num_tokens * sizeof totals[0]);
  if (tile->num_panels < TILE_PANELS) memset(slabs, 0, sizeof slabs);
  for (int k = 0; k < in_features; k += SLAB) {
    const int width = MIN(SLAB, in_features - k);
    for (int p = 0; p < tile->num_panels; p++)
      decode_pairs(0, tile->panels[p], table, k, k + width, NULL, slabs + p);
    FOR_TOKEN_STRIPS(tile, add_pair_products, tile->inputs + t, k, width, span, slabs,
                     totals + t);
    if (has_offsets())
      add_offsets(tile, in_features + k / span, width / span, slabs, totals);
  }
}

#pragma GCC pop_options
