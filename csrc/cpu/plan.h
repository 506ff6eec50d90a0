/* How batch entries of equal lengths are cut into tasks.
 *
 * The query heads that share a key head are folded into its rows: row = query * group + head in the group.
 * Under a block mask that differs between heads, each whole block of queries is taken head by head instead, so that a
 * panel skips all that its own head's mask hides.
 *
 * The thread count decides only how panels, tiles and heads are dealt into tasks. All that affects rounding (the
 * kernel, panels, key tiles and the forward pass's key splits) follows from the problem alone, so results do not depend
 * on the thread count. */
#ifndef FAR_CPU_PLAN_H
#define FAR_CPU_PLAN_H

#include "cpu/sequences.h"

/* A task's rows start at a multiple of this, which every instruction set's panel divides. */
#define FAR_CPU_ROW_GRAIN 64
/* The most keys of one step in the tiled and backward kernels. */
#define FAR_CPU_KEY_TILE 96
/* A row's softmax state in the partial results: its maximum and its two sums. */
#define FAR_CPU_STATE_FLOATS 3

typedef enum far_cpu_method {
  FAR_CPU_DECODE, /* Too few rows to fill vector lanes. */
  FAR_CPU_TILED,
  FAR_CPU_BACKWARD,
  FAR_CPU_METHODS,
} far_cpu_method;

typedef struct far_cpu_plan {
  const far_forward_args *args;
  const far_backward_args *gradients; /* NULL in a forward pass. */
  int64_t first_batch, batches;
  int64_t queries, keys; /* Of each entry. */
  int64_t group;         /* Query heads per key head. */
  int64_t rows;          /* Per key head. */
  int64_t unfolded_rows; /* The first rows, which are [block of queries, head in the group, query in the block]. */
  int64_t key_tile;      /* The keys of one step. Tiles and key splits start at multiples of it. */
  double work;           /* About how many elements one product multiplies. */

  far_cpu_method method;
  int64_t block_rows, row_blocks;
  int64_t block_heads, head_blocks;
  int64_t first_key, split_keys, splits;
  int64_t tasks;

  /* Backward: whether one task makes all three gradients of a key head. Otherwise each row block makes its part of q's,
   * and each split its part of k's and v's. That repeats two of the five products, and gives the same bits. */
  bool whole_heads;

  /* Forward: with several splits, each leaves value_head_size unnormalised outputs and a state for every row to be
   * merged. The layout is [batches, key_heads, rows, splits]. */
  int64_t partial_floats;

  /* Set by the plan's caller. */
  bool sums_like_backward; /* Even a few rows take the tiled kernel, whose scores the backward pass repeats exactly. */
  float *partials;
  int64_t first_task;
  /* NULL, or what a mask does to each panel and tile (see mask_survey.h): [batches, key_heads, panels, tiles], where
   * the first two are 1 if the mask is the same along them. An entry is 0 until some task needs it. */
  _Atomic float *surveys;
  int64_t panels;
} far_cpu_plan;

typedef struct far_cpu_task {
  far_sequence sequence;
  far_span heads; /* Key heads; more than one only when decoding. */
  far_span rows;
  int64_t split;
  far_span keys; /* Visible or not. */
  bool makes_q_gradient, makes_kv_gradients;
} far_cpu_task;

/* Fills the fields up to `work`, which is 0 if there is nothing to write. */
far_cpu_plan far_cpu_start_plan(const far_forward_args *args, const far_backward_args *gradients, int64_t first_batch,
                                int64_t batches);

/* Fills the rest, for a plan with work to do that is `share` of a call's. */
void far_cpu_cut_plan(far_cpu_plan *plan, double share, int64_t threads);

far_cpu_task far_cpu_task_at(const far_cpu_plan *plan, int64_t index);

static inline int64_t query_of_row(const far_cpu_plan *plan, int64_t row) {
  if (row >= plan->unfolded_rows) return row / plan->group;
  return round_down(row / plan->group, FAR_MASK_BLOCK) + row % FAR_MASK_BLOCK;
}

/* The key position at which a row's query sits. */
static inline int64_t row_position(const far_cpu_plan *plan, int64_t row) {
  return query_of_row(plan, row) + plan->keys - plan->queries;
}

static inline token_place place_of_row(const far_cpu_plan *plan, const far_sequence *sequence, int64_t key_head,
                                       int64_t row) {
  const int64_t head = (row < plan->unfolded_rows ? row / FAR_MASK_BLOCK : row) % plan->group;
  return (token_place){sequence->batch, sequence->first_query + query_of_row(plan, row), key_head * plan->group + head};
}

/* The keys that at least one of the rows sees. Neither end is negative. The rows are whole grains or lie within one, so
 * the first has the earliest query and the last the latest. */
static inline far_span visible_keys(const far_cpu_plan *plan, far_span rows) {
  const int64_t begin = row_position(plan, rows.begin) - plan->args->window_left;
  const int64_t end = row_position(plan, rows.end - 1) + plan->args->window_right + 1;
  return (far_span){max_of(begin, 0), max_of(min_of(end, plan->keys), 0)};
}

/* Whether all the rows of a key head have the same biases, as under key padding. */
static inline bool is_key_mask(const far_cpu_plan *plan) {
  const far_mask *mask = &plan->args->mask;
  return mask->data && mask->query_stride == 0 && (mask->head_stride == 0 || plan->group == 1);
}

static inline int64_t surveyed_heads(const far_forward_args *args) {
  return args->mask.head_stride ? args->key_heads : 1;
}

static inline _Atomic float *surveys_of_panel(const far_cpu_plan *plan, const far_cpu_task *task, int64_t panel) {
  if (!plan->surveys) return NULL;
  const far_mask *mask = &plan->args->mask;
  const int64_t batch = mask->batch_stride ? task->sequence.batch : 0;
  const int64_t head = batch * surveyed_heads(plan->args) + (mask->head_stride ? task->heads.begin : 0);
  return plan->surveys + (head * plan->panels + panel) * divide_up(plan->keys, plan->key_tile);
}

static inline far_span whole_tile(const far_cpu_plan *plan, int64_t first_key) {
  return (far_span){first_key, min_of(first_key + plan->key_tile, plan->keys)};
}

#endif
