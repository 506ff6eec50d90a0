/* The forward kernel for many rows. A task stages each tile of K and V once and runs all its panels over it. */
#ifndef FAR_CPU_TILED_H
#define FAR_CPU_TILED_H

#include "cpu/panel_softmax.h"
#include "cpu/skipping.h"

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
  if (layout->survey == HIDES_ALL) return;
  const far_span keys = span_overlap(staged, layout->keys);
  const far_span in_tile = span_at(keys.begin - staged.begin, span_length(keys));
  panel_line rescale;

  prefetch_mask(&args->mask, s->biases, layout, keys);
  multiply_by_keys(s->scores, panel->queries, layout->width, s->keys, in_tile, args->softmax_scale);
  finish_scores(rules, args, s->biases, layout, s->scores, keys);
  softmax_tile(panel, s->scores, span_length(keys), rescale);
  if (has_dropout(args)) drop_tile(layout, s->scores, keys, far_dropout_threshold(args));
  add_weighted_values(panel->outputs, s->scores, layout->width, s->values, in_tile, rescale);
}

/* Leaves each panel's survey, and tells whether any takes the tile. With `faint` they take only a faint one, and
 * otherwise only another, and widen `put_off` to hold a faint one. */
INLINE bool choose_panels(tile_offer offer, const tiled_scratch *s, int64_t panels, bool faint, far_span *put_off) {
  bool any = false;
  for (panel_state *panel = s->panels; panel < s->panels + panels; panel++) {
    row_panel *layout = &panel->layout;
    const float survey = survey_panel(&offer, layout);
    if (is_faint(survey) && !faint) *put_off = (far_span){min_of(put_off->begin, offer.keys.begin), offer.keys.end};
    const bool skips =
        is_faint(survey) != faint || (faint && is_outweighed(&offer, layout, survey, panel->maximum, NULL));
    layout->survey = skips ? HIDES_ALL : survey;
    any |= layout->survey != HIDES_ALL;
  }
  return any;
}

/* Goes through the faint tiles of `keys`, or through the others, and then returns where the faint ones lie. */
ROUTINE far_span attend_tiles(const far_cpu_plan *plan, const far_cpu_task *task, const tiled_scratch *s, far_span keys,
                              bool faint) {
  const far_forward_args *args = plan->args;
  const score_rules rules = score_rules_of(args);
  const int64_t panels = divide_up(span_length(task->rows), PANEL_ROWS);
  far_span put_off = {plan->keys, 0};
  for (int64_t key = round_down(keys.begin, plan->key_tile); key < keys.end; key += plan->key_tile) {
    const tile_offer offer = offer_tile(plan, task, s->biases, &s->panels[0].layout, key);
    if (!choose_panels(offer, s, panels, faint, &put_off)) continue;
    const far_span tile = span_overlap(offer.keys, keys);
    stage_tile_of(args, task, &args->k, tile, s->keys, false);
    stage_tile_of(args, task, &args->v, tile, s->values, true);
    for (int64_t i = 0; i < panels; i++) attend_panel(args, &rules, s, &s->panels[i], tile);
  }
  return span_overlap(put_off, keys);
}

ROUTINE void run_tiled_task(const far_cpu_plan *plan, const far_cpu_task *task, void *memory) {
  const tiled_scratch s = carve_tiled_scratch(plan, &(scratch_arena){.memory = memory});
  const int64_t panels = divide_up(span_length(task->rows), PANEL_ROWS);
  for (int64_t i = 0; i < panels; i++) {
    row_panel *layout = &s.panels[i].layout;
    describe_panel(plan, task, task->rows.begin + i * PANEL_ROWS, layout);
    start_panel(plan->args, &s, i);
    for (int64_t v = 0; v < layout->width; v++) measure_queries(plan->args, layout, s.panels[i].queries, v);
  }
  /* Faint tiles come last, when the rows' maxima are high enough to show that they add nothing. */
  const far_span put_off = attend_tiles(plan, task, &s, keys_for_rows(plan, task, task->rows), false);
  if (span_length(put_off) > 0) (void)attend_tiles(plan, task, &s, put_off, true);
  for (int64_t i = 0; i < panels; i++) finish_panel(plan, task, &s, &s.panels[i]);
}

#define TILED_KERNEL(isa)                                                                                     \
  [FAR_CPU_TILED] = {FAR_CPU_KERNEL_NAMES("forward_" isa), tiled_scratch_bytes, run_tiled_task, merge_splits, \
                     PANEL_ROWS}

#endif
