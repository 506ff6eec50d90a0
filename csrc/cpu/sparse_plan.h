/* Sparse attention in two jobs. Grouping orders each key head's rows and keys so that neighbours are alike, and
 * summarises its keys. Then tiles of rows choose their blocks and attend. The recipe's constants are in abi/blocks.h.
 *
 * All that affects a result follows from one head's own tensors, whatever the threads and the other heads. */
#ifndef FAR_CPU_SPARSE_PLAN_H
#define FAR_CPU_SPARSE_PLAN_H

#include "cpu/plan.h"

#define FAR_CPU_BLOCK_CLUSTERS (FAR_SPARSE_KEYS / FAR_CLUSTER)

typedef enum far_cpu_side { FAR_CPU_ROWS, FAR_CPU_KEYS, FAR_CPU_SIDES } far_cpu_side;

typedef struct far_cpu_order {
  int32_t *tokens; /* The numbers of rows or of keys: the protected ones, then the free ones. No hidden key is here. */
  far_span free;   /* Positions in `tokens`, up to its end. */
} far_cpu_order;

/* What grouping leaves of one key head. Blocks count from the start of the order, and those that hold a protected key
 * have no entries. */
typedef struct far_cpu_grouped_head {
  far_cpu_order orders[FAR_CPU_SIDES];
  char *mean_keys, *mean_values; /* [clusters, head_size] in the call's dtype. */
  float *block_keys;             /* [blocks, head_size]: each block's mean. */
  float *block_bonuses;          /* [blocks]: what its radius adds to its rank. */
} far_cpu_grouped_head;

/* A grouping task is one side of one head. An attending task is one of a head's blocks of rows. */
typedef struct far_cpu_sparse_plan {
  far_cpu_plan dense;          /* Of the whole batch. Its block_rows are whole tiles. */
  far_cpu_grouped_head *heads; /* [batch, key_heads] */
} far_cpu_sparse_plan;

far_status far_cpu_run_sparse(const far_forward_args *args, const char **kernel, far_error *error);

static inline far_span free_blocks(const far_cpu_grouped_head *head) {
  const far_span keys = head->orders[FAR_CPU_KEYS].free;
  return (far_span){divide_up(keys.begin, FAR_SPARSE_KEYS), divide_up(keys.end, FAR_SPARSE_KEYS)};
}

#endif
