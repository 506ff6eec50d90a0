/* The first stage of sparse attention: orders one side of a key head, and summarises the keys. Its words are fp32.
 *
 * A token's features are its logits with landmarks, which are signed sums of sampled tokens of the other side. So the
 * distance between two keys' features estimates the RMS difference of their logits. */
#ifndef FAR_CPU_GROUPING_H
#define FAR_CPU_GROUPING_H

#include <math.h>

#include "cpu/kernels.h"
#include "cpu/multiply.h"
#include "cpu/ordering.h"
#include "cpu/scratch.h"
#include "cpu/sparse_tokens.h"

#define FEATURE_STEP 48 /* The tokens of one product. */
#define LANDMARK_DRAWS (FAR_FEATURES * FAR_LANDMARK_TERMS)

typedef struct grouping_scratch {
  ordering ordering;
  feature_row *landmarks; /* [head_size] */
  vec *staged;            /* [FEATURE_STEP, vectors of a token] */
  feature_row *products;  /* [FEATURE_STEP] */
} grouping_scratch;

INLINE grouping_scratch carve_grouping_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t tokens = max_of(plan->rows, plan->keys);
  grouping_scratch s = {0};
  s.ordering.features = carve(arena, tokens, sizeof(stored_features));
  s.ordering.ranks = carve(arena, tokens + LANES, sizeof(int32_t));
  s.ordering.samples = carve(arena, MOST_SAMPLES, sizeof(feature_row));
  s.landmarks = carve(arena, plan->args->head_size, sizeof(feature_row));
  s.staged = carve(arena, FEATURE_STEP * plan->args->head_size / LANES, sizeof(vec));
  s.products = carve(arena, FEATURE_STEP, sizeof(feature_row));
  return s;
}

ROUTINE size_t grouping_scratch_bytes(const far_cpu_sparse_plan *plan) {
  scratch_arena arena = {0};
  (void)carve_grouping_scratch(&plan->dense, &arena);
  return arena.used;
}

/* ---- Which tokens take part ---- */

typedef enum token_role { HIDDEN_TOKEN, PROTECTED_TOKEN, FREE_TOKEN } token_role;

INLINE token_role role_of(const head_side *side, int64_t token) {
  const far_forward_args *args = side->plan->args;
  if (side->side == FAR_CPU_ROWS) {
    return args->protected_queries && args->protected_queries[token / side->plan->group] ? PROTECTED_TOKEN : FREE_TOKEN;
  }
  const uint8_t *mask = args->mask.data;
  if (mask && !mask[side->batch * args->mask.batch_stride + token * args->mask.key_stride]) return HIDDEN_TOKEN;
  return args->protected_keys && args->protected_keys[token] ? PROTECTED_TOKEN : FREE_TOKEN;
}

/* Counts the tokens of a role, and lists them unless `list` is NULL. */
ROUTINE int64_t find_tokens(const head_side *side, token_role role, int32_t *list) {
  int64_t count = 0;
  for (int64_t token = 0; token < side->tokens; token++) {
    if (role_of(side, token) != role) continue;
    if (list) list[count] = (int32_t)token;
    count++;
  }
  return count;
}

/* ---- Features ---- */

/* The signs of a landmark of keys add up to 0, since a logit that all keys share says nothing about a query. */
INLINE float landmark_sign(far_cpu_side side, int64_t landmark, int64_t term, uint32_t random) {
  const uint32_t walsh_row = 1 + (uint32_t)landmark % (FAR_LANDMARK_TERMS - 1);
  return __builtin_parity(side == FAR_CPU_KEYS ? walsh_row & (uint32_t)term : random) ? -1.0F : 1.0F;
}

/* Draws one token from each of as many equal stretches of the side's `free_tokens` as there are terms. It walks the
 * tokens themselves, since another task is rearranging their order. */
ROUTINE void make_landmarks(const grouping_scratch *s, const head_side *side, int64_t free_tokens) {
  const far_forward_args *args = side->plan->args;
  const int64_t draws = LANDMARK_DRAWS;
  __builtin_memset(s->landmarks, 0, (size_t)args->head_size * sizeof(feature_row));
  for (int64_t draw = 0, token = -1, passed = 0; draw < draws; draw++) {
    const int64_t wanted = (draw * free_tokens + pseudo_random(draw) % free_tokens) / draws;
    while (passed <= wanted) passed += role_of(side, ++token) == FREE_TOKEN;
    /* Each term turns the landmarks, or one's tokens would lie at even steps, as a column of a picture does. */
    const int64_t term = draw / FAR_FEATURES, landmark = (draw + pseudo_random(2 * draws + term)) % FAR_FEATURES;
    const float sign = landmark_sign(side->side, landmark, term, pseudo_random(draws + draw));
    widen_token(s->staged, token_of(side, token), args->dtype, args->head_size);
    for (int64_t i = 0; i < args->head_size; i++) {
      ((float *)s->landmarks[i])[landmark] += sign * ((const float *)s->staged)[i];
    }
  }
}

ROUTINE void make_features(const grouping_scratch *s, const head_side *side, far_cpu_order order) {
  const far_forward_args *args = side->plan->args;
  feature_row factors;
  UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) factors[v] = vec_splat(args->softmax_scale / sqrtf(LANDMARK_DRAWS));
  for (int64_t first = order.free.begin; first < order.free.end; first += FEATURE_STEP) {
    const int64_t count = min_of(FEATURE_STEP, order.free.end - first);
    for (int64_t i = 0; i < count; i++) {
      const int64_t upcoming = min_of(first + i + PREFETCH_TOKENS, order.free.end - 1);
      prefetch_bytes(token_of(side, order.tokens[upcoming]), side->token_bytes);
      widen_token(s->staged + i * args->head_size / LANES, token_of(side, order.tokens[first + i]), args->dtype,
                  args->head_size);
    }
    multiply(&(product){.result = (vec *)s->products,
                        .result_pitch = FEATURE_VECTORS,
                        .words = (const float *)s->staged,
                        .line_pitch = args->head_size,
                        .step_pitch = 1,
                        .vectors = (const vec *)s->landmarks,
                        .vector_pitch = FEATURE_VECTORS,
                        .lines = count,
                        .steps = args->head_size,
                        .width = FEATURE_VECTORS,
                        .factors = factors});
    for (int64_t i = 0; i < count; i++) {
      halves *stored = s->ordering.features[order.tokens[first + i]];
      UNROLL for (int v = 0; v < FEATURE_VECTORS; v++) stored[v] = vec_to_fp16(s->products[i][v]);
    }
  }
}

/* ---- Summaries ---- */

INLINE float radius_bonus(const ordering *o, far_span block) {
  sample_features(o, block, span_length(block));
  vec largest = vec_splat(0x1p-40F); /* Keeps the logarithm finite. */
  for (int64_t i = 0; i < span_length(block); i++) {
    largest = vec_max(vec_sum_across(feature_product(o->samples[i], o->samples[i])), largest);
  }
  const float radius = sqrtf(largest[0]);
  return FAR_RADIUS_WEIGHT * radius + FAR_LOG_RADIUS_WEIGHT * logf(radius);
}

/* A ragged block is always kept, so the clusters that it lacks are never read. */
ROUTINE void summarise_block(const grouping_scratch *s, const head_side *keys, const head_side *values,
                             const far_cpu_grouped_head *head, int64_t index) {
  const int64_t size = keys->plan->args->head_size;
  const int32_t dtype = keys->plan->args->dtype;
  const far_cpu_order order = head->orders[FAR_CPU_KEYS];
  const far_span block = span_block(index, FAR_SPARSE_KEYS, order.free.end);
  for (int64_t cluster = block.begin / FAR_CLUSTER; cluster * FAR_CLUSTER < block.end; cluster++) {
    const far_span members = span_block(cluster, FAR_CLUSTER, block.end);
    average_tokens(s->staged, keys, order.tokens, members);
    store_token(head->mean_keys + cluster * keys->token_bytes, dtype, size, s->staged, 1);
    average_tokens(s->staged, values, order.tokens, members);
    store_token(head->mean_values + cluster * values->token_bytes, dtype, size, s->staged, 1);
  }
  average_tokens(s->staged, keys, order.tokens, block);
  store_token((char *)(head->block_keys + index * size), FAR_FLOAT32, size, s->staged, 1);
  head->block_bonuses[index] = radius_bonus(&s->ordering, block);
}

/* Without free tokens on both sides every tile keeps every block, and needs neither an order nor summaries. */
ROUTINE void run_grouping_task(const void *context, int64_t index, void *memory) {
  const far_cpu_sparse_plan *plan = context;
  const far_forward_args *args = plan->dense.args;
  const int64_t head_index = index / FAR_CPU_SIDES;
  const bool of_keys = index % FAR_CPU_SIDES == FAR_CPU_KEYS;
  const head_side own = side_of(&plan->dense, head_index, of_keys ? &args->k : &args->q);
  const head_side other = side_of(&plan->dense, head_index, of_keys ? &args->q : &args->k);
  far_cpu_grouped_head *head = &plan->heads[head_index];
  far_cpu_order *order = &head->orders[own.side];

  const int64_t first_free = find_tokens(&own, PROTECTED_TOKEN, order->tokens);
  order->free = span_at(first_free, find_tokens(&own, FREE_TOKEN, order->tokens + first_free));
  const int64_t free_others = find_tokens(&other, FREE_TOKEN, NULL);
  if (span_length(order->free) == 0 || free_others == 0) return;

  grouping_scratch s = carve_grouping_scratch(&plan->dense, &(scratch_arena){.memory = memory});
  s.ordering.tokens = order->tokens;
  s.ordering.unit = of_keys ? FAR_SPARSE_KEYS : FAR_SPARSE_ROWS;
  make_landmarks(&s, &other, free_others);
  make_features(&s, &own, *order);
  order_range(&s.ordering, order->free);
  if (!of_keys) return;
  const head_side values = side_of(&plan->dense, head_index, &args->v);
  const far_span blocks = free_blocks(head);
  for (int64_t block = blocks.begin; block < blocks.end; block++) summarise_block(&s, &own, &values, head, block);
}

#define GROUPING_KERNEL {.scratch_bytes = grouping_scratch_bytes, .run_task = run_grouping_task}

#endif
