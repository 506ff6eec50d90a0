/* The online softmax of a task's panels, from their queries to their rows' states. */
#ifndef FAR_CPU_PANEL_SOFTMAX_H
#define FAR_CPU_PANEL_SOFTMAX_H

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
    load_transposed(panel->queries, v, tokens, args->dtype, args->head_size);
    panel->maximum[v] = vec_splat(INITIAL_MAXIMUM);
    panel->sum[v] = panel->rounded_sum[v] = vec_splat(0);
    for (int64_t i = 0; i < s->output_vectors * LANES; i++) panel->outputs[i][v] = vec_splat(0);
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

/* Call it for a panel's rows in order. The state lasts until the next call. */
INLINE row_state next_row_state(const tiled_scratch *s, const panel_state *panel, int64_t row) {
  const int64_t v = row / LANES, lane = row % LANES;
  if (lane == 0) transpose_to_rows(s->finished, panel->outputs, v, s->output_vectors);
  return (row_state){s->finished + lane * s->output_vectors, panel->maximum[v][lane], panel->sum[v][lane],
                     panel->rounded_sum[v][lane]};
}

#endif
