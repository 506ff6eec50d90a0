/* Sparse attention: the stages that order the tokens and choose the blocks, and then the loop. See kernels/sparse/. */
#include "plan/sparse.h"

#include "base/sparse.h"
#include "plan/int8.h"
#include "plan/kernel_args.h"
#include "plan/variants.h"

static int64_t all_heads(const far_forward_args *args) { return args->batch * args->key_heads; }
static int64_t row_bytes(const far_forward_args *args) { return args->head_size * far_dtype_bytes(args->dtype); }

/* Summaries, and then keys, unless those become bytes. */
static far_tensor carve_ordered(far_workspace *workspace, const far_forward_args *args, int64_t keys) {
  const int64_t head_stride = keys * args->head_size;
  return (far_tensor){far_carve(workspace, all_heads(args) * keys * row_bytes(args)), args->key_heads * head_stride,
                      args->head_size, head_stride};
}

static far_sparse_side carve_side(far_workspace *workspace, const far_forward_args *args, int64_t tokens) {
  const int64_t all_tokens = all_heads(args) * tokens;
  far_sparse_side side = {.tokens = (int)tokens};
  side.extents = far_carve(workspace, args->batch * (int64_t)sizeof(far_order_extent));
  side.order = far_carve(workspace, all_tokens * (int64_t)sizeof(int));
  side.next_order = far_carve(workspace, all_tokens * (int64_t)sizeof(int));
  side.bins = far_carve(workspace, all_tokens);
  side.landmarks = far_carve(workspace, all_heads(args) * FAR_FEATURES * row_bytes(args));
  return side;
}

/* Fills what all stages are told, and the loop's problem. Returns the bytes of workspace, of which the loop may not
 * use the first `kept`. */
static size_t lay_out(const far_forward_args *args, far_sparse_kernel_args *kernel, far_forward_args *ordered,
                      size_t *kept) {
  far_workspace workspace = {args->workspace, args->workspace_bytes, 0};
  const int64_t heads = all_heads(args), rows = args->query_length * far_group(args);
  const int64_t tiles = far_divide_up(rows, FAR_SPARSE_ROWS), blocks = far_divide_up(args->key_length, FAR_SPARSE_KEYS);
  const int64_t summary_steps = far_divide_up(blocks, FAR_WORD_STEPS);
  const int64_t tile_words = far_divide_up(summary_steps + blocks, FAR_WORD_STEPS);
  *kernel = (far_sparse_kernel_args){far_describe_problem(args, false), .key_blocks = (int)blocks, .keep = args->keep};
  far_sparse_side *sides = kernel->sides;
  sides[FAR_ROW_SIDE] = carve_side(&workspace, args, rows);
  sides[FAR_KEY_SIDE] = carve_side(&workspace, args, args->key_length);
  sides[FAR_ROW_SIDE].protected_tokens = args->protected_queries;
  sides[FAR_KEY_SIDE].protected_tokens = args->protected_keys;
  kernel->key_lengths = far_carve(&workspace, args->batch * (int64_t)sizeof(int));
  kernel->block_bonuses = far_carve(&workspace, heads * blocks * (int64_t)sizeof(float));

  /* The features are dead by the time that what follows is written. */
  far_workspace features = workspace;
  for (int i = 0; i < 2; i++) sides[i].features = far_carve(&features, heads * sides[i].tokens * FAR_FEATURES * 2);
  kernel->block_means = far_carve(&workspace, heads * blocks * row_bytes(args));
  kernel->row_means =
      far_carve(&workspace, heads * tiles * (FAR_SPARSE_ROWS / FAR_CLUSTER) * args->head_size * (int64_t)sizeof(float));
  kernel->problem.row_tiles = (int)tiles;
  kernel->problem.order.summary_keys = (int)(summary_steps * FAR_SPARSE_KEYS);
  kernel->problem.visits =
      (far_kernel_visits){far_carve(&workspace, heads * tiles * tile_words * (int64_t)sizeof(far_visit_word)),
                          (int)(args->key_heads * tiles), (int)tiles, (int)tile_words};
  *ordered = *args;
  ordered->key_length = kernel->problem.order.summary_keys + args->key_length;
  const int64_t gathered = args->int8 != FAR_NO_INT8 ? kernel->problem.order.summary_keys : ordered->key_length;
  ordered->k = carve_ordered(&workspace, args, gathered);
  ordered->v = carve_ordered(&workspace, args, gathered);
  ordered->mask = (far_mask){0};
  ordered->key_lengths = kernel->key_lengths;
  kernel->ordered_k = far_describe_tensor(&ordered->k, args->dtype);
  kernel->ordered_v = far_describe_tensor(&ordered->v, args->dtype);
  *kept = workspace.used;
  return FAR_LARGER(workspace.used, features.used);
}

/* The costs were measured on an H200. A vector unit takes several times as long over a score, but not over the rest. */
bool far_sparse_pays_on(const far_gpu_facts *gpu, const far_forward_args *args) {
  const bool on_matrix_unit = far_sparse_variant(gpu->family, args).object->source == FAR_SOURCE_SPARSE;
  const double scores = (on_matrix_unit ? 128.0 : 32.0) / (double)args->head_size;
  const far_grouping_cost cost = {1000 * scores, 1e6 * gpu->multiprocessors * scores};
  if (args->always_prepares || !far_sparse_pays(args, cost)) return args->always_prepares != 0;
  far_sparse_kernel_args kernel;
  far_forward_args ordered;
  const int64_t rows = far_rows(far_query_extents(args)) + 2 * far_rows(far_key_extents(args));
  size_t kept = 0;
  return lay_out(args, &kernel, &ordered, &kept) <= (size_t)(rows * row_bytes(args));
}

typedef struct stages {
  const far_gpu_facts *gpu;
  far_plan *plan;
  const far_variant *variant;
  far_sparse_kernel_args kernel;
} stages;

/* With so many workgroups for each head of either side. */
static void add_stage(stages *all, far_entry entry, int64_t for_rows, int64_t for_keys) {
  const far_forward_kernel_args *problem = &all->kernel.problem;
  all->kernel.sides[FAR_ROW_SIDE].blocks = (int)for_rows;
  all->kernel.sides[FAR_KEY_SIDE].blocks = (int)for_keys;
  const int64_t blocks = (for_rows + for_keys) * problem->batch * problem->key_heads;
  /* A token costs no other stage as much as its projection. */
  const int64_t tokens = (int64_t)all->kernel.sides[FAR_ROW_SIDE].tokens + problem->key_length;
  const int64_t products = entry == FAR_ROUTE ? (int64_t)all->kernel.key_blocks * (FAR_SPARSE_ROWS / FAR_CLUSTER)
                                              : far_divide_up(tokens, for_rows + for_keys) * FAR_FEATURES;
  const far_grid grid =
      far_plan_work(all->gpu, blocks, 2 * products * problem->head_size, &all->variant->entries[entry]);
  FAR_ADD_STAGE(all->plan, all->variant, entry, grid, all->kernel);
}

/* Sets the side's level, and returns its nodes: none once they would be clusters. */
static int64_t enter_level(far_sparse_side *side, int unit, int level) {
  int unit_level = 0;
  while (unit << unit_level < side->tokens) unit_level++;
  side->level = level;
  side->span = level < unit_level ? 0 : unit >> (level - unit_level);
  if (level < unit_level) return INT64_C(1) << level;
  return side->span > FAR_CLUSTER ? far_divide_up(side->tokens, side->span) : 0;
}

/* A wave finds a node's direction, and more of them only share its tokens. So they pay while the nodes are too few to
 * fill the GPU. */
static far_entry split_for(const far_gpu_facts *gpu, int64_t nodes, int node_tokens) {
  if (node_tokens > 2048 && nodes <= gpu->multiprocessors) return FAR_LARGE_SPLIT;
  return node_tokens > 256 && nodes <= INT64_C(4) * gpu->multiprocessors ? FAR_SPLIT : FAR_SMALL_SPLIT;
}

static void add_splits(stages *all, int64_t heads) {
  far_sparse_side *sides = all->kernel.sides;
  const int most_tokens = FAR_LARGER(sides[FAR_ROW_SIDE].tokens, sides[FAR_KEY_SIDE].tokens);
  for (int level = 0;; level++) {
    const int64_t nodes[2] = {[FAR_ROW_SIDE] = enter_level(&sides[FAR_ROW_SIDE], FAR_SPARSE_ROWS, level),
                              [FAR_KEY_SIDE] = enter_level(&sides[FAR_KEY_SIDE], FAR_SPARSE_KEYS, level)};
    if (nodes[0] + nodes[1] == 0) return;
    const far_entry entry = split_for(all->gpu, heads * (nodes[0] + nodes[1]), most_tokens >> level);
    add_stage(all, entry, nodes[FAR_ROW_SIDE], nodes[FAR_KEY_SIDE]);
    for (int i = 0; i < 2; i++) {
      if (nodes[i] > 0) FAR_SWAP(int *, sides[i].order, sides[i].next_order);
    }
  }
}

static void add_ordering(stages *all, const far_forward_args *args) {
  const far_sparse_kernel_args *kernel = &all->kernel;
  const int64_t items = FAR_ROW_KERNEL_THREADS / (row_bytes(args) / 16); /* A thread takes a chunk of one. */
  const int64_t tiles = kernel->problem.row_tiles;
  add_stage(all, FAR_BEGIN, 1, 1);
  add_stage(all, FAR_LANDMARKS, FAR_FEATURES / items, FAR_FEATURES / items);
  add_stage(all, FAR_PROJECT, far_divide_up(kernel->sides[FAR_ROW_SIDE].tokens, FAR_PROJECTED_TOKENS),
            far_divide_up(args->key_length, FAR_PROJECTED_TOKENS));
  add_splits(all, all_heads(args));
  add_stage(all, args->int8 != FAR_NO_INT8 ? FAR_SUMMARISE : FAR_GATHER,
            far_divide_up(tiles * (FAR_SPARSE_ROWS / FAR_CLUSTER), items),
            far_divide_up(kernel->problem.order.summary_keys, items)); /* Two to a block, as there are K and V. */
  add_stage(all, FAR_ROUTE, tiles, 0);
}

/* Launches are cut as for exact attention, which is what a tile with a protected row does. */
static far_grid plan_attending(const stages *all, const far_variant *variant, const far_forward_args *ordered,
                               far_forward_kernel_args *loop) {
  const far_sparse_side *rows = &all->kernel.sides[FAR_ROW_SIDE];
  loop->visits = all->kernel.problem.visits;
  loop->order = (far_kernel_order){rows->order, rows->extents, all->kernel.problem.order.summary_keys};
  return far_plan_loop(&(far_loop){all->gpu, variant, FAR_ATTEND, .streamed_heads = 1, .products = 2}, ordered, loop);
}

static void attend(const stages *all, const far_forward_args *ordered) {
  far_forward_kernel_args loop = far_describe_problem(ordered, all->variant->object->source == FAR_SOURCE_SPARSE);
  const far_grid grid = plan_attending(all, all->variant, ordered, &loop);
  all->plan->preparing = all->plan->count;
  FAR_ADD_STAGE(all->plan, all->variant, FAR_ATTEND, grid, loop);
}

/* The rows of a key head share tiles, and so one centre. */
static void attend_in_bytes(const stages *all, const far_forward_args *ordered, size_t taken) {
  const far_sparse_kernel_args *sparse = &all->kernel;
  const far_variant variant = far_int8_variant(all->gpu->family, ordered);
  far_int8_kernel_args kernel = {sparse->problem, .key_order = sparse->sides[FAR_KEY_SIDE].order,
                                 .summary_k = sparse->ordered_k, .summary_v = sparse->ordered_v};
  kernel.problem.shared_heads = 1;
  kernel.problem.sequences.key_lengths = sparse->key_lengths;
  const far_grid grid = plan_attending(all, &variant, ordered, &kernel.problem);
  far_workspace workspace = {ordered->workspace, ordered->workspace_bytes, taken};
  far_add_int8_stages(all->plan, all->gpu, &variant, FAR_ATTEND, grid, &kernel, ordered->key_length, &workspace);
}

static bool plan_sparse(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_forward_args *args = call->forward;
  if (args->keep == 0) return false;
  const far_variant variant = far_sparse_variant(gpu->family, args);
  stages all = {.gpu = gpu, .plan = plan, .variant = &variant};
  far_forward_args ordered;
  size_t kept = 0;
  const size_t bytes = lay_out(args, &all.kernel, &ordered, &kept);
  add_ordering(&all, args);
  args->int8 != FAR_NO_INT8 ? attend_in_bytes(&all, &ordered, kept) : attend(&all, &ordered);
  plan->workspace_bytes = FAR_LARGER(plan->workspace_bytes, bytes);
  return true;
}

const far_planner far_sparse_planner = {FAR_FORWARD_PASS, plan_sparse, NULL};
