/* The forward kernel for many rows. A task stages each tile of K and V once and runs all its panels over it. */
#ifndef FAR_CPU_TILED_H
#define FAR_CPU_TILED_H

#include "cpu/panel_softmax.h"

ROUTINE size_t tiled_scratch_bytes(const far_cpu_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_tiled_scratch(plan, &arena);
  return arena.used;
}

ROUTINE void finish_panel(const far_cpu_plan *plan, const far_cpu_task *task, const tiled_scratch *s,
                          const panel_state *panel) {
  const far_span rows = panel->layout.rows;
  for (int64_t row = 0; row < span_length(rows); row++) {
    finish_row(plan, task, task->heads.begin, rows.begin + row, next_row_state(s, panel, row));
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

  for (int64_t i = 0; i < panels; i++) {
    describe_panel(plan, task, task->rows.begin + i * PANEL_ROWS, &s.panels[i].layout);
    start_panel(args, &s, i);
  }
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
