/* The entry points of the three passes: read the caller's structs, validate them, run. */
#include "api/run.h"
#include "api/validate.h"
#include "base/error.h"
#include "runtime/device.h"

static far_status check_device(const far_device *device, far_error *error) {
  return device ? FAR_OK : FAR_FAIL(error, FAR_INVALID_ARGUMENT, "device is NULL");
}

/* ---- Forward ---- */

far_status far_forward_workspace(const far_device *device, const far_forward_args *args, size_t *bytes,
                                 far_error *error) {
  far_forward_args problem;
  FAR_TRY(check_device(device, error));
  FAR_TRY(far_read_problem(&problem, args, device->gpu != NULL, error));
  return far_tell_workspace(device, &(far_call){FAR_FORWARD_PASS, .forward = &problem}, bytes, error);
}

far_status far_forward(far_device *device, const far_forward_args *args, far_error *error) {
  far_forward_args problem;
  FAR_TRY(check_device(device, error));
  FAR_TRY(far_read_problem(&problem, args, device->gpu != NULL, error));
  FAR_TRY(far_validate_forward(&problem, device->gpu != NULL, error));
  return far_run(device, &(far_call){FAR_FORWARD_PASS, .forward = &problem}, NULL, error);
}

/* ---- Backward ---- */

/* `ours` ends up pointing to `forward`. */
static far_status read_backward(const far_device *device, const far_backward_args *theirs, far_backward_args *ours,
                                far_forward_args *forward, far_error *error) {
  FAR_TRY(check_device(device, error));
  FAR_TRY(far_read_struct(ours, sizeof *ours, theirs, FAR_SIZE_THROUGH(far_backward_args, splits), "args", error));
  FAR_TRY(far_read_problem(forward, ours->forward, device->gpu != NULL, error));
  FAR_TRY(far_refuse_approximations(ours->forward, "gradients", error));
  ours->forward = forward;
  FAR_TRY(far_check_range("for gradients, splits", ours->splits, 0, INT64_MAX, error));
  return far_validate_backward_sizes(forward, error);
}

far_status far_backward_workspace(const far_device *device, const far_backward_args *args, size_t *bytes,
                                  far_error *error) {
  far_backward_args problem;
  far_forward_args forward;
  FAR_TRY(read_backward(device, args, &problem, &forward, error));
  return far_tell_workspace(device, &(far_call){FAR_BACKWARD_PASS, &forward, .backward = &problem}, bytes, error);
}

far_status far_backward(far_device *device, const far_backward_args *args, far_error *error) {
  far_backward_args problem;
  far_forward_args forward;
  FAR_TRY(read_backward(device, args, &problem, &forward, error));
  FAR_TRY(far_validate_backward(&problem, device->gpu != NULL, error));
  return far_run(device, &(far_call){FAR_BACKWARD_PASS, &forward, .backward = &problem}, NULL, error);
}

/* ---- Append ---- */

far_status far_append(far_device *device, const far_append_args *args, far_error *error) {
  far_append_args problem;
  far_forward_args forward;
  FAR_TRY(check_device(device, error));
  FAR_TRY(far_read_struct(&problem, sizeof problem, args, FAR_SIZE_THROUGH(far_append_args, rotated_q), "args", error));
  FAR_TRY(far_read_problem(&forward, problem.forward, false, error));
  FAR_TRY(far_refuse_approximations(problem.forward, "KV cache", error));
  problem.forward = &forward;
  FAR_TRY(far_validate_append(&problem, error));
  return far_run(device, &(far_call){FAR_APPEND_PASS, &forward, .append = &problem}, NULL, error);
}
