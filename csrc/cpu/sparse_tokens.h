/* Reads one key head's tokens by their numbers, for sparse attention. Its head sizes are whole vectors. */
#ifndef FAR_CPU_SPARSE_TOKENS_H
#define FAR_CPU_SPARSE_TOKENS_H

#include "cpu/sparse_plan.h"
#include "cpu/tensors.h"

/* Its rows of q, or its keys of k or v. */
typedef struct head_side {
  const far_cpu_plan *plan;
  const far_tensor *tensor;
  far_cpu_side side;
  int64_t batch, key_head;
  int64_t tokens, token_bytes;
} head_side;

/* `head` counts through the batch. */
INLINE head_side side_of(const far_cpu_plan *plan, int64_t head, const far_tensor *tensor) {
  const far_forward_args *args = plan->args;
  const bool of_rows = tensor == &args->q;
  return (head_side){.plan = plan,
                     .tensor = tensor,
                     .side = of_rows ? FAR_CPU_ROWS : FAR_CPU_KEYS,
                     .batch = head / args->key_heads,
                     .key_head = head % args->key_heads,
                     .tokens = of_rows ? plan->rows : plan->keys,
                     .token_bytes = args->head_size * element_bytes(args->dtype)};
}

INLINE token_place place_of_token(const head_side *side, int64_t token) {
  if (side->side == FAR_CPU_KEYS) return (token_place){side->batch, token, side->key_head};
  return place_of_row(side->plan, &(far_sequence){.batch = side->batch}, side->key_head, token);
}

INLINE const char *token_of(const head_side *side, int64_t token) {
  return token_address(side->tensor, side->plan->args->dtype, place_of_token(side, token));
}

/* The mean of the tokens at these positions of an order, of which there is at least one. */
ROUTINE void average_tokens(vec *mean, const head_side *side, const int32_t *order, far_span positions) {
  const int64_t size = side->plan->args->head_size;
  const int32_t dtype = side->plan->args->dtype;
  const vec share = vec_splat(1 / (float)span_length(positions));
  for (int64_t v = 0; v < size / LANES; v++) mean[v] = vec_splat(0);
  for (int64_t i = positions.begin; i < positions.end; i++) prefetch_bytes(token_of(side, order[i]), side->token_bytes);
  for (int64_t i = positions.begin; i < positions.end; i++) {
    const char *token = token_of(side, order[i]);
    for (int64_t v = 0; v < size / LANES; v++) {
      mean[v] = vec_fma(load_elements(token, dtype, v * LANES, size), share, mean[v]);
    }
  }
}

#endif
