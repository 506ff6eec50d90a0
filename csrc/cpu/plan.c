#include "cpu/plan.h"

enum {
  MAX_DECODE_ROWS = 12,
  /* A task's queries and outputs should stay in the L2 cache, and be many enough to repay staging K and V. */
  BLOCK_ELEMENTS = 512 * 128,
  BACKWARD_BLOCK_ELEMENTS = 256 * 128,
  MAX_BLOCK_ROWS = 1024,
  MIN_TILED_ROWS = 256, /* For wide heads the second aim wins: a panel's own work hides its fetch from the L3 cache. */
  TASKS_PER_THREAD = 4,
  /* Keys are split until there are this many (head, split) pairs, within the next two limits. */
  WANTED_SPLIT_TASKS = 128,
  MIN_SPLIT_KEYS = 4 * FAR_CPU_KEY_TILE,
  MAX_PARTIAL_ROWS = 1024,
  /* Reading a key or writing a row takes about as long as this many products of a row and a key. */
  TRANSFER_COST = 16,
  /* The matrix products of a backward pass; see whole_heads. */
  WHOLE_HEAD_PRODUCTS = 5,
  CUT_HEAD_PRODUCTS = 7,
};

_Static_assert(FAR_CPU_ROW_GRAIN == FAR_MASK_BLOCK && FAR_CPU_KEY_TILE >= FAR_MASK_BLOCK,
               "a block of a block mask is one grain of rows, and fits in a tile of keys");

static int64_t mean_head_size(const far_forward_args *args) { return (args->head_size + args->value_head_size) / 2; }

static int64_t all_heads(const far_cpu_plan *plan) { return plan->batches * plan->args->key_heads; }

far_cpu_plan far_cpu_start_plan(const far_forward_args *args, const far_backward_args *gradients, int64_t first_batch,
                                int64_t batches) {
  const far_sequence sequence = far_cpu_sequence(args, first_batch);
  far_cpu_plan plan = {.args = args,
                       .gradients = gradients,
                       .first_batch = first_batch,
                       .batches = batches,
                       .queries = sequence.queries,
                       .keys = sequence.keys,
                       .group = args->query_heads / args->key_heads};
  plan.rows = plan.queries * plan.group;
  plan.key_tile = args->block_mask.data || args->int8 != FAR_NO_INT8 ? FAR_MASK_BLOCK : FAR_CPU_KEY_TILE;
  if (args->block_mask.data && args->block_mask.head_stride != 0) {
    plan.unfolded_rows = round_down(plan.queries, FAR_MASK_BLOCK) * plan.group;
  }
  if (plan.rows == 0 && (!gradients || plan.keys == 0)) return plan;
  const int64_t keys = gradients ? plan.keys : span_length(visible_keys(&plan, span_at(0, plan.rows)));
  const double per_head = (double)(plan.rows + TRANSFER_COST) * (double)(keys + TRANSFER_COST);
  plan.work = per_head * (double)all_heads(&plan) * (double)mean_head_size(args);
  return plan;
}

static void split_keys(far_cpu_plan *plan, double share) {
  const far_span keys = visible_keys(plan, span_at(0, plan->rows));
  const int64_t heads = all_heads(plan);
  plan->first_key = round_down(keys.begin, plan->key_tile);
  const int64_t length = max_of(keys.end - plan->first_key, 1);

  int64_t wanted = (int64_t)(share * (double)min_of(WANTED_SPLIT_TASKS, MAX_PARTIAL_ROWS / plan->rows)) / heads;
  wanted = plan->rows > FAR_CPU_ROW_GRAIN ? 1 : max_of(min_of(wanted, length / MIN_SPLIT_KEYS), 1);
  plan->split_keys = round_up(divide_up(length, wanted), plan->key_tile);
  plan->splits = divide_up(length, plan->split_keys);
  const int64_t row_floats = plan->args->value_head_size + FAR_CPU_STATE_FLOATS;
  if (plan->splits > 1) plan->partial_floats = heads * plan->rows * plan->splits * row_floats;
}

/* The size of near-equal blocks of at most `limit` items; at least `blocks` of them, if there are so many items. */
static int64_t block_size(int64_t items, int64_t limit, int64_t blocks) {
  return max_of(divide_up(items, max_of(divide_up(items, max_of(limit, 1)), blocks)), 1);
}

static int64_t row_limit(const far_cpu_plan *plan) {
  const int64_t elements = plan->gradients ? BACKWARD_BLOCK_ELEMENTS : BLOCK_ELEMENTS;
  return min_of(elements / mean_head_size(plan->args), MAX_BLOCK_ROWS);
}

static void cut_rows(far_cpu_plan *plan, int64_t blocks) {
  const int64_t grain_limit = max_of(row_limit(plan), MIN_TILED_ROWS) / FAR_CPU_ROW_GRAIN;
  plan->block_heads = 1;
  plan->block_rows = FAR_CPU_ROW_GRAIN * block_size(divide_up(plan->rows, FAR_CPU_ROW_GRAIN), grain_limit, blocks);
  plan->row_blocks = divide_up(plan->rows, plan->block_rows);
}

static void cut_forward(far_cpu_plan *plan, double share, int64_t wanted_tasks) {
  const far_forward_args *args = plan->args;
  const bool may_decode = !plan->sums_like_backward && args->int8 == FAR_NO_INT8;
  plan->method = plan->rows <= MAX_DECODE_ROWS && may_decode ? FAR_CPU_DECODE : FAR_CPU_TILED;
  split_keys(plan, share);
  const int64_t batch_splits = plan->batches * plan->splits;
  if (plan->method == FAR_CPU_DECODE) {
    /* Where the heads of a token are neighbours in memory, taking them together turns scattered reads into runs. */
    const bool interleaved = args->k.head_stride < args->k.token_stride;
    const int64_t head_limit = interleaved ? row_limit(plan) / plan->rows : 1;
    plan->block_heads = block_size(args->key_heads, head_limit, divide_up(wanted_tasks, batch_splits));
    plan->block_rows = plan->rows;
    plan->row_blocks = 1;
  } else {
    cut_rows(plan, divide_up(wanted_tasks, batch_splits * args->key_heads));
  }
  plan->head_blocks = divide_up(args->key_heads, plan->block_heads);
  plan->tasks = batch_splits * plan->head_blocks * plan->row_blocks;
}

/* Whether whole heads would leave threads idle for less time than cutting them would add. */
static bool prefers_whole_heads(const far_cpu_plan *plan, double share, int64_t threads) {
  const double rounds = (double)all_heads(plan) / share / (double)threads; /* If every head were this long. */
  if (rounds >= TASKS_PER_THREAD) return true;
  int64_t whole_rounds = 1;
  while ((double)whole_rounds < rounds) whole_rounds++;
  return (double)(WHOLE_HEAD_PRODUCTS * whole_rounds) <= CUT_HEAD_PRODUCTS * rounds;
}

static void cut_backward(far_cpu_plan *plan, double share, int64_t threads, int64_t wanted_tasks) {
  plan->method = FAR_CPU_BACKWARD;
  plan->whole_heads = prefers_whole_heads(plan, share, threads);
  const int64_t blocks = plan->whole_heads ? 1 : divide_up(wanted_tasks, all_heads(plan));
  const int64_t tiles = divide_up(plan->keys, plan->key_tile);
  cut_rows(plan, blocks);
  plan->split_keys = plan->key_tile * block_size(tiles, tiles, blocks);
  plan->splits = divide_up(plan->keys, plan->split_keys);
  plan->tasks = all_heads(plan) * (plan->whole_heads ? 1 : plan->splits + plan->row_blocks);
}

void far_cpu_cut_plan(far_cpu_plan *plan, double share, int64_t threads) {
  const int64_t wanted_tasks = threads > 1 ? max_of((int64_t)(share * (double)(threads * TASKS_PER_THREAD)), 1) : 1;
  if (plan->gradients) {
    cut_backward(plan, share, threads, wanted_tasks);
  } else {
    cut_forward(plan, share, wanted_tasks);
  }
}

/* Under a causal mask the last rows take longest, so they go first, and the short ones then even out the end. */
static far_span rows_of_block(const far_cpu_plan *plan, int64_t index) {
  return span_block(plan->row_blocks - 1 - index, plan->block_rows, plan->rows);
}

static far_cpu_task forward_task_at(const far_cpu_plan *plan, int64_t index) {
  const far_span rows = rows_of_block(plan, index % plan->row_blocks);
  index /= plan->row_blocks;
  const int64_t split = index % plan->splits;
  index /= plan->splits;
  return (far_cpu_task){
      .sequence = far_cpu_sequence(plan->args, plan->first_batch + index / plan->head_blocks),
      .heads = span_block(index % plan->head_blocks, plan->block_heads, plan->args->key_heads),
      .rows = rows,
      .split = split,
      .keys = span_at(plan->first_key + split * plan->split_keys, plan->split_keys),
  };
}

static far_cpu_task backward_task_at(const far_cpu_plan *plan, int64_t index) {
  const int64_t part = index / all_heads(plan), head = index % all_heads(plan);
  far_cpu_task task = {
      .sequence = far_cpu_sequence(plan->args, plan->first_batch + head / plan->args->key_heads),
      .heads = span_at(head % plan->args->key_heads, 1),
      .rows = span_at(0, plan->rows),
      .keys = span_at(0, plan->keys),
      .makes_q_gradient = plan->whole_heads || part >= plan->splits,
      .makes_kv_gradients = plan->whole_heads || part < plan->splits,
  };
  if (!task.makes_q_gradient) task.keys = span_block(part, plan->split_keys, plan->keys);
  if (!task.makes_kv_gradients) task.rows = rows_of_block(plan, part - plan->splits);
  return task;
}

far_cpu_task far_cpu_task_at(const far_cpu_plan *plan, int64_t index) {
  return plan->gradients ? backward_task_at(plan, index) : forward_task_at(plan, index);
}
