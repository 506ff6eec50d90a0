/* Queues planned kernels on a GPU. */
#ifndef FAR_CORE_LAUNCH_H
#define FAR_CORE_LAUNCH_H

#include "core/device.h"
#include "core/hopper_plan.h"

/* `kernel_args` is the whole argument of the kernel, or the first member of it. */
typedef struct far_stage {
  far_entry entry;
  far_grid grid; /* May be empty. */
  far_forward_kernel_args *kernel_args;
} far_stage;

/* Has the driver make the pass's tensor maps. */
far_status far_stage_hopper_pass(const far_device *device, far_hopper_pass *pass, far_stage *stage, far_error *error);

/* Runs the stages in order, on the stream of `args`, unless the workspace is too small or a kernel cannot be loaded.
 * Where the GPU can, each but the first starts early, and its kernel waits for what it needs; see kernels/entry.h. */
far_status far_launch_stages(far_device *device, const far_variant *variant, const far_stage *stages, int count,
                             const far_forward_args *args, size_t workspace_bytes, far_error *error);

#endif
