#include "core/launch.h"

#include "core/error.h"

/* A launch of at least this fraction of the longest allowed ends its submission. That covers whole calls too, which
 * would otherwise add up, and is long enough to hide what a submission costs. */
enum { LONG_LAUNCH_DIVISOR = 16 };

far_status far_stage_hopper_pass(const far_device *device, far_hopper_pass *pass, far_stage *stage, far_error *error) {
  *stage = (far_stage){pass->entry, pass->grid, &pass->kernel_args.problem};
  return far_gpu_map_tensors(device->gpu, pass->boxes, pass->box_count, pass->kernel_args.maps, error);
}

static far_status launch_stage(const far_device *device, const far_geometry *geometry, const far_stage *stage,
                               const far_kernel *kernel, bool is_first, const far_forward_args *args,
                               far_error *error) {
  far_launch launch = {
      .threads = (uint32_t)geometry->threads,
      .shared_bytes = (uint32_t)geometry->shared_bytes,
      .cluster = (uint32_t)geometry->cluster,
      .stream = args->stream,
      .argument = stage->kernel_args,
  };
  for (uint32_t done = 0; done < stage->grid.blocks; done += launch.blocks) {
    const uint32_t left = stage->grid.blocks - done;
    launch.blocks = left < stage->grid.blocks_per_launch ? left : stage->grid.blocks_per_launch;
    launch.starts_early = device->family->is_hopper && !is_first && done == 0;
    stage->kernel_args->first_block = done;
    FAR_TRY(far_gpu_launch(device->gpu, kernel->function, &launch, error));
    if (launch.blocks >= stage->grid.blocks_per_launch / LONG_LAUNCH_DIVISOR) {
      FAR_TRY(far_gpu_submit(device->gpu, args->stream, error));
    }
  }
  if (!args->uncounted) far_count_call(kernel->counter);
  return FAR_OK;
}

static far_status load_and_launch(far_device *device, const far_variant *variant, const far_stage *stages, int count,
                                  const far_forward_args *args, far_error *error) {
  const far_kernel *kernels[FAR_ENTRY_COUNT] = {0};
  for (int i = 0; i < count; i++) {
    if (stages[i].grid.blocks) FAR_TRY(far_device_kernel(device, variant, stages[i].entry, &kernels[i], error));
  }
  bool is_first = true;
  for (int i = 0; i < count; i++) {
    if (!kernels[i]) continue;
    FAR_TRY(launch_stage(device, &variant->entries[stages[i].entry], &stages[i], kernels[i], is_first, args, error));
    is_first = false;
  }
  return FAR_OK;
}

far_status far_launch_stages(far_device *device, const far_variant *variant, const far_stage *stages, int count,
                             const far_forward_args *args, size_t workspace_bytes, far_error *error) {
  const size_t given = args->workspace ? args->workspace_bytes : 0;
  if (given < workspace_bytes) {
    return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "workspace has %llu bytes; this call needs %llu",
                    (unsigned long long)given, (unsigned long long)workspace_bytes);
  }
  int previous = 0;
  FAR_TRY(far_gpu_enter(device->gpu, &previous, error));
  const far_status status = load_and_launch(device, variant, stages, count, args, error);
  const far_status left = far_gpu_leave(device->gpu, previous, status == FAR_OK ? error : NULL);
  return status == FAR_OK ? left : status;
}
