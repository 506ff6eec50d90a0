/* The forward kernel for many rows. A task stages each tile of K and V once and runs all its panels over it. */
#ifndef FAR_CPU_TILED_H
#define FAR_CPU_TILED_H

#include "cpu/panel_state.h"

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

/* Folds the staged keys that the panel sees into its state. */
INLINE void attend_panel(const far_forward_args *args, const score_rules *rules, const tiled_scratch *s,
                         panel_state *panel, far_span staged) {
  const row_panel *layout = &panel->layout;
  if (layout->survey == HIDES_ALL) return;
  const far_span keys = span_overlap(staged, layout->keys);
  const far_span in_tile = span_at(keys.begin - staged.begin, span_length(keys));

  prefetch_mask(&args->mask, s->biases, layout, keys);
  score_tile(args, s, panel, in_tile);
  finish_scores(rules, args, s->biases, layout, s->scores, keys);
  weigh_tile(args, s, panel, in_tile, keys.begin);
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
    stage_task_keys(args, task, s, tile);
    for (int64_t i = 0; i < panels; i++) attend_panel(args, &rules, s, &s->panels[i], tile);
  }
  return span_overlap(put_off, keys);
}

ROUTINE void run_tiled_task(const far_cpu_plan *plan, const far_cpu_task *task, void *memory) {
  tiled_scratch s = carve_tiled_scratch(plan, &(scratch_arena){.memory = memory});
  begin_head(plan, &s, task->sequence.batch * plan->args->key_heads + task->heads.begin, false);
  const int64_t panels = divide_up(span_length(task->rows), PANEL_ROWS);
  for (int64_t i = 0; i < panels; i++) {
    describe_panel(plan, task, task->rows.begin + i * PANEL_ROWS, &s.panels[i].layout);
    start_panel(plan->args, &s, i);
  }
  /* Faint tiles come last, when the rows' maxima are high enough to show that they add nothing. */
  const far_span put_off = attend_tiles(plan, task, &s, keys_for_rows(plan, task, task->rows), false);
  if (span_length(put_off) > 0) (void)attend_tiles(plan, task, &s, put_off, true);
  for (int64_t i = 0; i < panels; i++) finish_panel(plan, task, &s, &s.panels[i]);
}

#define TILED_KERNEL(stem) {FAR_CPU_KERNEL_NAMES(stem), tiled_scratch_bytes, run_tiled_task, merge_splits, PANEL_ROWS}

#endif
