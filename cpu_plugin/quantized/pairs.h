// The part of panels.c that multiplies in 16-bit integers, two columns to a lane.
//
// A span of a token's inputs shares a unit: a power of two, 2^-14 of its largest one.
// Rounding to that moves the span less than rounding its largest value to float16 does.
// A span's products are summed exactly, and only that sum becomes a float.

INLINE int reads_levels(void) { return format.kind == LEVELS || format.kind == FLOAT4; }

INLINE int can_pair(void) { return LANES > 4 && (format.kind > 0 || reads_levels()); }

// A level is (its byte - level_zero()) * level_unit().
INLINE int level_zero(void) { return format.kind == FLOAT4 ? 12 : format.kind == LEVELS ? 128 : 0; }
INLINE float level_unit(void) { return format.kind == FLOAT4 ? 0.5f : 1; }

INLINE Words as_bytes(const float *levels) {
  Words bytes;
  for (unsigned i = 0; i < sizeof bytes; i++)
    ((uint8_t *)&bytes)[i] = levels[i % 16] / level_unit() + level_zero();
  return bytes;
}

// A pair's codes, or their levels' bytes.
INLINE Words pair_values(Words bytes, const Words *words, int pair) {
  Words codes = (Words)pair_at(words, pair);
  if ((pair + 1) * code_width() % 16) codes &= ((1 << code_width()) - 1) * 0x10001;
  // An index with its top bit set gives zero.
#if defined(__AVX512F__)
  if (reads_levels()) return (Words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)(codes | 0x80008000));
#elif defined(__AVX2__)
  if (reads_levels()) return (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)(codes | 0x80008000));
#endif
  return codes;
}

INLINE Ints add_pair(Ints sums, Words weights, const float *inputs) {
  const Words pair = (Words){0} + *(const uint32_t *)inputs;
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)weights, (__m512i)pair);
#elif defined(__AVX512F__)
  sums += (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)pair);
#elif defined(__AVX2__)
  sums += (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)pair);
#endif
#if defined(__AVX2__)
  __asm__("" : "+v"(sums));  // or GCC reorders the additions, and spills the products
#endif
  return sums;
}

// The first half of a token's row becomes its pairs.
static void round_to_pairs(const Layout *layout, float *row) {
  Span *span = spans_of(layout, row);
  for (int start = 0; start < layout->in_features; start += format.span, span++) {
    const float *x = row + start;
    int32_t power = 32 << 23;  // so that a unit and its inverse are normal
    for (int i = 0; i < format.span; i++) power = MAX(power, ((const int32_t *)x)[i] & 0x7f800000);
    const int32_t unit = power - (14 << 23), inverse = (254 << 23) - unit;
    int32_t rounded[CHUNK], sum = 0;
    for (int i = 0; i < format.span; i++) {
      // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
      const float shifted = x[i] * *(const float *)&inverse + 0x1.8p23f;
      sum += rounded[i] = (int16_t)*(const int32_t *)&shifted;
    }
    uint32_t *pairs = (uint32_t *)row + start / 2;
    for (int i = 0; i < format.span; i += 8)
      for (int j = 0; j < 4; j++)
        pairs[i / 2 + j] = (rounded[i + j] & 0xffff) | (uint32_t)rounded[i + j + 4] << 16;
    // No integer holds an infinity or a NaN, so the unit carries it to the output.
    span->unit = power == 0x7f800000 ? __builtin_nanf("") : *(const float *)&unit;
    span->sum = sum * span->unit;
  }
}

typedef struct {
  Words pairs[SLAB / 2];
  Floats scales[SLAB / HALF_CHUNK], offsets[SLAB / HALF_CHUNK];
} PairSlab;

// As decode, but it leaves the scales to the sums.
static void decode_pairs(Panel panel, Words bytes, int start, int stop, PairSlab *restrict slab) {
  const Words *next = panel.codes + start / CHUNK * format.code_bits;
  Group group = before_span(panel, start);
  Words *pairs = slab->pairs;
  Shorts zeros = {0};
  for (int k = start, s = 0; k < stop; k += CHUNK, next += format.code_bits) {
    prefetch_later(panel, TILE_PANELS, k / CHUNK);
    UNROLL for (int pair = 0; pair < HALF_CHUNK; pair++) {
      if (2 * pair % format.span == 0) {
        next_span(panel, &group);
        slab->scales[s] = group.scale * level_unit(), slab->offsets[s++] = group.offset;
        const Ints zero = __builtin_convertvector(group.zero, Ints) + level_zero();
        zeros = (Shorts)(zero | zero << 16);
      }
      *pairs++ = (Words)((Shorts)pair_values(bytes, next, pair) - zeros);
    }
  }
}

INLINE void add_pair_products(int num_tokens, const float *const *x, int first_span, int start,
                              int width, const PairSlab slabs[TILE_PANELS],
                              Floats totals[][TILE_PANELS]) {
  for (int s = 0, pair = 0; pair < width / 2; s++) {
    Ints sums[TILE_TOKENS][TILE_PANELS] = {0};
    _Pragma("GCC unroll 2") for (const int end = pair + format.span / 2; pair < end; pair++)
      UNROLL for (int t = 0; t < num_tokens; t++)
        UNROLL for (int p = 0; p < TILE_PANELS; p++)
          sums[t][p] = add_pair(sums[t][p], slabs[p].pairs[pair], x[t] + start / 2 + pair);
    UNROLL for (int t = 0; t < num_tokens; t++) {
      const Span span = ((const Span *)x[t])[first_span + s];
      UNROLL for (int p = 0; p < TILE_PANELS; p++) {
        totals[t][p] += to_floats((Words)sums[t][p]) * span.unit * slabs[p].scales[s];
        if (format.bits.offsets) totals[t][p] += slabs[p].offsets[s] * span.sum;
      }
    }
    // Or GCC keeps the totals in registers too, and spills inside the loop above.
    __asm__ volatile("" ::: "memory");
  }
}

// As sum_tile, for inputs that round_to_pairs wrote.
static void sum_tile_in_pairs(const Tile *tile, Words bytes, Floats totals[][TILE_PANELS]) {
  const int in_features = tile->panels[0].layout->in_features;
  _Alignas(64) PairSlab slabs[TILE_PANELS];
  memset(totals, 0, tile->num_tokens * sizeof totals[0]);
  if (tile->num_panels < TILE_PANELS) memset(slabs, 0, sizeof slabs);
  for (int k = 0; k < in_features; k += SLAB) {
    const int width = MIN(SLAB, in_features - k), first_span = in_features / 2 + k / format.span;
    for (int p = 0; p < tile->num_panels; p++)
      decode_pairs(tile->panels[p], bytes, k, k + width, slabs + p);
    FOR_TOKEN_STRIPS(tile, add_pair_products, tile->inputs + t, first_span, k, width, slabs,
                     totals + t);
  }
}
