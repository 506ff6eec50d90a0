/* The centres of Q, K and V and the units of V's channels, for 8-bit attention. Any would be correct, so a sample of
 * tokens is enough. */
#ifndef FAR_CPU_CENTRES_H
#define FAR_CPU_CENTRES_H

#include "abi/int8.h"
#include "common/sampling.h"
#include "cpu/mask.h"
#include "cpu/sparse_tokens.h"

#define TOKEN_VECTORS (FAR_MAX_INT8_HEAD_SIZE / LANES)
typedef vec wide_token[TOKEN_VECTORS];

/* NULL stands for a stretch of hidden keys. */
typedef const char *token_sample[FAR_CENTRE_SAMPLES];

/* Of every `stride`-th row from `first`. */
INLINE void sample_rows(token_sample sample, const head_side *rows, int64_t first, int64_t stride) {
  for (unsigned i = 0; i < FAR_CENTRE_SAMPLES; i++) {
    sample[i] =
        token_of(rows, first + stride * far_sample_place(i, FAR_CENTRE_SAMPLES, (unsigned)(rows->tokens / stride)));
  }
}

INLINE bool is_padding(const head_side *keys, int64_t key) {
  const far_cpu_plan *plan = keys->plan;
  if (!is_key_mask(plan)) return false;
  const char *row = mask_row(&plan->args->mask, (token_place){keys->batch, 0, keys->key_head * plan->group});
  return !(gather_biases(&plan->args->mask, row, span_at(key, 1))[0] > FAR_FAINTEST_SAMPLE);
}

/* In place of padding, the first key of its stretch that is none. */
INLINE void sample_keys(token_sample sample, const head_side *keys) {
  for (unsigned i = 0; i < FAR_CENTRE_SAMPLES; i++) {
    int64_t key = far_sample_place(i, FAR_CENTRE_SAMPLES, (unsigned)keys->tokens);
    far_span rest = {i * keys->tokens / FAR_CENTRE_SAMPLES, (i + 1) * keys->tokens / FAR_CENTRE_SAMPLES};
    bool counts = !is_padding(keys, key);
    while (!counts && rest.begin < rest.end) counts = !is_padding(keys, key = rest.begin++);
    sample[i] = counts ? token_of(keys, key) : NULL;
  }
}

/* The mean of the middle half of those parts' means that are finite, or 0. */
INLINE vec middle_mean(vec means[FAR_CENTRE_PARTS]) {
  ivec count = {0};
  for (int part = 0; part < FAR_CENTRE_PARTS; part++) {
    const ivec counts = vec_abs(means[part]) < __builtin_inff();
    means[part] = vec_select(counts, means[part], vec_splat(__builtin_inff()));
    count -= counts;
  }
  const ivec first = count >> 2, end = count - first;
  const vec share = 1 / __builtin_convertvector(end - first, vec);
  vec total = vec_splat(0);
  for (int part = 0; part < FAR_CENTRE_PARTS; part++) {
    ivec rank = {0};
    for (int other = 0; other < part; other++) rank -= means[other] <= means[part];
    for (int other = part; other < FAR_CENTRE_PARTS; other++) rank -= means[other] < means[part];
    total += vec_select((rank >= first) & (rank < end), means[part] * share, vec_splat(0));
  }
  return total;
}

/* The centre of the tokens, or of their distances from `origin`. It is 0 past their size. */
ROUTINE void find_centre(wide_token centre, token_sample sample, int32_t dtype, int64_t size, const vec *origin) {
  const int part_samples = FAR_CENTRE_SAMPLES / FAR_CENTRE_PARTS;
  for (int64_t v = 0; v < TOKEN_VECTORS; v++) centre[v] = vec_splat(0);
  for (int64_t v = 0; v * LANES < size; v++) {
    vec means[FAR_CENTRE_PARTS];
    for (int part = 0; part < FAR_CENTRE_PARTS; part++) {
      vec sum = vec_splat(0);
      float count = 0;
      for (int i = part; i < FAR_CENTRE_SAMPLES; i += FAR_CENTRE_PARTS) {
        if (!sample[i]) continue;
        const vec values = load_elements(sample[i], dtype, v * LANES, size);
        sum += (origin ? vec_abs(values - origin[v]) : values) / (float)part_samples;
        count += 1 / (float)part_samples;
      }
      means[part] = sum / count;
    }
    centre[v] = middle_mean(means);
  }
}

/* Raises each spread to about their geometric mean, since a channel may be quiet in the sample alone. A float's bits
 * are nearly its logarithm. */
INLINE void raise_to_usual(wide_token spreads) {
  int64_t sum = 0, count = 0;
  for (int i = 0; i < FAR_MAX_INT8_HEAD_SIZE; i++) {
    const vec spread = vec_splat(spreads[i / LANES][i % LANES]);
    if (spread[0] > FAR_LEAST_RANGE) sum += ((ivec)spread)[0], count++;
  }
  const vec usual = count ? (vec)((ivec){0} + (int32_t)(sum / count)) : vec_splat(1);
  for (int v = 0; v < TOKEN_VECTORS; v++) spreads[v] = vec_max(spreads[v], usual);
}

#endif
