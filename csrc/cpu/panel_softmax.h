/* The steps of panel_state.h for exact attention: the online softmax. */
#ifndef FAR_CPU_PANEL_SOFTMAX_H
#define FAR_CPU_PANEL_SOFTMAX_H

#include "cpu/panel_state.h"

INLINE void begin_head(const far_cpu_plan *plan, tiled_scratch *s, int64_t head, bool ordered) {
  (void)plan, (void)s, (void)head, (void)ordered;
}

INLINE void restore_output(const tiled_scratch *s, vec *output, float sum) { (void)s, (void)output, (void)sum; }

INLINE void load_queries(const far_forward_args *args, const tiled_scratch *s, panel_state *panel, int64_t v,
                         const char *const *tokens) {
  (void)s;
  load_transposed(panel->queries, v, tokens, args->dtype, args->head_size);
  measure_queries(args, &panel->layout, panel->queries, v);
}

INLINE void stage_task_keys(const far_forward_args *args, const far_cpu_task *task, const tiled_scratch *s,
                            far_span keys) {
  stage_tile_of(args, task, &args->k, keys, s->keys, false);
  stage_tile_of(args, task, &args->v, keys, s->values, true);
}

INLINE void stage_runs(const tiled_scratch *s, token_run keys, token_run values) {
  stage_keys(s->keys.words, s->keys.pitch, keys);
  stage_values(s->values.words, s->values.pitch, values);
}

INLINE void stage_listed(const tiled_scratch *s, const head_side *keys, const head_side *values, const int32_t *tokens,
                         int64_t count) {
  const int32_t dtype = keys->plan->args->dtype;
  for (int64_t i = 0; i < count; i++) {
    prefetch_bytes(token_of(values, tokens[i]), values->token_bytes);
    stage_keys(s->keys.words + i * s->keys.pitch, s->keys.pitch,
               (token_run){token_of(keys, tokens[i]), 0, 1, s->keys.head_size, dtype});
  }
  for (int64_t first = 0; first < count; first += WORD_ELEMENTS) {
    const char *word[WORD_ELEMENTS] = {0};
    for (int64_t i = 0; i < WORD_ELEMENTS && first + i < count; i++) word[i] = token_of(values, tokens[first + i]);
    stage_value_word(s->values.words + first / WORD_ELEMENTS * s->values.pitch, word, dtype, s->values.head_size);
  }
}

INLINE void score_tile(const far_forward_args *args, const tiled_scratch *s, const panel_state *panel,
                       far_span staged) {
  multiply_by_keys(s->scores, panel->queries, panel->layout.width, s->keys, staged, args->softmax_scale);
}

/* One online-softmax step for `width` vectors of rows, a constant. Replaces the scores with words of probabilities,
 * and gives the factors that bring earlier outputs to the new maximum. */
INLINE void softmax_columns(panel_state *panel, panel_line *scores, int64_t words, vec *rescale, int64_t first,
                            int width) {
  panel_line maximum, sum, rounded_sum;
  UNROLL for (int v = 0; v < width; v++) maximum[v] = panel->maximum[first + v];
  UNROLL for (int v = 0; v < width; v++) sum[v] = rounded_sum[v] = vec_splat(0);
  for (int64_t key = 0; key < words * WORD_ELEMENTS; key++) {
    UNROLL for (int v = 0; v < width; v++) maximum[v] = vec_max(scores[key][first + v], maximum[v]);
  }
  for (int64_t word = 0; word < words; word++) {
    UNROLL for (int v = 0; v < width; v++) {
      vec probabilities[WORD_ELEMENTS];
      UNROLL for (int i = 0; i < WORD_ELEMENTS; i++) {
        probabilities[i] = vec_exp(scores[word * WORD_ELEMENTS + i][first + v] - maximum[v]);
        sum[v] += probabilities[i];
      }
      scores[word][first + v] = probability_words(probabilities);
      rounded_sum[v] = add_words(scores[word][first + v], rounded_sum[v]);
    }
  }
  UNROLL for (int v = 0; v < width; v++) {
    rescale[first + v] = vec_exp(panel->maximum[first + v] - maximum[v]);
    panel->sum[first + v] = vec_fma(panel->sum[first + v], rescale[first + v], sum[v]);
    panel->rounded_sum[first + v] = vec_fma(panel->rounded_sum[first + v], rescale[first + v], rounded_sum[v]);
    panel->maximum[first + v] = maximum[v];
  }
}

ROUTINE void softmax_tile(panel_state *panel, panel_line *scores, int64_t keys, vec *rescale) {
  const int64_t words = divide_up(keys, WORD_ELEMENTS);
  hide_spare_keys(scores, keys);
  if (panel->layout.width == PANEL_VECTORS) {
    softmax_columns(panel, scores, words, rescale, 0, PANEL_VECTORS);
  } else {
    for (int64_t v = 0; v < panel->layout.width; v++) softmax_columns(panel, scores, words, rescale, v, 1);
  }
}

/* Zeroes the dropped probabilities within their words. */
ROUTINE void drop_tile(const row_panel *panel, panel_line *words, far_span keys, uint32_t threshold) {
  const int bits = 32 / WORD_ELEMENTS;
  for (int64_t v = 0; v < panel->width; v++) {
    const lane_seeds seeds = panel->seeds[v];
    ivec key = (ivec){0} + (int32_t)keys.begin;
    for (int64_t word = 0; word * WORD_ELEMENTS < span_length(keys); word++) {
      uvec kept = {0};
      UNROLL for (int i = 0; i < WORD_ELEMENTS; i++, key += 1) {
        kept |= (uvec)kept_lanes(&seeds, key, threshold) >> (32 - bits) << (i * bits);
      }
      words[word][v] = keep((ivec)kept, words[word][v]);
    }
  }
}

INLINE void weigh_tile(const far_forward_args *args, const tiled_scratch *s, panel_state *panel, far_span staged,
                       int64_t first_key) {
  const int64_t count = span_length(staged);
  panel_line rescale;
  softmax_tile(panel, s->scores, count, rescale);
  if (has_dropout(args)) drop_tile(&panel->layout, s->scores, span_at(first_key, count), far_dropout_threshold(args));
  add_weighted_values(panel->outputs, s->scores, panel->layout.width, s->values, staged, rescale, NULL);
}

#endif
