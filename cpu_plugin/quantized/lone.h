// The part of panels.c that takes one token at a time, where decoding is most of the work.
// The scale and the zero apply once, to a span's sum.
//
// On its way to a float, an integer code is masked where it lies in its half of a word, which
// leaves it too large by a power of two. Its input is divided by as much beforehand.

enum {
  LONE_PANELS = 2,
  LONE_SUMS = 4,
  // A narrow tile has too few sums to keep the multipliers busy with so few tokens.
  LONE_TOKENS = TILE_PANELS == 2 ? 2 : 1,
};

// For inputs that stay floats.
static void arrange_lone(const Layout *layout, float *row) {
  if (format.kind < 0) return;
  float factors[CHUNK];
  for (int i = 0; i < CHUNK; i++) factors[i] = 1.f / (1 << place_in_half(i));
  for (int start = 0; start < layout->in_features; start += format.span) {
    Floats sum = {0};
    for (int k = start; k < start + format.span; k += LANES) {
      sum += *(Floats *)(row + k);
      *(Floats *)(row + k) *= *(Floats *)(factors + k % CHUNK);
    }
    spans_of(layout, row)[start / format.span].sum = sum_lanes(sum);
  }
}

// These two take a chunk's words and inputs, and sum the span that starts at a column.
INLINE Floats sum_floats(const Layout *layout, const Words *words, const float *x, int first) {
  Floats sums[LONE_SUMS];
  UNROLL for (int i = 0; i < format.span; i++) {
    const Floats weights = format.kind < 0 ? float_weights(layout, words, first + i)
                                           : to_floats(code_in_place(words, first + i));
    sums[i % LONE_SUMS] = (i < LONE_SUMS ? (Floats){0} : sums[i % LONE_SUMS]) + weights * x[first + i];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINE Floats sum_pairs(Words bytes, const Words *words, const float *x, int first) {
  Ints sums[3] = {0};
  UNROLL for (int pair = first / 2; pair < (first + format.span) / 2; pair++) {
    // A nibble below the sign bit is masked where it lies, and its sum is shifted instead.
    const int nibble = format.kind == 4 ? pair % 4 % 3 : 0;
    const Words values = nibble ? words[pair / 4] & 0x000f000f << 4 * nibble
                                : pair_values(bytes, words, pair);
    sums[nibble] = add_pair(sums[nibble], values, x + pair);
  }
  return to_floats((Words)(sums[0] + (sums[1] >> 4) + (sums[2] >> 8)));
}

INLINE void multiply_lone(int in_pairs, const Panel panels[LONE_PANELS], const float *x,
                          Words bytes, Floats totals[LONE_PANELS]) {
  const Layout *layout = panels[0].layout;
  const Span *span = spans_of(layout, x);
  Group groups[LONE_PANELS];
  Floats total[LONE_PANELS] = {0};
  UNROLL for (int p = 0; p < LONE_PANELS; p++) groups[p] = before_span(panels[p], 0);
  for (int chunk = 0; chunk < layout->in_features / CHUNK; chunk++, x += CHUNK >> in_pairs) {
    UNROLL for (int p = 0; p < LONE_PANELS; p++) prefetch_later(panels[p], LONE_PANELS, chunk);
    UNROLL for (int first = 0; first < CHUNK; first += format.span, span++)
      UNROLL for (int p = 0; p < LONE_PANELS; p++) {
        const Words *words = panels[p].codes + chunk * format.code_bits;
        next_span(panels[p], groups + p);
        Floats sum = in_pairs ? sum_pairs(bytes, words, x, first) * span->unit
                              : sum_floats(layout, words, x, first);
        if (format.zero || format.bits.zeros) sum -= groups[p].zero * span->sum;
        if (in_pairs && reads_levels()) sum -= (float)level_zero() * span->sum;
        total[p] += sum * groups[p].scale;
        if (format.bits.offsets) total[p] += groups[p].offset * span->sum;
      }
  }
  UNROLL for (int p = 0; p < LONE_PANELS; p++) totals[p] = total[p] * (in_pairs ? level_unit() : 1);
}

static void sum_lone_tile(const Tile *tile, int in_pairs, Words bytes,
                          Floats totals[][TILE_PANELS]) {
  for (int p = 0; p < tile->num_panels; p += LONE_PANELS) {
    const Panel two[] = {tile->panels[p], tile->panels[MIN(p + 1, tile->num_panels - 1)]};
    for (int t = 0; t < tile->num_tokens; t++)
      if (can_pair() && in_pairs) multiply_lone(1, two, tile->inputs[t], bytes, totals[t] + p);
      else multiply_lone(0, two, tile->inputs[t], bytes, totals[t] + p);
  }
}
