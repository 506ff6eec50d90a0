/* Which panels of rows need a tile of keys. It is decided on whole tiles, so that what is skipped does not depend on
 * how rows are dealt to tasks. */
#ifndef FAR_CPU_SKIPPING_H
#define FAR_CPU_SKIPPING_H

#include <stdatomic.h>

#include "cpu/panel.h"

/* vec_exp is exactly 0 below minus this. */
#define VANISHING_GAP 128.0F

/* What a task's panels share while they consider a tile. */
typedef struct tile_offer {
  const far_cpu_plan *plan;
  const far_cpu_task *task;
  far_span keys;
  float shared_survey; /* 0 under a mask that differs between rows. */
  float key_square;    /* The largest of a key's squared length. Negative until it is needed. */
} tile_offer;

/* `biases` is NULL unless all rows share the mask, which is then staged there from any panel's first row. */
INLINE tile_offer offer_tile(const far_cpu_plan *plan, const far_cpu_task *task, key_biases *biases,
                             const row_panel *panel, int64_t first_key) {
  const far_mask *mask = &plan->args->mask;
  tile_offer offer = {plan, task, whole_tile(plan, first_key), mask->data ? 0 : KEEPS_ALL, -1};
  if (biases) {
    offer.shared_survey = survey_mask(mask, panel->mask_rows, 1, offer.keys);
    if (applies_biases(offer.shared_survey)) stage_key_biases(biases, mask, panel->mask_rows[0], offer.keys);
  }
  return offer;
}

/* ---- Hidden tiles ---- */

/* Whether the block mask shows the block to any of the panel's rows. */
INLINE bool sees_block(const far_mask *blocks, const row_panel *panel, int64_t key) {
  const int64_t rows = panel->blocks_differ ? span_length(panel->rows) : 1;
  for (int64_t row = 0; row < rows; row++) {
    if (shows_key(blocks, panel->block_rows[row], key)) return true;
  }
  return false;
}

/* Threads that race store the same value. */
INLINE float remembered_survey(const tile_offer *offer, const row_panel *panel) {
  _Atomic float *memo = panel->surveys ? &panel->surveys[offer->keys.begin / offer->plan->key_tile] : NULL;
  float survey = memo ? atomic_load_explicit(memo, memory_order_relaxed) : 0;
  if (survey != 0) return survey;
  survey = survey_mask(&offer->plan->args->mask, panel->mask_rows, span_length(panel->rows), offer->keys);
  if (memo) atomic_store_explicit(memo, survey, memory_order_relaxed);
  return survey;
}

/* The mask's survey, or HIDES_ALL if the window or the block mask hides the tile. */
INLINE float survey_panel(const tile_offer *offer, const row_panel *panel) {
  const far_mask *blocks = &offer->plan->args->block_mask;
  if (span_length(span_overlap(panel->keys, offer->keys)) == 0) return HIDES_ALL;
  if (blocks->data && !sees_block(blocks, panel, offer->keys.begin)) return HIDES_ALL;
  return offer->shared_survey != 0 ? offer->shared_survey : remembered_survey(offer, panel);
}

/* ---- Faint tiles ---- */

/* Infinite if any key holds NaN. A call with a mask has no pages. */
ROUTINE float largest_key_square(const tile_offer *offer) {
  const far_forward_args *args = offer->plan->args;
  const token_run keys = tokens_of(args, &args->k, &offer->task->sequence, offer->task->heads.begin, offer->keys);
  float largest = 0;
  for (int64_t key = 0; key < keys.count; key++) {
    vec squares = vec_splat(0);
    for (int64_t first = 0; first < keys.head_size; first += LANES) {
      const vec elements = load_elements(keys.first + key * keys.stride, keys.dtype, first, keys.head_size);
      squares = vec_fma(elements, elements, squares);
    }
    const float square = vec_sum_across(squares)[0];
    if (__builtin_isnan(square)) return __builtin_inff();
    if (square > largest) largest = square;
  }
  return largest;
}

/* Fills the v-th vector of the panel's query_squares, if the mask can be faint. */
INLINE void measure_queries(const far_forward_args *args, row_panel *panel, panel_line *queries, int64_t v) {
  if (!args->mask.data || args->mask.dtype == FAR_BOOL) return;
  vec squares = vec_splat(0);
  for (int64_t word = 0; word * WORD_ELEMENTS < args->head_size; word++) {
    squares = multiply_words(queries[word][v], queries[word][v], squares);
  }
  panel->query_squares[v] = squares;
}

/* Whether every weight of a faint tile would be exactly 0, as exp(score - level - remainder). `remainders` may be NULL.
 *
 * |q . k| is at most half of |q|^2 + |k|^2, and the other half covers its rounding. A softcap and ALiBi's slopes from 0
 * up only lower that bound. From there on it is rounded as a score would be, which keeps their order. NaN fails. */
INLINE bool is_outweighed(tile_offer *offer, const row_panel *panel, float largest_bias, const vec *levels,
                          const vec *remainders) {
  if (offer->key_square < 0) offer->key_square = largest_key_square(offer);
  const float scale = __builtin_fabsf(offer->plan->args->softmax_scale);
  ivec vanishes = ~(ivec){0};
  for (int64_t v = 0; v < panel->width; v++) {
    const vec score = (panel->query_squares[v] + offer->key_square) * scale;
    vec gap = levels[v] - (score + largest_bias);
    if (remainders) gap += remainders[v];
    vanishes &= (gap > VANISHING_GAP) & (panel->slopes[v] >= 0);
  }
  return !any_lane(~vanishes);
}

#endif
