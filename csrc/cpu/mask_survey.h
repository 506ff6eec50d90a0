/* Sums up what the mask does to some rows and a tile of keys in one number, a survey. */
#ifndef FAR_CPU_MASK_SURVEY_H
#define FAR_CPU_MASK_SURVEY_H

#include "cpu/mask.h"

/* A survey is never 0. Any other than these is the largest bias of a faint tile. */
#define HIDES_ALL HIDDEN_SCORE
#define KEEPS_ALL 1.0F /* Every bias is 0. */
#define MIXED 2.0F

/* A tile whose biases are at most this is faint: it is worth asking whether its weights are all 0. */
#define FAINT_BIAS (-1000.0F)

INLINE bool is_faint(float survey) { return survey < 0 && survey != HIDES_ALL; }

INLINE bool applies_biases(float survey) { return survey != KEEPS_ALL && survey != HIDES_ALL; }

/* `dtype` is the mask's, and a constant. It stops at the first row that shows the tile to be mixed. */
INLINE float survey_as(far_mask mask, int32_t dtype, const char *const *rows, int64_t count, far_span keys) {
  ivec non_zero = {0}, strong = {0};
  vec largest = vec_splat(HIDDEN_SCORE);
  mask.dtype = dtype;
  for (int64_t row = 0; row < count; row++) {
    if (row > 0 && rows[row] == rows[row - 1]) continue;
    for (far_span left = keys; left.begin < left.end; left.begin += LANES) {
      vec biases = load_biases(&mask, rows[row], left);
      if (span_length(left) < LANES) {
        biases = vec_select(lane_numbers() < (int32_t)span_length(left), biases, vec_splat(biases[0]));
      }
      non_zero |= biases != 0;
      strong |= ~(biases <= FAINT_BIAS);
      largest = vec_max(biases, largest);
    }
    if (any_lane(non_zero) && any_lane(strong)) return MIXED;
  }
  return any_lane(strong) ? KEEPS_ALL : vec_max_across(largest)[0];
}

/* `rows` holds `count` of mask_row. There is at least one row and one key. */
ROUTINE float survey_mask(const far_mask *mask, const char *const *rows, int64_t count, far_span keys) {
  if (mask->key_stride == 0) keys.end = keys.begin + 1;
  if (mask->dtype == FAR_BOOL) return survey_as(*mask, FAR_BOOL, rows, count, keys);
  if (mask->dtype == FAR_FLOAT16) return survey_as(*mask, FAR_FLOAT16, rows, count, keys);
  if (mask->dtype == FAR_BFLOAT16) return survey_as(*mask, FAR_BFLOAT16, rows, count, keys);
  return survey_as(*mask, FAR_FLOAT32, rows, count, keys);
}

#endif
