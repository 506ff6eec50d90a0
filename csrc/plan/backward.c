/* The backward pass in the loops that all GPUs share. */
#include "plan/backward.h"

#include "plan/kernel_args.h"
#include "plan/survey.h"
#include "plan/variants.h"

far_forward_args far_dkdv_problem(const far_backward_args *args) {
  far_forward_args problem = *args->forward;
  problem.query_heads = problem.key_heads;
  problem.v = args->out_gradient;
  problem.splits = args->splits;
  FAR_SWAP(far_tensor, problem.q, problem.k);
  FAR_SWAP(int64_t, problem.query_length, problem.key_length);
  FAR_SWAP(int64_t, problem.total_queries, problem.total_keys);
  FAR_SWAP(const int32_t *, problem.query_offsets, problem.key_offsets);
  FAR_SWAP(int64_t, problem.window_left, problem.window_right);
  FAR_SWAP(int64_t, problem.mask.query_stride, problem.mask.key_stride);
  FAR_SWAP(int64_t, problem.block_mask.query_stride, problem.block_mask.key_stride);
  return problem;
}

static far_loop keys_loop(const far_gpu_facts *gpu, const far_variant *variant, far_entry entry,
                          const far_forward_args *forward) {
  return (far_loop){gpu,
                    variant,
                    entry,
                    .partial_channels = forward->head_size + forward->value_head_size,
                    .streamed_heads = far_group(forward),
                    .products = 4};
}

/* Of one split's dK and dV. */
static int64_t partial_floats(const far_forward_args *forward) {
  return far_rows(far_key_extents(forward)) * (forward->head_size + forward->value_head_size);
}

/* Where each part of the workspace starts, in floats and on a multiple of 16 bytes. The deltas come first. */
typedef struct workspace_layout {
  int64_t centres, units, scaled_gradient, partials;
} workspace_layout;

static bool counts_in_units(const far_family *family, const far_forward_args *forward) {
  return family->flushes_subnormals && forward->dtype == FAR_FLOAT16;
}

static workspace_layout lay_out_workspace(const far_family *family, const far_forward_args *forward) {
  const int64_t rows = far_rows(far_query_extents(forward));
  const int64_t row_floats = far_divide_up(rows, FAR_MERGE_CHANNELS) * FAR_MERGE_CHANNELS;
  const bool scales = counts_in_units(family, forward);
  workspace_layout layout = {.centres = row_floats};
  layout.units = layout.centres + (rows > 0 ? forward->batch * forward->key_heads * forward->head_size : 0);
  layout.scaled_gradient = layout.units + (scales ? row_floats : 0);
  layout.partials = layout.scaled_gradient + (scales ? rows * forward->value_head_size / 2 : 0);
  return layout;
}

/* NULL in a workspace that is too small, with which nothing is launched. */
static float *in_workspace(const far_forward_args *forward, int64_t first_float) {
  const bool fits = forward->workspace && forward->workspace_bytes / sizeof(float) > (size_t)first_float;
  return fits ? (float *)forward->workspace + first_float : NULL;
}

static size_t workspace_bytes(const far_family *family, const far_forward_args *forward, int splits) {
  const int64_t partials = splits > 1 ? splits * partial_floats(forward) : 0;
  return (size_t)(lay_out_workspace(family, forward).partials + partials) * sizeof(float);
}

static int most_splits(const far_gpu_facts *gpu, const far_backward_args *args, int64_t tiling) {
  static const far_entry entries[] = {FAR_KEYS_PLAIN, FAR_KEYS_GENERAL};
  const far_forward_args keys = far_dkdv_problem(args);
  const far_variant variant = far_backward_variant(gpu->family, args->forward, tiling);
  int most = 1;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
    if (!far_has_entry(&variant, entries[i]) || partial_floats(args->forward) == 0) continue;
    const far_loop loop = keys_loop(gpu, &variant, entries[i], args->forward);
    far_forward_kernel_args planned;
    far_plan_loop(&loop, &keys, &planned);
    most = FAR_LARGER(most, planned.splits);
  }
  return most;
}

static size_t most_workspace(const far_gpu_facts *gpu, const far_call *call) {
  const int64_t tiling = call->forward->tiling;
  const int usual = most_splits(gpu, call->backward, 0),
            wanted = tiling > 0 ? most_splits(gpu, call->backward, tiling) : 1;
  return workspace_bytes(gpu->family, call->forward, FAR_LARGER(usual, wanted));
}

/* Whether dQ is corrected by the keys' centre (kernels/gradients/residues.h). Delta's error only matters beside a dQ
 * that many keys have averaged down, or in fp32. */
static bool wants_centres(const far_backward_args *args) {
  enum { FEWEST_KEYS = 2048 };
  const far_forward_args *forward = args->forward;
  const int64_t keys = far_smaller(far_key_room(forward), forward->window_left + forward->window_right + 1);
  return args->has_all_keys && (keys >= FEWEST_KEYS || forward->dtype == FAR_FLOAT32);
}

/* What all three kernels are told, but for their problem and gradients. */
static far_backward_kernel_args describe_shared(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const workspace_layout layout = lay_out_workspace(family, forward);
  const bool has_centres = wants_centres(args) && layout.units > layout.centres;
  return (far_backward_kernel_args){
      .dp_operand = far_describe_tensor(&args->out_gradient, forward->dtype),
      .lse_gradient = args->lse_gradient,
      .deltas = forward->workspace,
      .sink_gradients = forward->sinks ? args->sink_gradients : NULL,
      .key_centres = has_centres ? in_workspace(forward, layout.centres) : NULL,
      .gradient_units = counts_in_units(family, forward) ? in_workspace(forward, layout.units) : NULL,
      .streamed_heads = 1,
      .softmax_scale = forward->softmax_scale,
  };
}

/* The output's gradient as the loops read it: the caller's, or its copy in units. */
static far_tensor gradient_for_loops(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  if (!counts_in_units(family, forward)) return args->out_gradient;
  const far_extents rows = far_query_extents(forward);
  const int64_t head_stride = rows.tokens * forward->value_head_size;
  return (far_tensor){in_workspace(forward, lay_out_workspace(family, forward).scaled_gradient),
                      rows.heads * head_stride, forward->value_head_size, head_stride};
}

far_backward_kernel_args far_add_deltas(far_plan *plan, const far_family *family, const far_variant *variant,
                                        const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const far_tensor copy = gradient_for_loops(family, args);
  far_backward_kernel_args kernel = describe_shared(family, args);
  kernel.problem = far_describe_problem(forward, false);
  kernel.gradients[0] = far_describe_tensor(&copy, forward->dtype);
  far_grid grid = far_plan_items(far_rows(far_query_extents(forward)), FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES,
                                 &variant->entries[FAR_DELTAS]);
  if (kernel.key_centres) grid.blocks += (uint32_t)(forward->batch * forward->key_heads);
  FAR_ADD_STAGE(plan, variant, FAR_DELTAS, grid, kernel);
  plan->workspace_bytes = workspace_bytes(family, forward, 1);
  return kernel;
}

/* An alternative tiling has the plain kernels alone, and serves only if both do. */
static far_variant choose_variant(const far_family *family, const far_forward_args *queries,
                                  const far_forward_args *keys) {
  const far_variant wanted = far_backward_variant(family, queries, queries->tiling);
  const bool serves = wanted.object->tiling == 0 ||
                      (far_serves(&wanted, FAR_QUERIES_PLAIN, queries) && far_serves(&wanted, FAR_KEYS_PLAIN, keys));
  return serves ? wanted : far_backward_variant(family, queries, 0);
}

/* The grid is empty if the problem has no rows. */
static far_grid plan_loop(const far_loop *loop, const far_forward_args *problem, far_backward_kernel_args *kernel) {
  kernel->problem = far_describe_problem(problem, loop->entry == FAR_QUERIES_PLAIN || loop->entry == FAR_KEYS_PLAIN);
  return far_rows(far_query_extents(problem)) > 0 ? far_plan_loop(loop, problem, &kernel->problem) : (far_grid){0};
}

static bool plan_backward(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_backward_args *args = call->backward;
  const far_forward_args *forward = call->forward;
  far_forward_args keys = far_dkdv_problem(args);
  keys.v = gradient_for_loops(gpu->family, args);
  const far_variant variant = choose_variant(gpu->family, forward, &keys);
  far_backward_kernel_args dq = describe_shared(gpu->family, args), dk = dq;
  dq.dp_operand = far_describe_tensor(&keys.v, forward->dtype);
  dq.gradients[0] = far_describe_tensor(&args->q_gradient, forward->dtype);
  dk.dp_operand = far_describe_tensor(&forward->v, forward->dtype);
  dk.gradients[0] = far_describe_tensor(&args->k_gradient, forward->dtype);
  dk.gradients[1] = far_describe_tensor(&args->v_gradient, forward->dtype);
  dk.streamed_heads = (int)far_group(forward);

  const far_entry dq_entry = far_serves(&variant, FAR_QUERIES_PLAIN, forward) ? FAR_QUERIES_PLAIN : FAR_QUERIES_GENERAL;
  const far_entry dk_entry = far_serves(&variant, FAR_KEYS_PLAIN, &keys) ? FAR_KEYS_PLAIN : FAR_KEYS_GENERAL;
  const far_loop dq_loop = {gpu, &variant, dq_entry, .streamed_heads = 1, .products = 3};
  const far_loop dk_loop = keys_loop(gpu, &variant, dk_entry, forward);
  const far_grid dq_grid = plan_loop(&dq_loop, forward, &dq), dk_grid = plan_loop(&dk_loop, &keys, &dk);
  const bool is_split = dk.problem.splits > 1;
  if (is_split) dk.problem.partial_out = in_workspace(forward, lay_out_workspace(gpu->family, forward).partials);

  far_survey survey;
  const size_t taken = workspace_bytes(gpu->family, forward, dk.problem.splits);
  far_begin_survey(&survey, plan, gpu, call, forward, taken);
  far_add_visits(&survey, plan, &variant.entries[dq_entry], false, &dq.problem);
  far_add_visits(&survey, plan, &variant.entries[dk_entry], true, &dk.problem);
  far_add_deltas(plan, gpu->family, &variant, args);
  plan->workspace_bytes = survey.workspace.used;

  dq.follows = far_keys_go_first(dq_grid.blocks, dk_grid.blocks);
  dk.follows = !dq.follows;
  if (dq.follows) FAR_ADD_STAGE(plan, &variant, dk_entry, dk_grid, dk);
  FAR_ADD_STAGE(plan, &variant, dq_entry, dq_grid, dq);
  if (dk.follows) FAR_ADD_STAGE(plan, &variant, dk_entry, dk_grid, dk);
  const int64_t merged = is_split ? partial_floats(forward) / FAR_MERGE_CHANNELS : 0;
  FAR_ADD_STAGE(plan, &variant, FAR_MERGE, far_plan_items(merged, FAR_MERGE_THREADS, &variant.entries[FAR_MERGE]), dk);
  return true;
}

const far_planner far_backward_planner = {FAR_BACKWARD_PASS, plan_backward, most_workspace};
