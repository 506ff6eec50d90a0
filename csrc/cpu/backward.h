/* The backward kernel.
 *
 * With P the probabilities, recomputed from the LSE, and delta = sum(dO * O) - dLSE for each row:
 *   dS = P * (dO V' - delta),  dQ = scale * dS K,  dK = scale * dS' Q,  dV = P' dO.
 * A task stages a block of rows, and takes it through every tile of keys. dQ sums over the tiles in order, and dK and
 * dV over strips of rows in order, in fp32. So it does not matter which task makes which gradient. */
#ifndef FAR_CPU_BACKWARD_H
#define FAR_CPU_BACKWARD_H

#include "cpu/panel.h"
#include "cpu/skipping.h"

#define STRIP_ROWS FAR_CPU_ROW_GRAIN
#define STRIP_PANELS (STRIP_ROWS / PANEL_ROWS)

/* One key's P or dS for a strip, as words of rows. The padding spreads a column over all cache sets. */
typedef float strip_line[STRIP_ROWS / WORD_ELEMENTS + CACHE_LINE / sizeof(float)];

typedef struct gradient_panel {
  panel_line lse, lse_remainder, delta;
  row_panel layout;
  panel_line *queries, *out_gradients; /* [words of the head] */
  panel_line *q_sums;                  /* [head_size] */
} gradient_panel;

/* What makes dK, or dV. */
typedef struct key_gradient {
  strip_line *weights; /* [key tile]: dS, or P after dropout. */
  staged_tile rows;    /* The block's Q, or dO, staged as values. */
  int64_t width;       /* The vectors of one token. */
  vec *sums;           /* [the task's keys, width] */
} key_gradient;

typedef struct backward_scratch {
  gradient_panel *panels;
  panel_line *queries, *out_gradients, *q_sums; /* Of all panels. */
  panel_line *outputs;                          /* Of one. */
  /* [key tile]. Words of dS replace the scores in place. */
  panel_line *scores, *probability_gradients, *cap_derivatives;
  staged_tile keys, values, keys_as_values; /* The first two are staged as keys. */
  key_gradient k, v;
  key_biases *biases; /* NULL unless all rows share the mask. */
  vec *finished;      /* [LANES, k.width] */
  vec *ones;          /* As wide as any product. */
} backward_scratch;

#define ONES (FAR_MAX_BACKWARD_HEAD_SIZE / LANES)

INLINE key_gradient carve_key_gradient(const far_cpu_plan *plan, scratch_arena *arena, int64_t head_size) {
  key_gradient gradient = {.width = divide_up(head_size, LANES)};
  gradient.weights = carve(arena, FAR_CPU_KEY_TILE, sizeof(strip_line));
  gradient.rows = carve_as_values(arena, plan->block_rows, head_size);
  gradient.sums = carve(arena, min_of(plan->split_keys, plan->keys) * gradient.width, sizeof(vec));
  return gradient;
}

INLINE backward_scratch carve_backward_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t panels = plan->block_rows / PANEL_ROWS;
  const int64_t size = plan->args->head_size, value_size = plan->args->value_head_size;
  backward_scratch s = {.panels = carve(arena, panels, sizeof(gradient_panel))};
  s.queries = carve(arena, panels * word_vectors(size) * LANES, sizeof(panel_line));
  s.out_gradients = carve(arena, panels * word_vectors(value_size) * LANES, sizeof(panel_line));
  s.q_sums = carve(arena, panels * round_up(size, LANES), sizeof(panel_line));
  s.outputs = carve(arena, word_vectors(value_size) * LANES, sizeof(panel_line));
  s.scores = carve(arena, FAR_CPU_KEY_TILE, sizeof(panel_line));
  s.probability_gradients = carve(arena, FAR_CPU_KEY_TILE, sizeof(panel_line));
  s.cap_derivatives = carve(arena, FAR_CPU_KEY_TILE, sizeof(panel_line));
  s.keys = carve_as_keys(arena, FAR_CPU_KEY_TILE, size);
  s.values = carve_as_keys(arena, FAR_CPU_KEY_TILE, value_size);
  s.keys_as_values = WORD_ELEMENTS == 1 ? s.keys : carve_as_values(arena, FAR_CPU_KEY_TILE, size);
  s.k = carve_key_gradient(plan, arena, size);
  s.v = carve_key_gradient(plan, arena, value_size);
  if (is_key_mask(plan)) s.biases = carve(arena, 1, sizeof(key_biases));
  s.finished = carve(arena, LANES * s.k.width, sizeof(vec));
  s.ones = carve(arena, ONES, sizeof(vec));
  return s;
}

ROUTINE size_t backward_scratch_bytes(const far_cpu_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_backward_scratch(plan, &arena);
  return arena.used;
}

/* ---- A block's rows ---- */

/* A head's tokens are usually too far apart for the processor to foresee. */
INLINE void prefetch_rows(const far_tensor *tensor, int32_t dtype, int64_t size, const row_panel *panel) {
  for (int64_t row = 0; row < span_length(panel->rows); row++) {
    prefetch_bytes(token_address(tensor, dtype, panel->places[row]), size * element_bytes(dtype));
  }
}

/* The tokens of a vector of rows. A row that saw no key, or a lane past the last row, reads as zeros: whatever its
 * tensors hold, it adds nothing to dK and dV. */
typedef struct lane_tokens {
  const char *q[LANES], *out[LANES], *out_remainder[LANES], *out_gradient[LANES];
} lane_tokens;

/* Also fills the v-th vector of the LSE and its remainder, and of delta with -dLSE. */
INLINE void find_rows(const far_cpu_plan *plan, gradient_panel *panel, int64_t v, lane_tokens *tokens) {
  static const float zeros[FAR_MAX_BACKWARD_HEAD_SIZE];
  const far_forward_args *args = plan->args;
  const far_backward_args *gradients = plan->gradients;
  for (int lane = 0; lane < LANES; lane++) {
    const token_place place = panel->layout.places[v * LANES + lane];
    const int64_t index = lse_index(args, place);
    const bool live = v * LANES + lane < span_length(panel->layout.rows) && args->lse[index] != __builtin_inff();
    tokens->q[lane] = live ? token_address(&args->q, args->dtype, place) : (const char *)zeros;
    tokens->out[lane] = live ? token_address(&args->out, args->dtype, place) : (const char *)zeros;
    tokens->out_remainder[lane] = live && args->out_remainder ? out_remainder_of(args, index) : (const char *)zeros;
    tokens->out_gradient[lane] =
        live ? token_address(&gradients->out_gradient, args->dtype, place) : (const char *)zeros;
    panel->lse[v][lane] = live ? args->lse[index] : __builtin_inff();
    panel->lse_remainder[v][lane] = live && args->lse_remainder ? args->lse_remainder[index] : 0;
    panel->delta[v][lane] = live && gradients->lse_gradient ? -gradients->lse_gradient[index] : 0;
  }
}

/* `first_row` counts within the block. */
ROUTINE void stage_rows(staged_tile rows, int64_t first_row, const char *const *tokens, int32_t dtype) {
  for (int lane = 0; lane < LANES; lane += WORD_ELEMENTS) {
    stage_value_word(rows.words + (first_row + lane) / WORD_ELEMENTS * rows.pitch, tokens + lane, dtype,
                     rows.head_size);
  }
}

/* The v-th vector of dO times `tokens`, summed in the order of dO V'. */
ROUTINE vec times_out_gradients(const far_forward_args *args, const backward_scratch *s, const gradient_panel *panel,
                                int64_t v, const char *const *tokens) {
  load_transposed(s->outputs, v, tokens, args->dtype, args->value_head_size);
  vec sum = vec_splat(0);
  for (int64_t word = 0; word * WORD_ELEMENTS < args->value_head_size; word++) {
    sum = multiply_words(s->outputs[word][v], panel->out_gradients[word][v], sum);
  }
  return sum;
}

ROUTINE void start_gradient_panel(const far_cpu_plan *plan, const far_cpu_task *block, const backward_scratch *s,
                                  int64_t index) {
  const int32_t dtype = plan->args->dtype;
  const int64_t size = plan->args->head_size, value_size = plan->args->value_head_size;
  gradient_panel *panel = &s->panels[index];
  describe_panel(plan, block, block->rows.begin + index * PANEL_ROWS, &panel->layout);
  prefetch_rows(&plan->args->q, dtype, size, &panel->layout);
  prefetch_rows(&plan->gradients->out_gradient, dtype, value_size, &panel->layout);
  prefetch_rows(&plan->args->out, dtype, value_size, &panel->layout);
  panel->queries = s->queries + index * word_vectors(size) * LANES;
  panel->out_gradients = s->out_gradients + index * word_vectors(value_size) * LANES;
  panel->q_sums = s->q_sums + index * s->k.width * LANES;

  for (int64_t v = 0; v < panel->layout.width; v++) {
    lane_tokens tokens;
    find_rows(plan, panel, v, &tokens);
    load_transposed(panel->queries, v, tokens.q, dtype, size);
    measure_queries(plan->args, &panel->layout, panel->queries, v);
    load_transposed(panel->out_gradients, v, tokens.out_gradient, dtype, value_size);
    if (plan->args->out_remainder)
      panel->delta[v] += times_out_gradients(plan->args, s, panel, v, tokens.out_remainder);
    panel->delta[v] += times_out_gradients(plan->args, s, panel, v, tokens.out);

    if (block->makes_q_gradient) {
      for (int64_t i = 0; i < s->k.width * LANES; i++) panel->q_sums[i][v] = vec_splat(0);
    }
    if (block->makes_kv_gradients) {
      stage_rows(s->k.rows, index * PANEL_ROWS + v * LANES, tokens.q, dtype);
      stage_rows(s->v.rows, index * PANEL_ROWS + v * LANES, tokens.out_gradient, dtype);
    }
  }
}

/* A sink is a key whose value is 0, so its dS is -P delta. */
INLINE void write_sink_gradient(const far_cpu_plan *plan, const gradient_panel *panel, int64_t row) {
  const token_place place = panel->layout.places[row];
  const int64_t v = row / LANES, lane = row % LANES;
  const float gap = plan->args->sinks[place.head] - panel->lse[v][lane] - panel->lse_remainder[v][lane];
  plan->gradients->sink_gradients[lse_index(plan->args, place)] = -vec_exp(vec_splat(gap))[0] * panel->delta[v][lane];
}

ROUTINE void write_q_gradient(const far_cpu_plan *plan, const backward_scratch *s, const gradient_panel *panel) {
  const far_forward_args *args = plan->args;
  prefetch_rows(&plan->gradients->q_gradient, args->dtype, args->head_size, &panel->layout);
  for (int64_t row = 0; row < span_length(panel->layout.rows); row++) {
    if (row % LANES == 0) transpose_to_rows(s->finished, panel->q_sums, row / LANES, s->k.width);
    store_token(token_address(&plan->gradients->q_gradient, args->dtype, panel->layout.places[row]), args->dtype,
                args->head_size, s->finished + row % LANES * s->k.width, args->softmax_scale);
    if (args->sinks) write_sink_gradient(plan, panel, row);
  }
}

/* ---- A panel and a tile ---- */

ROUTINE void cap_tile(score_rules rules, const backward_scratch *s, int64_t width, int64_t keys) {
  panel_line *scores = s->scores, *derivatives = s->cap_derivatives;
  for (int64_t v = 0; v < width; v++) {
    for (int64_t key = 0; key < keys; key++) {
      const vec capped = cap_scores(&rules, scores[key][v]), ratio = capped * rules.inverse_softcap;
      scores[key][v] = capped;
      derivatives[key][v] = vec_fma(-ratio, ratio, vec_splat(1));
    }
  }
}

/* A key whose score is this close to the LSE has all of its row's weight. Unless the LSE has a gradient its dS is then
 * 0, where the formula would leave delta's rounding error. */
INLINE float sole_key_gap(const far_cpu_plan *plan) { return plan->gradients->lse_gradient ? -1 : 0; }

/* Turns the scores into words of dS, and copies dS and P into the strip's lines, from `first_line` and `first_row`.
 * `drops` and `capped` are constants. */
INLINE void differentiate(const far_cpu_plan *plan, const backward_scratch *s, const gradient_panel *panel,
                          far_span keys, int64_t first_line, int64_t first_row, bool drops, bool capped) {
  const far_forward_args *args = plan->args;
  const vec sole_gap = vec_splat(sole_key_gap(plan));
  panel_line *scores = s->scores, *products = s->probability_gradients, *derivatives = s->cap_derivatives;
  strip_line *k_weights = s->k.weights + first_line, *v_weights = s->v.weights + first_line;
  const uint32_t threshold = far_dropout_threshold(args);
  const int64_t count = span_length(keys);
  for (int64_t v = 0; v < panel->layout.width; v++) {
    const vec lse = panel->lse[v], remainder = panel->lse_remainder[v], delta = panel->delta[v];
    const lane_seeds seeds = drops ? panel->layout.seeds[v] : (lane_seeds){0};
    const int64_t column = (first_row + v * LANES) / WORD_ELEMENTS;
    for (int64_t first = 0; first < count; first += WORD_ELEMENTS) {
      vec gradients[WORD_ELEMENTS] = {0};
      UNROLL for (int i = 0; i < WORD_ELEMENTS; i++) {
        const int64_t key = first + i;
        if (i > 0 && key == count) continue;
        const vec gap = vec_max(vec_splat(0), lse - scores[key][v] + remainder); /* Rounding may leave it below 0. */
        const vec probabilities = vec_exp(-gap);
        const ivec kept = drops ? kept_lanes(&seeds, (ivec){0} + (int32_t)(keys.begin + key), threshold) : ~(ivec){0};
        gradients[i] = keep(~(gap <= sole_gap), probabilities) * (keep(kept, products[key][v]) - delta);
        if (capped) gradients[i] *= derivatives[key][v];
        store_lanes_as_words(k_weights[key] + column, gradients[i]);
        store_lanes_as_words(v_weights[key] + column, keep(kept, probabilities));
      }
      scores[first / WORD_ELEMENTS][v] = probability_words(gradients);
    }
  }
}

/* `keys` are those of `staged` that the panel sees. The strip has a line for each staged key. */
ROUTINE void differentiate_panel(const far_cpu_plan *plan, const far_cpu_task *block, const backward_scratch *s,
                                 int64_t index, far_span staged, far_span keys) {
  const far_forward_args *args = plan->args;
  const gradient_panel *panel = &s->panels[index];
  const int64_t width = panel->layout.width, first_row = index % STRIP_PANELS * PANEL_ROWS;
  const far_span in_tile = span_at(keys.begin - staged.begin, span_length(keys));
  score_rules rules = score_rules_of(args);
  const bool drops = has_dropout(args), capped = rules.softcap > 0;

  prefetch_mask(&args->mask, s->biases, &panel->layout, keys);
  multiply_by_keys(s->probability_gradients, panel->out_gradients, width, s->values, in_tile, kept_scale(args));
  multiply_by_keys(s->scores, panel->queries, width, s->keys, in_tile, args->softmax_scale);
  if (capped) cap_tile(rules, s, width, span_length(keys));
  rules.softcap = 0;
  finish_scores(&rules, args, s->biases, &panel->layout, s->scores, keys);

  if (!drops && !capped) differentiate(plan, s, panel, keys, in_tile.begin, first_row, false, false);
  if (!drops && capped) differentiate(plan, s, panel, keys, in_tile.begin, first_row, false, true);
  if (drops && !capped) differentiate(plan, s, panel, keys, in_tile.begin, first_row, true, false);
  if (drops && capped) differentiate(plan, s, panel, keys, in_tile.begin, first_row, true, true);
  if (block->makes_q_gradient)
    add_weighted_values(panel->q_sums, s->scores, width, s->keys_as_values, in_tile, s->ones, NULL);
}

/* ---- A strip and a tile ---- */

/* Zeroes a panel's part of these lines of the strip. */
INLINE void clear_weights(const backward_scratch *s, int64_t index, far_span lines) {
  const int64_t words = PANEL_ROWS / WORD_ELEMENTS, column = index % STRIP_PANELS * words;
  for (int64_t line = lines.begin; line < lines.end; line++) {
    __builtin_memset(s->k.weights[line] + column, 0, words * sizeof(float));
    __builtin_memset(s->v.weights[line] + column, 0, words * sizeof(float));
  }
}

/* `rows` count within the block, `lines` within the staged tile, and `first_sum` within the task's keys. */
INLINE void add_strip(const key_gradient *gradient, far_span rows, far_span lines, int64_t first_sum, const vec *ones) {
  multiply(&(product){.result = gradient->sums + first_sum * gradient->width,
                      .result_pitch = gradient->width,
                      .words = gradient->weights[lines.begin],
                      .line_pitch = sizeof(strip_line) / sizeof(float),
                      .step_pitch = 1,
                      .vectors = gradient->rows.words + rows.begin / WORD_ELEMENTS * gradient->rows.pitch,
                      .vector_pitch = gradient->rows.pitch,
                      .lines = span_length(lines),
                      .steps = divide_up(span_length(rows), WORD_ELEMENTS),
                      .width = gradient->width,
                      .factors = ones,
                      .accumulate = true});
}

/* `rows` count within the block. */
INLINE void differentiate_strip(const far_cpu_plan *plan, const far_cpu_task *block, const backward_scratch *s,
                                far_span rows, far_span staged) {
  const far_span panels = {rows.begin / PANEL_ROWS, divide_up(rows.end, PANEL_ROWS)};
  const far_span seen = {s->panels[panels.begin].layout.keys.begin, s->panels[panels.end - 1].layout.keys.end};
  bool taken = false;
  for (int64_t i = panels.begin; i < panels.end; i++) taken |= s->panels[i].layout.survey != HIDES_ALL;
  if (!taken) return;
  const far_span keys = span_overlap(seen, staged);
  const far_span lines = span_at(keys.begin - staged.begin, span_length(keys));

  for (int64_t i = panels.begin; i < panels.end; i++) {
    const row_panel *layout = &s->panels[i].layout;
    const far_span own = layout->survey != HIDES_ALL ? span_overlap(layout->keys, keys) : span_at(0, 0);
    if (block->makes_kv_gradients && span_length(own) < span_length(keys)) clear_weights(s, i, lines);
    if (span_length(own) > 0) differentiate_panel(plan, block, s, i, staged, own);
  }
  if (!block->makes_kv_gradients) return;
  add_strip(&s->k, rows, lines, keys.begin - block->keys.begin, s->ones);
  add_strip(&s->v, rows, lines, keys.begin - block->keys.begin, s->ones);
}

/* ---- A task ---- */

/* Leaves each panel's survey, and tells whether any takes the tile. */
INLINE bool choose_gradient_panels(tile_offer offer, const backward_scratch *s, int64_t panels) {
  bool any = false;
  for (gradient_panel *panel = s->panels; panel < s->panels + panels; panel++) {
    row_panel *layout = &panel->layout;
    const float survey = survey_panel(&offer, layout);
    const bool skips = is_faint(survey) && is_outweighed(&offer, layout, survey, panel->lse, panel->lse_remainder);
    layout->survey = skips ? HIDES_ALL : survey;
    any |= layout->survey != HIDES_ALL;
  }
  return any;
}

/* `block` is the task, narrowed to one block of its rows. */
ROUTINE void differentiate_block(const far_cpu_plan *plan, const far_cpu_task *block, const backward_scratch *s) {
  const far_forward_args *args = plan->args;
  const int64_t rows = span_length(block->rows), panels = divide_up(rows, PANEL_ROWS);
  const far_span keys = keys_for_rows(plan, block, block->rows);
  if (span_length(keys) == 0 && !block->makes_q_gradient) return;

  for (int64_t i = 0; i < panels; i++) start_gradient_panel(plan, block, s, i);
  for (int64_t key = round_down(keys.begin, plan->key_tile); key < keys.end; key += plan->key_tile) {
    const tile_offer offer = offer_tile(plan, block, s->biases, &s->panels[0].layout, key);
    if (!choose_gradient_panels(offer, s, panels)) continue;
    const far_span tile = span_overlap(offer.keys, keys);
    stage_tile_of(args, block, &args->k, tile, s->keys, false);
    stage_tile_of(args, block, &args->v, tile, s->values, false);
    if (WORD_ELEMENTS > 1 && block->makes_q_gradient)
      stage_tile_of(args, block, &args->k, tile, s->keys_as_values, true);
    for (int64_t strip = 0; strip * STRIP_ROWS < rows; strip++) {
      differentiate_strip(plan, block, s, span_block(strip, STRIP_ROWS, rows), tile);
    }
  }
  for (int64_t i = 0; block->makes_q_gradient && i < panels; i++) write_q_gradient(plan, s, &s->panels[i]);
}

ROUTINE void write_key_gradient(const far_forward_args *args, const far_cpu_task *task, const key_gradient *gradient,
                                const far_tensor *tensor, float factor) {
  token_run run = tokens_of(args, tensor, &task->sequence, task->heads.begin, task->keys);
  run.head_size = gradient->rows.head_size;
  const token_run upcoming = tokens_ahead(run);
  for (int64_t i = 0; i < run.count; i++) {
    if (i < upcoming.count) prefetch_token(upcoming, i);
    store_token((char *)run.first + i * run.stride, run.dtype, run.head_size, gradient->sums + i * gradient->width,
                factor);
  }
}

ROUTINE void run_backward_task(const far_cpu_plan *plan, const far_cpu_task *task, void *memory) {
  const far_forward_args *args = plan->args;
  const backward_scratch s = carve_backward_scratch(plan, &(scratch_arena){.memory = memory});
  for (int i = 0; i < ONES; i++) s.ones[i] = vec_splat(1);
  if (task->makes_kv_gradients) {
    __builtin_memset(s.k.sums, 0, (size_t)(span_length(task->keys) * s.k.width) * sizeof(vec));
    __builtin_memset(s.v.sums, 0, (size_t)(span_length(task->keys) * s.v.width) * sizeof(vec));
  }
  far_cpu_task block = *task;
  for (int64_t row = task->rows.begin; row < task->rows.end; row += plan->block_rows) {
    block.rows = span_overlap(span_at(row, plan->block_rows), task->rows);
    differentiate_block(plan, &block, &s);
  }
  if (!task->makes_kv_gradients) return;
  write_key_gradient(args, task, &s.k, &plan->gradients->k_gradient, args->softmax_scale);
  write_key_gradient(args, task, &s.v, &plan->gradients->v_gradient, kept_scale(args));
}

#define BACKWARD_KERNEL(isa)                                                                                    \
  [FAR_CPU_BACKWARD] = {FAR_CPU_KERNEL_NAMES("backward_" isa), backward_scratch_bytes, run_backward_task, NULL, \
                        PANEL_ROWS}

#endif
