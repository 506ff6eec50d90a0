/* Runs a validated call on the CPU, or plans it and queues it on a GPU. */
#ifndef FAR_API_RUN_H
#define FAR_API_RUN_H

#include "base/problem.h"

/* Where the workspace is too small, nothing runs. That is an error, unless `needed_bytes` can take the size. */
far_status far_run(far_device *device, const far_call *call, size_t *needed_bytes, far_error *error);

bool far_runs_int8(const far_device *device, const far_forward_args *args);

/* The workspace that suits every call of these sizes. */
far_status far_tell_workspace(const far_device *device, const far_call *call, size_t *bytes, far_error *error);

#endif
