// The part of panels.c that takes one token at a time, where decoding is most of the work.
//
// An integer code is masked where it lies in its half of a word, which leaves it too large
// by a power of two. Its input is divided by as much beforehand, so the product is the same.
// The scale and the zero then apply once, to a span's sum.
//
// Read as a float, an integer below 2^24 is itself times 2^-149. With FAST_SUBNORMALS that
// takes the place of converting it, and the input makes up for this power of two as well.

enum {
  LONE_PANELS = 2,
  LONE_SUMS = 4,
  // A narrow tile has too few sums to keep the multipliers busy with so few tokens.
  LONE_TOKENS = TILE_PANELS == 2 ? 3 : 1,
};

// AVX2 looks up 32 bytes in less time than 8 floats, and every level fits in a byte.
INLINE int reads_bytes(void) {
  return LANES == 8 && (format.kind == LEVELS || format.kind == FLOAT4);
}

INLINE int reads_subnormals(void) {
  return FAST_SUBNORMALS && (format.kind > 0 || reads_bytes());
}

// How far above the lowest bit a column's code is left.
INLINE int place_of(int column) {
  return reads_bytes() ? column / 2 % 2 * 8 : format.kind > 0 ? place_in_half(column) : 0;
}

// A level is (its byte - zero) * unit.
typedef struct { Words bytes; float zero, unit; } ByteLevels;

INLINE ByteLevels as_bytes(const float *levels) {
  const int is_float4 = format.kind == FLOAT4;
  ByteLevels table = {{0}, is_float4 ? 12 : 128, is_float4 ? 0.5f : 1};
  for (unsigned i = 0; i < sizeof table.bytes; i++)
    ((uint8_t *)&table.bytes)[i] = levels[i % 16] / table.unit + table.zero;
  return table;
}

INLINE Floats value_in_place(const Layout *layout, Words bytes, const Words *words, int column) {
  if (format.kind < 0 && !reads_bytes()) return float_weights(layout, words, column);
  Words code = code_in_place(words, column);
#if LANES == 8
  if (reads_bytes()) {
    const Words nibbles = words[column / 8] >> column % 2 * 4 & 0x0f0f0f0f;
    code = (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)nibbles) >> (column * 4 & 16);
    code &= 255 << place_of(column);
  }
#endif
  return reads_subnormals() ? (Floats)code : to_floats(code);
}

// The largest power of two among a row's values and 1, or infinity if one is not finite.
static float magnitude_of(const float *row, int width) {
  Ints peaks = (Ints)((Floats){0} + 1);
  for (int k = 0; k < width; k += LANES) {
    const Ints powers = (Ints)(*(const Words *)(row + k) & 0x7f800000);
    peaks = (Ints)choose(powers > peaks, (Words)powers, (Words)peaks);
  }
  float peak = 1;
  for (int lane = 0; lane < LANES; lane++) peak = MAX(peak, ((Floats)peaks)[lane]);
  return peak;
}

// Scales a token's row in place. After it go its magnitude, and then the sum of each span.
static void arrange_lone(const Layout *layout, float *row) {
  const int width = layout->in_features;
  float factors[CHUNK], lift = 1, sum_factor = 1;
  if (reads_subnormals()) {
    row[width] = magnitude_of(row, width);
    lift = 0x1p126f / row[width], sum_factor = 0x1p-23f / row[width];
  }
  for (int i = 0; i < CHUNK; i++) factors[i] = lift / (1 << place_of(i));
  for (int start = 0; start < width; start += format.span) {
    Floats sum = {0};
    for (int k = start; k < start + format.span; k += LANES) {
      sum += *(Floats *)(row + k);
      *(Floats *)(row + k) *= *(Floats *)(factors + k % CHUNK);
    }
    row[width + 1 + start / format.span] = sum_lanes(sum) * sum_factor;
  }
}

INLINE void multiply_lone(const Panel panels[LONE_PANELS], const float *row,
                          const ByteLevels *levels, Floats totals[LONE_PANELS]) {
  const Layout *layout = panels[0].layout;
  const int bits = code_width(), width = layout->in_features;
  const float *x = row, *span_sum = row + width + 1;
  Group groups[LONE_PANELS];
  Floats sums[LONE_PANELS][LONE_SUMS], total[LONE_PANELS] = {0};
  UNROLL for (int p = 0; p < LONE_PANELS; p++) groups[p] = before_span(panels[p], 0);
  for (int chunk = 0; chunk < width / CHUNK; chunk++, x += CHUNK) {
    UNROLL for (int p = 0; p < LONE_PANELS; p++) {
      // The same place in the panels that come next.
      const Words *later = panels[p].codes + (LONE_PANELS * (width / CHUNK) + chunk) * bits;
      UNROLL for (int i = 0; i < bits; i++)
        if (i * sizeof(Words) % CACHE_LINE == 0) __builtin_prefetch(later + i, 0, 2);
      later = panels[p].header + LONE_PANELS * layout->header_words;
      __builtin_prefetch(later + MIN(chunk, layout->header_words), 0, 2);
    }
    UNROLL for (int i = 0; i < CHUNK; i++) {
      if (i % format.span == 0)
        UNROLL for (int p = 0; p < LONE_PANELS; p++) next_span(panels[p], groups + p);
      UNROLL for (int p = 0; p < LONE_PANELS; p++) {
        const Floats term =
            value_in_place(layout, levels->bytes, panels[p].codes + chunk * bits, i) * x[i];
        Floats *sum = &sums[p][i % LONE_SUMS];
        *sum = (i % format.span < LONE_SUMS ? (Floats){0} : *sum) + term;
      }
      if ((i + 1) % format.span) continue;

      UNROLL for (int p = 0; p < LONE_PANELS; p++) {
        Floats sum = sums[p][0];
        UNROLL for (int j = 1; j < LONE_SUMS; j++) sum += sums[p][j];
        if (format.zero || format.bits.zeros) sum -= groups[p].zero * *span_sum;
        if (reads_bytes()) sum -= levels->zero * *span_sum;
        total[p] += sum * groups[p].scale;
        if (format.bits.offsets) total[p] += groups[p].offset * *span_sum;
      }
      span_sum++;
    }
  }
  UNROLL for (int p = 0; p < LONE_PANELS; p++) {
    if (reads_bytes()) total[p] *= levels->unit;
    totals[p] = reads_subnormals() ? total[p] * 0x1p23f * row[width] : total[p];
  }
}

static void sum_lone_tile(const Tile *tile, const ByteLevels *levels,
                          Floats totals[][TILE_PANELS]) {
#if FAST_SUBNORMALS
  // A program may have told this thread to read subnormals as zero.
  const unsigned mode = _MM_GET_DENORMALS_ZERO_MODE();
  if (mode) _MM_SET_DENORMALS_ZERO_MODE(0);
#endif
  for (int p = 0; p < tile->num_panels; p += LONE_PANELS) {
    const Panel two[] = {tile->panels[p], tile->panels[MIN(p + 1, tile->num_panels - 1)]};
    for (int t = 0; t < tile->num_tokens; t++)
      multiply_lone(two, tile->inputs[t], levels, totals[t] + p);
  }
#if FAST_SUBNORMALS
  if (mode) _MM_SET_DENORMALS_ZERO_MODE(mode);
#endif
}
