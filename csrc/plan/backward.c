/* What all backward loops are told, and the kernel that runs before them. */
#include "plan/backward.h"

#include "plan/kernel_args.h"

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

/* Where each part of the workspace starts, in floats and on a multiple of 16 bytes. The deltas come first. */
typedef struct workspace_layout {
  int64_t centres, units, scaled_gradient, end;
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
  layout.end = layout.scaled_gradient + (scales ? rows * forward->value_head_size / 2 : 0);
  return layout;
}

size_t far_deltas_workspace(const far_family *family, const far_forward_args *forward) {
  return (size_t)lay_out_workspace(family, forward).end * sizeof(float);
}

/* NULL in a workspace that is too small, with which nothing is launched. */
static float *in_workspace(const far_forward_args *forward, int64_t first_float) {
  const bool fits = forward->workspace && forward->workspace_bytes / sizeof(float) > (size_t)first_float;
  return fits ? (float *)forward->workspace + first_float : NULL;
}

far_backward_kernel_args far_describe_backward(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const workspace_layout layout = lay_out_workspace(family, forward);
  const bool has_centres = args->has_all_keys && layout.units > layout.centres;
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

far_tensor far_gradient_for_loops(const far_family *family, const far_backward_args *args) {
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
  const far_tensor copy = far_gradient_for_loops(family, args);
  far_backward_kernel_args kernel = far_describe_backward(family, args);
  kernel.problem = far_describe_problem(forward, false);
  kernel.gradients[0] = far_describe_tensor(&copy, forward->dtype);
  far_grid grid = far_plan_items(far_rows(far_query_extents(forward)), FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES,
                                 &variant->entries[FAR_DELTAS]);
  if (kernel.key_centres) grid.blocks += (uint32_t)(forward->batch * forward->key_heads);
  FAR_ADD_STAGE(plan, variant, FAR_DELTAS, grid, kernel);
  plan->workspace_bytes = far_deltas_workspace(family, forward);
  return kernel;
}
