/* The backward pass: validate, plan, launch. */
#include "core/backward_plan.h"
#include "core/error.h"
#include "core/launch.h"
#include "core/validate.h"
#include "cpu/cpu.h"

/* `ours` ends up pointing to `forward`. */
static far_status read_problem(const far_device *device, const far_backward_args *theirs, far_backward_args *ours,
                               far_forward_args *forward, far_error *error) {
  if (!device) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "device is NULL");
  FAR_TRY(far_read_struct(ours, sizeof *ours, theirs, FAR_SIZE_THROUGH(far_backward_args, splits), "args", error));
  FAR_TRY(far_read_problem(forward, ours->forward, device->gpu != NULL, error));
  ours->forward = forward;
  FAR_TRY(far_check_range("for gradients, splits", ours->splits, 0, INT64_MAX, error));
  return far_validate_backward_sizes(forward, error);
}

far_status far_backward_workspace(const far_device *device, const far_backward_args *args, size_t *bytes,
                                  far_error *error) {
  far_backward_args problem;
  far_forward_args forward;
  FAR_TRY(read_problem(device, args, &problem, &forward, error));
  if (!bytes) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "bytes is NULL");
  *bytes = device->gpu ? far_plan_backward_workspace(device->family, device->multiprocessors, &problem) : 0;
  return FAR_OK;
}

static far_status backward_on_gpu(far_device *device, const far_backward_args *args, far_error *error) {
  far_backward_plan plan = far_plan_backward(device->family, device->multiprocessors, args);
  far_stage queries = {plan.queries.entry, plan.queries.grid, &plan.queries.kernel_args.problem};
  far_stage keys = {plan.keys.entry, plan.keys.grid, &plan.keys.kernel_args.problem};
  bool keys_first = plan.queries.kernel_args.follows;
  far_hopper_backward_plan hopper;
  if (far_suits_hopper_backward(device->family, args)) {
    far_plan_hopper_backward(device->family, device->multiprocessors, args, &plan.deltas.kernel_args, &hopper);
    FAR_TRY(far_stage_hopper_pass(device, &hopper.queries, &queries, error));
    FAR_TRY(far_stage_hopper_pass(device, &hopper.keys, &keys, error));
    keys_first = hopper.queries.kernel_args.follows;
    plan.variant = hopper.variant;
    plan.merge_grid = (far_grid){0};
  }
  const far_stage stages[] = {
      {plan.deltas.entry, plan.deltas.grid, &plan.deltas.kernel_args.problem},
      keys_first ? keys : queries,
      keys_first ? queries : keys,
      {FAR_MERGE, plan.merge_grid, &plan.keys.kernel_args.problem},
  };
  const size_t workspace_bytes = far_plan_backward_workspace(device->family, device->multiprocessors, args);
  return far_launch_stages(device, &plan.variant, stages, 4, args->forward, workspace_bytes, error);
}

far_status far_backward(far_device *device, const far_backward_args *args, far_error *error) {
  far_backward_args problem;
  far_forward_args forward;
  FAR_TRY(read_problem(device, args, &problem, &forward, error));
  FAR_TRY(far_validate_backward(&problem, device->gpu != NULL, error));
  if (far_rows(far_query_extents(&forward)) + far_rows(far_key_extents(&forward)) == 0) return FAR_OK;
  if (device->gpu) return backward_on_gpu(device, &problem, error);

  const char *kernel = NULL;
  FAR_TRY(far_cpu_backward(&problem, &kernel, error));
  if (!forward.uncounted) far_count_call(far_counter_named(kernel));
  return FAR_OK;
}
