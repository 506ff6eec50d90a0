/* Takes a call through the core's planners and declarations, on any target, and runs nothing. */
#include <string.h>

#include "api/run.h"
#include "api/validate.h"
#include "base/error.h"
#include "cpu/cpu.h"
#include "runtime/launch.h"

far_status try_call(const char *target, far_pass pass, const far_forward_args *theirs, far_error *error) {
  static far_device device;
  device.facts = (far_gpu_facts){far_family_of(target), 132};
  device.gpu = device.facts.family ? (far_gpu *)&device : NULL;
  strcpy(device.target, target); /* NOLINT: the names are short. */
  far_forward_args problem;
  FAR_TRY(far_read_problem(&problem, theirs, true, error));
  problem.uncounted = 1;
  const far_backward_args backward = {.forward = &problem};
  const far_append_args append = {.forward = &problem};
  size_t workspace_bytes = 0;
  return far_run(&device, &(far_call){pass, &problem, &backward, &append}, &workspace_bytes, error);
}

far_status far_launch_plan(far_device *device, far_plan *plan, const far_forward_args *args, far_error *error) {
  return FAR_OK;
}
far_status far_cpu_forward(const far_forward_args *args, const char **kernel, far_error *error) { return FAR_OK; }
bool far_cpu_int8_pays(const far_forward_args *args) { return false; }
far_status far_cpu_backward(const far_backward_args *args, const char **kernel, far_error *error) { return FAR_OK; }
far_status far_cpu_append(const far_append_args *args, const char **kernel, far_error *error) { return FAR_OK; }
