/* What a forward task holds: its panels, and a tile of keys.
 *
 * tiled.h and sparse.h take these through the steps of panel_softmax.h, or with BYTE_QUADS those of panel_bytes.h. */
#ifndef FAR_CPU_PANEL_STATE_H
#define FAR_CPU_PANEL_STATE_H

#include "cpu/results.h"
#include "cpu/skipping.h"
#include "cpu/sparse_tokens.h"

#if defined(BYTE_QUADS)
#include "cpu/bytes.h"
#endif

typedef struct panel_state {
  panel_line maximum, sum, rounded_sum;
  row_panel layout;
  panel_line *queries; /* [words of head_size] */
  panel_line *outputs; /* [value_head_size], not normalised. */
#if defined(BYTE_QUADS)
  panel_line query_scales, shifts; /* A shift is the row's logit with K's centre. */
  const char *query_addresses[PANEL_VECTORS][LANES];
#endif
} panel_state;

typedef struct tiled_scratch {
  int64_t query_vectors, output_vectors; /* The vectors of one row, before transposing. */
  panel_state *panels;
  panel_line *queries, *outputs; /* Of all panels. */
  panel_line *scores;            /* [key tile]; probabilities replace them in place. */
  staged_tile keys, values;
  key_biases *biases; /* NULL unless all rows share the mask. */
  vec *finished;      /* [LANES, output_vectors] */
#if defined(BYTE_QUADS)
  byte_scratch bytes;
#endif
} tiled_scratch;

INLINE tiled_scratch carve_tiled_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t panels = divide_up(min_of(plan->block_rows, plan->rows), PANEL_ROWS);
  tiled_scratch s = {.output_vectors = divide_up(plan->args->value_head_size, LANES)};
#if defined(BYTE_QUADS)
  s.bytes = carve_byte_scratch(plan, arena);
  const int64_t head_size = s.bytes.size;
#else
  const int64_t head_size = plan->args->head_size;
#endif
  s.query_vectors = word_vectors(head_size);
  s.panels = carve(arena, panels, sizeof(panel_state));
  s.queries = carve(arena, panels * s.query_vectors * LANES, sizeof(panel_line));
  s.outputs = carve(arena, panels * s.output_vectors * LANES, sizeof(panel_line));
  s.scores = carve(arena, FAR_CPU_KEY_TILE, sizeof(panel_line));
  s.keys = carve_as_keys(arena, FAR_CPU_KEY_TILE, head_size);
  s.values = carve_as_values(arena, FAR_CPU_KEY_TILE, plan->args->value_head_size);
  if (is_key_mask(plan)) s.biases = carve(arena, 1, sizeof(key_biases));
  s.finished = carve(arena, LANES * s.output_vectors, sizeof(vec));
  return s;
}

/* ---- The steps ---- */

/* `head` counts the key heads through the batch. An `ordered` task's panels have rows from anywhere in it. */
INLINE void begin_head(const far_cpu_plan *plan, tiled_scratch *s, int64_t head, bool ordered);
/* Takes the v-th vector of a panel's rows. */
INLINE void load_queries(const far_forward_args *args, const tiled_scratch *s, panel_state *panel, int64_t v,
                         const char *const *tokens);

INLINE void stage_task_keys(const far_forward_args *args, const far_cpu_task *task, const tiled_scratch *s,
                            far_span keys);
INLINE void stage_runs(const tiled_scratch *s, token_run keys, token_run values);
INLINE void stage_listed(const tiled_scratch *s, const head_side *keys, const head_side *values, const int32_t *tokens,
                         int64_t count);

/* Below, `staged` counts within the staged tile. This one leaves scaled scores in s->scores, */
INLINE void score_tile(const far_forward_args *args, const tiled_scratch *s, const panel_state *panel, far_span staged);
/* and this one folds them into the panel's state. The first is of key `first_key`, for dropout. */
INLINE void weigh_tile(const far_forward_args *args, const tiled_scratch *s, panel_state *panel, far_span staged,
                       int64_t first_key);

/* Turns a row of a panel's outputs into a sum of weighted values. */
INLINE void restore_output(const tiled_scratch *s, vec *output, float sum);

/* ---- Around them ---- */

/* The panel's layout has its places and its width. */
ROUTINE void start_panel(const far_forward_args *args, const tiled_scratch *s, int64_t index) {
  panel_state *panel = &s->panels[index];
  panel->queries = s->queries + index * s->query_vectors * LANES;
  panel->outputs = s->outputs + index * s->output_vectors * LANES;
  for (int64_t v = 0; v < panel->layout.width; v++) {
    const char *tokens[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      tokens[lane] = token_address(&args->q, args->dtype, panel->layout.places[v * LANES + lane]);
    }
    load_queries(args, s, panel, v, tokens);
    panel->maximum[v] = vec_splat(INITIAL_MAXIMUM);
    panel->sum[v] = panel->rounded_sum[v] = vec_splat(0);
    for (int64_t i = 0; i < s->output_vectors * LANES; i++) panel->outputs[i][v] = vec_splat(0);
  }
}

/* Fills the last word of keys. */
INLINE void hide_spare_keys(panel_line *scores, int64_t keys) {
  for (int64_t key = keys; key < round_up(keys, WORD_ELEMENTS); key++) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) scores[key][v] = vec_splat(HIDDEN_SCORE);
  }
}

/* Call it for a panel's rows in order. The state lasts until the next call. */
INLINE row_state next_row_state(const tiled_scratch *s, const panel_state *panel, int64_t row) {
  const int64_t v = row / LANES, lane = row % LANES;
  vec *output = s->finished + lane * s->output_vectors;
  if (lane == 0) transpose_to_rows(s->finished, panel->outputs, v, s->output_vectors);
  restore_output(s, output, panel->sum[v][lane]);
  return (row_state){output, panel->maximum[v][lane], panel->sum[v][lane], panel->rounded_sum[v][lane]};
}

#endif
