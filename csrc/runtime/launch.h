/* Queues a plan on a GPU. */
#ifndef FAR_RUNTIME_LAUNCH_H
#define FAR_RUNTIME_LAUNCH_H

#include "runtime/device.h"

/* Runs the stages in order, on the stream of `args`. Nothing runs unless every kernel could be loaded. */
far_status far_launch_plan(far_device *device, far_plan *plan, const far_forward_args *args, far_error *error);

#endif
