/* The forward kernel for many rows. A task stages each tile of K and V once and runs all its panels over it. */
#ifndef FAR_CPU_TILED_H
#define FAR_CPU_TILED_H

#include "cpu/panel.h"
#include "cpu/results.h"
#include "cpu/scratch.h"

typedef struct panel_state {
  panel_line maximum, sum, rounded_sum;
  row_panel layout;
  panel_line *queries; /* [words of head_size] */
  panel_line *outputs; /* [value_head_size], not normalised. */
} panel_state;

typedef struct tiled_scratch {
  int64_t query_vectors, output_vectors; /* The vectors of one row, before transposing. */
  panel_state *panels;
  panel_line *queries, *outputs; /* Of all panels. */
  panel_line *scores;            /* [key tile]; probabilities replace them in place. */
  staged_tile keys, values;
  key_biases *biases; /* NULL unless all rows share the mask. */
  vec *finished;      /* [LANES, output_vectors] */
} tiled_scratch;

INLINE tiled_scratch carve_tiled_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t panels = divide_up(min_of(plan->block_rows, plan->rows), PANEL_ROWS);
  tiled_scratch s = {.query_vectors = word_vectors(plan->args->head_size),
                     .output_vectors = divide_up(plan->args->value_head_size, LANES)};
  s.panels = carve(arena, panels, sizeof(panel_state));
  s.queries = carve(arena, panels * s.query_vectors * LANES, sizeof(panel_line));
  s.outputs = carve(arena, panels * s.output_vectors * LANES, sizeof(panel_line));
  s.scores = carve(arena, FAR_CPU_KEY_TILE, sizeof(panel_line));
  s.keys = carve_as_keys(arena, FAR_CPU_KEY_TILE, plan->args->head_size);
  s.values = carve_as_values(arena, FAR_CPU_KEY_TILE, plan->args->value_head_size);
  if (is_key_mask(plan)) s.biases = carve(arena, 1, sizeof(key_biases));
  s.finished = carve(arena, LANES * s.output_vectors, sizeof(vec));
  return s;
}

ROUTINE size_t tiled_scratch_bytes(const far_cpu_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_tiled_scratch(plan, &arena);
  return arena.used;
}

ROUTINE void start_panel(const far_cpu_plan *plan, const far_cpu_task *task, const tiled_scratch *s, int64_t index) {
  const far_forward_args *args = plan->args;
  panel_state *panel = &s->panels[index];
  describe_panel(plan, task, task->rows.begin + index * PANEL_ROWS, &panel->layout);
  panel->queries = s->queries + index * s->query_vectors * LANES;
  panel->outputs = s->outputs + index * s->output_vectors * LANES;
  for (int64_t v = 0; v < panel->layout.width; v++) {
    const char *tokens[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      tokens[lane] = token_address(&args->q, args->dtype, panel->layout.places[v * LANES + lane]);
    }
    load_transposed(panel->queries, v, tokens, args->dtype, args->head_size);
    panel->maximum[v] = vec_splat(INITIAL_MAXIMUM);
    panel->sum[v] = panel->rounded_sum[v] = vec_splat(0);
    for (int64_t i = 0; i < s->output_vectors * LANES; i++) panel->outputs[i][v] = vec_splat(0);
  }
}

ROUTINE void finish_panel(const far_cpu_plan *plan, const far_cpu_task *task, const tiled_scratch *s,
                          const panel_state *panel) {
  const far_span rows = panel->layout.rows;
  for (int64_t v = 0; v < panel->layout.width; v++) {
    transpose_to_rows(s->finished, panel->outputs, v, s->output_vectors);
    const int64_t first_row = rows.begin + v * LANES;
    for (int64_t lane = 0; lane < min_of(LANES, rows.end - first_row); lane++) {
      const row_state state = {s->finished + lane * s->output_vectors, panel->maximum[v][lane], panel->sum[v][lane],
                               panel->rounded_sum[v][lane]};
      finish_row(plan, task, task->heads.begin, first_row + lane, state);
    }
  }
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
  for (int64_t key = keys; key < words * WORD_ELEMENTS; key++) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) scores[key][v] = vec_splat(HIDDEN_SCORE);
  }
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

/* Folds the staged keys that the panel sees into its state. */
INLINE void attend_panel(const far_forward_args *args, const score_rules *rules, const tiled_scratch *s,
                         panel_state *panel, far_span staged) {
  const row_panel *layout = &panel->layout;
  const far_span keys = span_overlap(staged, layout->keys);
  if (span_length(keys) == 0) return;
  const far_span in_tile = span_at(keys.begin - staged.begin, span_length(keys));
  panel_line rescale;

  prefetch_mask(&args->mask, s->biases, layout, keys);
  multiply_by_keys(s->scores, panel->queries, layout->width, s->keys, in_tile, args->softmax_scale);
  finish_scores(rules, &args->mask, s->biases, layout, s->scores, keys);
  softmax_tile(panel, s->scores, span_length(keys), rescale);
  if (has_dropout(args)) drop_tile(layout, s->scores, keys, far_dropout_threshold(args));
  add_weighted_values(panel->outputs, s->scores, layout->width, s->values, in_tile, rescale);
}

ROUTINE void run_tiled_task(const far_cpu_plan *plan, const far_cpu_task *task, void *memory) {
  const far_forward_args *args = plan->args;
  const score_rules rules = score_rules_of(args);
  const tiled_scratch s = carve_tiled_scratch(plan, &(scratch_arena){.memory = memory});
  const int64_t panels = divide_up(span_length(task->rows), PANEL_ROWS);
  const far_span keys = keys_for_rows(plan, task, task->rows);

  for (int64_t i = 0; i < panels; i++) start_panel(plan, task, &s, i);
  for (int64_t key = round_down(keys.begin, FAR_CPU_KEY_TILE); key < keys.end; key += FAR_CPU_KEY_TILE) {
    if (s.biases && !stage_tile_biases(plan, s.biases, &s.panels[0].layout, key)) continue;
    const far_span tile = span_overlap(span_at(key, FAR_CPU_KEY_TILE), keys);
    stage_tile_of(args, task, &args->k, tile, s.keys, false);
    stage_tile_of(args, task, &args->v, tile, s.values, true);
    for (int64_t i = 0; i < panels; i++) attend_panel(args, &rules, &s, &s.panels[i], tile);
  }
  for (int64_t i = 0; i < panels; i++) finish_panel(plan, task, &s, &s.panels[i]);
}

#define TILED_KERNEL(isa) \
  [FAR_CPU_TILED] = {FAR_CPU_KERNEL_NAMES("forward_" isa), tiled_scratch_bytes, run_tiled_task, merge_splits}

#endif
