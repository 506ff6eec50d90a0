/* The forward pass: validate, plan, launch. */
#include "core/cluster_plan.h"
#include "core/error.h"
#include "core/launch.h"
#include "core/validate.h"
#include "cpu/cpu.h"

static far_status read_problem(const far_device *device, const far_forward_args *theirs, far_forward_args *ours,
                               far_error *error) {
  if (!device) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "device is NULL");
  return far_read_problem(ours, theirs, device->gpu != NULL, error);
}

far_status far_forward_workspace(const far_device *device, const far_forward_args *args, size_t *bytes,
                                 far_error *error) {
  far_forward_args problem;
  FAR_TRY(read_problem(device, args, &problem, error));
  if (!bytes) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "bytes is NULL");
  const bool launches = device->gpu && far_rows(far_query_extents(&problem)) > 0;
  *bytes = launches ? far_plan_workspace(device->family, device->multiprocessors, &problem) : 0;
  if (launches && far_may_suit_hopper(device->family, device->multiprocessors, &problem)) {
    far_hopper_plan plan;
    far_plan_hopper(device->family, device->multiprocessors, &problem, &plan);
    *bytes = FAR_LARGER(*bytes, plan.workspace_bytes);
  }
  if (launches && far_may_suit_clusters(device->family, device->multiprocessors, &problem)) {
    const far_plan plan = far_plan_clusters(device->family, device->multiprocessors, &problem);
    *bytes = FAR_LARGER(*bytes, plan.workspace_bytes);
  }
  return FAR_OK;
}

static far_status forward_on_hopper(far_device *device, const far_forward_args *args, far_error *error) {
  far_hopper_plan plan;
  far_plan_hopper(device->family, device->multiprocessors, args, &plan);
  far_forward_kernel_args *problem = &plan.loop.kernel_args.problem;
  far_stage stages[] = {[0] = {FAR_RESET, plan.reset_grid, problem}, [2] = {FAR_MERGE, plan.merge_grid, problem}};
  FAR_TRY(far_stage_hopper_pass(device, &plan.loop, &stages[1], error));
  return far_launch_stages(device, &plan.variant, stages, 3, args, plan.workspace_bytes, error);
}

static far_status forward_on_gpu(far_device *device, const far_forward_args *args, far_error *error) {
  const bool in_clusters = far_suits_clusters(device->family, device->multiprocessors, args);
  if (!in_clusters && far_suits_hopper(device->family, device->multiprocessors, args)) {
    return forward_on_hopper(device, args, error);
  }
  far_plan plan = (in_clusters ? far_plan_clusters : far_plan_forward)(device->family, device->multiprocessors, args);
  const far_stage stages[] = {{plan.entry, plan.grid, &plan.kernel_args},
                              {FAR_MERGE, plan.merge_grid, &plan.kernel_args}};
  return far_launch_stages(device, &plan.variant, stages, 2, args, plan.workspace_bytes, error);
}

far_status far_forward(far_device *device, const far_forward_args *args, far_error *error) {
  far_forward_args problem;
  FAR_TRY(read_problem(device, args, &problem, error));
  FAR_TRY(far_validate_forward(&problem, device->gpu != NULL, error));
  if (far_rows(far_query_extents(&problem)) == 0) return FAR_OK;
  if (device->gpu) return forward_on_gpu(device, &problem, error);

  const char *kernel = NULL;
  FAR_TRY(far_cpu_forward(&problem, &kernel, error));
  if (!problem.uncounted) far_count_call(far_counter_named(kernel));
  return FAR_OK;
}
