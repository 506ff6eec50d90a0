/* Appending to a KV cache. */
#include "plan/kernel_args.h"
#include "plan/plan.h"

static bool plan_append(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_append_args *args = call->append;
  const far_forward_args *forward = call->forward;
  const far_variant variant = {
      .object = far_find_object(gpu->family, FAR_SOURCE_APPEND, 0, forward->dtype, far_larger_head_size(forward)),
      .dtype = (far_dtype)forward->dtype,
      .entries[FAR_GENERAL] = {.threads = FAR_ROW_KERNEL_THREADS},
  };
  far_append_kernel_args kernel = {
      .problem = far_describe_problem(forward, false),
      .new_k = far_describe_tensor(&args->new_k, forward->dtype),
      .new_v = far_describe_tensor(&args->new_v, forward->dtype),
  };
  int64_t rows = forward->batch * forward->appended_keys * forward->key_heads;
  if (args->rotary_cos) {
    kernel.problem.out = far_describe_tensor(&args->rotated_q, forward->dtype);
    kernel.rotary_cos = args->rotary_cos;
    kernel.rotary_sin = args->rotary_sin;
    kernel.rotary_positions = (int)args->rotary_positions;
    kernel.rotary_size = (int)args->rotary_size;
    kernel.rotary_interleaved = args->rotary_interleaved;
    kernel.queries_advance = far_queries_advance(forward);
    rows += far_rows(far_query_extents(forward));
  }
  const far_grid grid = far_plan_items(rows, FAR_ROW_KERNEL_THREADS / FAR_APPEND_LANES, &variant.entries[FAR_GENERAL]);
  FAR_ADD_STAGE(plan, &variant, FAR_GENERAL, grid, kernel);
  return true;
}

const far_planner far_append_planner = {FAR_APPEND_PASS, plan_append, NULL};
