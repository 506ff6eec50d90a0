/* What the tiled and backward kernels do to a panel of rows.
 *
 * Every lane is a row: queries, scores and outputs are held transposed, in panels of PANEL_ROWS rows. The softmax then
 * needs no sums across lanes, K and V need no transposing, and no head size or key count is padded in the products. */
#ifndef FAR_CPU_PANEL_H
#define FAR_CPU_PANEL_H

#include "cpu/dropout_lanes.h"
#include "cpu/mask_survey.h"
#include "cpu/mask_tiles.h"
#include "cpu/operands.h"
#include "cpu/scores.h"
#include "cpu/scratch.h"

#define PANEL_ROWS ((int64_t)PANEL_VECTORS * LANES)
_Static_assert(FAR_CPU_ROW_GRAIN % PANEL_ROWS == 0, "a panel's rows must not depend on how rows are dealt to tasks");
_Static_assert(FAR_CPU_KEY_TILE % WORD_ELEMENTS == 0, "a word of keys must not straddle tiles");

/* Lanes past the last row repeat it. */
typedef struct row_panel {
  panel_line slopes;
  panel_line query_squares; /* Their squared lengths. Only under an additive mask. */
  ivec row_positions[PANEL_VECTORS];
  lane_seeds seeds[PANEL_VECTORS];
  const char *mask_rows[PANEL_ROWS], *block_rows[PANEL_ROWS];
  token_place places[PANEL_ROWS];
  far_span rows, positions;
  far_span keys;          /* Those of the task that any row sees. */
  int64_t width;          /* The vectors that hold rows. */
  bool blocks_differ;     /* Whether its rows have several rows of the block mask, as those of a ragged block may. */
  float survey;           /* Of the tile that its task is at: HIDES_ALL if the panel skips it. */
  _Atomic float *surveys; /* NULL, or its line of the plan's. */
} row_panel;

/* A tile of K or V, in one of the two layouts of operands.h. */
typedef struct staged_tile {
  vec *words;
  int64_t pitch; /* In vectors. */
  int64_t head_size;
} staged_tile;

/* The products walk down the columns of staged tiles. An odd pitch spreads a column over all cache sets. */
INLINE int64_t odd_pitch(int64_t vectors) { return vectors / 2 * 2 + 1; }

INLINE staged_tile carve_as_keys(scratch_arena *arena, int64_t tokens, int64_t head_size) {
  const int64_t pitch = odd_pitch(word_vectors(head_size));
  return (staged_tile){carve(arena, tokens * pitch, sizeof(vec)), pitch, head_size};
}

INLINE staged_tile carve_as_values(scratch_arena *arena, int64_t tokens, int64_t head_size) {
  const int64_t pitch = odd_pitch(divide_up(head_size, LANES));
  return (staged_tile){carve(arena, tokens / WORD_ELEMENTS * pitch, sizeof(vec)), pitch, head_size};
}

/* The task's keys that the rows see, widened to whole words so that a key's partner is always the same. */
INLINE far_span keys_for_rows(const far_cpu_plan *plan, const far_cpu_task *task, far_span rows) {
  const far_span visible = visible_keys(plan, rows);
  const int64_t end = min_of(round_up(visible.end, WORD_ELEMENTS), plan->keys);
  return span_overlap((far_span){round_down(visible.begin, WORD_ELEMENTS), end}, task->keys);
}

ROUTINE void describe_panel(const far_cpu_plan *plan, const far_cpu_task *task, int64_t first_row, row_panel *panel) {
  const far_forward_args *args = plan->args;
  const bool drops = has_dropout(args);
  panel->rows = span_overlap(span_at(first_row, PANEL_ROWS), task->rows);
  panel->positions = (far_span){row_position(plan, panel->rows.begin), row_position(plan, panel->rows.end - 1) + 1};
  panel->keys = keys_for_rows(plan, task, panel->rows);
  panel->width = divide_up(span_length(panel->rows), LANES);
  panel->surveys = surveys_of_panel(plan, task, first_row / PANEL_ROWS);
  panel->blocks_differ = false;
  for (int i = 0; i < panel->width * LANES; i++) {
    const int64_t row = min_of(first_row + i, panel->rows.end - 1);
    const token_place place = place_of_row(plan, &task->sequence, task->heads.begin, row);
    panel->row_positions[i / LANES][i % LANES] = (int32_t)row_position(plan, row);
    panel->places[i] = place;
    panel->slopes[i / LANES][i % LANES] = alibi_slope(args, place);
    panel->mask_rows[i] = mask_row(&args->mask, place);
    panel->block_rows[i] = block_mask_row(&args->block_mask, place);
    panel->blocks_differ |= panel->block_rows[i] != panel->block_rows[0];
    if (drops) set_lane_seed(&panel->seeds[i / LANES], i % LANES, seed_of_row(args, place));
  }
}

/* Turns the v-th vector of `vectors * LANES` lines into [LANES, vectors]. */
INLINE void transpose_to_rows(vec *rows, panel_line *lines, int64_t v, int64_t vectors) {
  for (int64_t part = 0; part < vectors; part++) {
    vec block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) block[i] = lines[part * LANES + i][v];
    vec_transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) rows[i * vectors + part] = block[i];
  }
}

#if !defined(BYTE_QUADS)
/* Fills the v-th vector of each line with a word of LANES tokens. It writes word_vectors(size) * LANES lines. */
ROUTINE void load_transposed(panel_line *lines, int64_t v, const char *const *tokens, int32_t dtype, int64_t size) {
  for (int64_t part = 0; part < word_vectors(size); part++) {
    vec block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) block[i] = load_words(tokens[i], dtype, part, size);
    vec_transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) lines[part * LANES + i][v] = block[i];
  }
}

/* Stages a head's keys of k or v page by page, as stage_keys does, or with `as_values` as stage_values does. */
INLINE void stage_tile_of(const far_forward_args *args, const far_cpu_task *task, const far_tensor *tensor,
                          far_span keys, staged_tile tile, bool as_values) {
  for (far_span left = keys; left.begin < left.end;) {
    const token_run run = tokens_of(args, tensor, &task->sequence, task->heads.begin, unbroken_keys(args, left));
    const int64_t done = left.begin - keys.begin;
    if (as_values) stage_values(tile.words + done / WORD_ELEMENTS * tile.pitch, tile.pitch, run);
    if (!as_values) stage_keys(tile.words + done * tile.pitch, tile.pitch, run);
    left.begin += run.count;
  }
}
#endif

/* result[key, row] = factor * the product of the row with each of `keys`, counted within a tile staged as keys. */
INLINE void multiply_by_keys(panel_line *result, panel_line *rows, int64_t width, staged_tile tile, far_span keys,
                             float factor) {
  panel_line factors;
  UNROLL for (int v = 0; v < PANEL_VECTORS; v++) factors[v] = vec_splat(factor);
  multiply(&(product){.result = (vec *)result,
                      .result_pitch = PANEL_VECTORS,
                      .words = (const float *)(tile.words + keys.begin * tile.pitch),
                      .line_pitch = tile.pitch * LANES,
                      .step_pitch = 1,
                      .vectors = (const vec *)rows,
                      .vector_pitch = PANEL_VECTORS,
                      .lines = span_length(keys),
                      .steps = divide_up(tile.head_size, WORD_ELEMENTS),
                      .width = width,
                      .factors = factors,
                      .units = factors});
}

/* sums[channel, row] = rescale[row] * itself + the weighted sum of `keys`, counted within a tile staged as values. */
INLINE void add_weighted_values(panel_line *sums, panel_line *weights, int64_t width, staged_tile tile, far_span keys,
                                const vec *rescale, const vec *units) {
  multiply(&(product){.result = (vec *)sums,
                      .result_pitch = PANEL_VECTORS,
                      .words = (const float *)(tile.words + keys.begin / WORD_ELEMENTS * tile.pitch),
                      .line_pitch = 1,
                      .step_pitch = tile.pitch * LANES,
                      .vectors = (const vec *)weights,
                      .vector_pitch = PANEL_VECTORS,
                      .lines = tile.head_size,
                      .steps = divide_up(span_length(keys), WORD_ELEMENTS),
                      .width = width,
                      .factors = rescale,
                      .units = units,
                      .accumulate = true});
}

ROUTINE void adjust_tile(score_rules rules, const row_panel *panel, panel_line *scores, far_span keys) {
  for (int64_t v = 0; v < panel->width; v++) {
    const vec slopes = panel->slopes[v];
    ivec distances = (int32_t)keys.begin - panel->row_positions[v];
    for (int64_t key = 0; key < span_length(keys); key++, distances += 1) {
      scores[key][v] = adjust_scores(&rules, scores[key][v], distances, slopes);
    }
  }
}

ROUTINE void hide_blocks(const far_mask *blocks, const row_panel *panel, panel_line *scores, far_span keys) {
  for (int64_t v = 0; v < panel->width; v++) {
    ivec shown = {0};
    for (int lane = 0; lane < LANES; lane++) {
      shown[lane] = -shows_key(blocks, panel->block_rows[v * LANES + lane], keys.begin);
    }
    for (int64_t key = 0; key < span_length(keys); key++) {
      scores[key][v] = vec_select(shown, scores[key][v], vec_splat(HIDDEN_SCORE));
    }
  }
}

/* Below, `biases` is the tile's staged mask, or NULL unless all rows share the mask. */
INLINE void prefetch_mask(const far_mask *mask, const key_biases *biases, const row_panel *panel, far_span keys) {
  if (applies_biases(panel->survey) && !biases) {
    prefetch_row_biases(mask, panel->mask_rows, span_length(panel->rows), keys);
  }
}

/* Applies the rules and the masks to scaled scores. */
INLINE void finish_scores(const score_rules *rules, const far_forward_args *args, const key_biases *biases,
                          const row_panel *panel, panel_line *scores, far_span keys) {
  if (needs_adjusting(rules, panel->positions, keys)) adjust_tile(*rules, panel, scores, keys);
  const bool biased = applies_biases(panel->survey);
  if (biased && biases) add_key_biases(scores, panel->width, biases, keys);
  if (biased && !biases) add_row_biases(scores, panel->width, &args->mask, panel->mask_rows, keys);
  if (panel->blocks_differ) hide_blocks(&args->block_mask, panel, scores, keys);
}

#endif
