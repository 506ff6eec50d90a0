/* Orders tokens by their features, so that neighbours are alike: a range is cut in two along the direction in which it
 * varies most, and so are its parts, down to clusters. */
#ifndef FAR_CPU_ORDERING_H
#define FAR_CPU_ORDERING_H

#include "common/dropout.h"
#include "common/sampling.h"
#include "cpu/selection.h"
#include "cpu/tensors.h"

#define FEATURE_VECTORS (FAR_FEATURES / LANES)
/* A direction comes from a sixteenth of a range's tokens, within these limits. */
#define FEWEST_SAMPLES 64
#define MOST_SAMPLES 256

typedef vec feature_row[FEATURE_VECTORS];
typedef halves stored_features[FEATURE_VECTORS]; /* In fp16, to take no more memory than q. */

typedef struct ordering {
  int32_t *tokens;           /* The order. */
  int64_t unit;              /* A range is cut at a multiple of this while it holds one. */
  stored_features *features; /* By a token's number. */
  int32_t *ranks;            /* [tokens + LANES] */
  feature_row *samples;      /* [MOST_SAMPLES] */
} ordering;

INLINE uint32_t pseudo_random(int64_t index) { return far_seed_row(0, 1, (unsigned long long)index).start; }

/* Its lanes add up to the product. */
INLINE vec feature_product(const vec *a, const vec *b) {
  vec sum = a[0] * b[0];
  UNROLL for (int v = 1; v < FEATURE_VECTORS; v++) sum = vec_fma(a[v], b[v], sum);
  return sum;
}

INLINE void load_features(vec *target, const ordering *o, int64_t position) {
  const halves *stored = o->features[o->tokens[position]];
  UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) target[v] = vec_from_fp16(stored[v]);
}

/* Takes `count` tokens from all over the range, less their mean. */
ROUTINE void sample_features(const ordering *o, far_span range, int64_t count) {
  feature_row sum = {0};
  for (int64_t i = 0; i < count; i++) {
    load_features(o->samples[i], o,
                  range.begin + far_sample_place((unsigned)i, (unsigned)count, (unsigned)span_length(range)));
    UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) sum[v] += o->samples[i][v];
  }
  UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) sum[v] /= (float)count;
  for (int64_t i = 0; i < count; i++) {
    UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) o->samples[i][v] -= sum[v];
  }
}

/* The power method on the samples' covariance. It starts from their sum with weights that favour the far ones, and
 * whose random sizes keep two opposite clusters from cancelling. */
ROUTINE void find_direction(vec *direction, const ordering *o, int64_t samples) {
  for (int iteration = 0; iteration <= FAR_POWER_ITERATIONS; iteration++) {
    feature_row sum = {0};
    for (int64_t i = 0; i < samples; i++) {
      const vec *sample = o->samples[i];
      vec weight = vec_sum_across(feature_product(sample, iteration == 0 ? sample : direction));
      if (iteration == 0) weight *= (float)pseudo_random(i) * 0x1p-31F - 1;
      UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) sum[v] = vec_fma(weight, sample[v], sum[v]);
    }
    vec largest = vec_splat(0x1p-120F);
    UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) largest = vec_max(vec_abs(sum[v]), largest);
    UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) direction[v] = sum[v] / vec_max_across(largest);
  }
}

ROUTINE void rank_along(const ordering *o, far_span range, const vec *direction) {
  for (int64_t first = range.begin; first < range.end; first += LANES) {
    vec products[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      feature_row features;
      load_features(features, o, min_of(first + lane, range.end - 1));
      products[lane] = feature_product(features, direction);
    }
    const ivec ranks = ranks_of(vec_row_sums(products));
    __builtin_memcpy(o->ranks + (first - range.begin), &ranks, sizeof ranks);
  }
}

/* Moves the tokens that lie furthest along the range's direction before `middle`. Both parts keep their order. */
ROUTINE void cut_range(const ordering *o, far_span range, int64_t middle) {
  const int64_t count = span_length(range);
  const int64_t samples = min_of(count, max_of(FEWEST_SAMPLES, min_of(count / 16, MOST_SAMPLES)));
  feature_row direction;
  sample_features(o, range, samples);
  find_direction(direction, o, samples);
  rank_along(o, range, direction);

  selection chosen = select_largest(o->ranks, count, middle - range.begin);
  int32_t *tokens = o->tokens + range.begin, *others = o->ranks; /* They overwrite only ranks that have been read. */
  int64_t taken = 0;
  for (int64_t i = 0; i < count; i++) {
    const bool takes = take(&chosen, o->ranks[i]);
    tokens[taken] = others[i - taken] = tokens[i];
    taken += takes;
  }
  __builtin_memcpy(tokens + taken, others, (size_t)(count - taken) * sizeof *tokens);
}

ROUTINE void order_range(const ordering *o, far_span range) {
  for (int64_t unit = o->unit; unit >= FAR_CLUSTER; unit /= 2) {
    const far_span units = {range.begin / unit, divide_up(range.end, unit)};
    if (span_length(units) < 2) continue;
    const int64_t middle = (units.begin + units.end) / 2 * unit;
    cut_range(o, range, middle);
    order_range(o, (far_span){range.begin, middle});
    order_range(o, (far_span){middle, range.end});
    return;
  }
}

#endif
