/* The kernel for few rows, whose time goes into reading K and V.
 *
 * Lanes run along the head in both products, and along the keys in the softmax. A task takes a short tile of keys
 * through all its heads before the next, and prefetches one step ahead. */
#ifndef FAR_CPU_DECODE_H
#define FAR_CPU_DECODE_H

#include "cpu/mask.h"
#include "cpu/multiply.h"
#include "cpu/results.h"
#include "cpu/scores.h"
#include "cpu/scratch.h"

#define DECODE_KEYS 16 /* Tiles start at multiples of it, so none straddles pages or a mask's blocks. */
#define DECODE_VECTORS (DECODE_KEYS / LANES)

typedef struct decode_row {
  vec maximum; /* The same in every lane. */
  vec sum;     /* Spread over the lanes. */
  float slope;
  int32_t position;
  const char *mask, *blocks; /* Its rows of the two masks, or NULL. */
  far_row_seed seed;
} decode_row;

typedef struct decode_scratch {
  int64_t key_width, value_width; /* The vectors of one token. */
  int64_t tile_vectors;
  decode_row *rows;   /* [heads, rows] */
  vec *queries;       /* [heads, rows, key_width] */
  vec *outputs;       /* [heads, rows, value_width] */
  vec *tile;          /* [DECODE_KEYS, key_width] of keys, then [DECODE_KEYS, value_width] of values. */
  vec *probabilities; /* [rows, DECODE_VECTORS]; with a mask, first its biases. */
  vec *ones;          /* [value_width] */
} decode_scratch;

INLINE decode_scratch carve_decode_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t rows = plan->block_heads * plan->rows;
  decode_scratch s = {.key_width = divide_up(plan->args->head_size, LANES),
                      .value_width = divide_up(plan->args->value_head_size, LANES)};
  s.tile_vectors = DECODE_KEYS * max_of(s.key_width, s.value_width);
  s.rows = carve(arena, rows, sizeof(decode_row));
  s.queries = carve(arena, rows * s.key_width, sizeof(vec));
  s.outputs = carve(arena, rows * s.value_width, sizeof(vec));
  s.tile = carve(arena, s.tile_vectors, sizeof(vec));
  s.probabilities = carve(arena, plan->rows * DECODE_VECTORS, sizeof(vec));
  s.ones = carve(arena, s.value_width, sizeof(vec));
  return s;
}

ROUTINE size_t decode_scratch_bytes(const far_cpu_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_decode_scratch(plan, &arena);
  return arena.used;
}

INLINE void start_decode(const far_cpu_plan *plan, const far_cpu_task *task, const decode_scratch *s) {
  const far_forward_args *args = plan->args;
  int64_t slot = 0;
  for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
    for (int64_t row = 0; row < plan->rows; row++, slot++) {
      const token_place place = place_of_row(plan, &task->sequence, head, row);
      const char *query = token_address(&args->q, args->dtype, place);
      widen_token(s->queries + slot * s->key_width, query, args->dtype, args->head_size);
      s->rows[slot] = (decode_row){.maximum = vec_splat(INITIAL_MAXIMUM),
                                   .slope = alibi_slope(args, place),
                                   .position = (int32_t)row_position(plan, row),
                                   .mask = mask_row(&args->mask, place),
                                   .blocks = block_mask_row(&args->block_mask, place)};
      if (has_dropout(args)) s->rows[slot].seed = seed_of_row(args, place);
    }
  }
  for (int64_t i = 0; i < slot * s->value_width; i++) s->outputs[i] = vec_splat(0);
  for (int64_t i = 0; i < s->tile_vectors; i++) s->tile[i] = vec_splat(0);
  for (int64_t i = 0; i < s->value_width; i++) s->ones[i] = vec_splat(1);
}

INLINE void finish_decode(const far_cpu_plan *plan, const far_cpu_task *task, const decode_scratch *s) {
  int64_t slot = 0;
  for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
    for (int64_t row = 0; row < plan->rows; row++, slot++) {
      const decode_row *state = &s->rows[slot];
      const float sum = vec_sum_across(state->sum)[0];
      finish_row(plan, task, head, row, (row_state){s->outputs + slot * s->value_width, state->maximum[0], sum, sum});
    }
  }
}

/* The products of a query with LANES staged keys, one in each lane. */
INLINE vec dot_keys(const vec *query, const vec *keys, int64_t width) {
  vec sums[LANES];
  UNROLL for (int key = 0; key < LANES; key++) sums[key] = query[0] * keys[key * width];
  for (int64_t v = 1; v < width; v++) {
    UNROLL for (int key = 0; key < LANES; key++) sums[key] = vec_fma(query[v], keys[key * width + v], sums[key]);
  }
  return vec_row_sums(sums);
}

/* Scores one row against the staged keys and takes an online-softmax step. */
INLINE void weigh_keys(const far_forward_args *args, const score_rules *rules, const decode_scratch *s, int64_t slot,
                       far_span keys, vec *probabilities) {
  decode_row *row = &s->rows[slot];
  const bool adjust = needs_adjusting(rules, span_at(row->position, 1), keys);
  const vec *query = s->queries + slot * s->key_width;
  vec maximum = row->maximum;
  for (int64_t v = 0; v < DECODE_VECTORS; v++) {
    const ivec numbers = lane_numbers() + (int32_t)(keys.begin + v * LANES);
    vec scores = dot_keys(query, s->tile + v * LANES * s->key_width, s->key_width) * args->softmax_scale;
    if (adjust) scores = adjust_scores(rules, scores, numbers - row->position, vec_splat(row->slope));
    if (row->mask || row->blocks) scores = add_biases(scores, probabilities[v]);
    probabilities[v] = vec_select(numbers < (int32_t)keys.end, scores, vec_splat(HIDDEN_SCORE));
    maximum = vec_max(probabilities[v], maximum);
  }

  maximum = vec_max_across(maximum);
  if (maximum[0] > row->maximum[0]) {
    const vec rescale = vec_exp(row->maximum - maximum);
    for (int64_t v = 0; v < s->value_width; v++) s->outputs[slot * s->value_width + v] *= rescale;
    row->sum *= rescale;
    row->maximum = maximum;
  }
  for (int64_t v = 0; v < DECODE_VECTORS; v++) {
    probabilities[v] = vec_exp(probabilities[v] - row->maximum);
    row->sum += probabilities[v];
  }
}

ROUTINE void stage_tile(const far_forward_args *args, const far_tensor *tensor, const decode_scratch *s,
                        const far_sequence *sequence, int64_t head, far_span keys, int64_t next_head,
                        far_span next_keys) {
  const int64_t width = tensor == &args->v ? s->value_width : s->key_width;
  widen_tokens(s->tile, width, tokens_of(args, tensor, sequence, head, keys),
               tokens_of(args, tensor, sequence, next_head, next_keys));
}

/* Tells whether any row sees any of the keys. It is apart from weigh_keys, where a call to gather_biases would spill
 * registers even without a mask. */
ROUTINE bool stage_biases(const far_cpu_plan *plan, const decode_scratch *s, int64_t slot, far_span keys) {
  ivec visible = {0};
  for (int64_t i = 0; i < plan->rows; i++) {
    const decode_row *row = &s->rows[slot + i];
    const bool shown = !row->blocks || shows_key(&plan->args->block_mask, row->blocks, keys.begin);
    for (int64_t v = 0; v < DECODE_VECTORS; v++) {
      const far_span left = {keys.begin + v * LANES, keys.end};
      vec biases = vec_splat(shown ? 0 : HIDDEN_SCORE);
      if (shown && row->mask) biases = load_biases(&plan->args->mask, row->mask, left);
      s->probabilities[i * DECODE_VECTORS + v] = biases;
      visible |= (biases != HIDDEN_SCORE) & (lane_numbers() < (int32_t)span_length(left));
    }
  }
  return any_lane(visible);
}

ROUTINE void drop_keys(const far_cpu_plan *plan, const decode_scratch *s, int64_t slot, far_span keys) {
  const uint32_t threshold = far_dropout_threshold(plan->args);
  for (int64_t row = 0; row < plan->rows; row++) {
    lane_seeds seeds;
    for (int lane = 0; lane < LANES; lane++) set_lane_seed(&seeds, lane, s->rows[slot + row].seed);
    for (int64_t v = 0; v < DECODE_VECTORS; v++) {
      vec *probabilities = &s->probabilities[row * DECODE_VECTORS + v];
      const ivec numbers = lane_numbers() + (int32_t)(keys.begin + v * LANES);
      *probabilities = keep(kept_lanes(&seeds, numbers, threshold), *probabilities);
    }
  }
}

ROUTINE void run_decode_task(const far_cpu_plan *plan, const far_cpu_task *task, void *memory) {
  const far_forward_args *args = plan->args;
  const score_rules rules = score_rules_of(args);
  const decode_scratch s = carve_decode_scratch(plan, &(scratch_arena){.memory = memory});
  const far_span keys = span_overlap(visible_keys(plan, task->rows), task->keys);
  const bool drops = has_dropout(args), masked = args->mask.data || args->block_mask.data;

  start_decode(plan, task, &s);
  for (int64_t key = round_down(keys.begin, DECODE_KEYS); key < keys.end; key += DECODE_KEYS) {
    const far_span tile = span_overlap(span_at(key, DECODE_KEYS), keys);
    for (int64_t head = task->heads.begin; head < task->heads.end; head++) {
      const int64_t slot = (head - task->heads.begin) * plan->rows;
      const bool last = head + 1 == task->heads.end;
      const int64_t next_head = last ? task->heads.begin : head + 1;
      const far_span next_tile = last ? span_overlap(span_at(tile.end, DECODE_KEYS), keys) : tile;

      if (masked && !stage_biases(plan, &s, slot, tile)) continue;
      stage_tile(args, &args->k, &s, &task->sequence, head, tile, next_head, next_tile);
      for (int64_t row = 0; row < plan->rows; row++) {
        weigh_keys(args, &rules, &s, slot + row, tile, s.probabilities + row * DECODE_VECTORS);
      }
      if (drops) drop_keys(plan, &s, slot, tile);
      stage_tile(args, &args->v, &s, &task->sequence, head, tile, next_head, next_tile);
      multiply(&(product){.result = s.outputs + slot * s.value_width,
                          .result_pitch = s.value_width,
                          .words = (const float *)s.probabilities,
                          .line_pitch = DECODE_KEYS,
                          .step_pitch = 1,
                          .vectors = s.tile,
                          .vector_pitch = s.value_width,
                          .lines = plan->rows,
                          .steps = span_length(tile),
                          .width = s.value_width,
                          .factors = s.ones,
                          .accumulate = true});
    }
  }
  finish_decode(plan, task, &s);
}

#define DECODE_KERNEL(isa) \
  [FAR_CPU_DECODE] = {FAR_CPU_KERNEL_NAMES("decode_" isa), decode_scratch_bytes, run_decode_task, merge_splits, 0}

#endif
