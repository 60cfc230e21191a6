// The part of panels.c for one token, where decoding is most of the work.
//
// An integer code is masked where it lies in its half of a word, which leaves it too large
// by a power of two. Its input is divided by as much beforehand, so the product is the same.
// The scale and the zero then apply once, to a span's sum.

enum { LONE_PANELS = 2, LONE_SUMS = 4 };

// AVX2 looks up 32 bytes in less time than 8 floats, and every level fits in a byte.
INLINE int reads_bytes(int kind) { return LANES == 8 && (kind == LEVELS || kind == FLOAT4); }

// How far above the lowest bit a column's code is left.
INLINE int place_of(int kind, int column) {
  if (reads_bytes(kind)) return column / 2 % 2 * 8;
  const int shift = column * kind % 32;
  return kind < 0 || shift + kind > 32 ? 0 : shift % 16;
}

// A level is (its byte - zero) * unit.
typedef struct { Words bytes; float zero, unit; } ByteLevels;

INLINE ByteLevels as_bytes(int kind, const float *levels) {
  ByteLevels table = {{0}, kind == FLOAT4 ? 12 : 128, kind == FLOAT4 ? 0.5f : 1};
  for (unsigned i = 0; i < sizeof table.bytes; i++)
    ((uint8_t *)&table.bytes)[i] = levels[i % 16] / table.unit + table.zero;
  return table;
}

INLINE Floats value_in_place(int kind, const Layout *layout, Words bytes, const Words *words,
                             int column) {
  if (kind == FLOAT8) return float8_column(words, column);
  Words code = code_at(words, kind > 0 ? kind : 4, column);
  if (kind < 0 && !reads_bytes(kind)) return look_up_levels(layout->levels, code & 15);
#if LANES == 8
  if (reads_bytes(kind)) {
    const Words nibbles = words[column / 8] >> column % 2 * 4 & 0x0f0f0f0f;
    code = (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)nibbles);
    return to_floats(code >> (column * 4 & 16) & 255 << place_of(kind, column));
  }
#endif
  const int shift = column * kind % 32;
  if (shift + kind <= 32) code = words[column * kind / 32] >> (shift & 16);
  return to_floats(code & ((1 << kind) - 1) << place_of(kind, column));
}

// Divides a token's row in place, and puts the sum of each span after it.
static void arrange_lone(const Layout *layout, float *row) {
  const int width = layout->in_features, span = span_of(layout);
  float factors[CHUNK];
  for (int i = 0; i < CHUNK; i++) factors[i] = 1.f / (1 << place_of(layout->kind, i));
  for (int start = 0; start < width; start += span) {
    Floats sum = {0};
    for (int k = start; k < start + span; k += LANES) {
      sum += *(Floats *)(row + k);
      *(Floats *)(row + k) *= *(Floats *)(factors + k % CHUNK);
    }
    row[width + start / span] = sum_lanes(sum);
  }
}

INLINE void multiply_lone(int kind, const Panel panels[LONE_PANELS], const float *x,
                          const ByteLevels *levels, Floats totals[LONE_PANELS]) {
  const Layout *layout = panels[0].layout;
  const int bits = kind > 0 ? kind : kind == FLOAT8 ? 8 : 4;
  const int width = layout->in_features, span = span_of(layout);
  const float *span_sum = x + width;
  Group groups[LONE_PANELS];
  Floats sums[LONE_PANELS][LONE_SUMS] = {0}, total[LONE_PANELS] = {0};
  UNROLL for (int p = 0; p < LONE_PANELS; p++) groups[p] = before_group(layout, 0);
  for (int chunk = 0, left = 0; chunk < width / CHUNK; chunk++, x += CHUNK) {
    UNROLL for (int p = 0; p < LONE_PANELS; p++) {
      // The same place in the panels that come next.
      const Words *later = panels[p].codes + (LONE_PANELS * (width / CHUNK) + chunk) * bits;
      UNROLL for (int i = 0; i < bits; i++)
        if (i * sizeof(Words) % CACHE_LINE == 0) __builtin_prefetch(later + i, 0, 2);
      later = panels[p].header + LONE_PANELS * layout->header_words;
      __builtin_prefetch(later + MIN(chunk, layout->header_words), 0, 2);
    }
    UNROLL for (int i = 0; i < CHUNK; i++) {
      UNROLL for (int p = 0; p < LONE_PANELS; p++)
        sums[p][i % LONE_SUMS] +=
            value_in_place(kind, layout, levels->bytes, panels[p].codes + chunk * bits, i) * x[i];
      if (i != CHUNK - 1 && (i != HALF_CHUNK - 1 || span == CHUNK)) continue;

      if (left == 0) {
        UNROLL for (int p = 0; p < LONE_PANELS; p++)
          next_group((Panel){layout, NULL, panels[p].header}, groups + p);
        left = layout->group_size;
      }
      UNROLL for (int p = 0; p < LONE_PANELS; p++) {
        Floats sum = sums[p][0];
        UNROLL for (int j = 1; j < LONE_SUMS; j++) sum += sums[p][j];
        UNROLL for (int j = 0; j < LONE_SUMS; j++) sums[p][j] = (Floats){0};
        if (kind > 0) sum -= (groups[p].zero - 0x1p23f) * *span_sum;
        if (reads_bytes(kind)) sum -= levels->zero * *span_sum;
        total[p] += sum * groups[p].scale;
        if (kind > 0) total[p] += groups[p].offset * *span_sum;
      }
      left -= span, span_sum++;
    }
  }
  UNROLL for (int p = 0; p < LONE_PANELS; p++)
    totals[p] = reads_bytes(kind) ? total[p] * levels->unit : total[p];
}

static void sum_lone_tile(const Tile *tile, const ByteLevels *levels, Floats *totals) {
  const Layout *layout = tile->panels[0].layout;
  const float *x = tile->inputs[0];
  for (int p = 0; p < tile->num_panels; p += LONE_PANELS) {
    const Panel two[] = {tile->panels[p], tile->panels[MIN(p + 1, tile->num_panels - 1)]};
    switch (layout->kind) {
      case 2: multiply_lone(2, two, x, levels, totals + p); break;
      case 3: multiply_lone(3, two, x, levels, totals + p); break;
      case 4: multiply_lone(4, two, x, levels, totals + p); break;
      case 5: multiply_lone(5, two, x, levels, totals + p); break;
      case 6: multiply_lone(6, two, x, levels, totals + p); break;
      case 8: multiply_lone(8, two, x, levels, totals + p); break;
      case LEVELS: multiply_lone(LEVELS, two, x, levels, totals + p); break;
      case FLOAT8: multiply_lone(FLOAT8, two, x, levels, totals + p); break;
      default: multiply_lone(FLOAT4, two, x, levels, totals + p);
    }
  }
}
