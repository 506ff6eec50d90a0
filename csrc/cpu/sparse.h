/* The second stage of sparse attention. A task routes a few tiles of rows, stages each block that any of them keeps
 * and runs their panels over it, and then does the same with the summaries of the other blocks. */
#ifndef FAR_CPU_SPARSE_H
#define FAR_CPU_SPARSE_H

#include "cpu/kernels.h"
#include "cpu/panel_state.h"
#include "cpu/routing.h"

#define TILE_PANELS (FAR_SPARSE_ROWS / PANEL_ROWS)
#define SUMMARISED_BLOCKS (FAR_CPU_KEY_TILE / FAR_CPU_BLOCK_CLUSTERS) /* In one step. */
_Static_assert(FAR_SPARSE_KEYS <= FAR_CPU_KEY_TILE, "a block is staged as a tile");

typedef struct sparse_task {
  const far_forward_args *args;
  const far_cpu_grouped_head *head;
  head_side rows, keys, values;
  int64_t tiles, panels, blocks;
  tiled_scratch tiled;
  routing_scratch routing;
  bool *kept; /* [tiles, blocks] */
} sparse_task;

INLINE sparse_task carve_sparse_task(const far_cpu_plan *plan, scratch_arena *arena) {
  sparse_task t = {.args = plan->args, .tiled = carve_tiled_scratch(plan, arena)};
  t.routing = carve_routing_scratch(plan, arena);
  t.kept = carve(arena, plan->block_rows / FAR_SPARSE_ROWS * divide_up(plan->keys, FAR_SPARSE_KEYS), sizeof(bool));
  return t;
}

ROUTINE size_t sparse_scratch_bytes(const far_cpu_sparse_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_sparse_task(&plan->dense, &arena);
  return arena.used;
}

/* `rows` are positions in the order. */
ROUTINE void start_ordered_panel(const sparse_task *t, int64_t index, far_span rows) {
  row_panel *layout = &t->tiled.panels[index].layout;
  layout->rows = rows;
  layout->width = divide_up(span_length(rows), LANES);
  for (int64_t i = 0; i < layout->width * LANES; i++) {
    const int64_t position = min_of(rows.begin + i, rows.end - 1);
    layout->places[i] = place_of_token(&t->rows, t->head->orders[FAR_CPU_ROWS].tokens[position]);
  }
  start_panel(t->args, &t->tiled, index);
}

/* Folds `count` staged keys into a tile's panels. `biases` may be NULL. */
ROUTINE void attend_tile(const sparse_task *t, int64_t tile, int64_t count, const key_biases *biases) {
  const tiled_scratch *s = &t->tiled;
  const far_span panels = span_block(tile, TILE_PANELS, t->panels), keys = span_at(0, count);
  for (panel_state *panel = s->panels + panels.begin; panel < s->panels + panels.end; panel++) {
    score_tile(t->args, s, panel, keys);
    if (biases) add_key_biases(s->scores, panel->layout.width, biases, keys);
    weigh_tile(t->args, s, panel, keys, 0);
  }
}

/* ---- Kept blocks ---- */

ROUTINE void stage_block(const sparse_task *t, const int32_t *tokens, int64_t count) {
  for (int64_t i = 0; i < count; i++) prefetch_bytes(token_of(&t->keys, tokens[i]), t->keys.token_bytes);
  stage_listed(&t->tiled, &t->keys, &t->values, tokens, count);
}

INLINE void attend_block(const sparse_task *t, int64_t block) {
  const far_cpu_order order = t->head->orders[FAR_CPU_KEYS];
  const far_span keys = span_block(block, FAR_SPARSE_KEYS, order.free.end);
  bool staged = false;
  for (int64_t tile = 0; tile < t->tiles; tile++) {
    if (!t->kept[tile * t->blocks + block]) continue;
    if (!staged) stage_block(t, order.tokens + keys.begin, span_length(keys));
    staged = true;
    attend_tile(t, tile, span_length(keys), NULL);
  }
}

/* ---- Summaries ---- */

/* Hides the summaries of the blocks that are kept, and tells whether any other is left. */
INLINE bool weigh_summaries(key_biases *biases, const bool *kept, int64_t clusters) {
  bool any = false;
  biases->first_key = 0;
  for (int64_t i = 0; i < clusters; i++) {
    ((float *)biases->values)[i] = kept[i / FAR_CPU_BLOCK_CLUSTERS] ? HIDDEN_SCORE : FAR_LOG_CLUSTER;
    any |= !kept[i / FAR_CPU_BLOCK_CLUSTERS];
  }
  return any;
}

INLINE token_run summaries_of(const sparse_task *t, const char *means, far_span blocks) {
  const int64_t bytes = t->keys.token_bytes;
  return (token_run){means + blocks.begin * FAR_CPU_BLOCK_CLUSTERS * bytes, bytes,
                     span_length(blocks) * FAR_CPU_BLOCK_CLUSTERS, t->args->head_size, t->args->dtype};
}

INLINE void attend_summaries(const sparse_task *t, far_span blocks) {
  const token_run keys = summaries_of(t, t->head->mean_keys, blocks);
  bool staged = false;
  for (int64_t tile = 0; tile < t->tiles; tile++) {
    key_biases biases;
    if (!weigh_summaries(&biases, t->kept + tile * t->blocks + blocks.begin, keys.count)) continue;
    if (!staged) stage_runs(&t->tiled, keys, summaries_of(t, t->head->mean_values, blocks));
    staged = true;
    attend_tile(t, tile, keys.count, &biases);
  }
}

/* ---- A task ---- */

ROUTINE void finish_ordered_panel(const sparse_task *t, const panel_state *panel) {
  for (int64_t row = 0; row < span_length(panel->layout.rows); row++) {
    write_output(t->args, panel->layout.places[row], next_row_state(&t->tiled, panel, row));
  }
}

ROUTINE void run_sparse_task(const void *context, int64_t index, void *memory) {
  const far_cpu_sparse_plan *sparse = context;
  const far_cpu_plan *plan = &sparse->dense;
  const int64_t head = index / plan->row_blocks;
  const far_span rows = span_block(index % plan->row_blocks, plan->block_rows, plan->rows);
  sparse_task t = carve_sparse_task(plan, &(scratch_arena){.memory = memory});
  begin_head(plan, &t.tiled, head, true);
  t.head = &sparse->heads[head];
  t.rows = side_of(plan, head, &t.args->q);
  t.keys = side_of(plan, head, &t.args->k);
  t.values = side_of(plan, head, &t.args->v);
  t.tiles = divide_up(span_length(rows), FAR_SPARSE_ROWS);
  t.panels = divide_up(span_length(rows), PANEL_ROWS);
  t.blocks = free_blocks(t.head).end;
  const far_span whole_free_blocks = {free_blocks(t.head).begin,
                                      t.head->orders[FAR_CPU_KEYS].free.end / FAR_SPARSE_KEYS};

  for (int64_t i = 0; i < t.tiles; i++) {
    const far_span tile = span_overlap(span_at(rows.begin + i * FAR_SPARSE_ROWS, FAR_SPARSE_ROWS), rows);
    route_tile(t.kept + i * t.blocks, &t.routing, &t.rows, t.head, tile);
  }
  for (int64_t i = 0; i < t.panels; i++) {
    start_ordered_panel(&t, i, span_overlap(span_at(rows.begin + i * PANEL_ROWS, PANEL_ROWS), rows));
  }
  for (int64_t block = 0; block < t.blocks; block++) attend_block(&t, block);
  for (int64_t block = whole_free_blocks.begin; block < whole_free_blocks.end; block += SUMMARISED_BLOCKS) {
    attend_summaries(&t, span_overlap(span_at(block, SUMMARISED_BLOCKS), whole_free_blocks));
  }
  for (int64_t i = 0; i < t.panels; i++) finish_ordered_panel(&t, &t.tiled.panels[i]);
}

#define SPARSE_KERNEL(stem) {FAR_CPU_KERNEL_NAMES(stem), sparse_scratch_bytes, run_sparse_task}

#endif
