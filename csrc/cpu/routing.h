/* Chooses the blocks of keys to which a tile of rows attends exactly. */
#ifndef FAR_CPU_ROUTING_H
#define FAR_CPU_ROUTING_H

#include <float.h>

#include "cpu/scratch.h"
#include "cpu/selection.h"
#include "cpu/sparse_tokens.h"

typedef struct routing_scratch {
  vec *mean_query;      /* [vectors of a token] */
  float *logits, *best; /* [free blocks]: for one cluster of rows, and the largest over the tile's clusters. */
  int32_t *ranks;       /* [free blocks] */
} routing_scratch;

INLINE routing_scratch carve_routing_scratch(const far_cpu_plan *plan, scratch_arena *arena) {
  const int64_t blocks = divide_up(plan->keys, FAR_SPARSE_KEYS);
  routing_scratch s = {.mean_query = carve(arena, plan->args->head_size, sizeof(float))};
  s.logits = carve(arena, blocks, sizeof(float));
  s.best = carve(arena, blocks, sizeof(float));
  s.ranks = carve(arena, blocks, sizeof(int32_t));
  return s;
}

/* A block counts by how near it comes to the cluster's best, since each row's weights add up to 1. */
INLINE void rank_for_cluster(const routing_scratch *s, const head_side *rows, const far_cpu_grouped_head *head,
                             far_span cluster) {
  const int64_t size = rows->plan->args->head_size;
  const far_span blocks = free_blocks(head);
  average_tokens(s->mean_query, rows, head->orders[FAR_CPU_ROWS].tokens, cluster);
  float largest = -FLT_MAX;
  for (int64_t i = 0; i < span_length(blocks); i++) {
    const char *key = (const char *)(head->block_keys + (blocks.begin + i) * size);
    vec sum = vec_splat(0);
    for (int64_t v = 0; v < size / LANES; v++) {
      sum = vec_fma(s->mean_query[v], load_elements(key, FAR_FLOAT32, v * LANES, size), sum);
    }
    s->logits[i] = rows->plan->args->softmax_scale * vec_sum_across(sum)[0] + head->block_bonuses[blocks.begin + i];
    if (s->logits[i] > largest) largest = s->logits[i];
  }
  for (int64_t i = 0; i < span_length(blocks); i++) {
    if (s->logits[i] - largest > s->best[i]) s->best[i] = s->logits[i] - largest;
  }
}

INLINE int64_t blocks_to_keep(float keep, int64_t blocks) {
  const float share = keep * (float)blocks;
  return max_of((int64_t)share + ((float)(int64_t)share < share), FAR_FEWEST_KEPT);
}

/* Sets `kept` for each of the head's blocks. `tile` holds positions in the order of its rows. */
ROUTINE void route_tile(bool *kept, const routing_scratch *s, const head_side *rows, const far_cpu_grouped_head *head,
                        far_span tile) {
  const far_span blocks = free_blocks(head);
  const int64_t count = span_length(blocks), wanted = blocks_to_keep(rows->plan->args->keep, count);
  for (int64_t block = 0; block < blocks.end; block++) kept[block] = true;
  if (tile.begin < head->orders[FAR_CPU_ROWS].free.begin || wanted >= count) return;

  for (int64_t i = 0; i < count; i++) s->best[i] = -FLT_MAX;
  for (int64_t first = tile.begin; first < tile.end; first += FAR_CLUSTER) {
    rank_for_cluster(s, rows, head, span_overlap(span_at(first, FAR_CLUSTER), tile));
  }
  if (head->orders[FAR_CPU_KEYS].free.end % FAR_SPARSE_KEYS) s->best[count - 1] = 1; /* No other is above 0. */
  for (int64_t i = 0; i < count; i++) s->ranks[i] = ranks_of(vec_splat(s->best[i]))[0];
  selection chosen = select_largest(s->ranks, count, wanted);
  for (int64_t i = 0; i < count; i++) kept[blocks.begin + i] = take(&chosen, s->ranks[i]);
}

#endif
