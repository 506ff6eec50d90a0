#include "api/run.h"

#include "base/error.h"
#include "cpu/cpu.h"
#include "plan/int8.h"
#include "plan/sparse.h"
#include "runtime/launch.h"

static bool has_work(const far_call *call) {
  const far_forward_args *args = call->forward;
  if (call->pass == FAR_APPEND_PASS) {
    return args->appended_keys > 0 || (call->append->rotary_cos && args->query_length > 0);
  }
  const int64_t keys = call->pass == FAR_BACKWARD_PASS ? far_rows(far_key_extents(args)) : 0;
  return far_rows(far_query_extents(args)) + keys > 0;
}

static far_status run_on_cpu(const far_call *call, far_error *error) {
  static const far_features supported[FAR_PASS_COUNT] = {FAR_CPU_FORWARD_SUPPORTS, FAR_CPU_BACKWARD_SUPPORTS,
                                                         FAR_CPU_APPEND_SUPPORTS};
  const far_features needs = far_needs(call->forward);
  if (needs & ~supported[call->pass]) return far_refuse_features("the CPU", call->pass, needs, error);

  const char *kernel = NULL;
  FAR_TRY(call->pass == FAR_FORWARD_PASS    ? far_cpu_forward(call->forward, &kernel, error)
          : call->pass == FAR_BACKWARD_PASS ? far_cpu_backward(call->backward, &kernel, error)
                                            : far_cpu_append(call->append, &kernel, error));
  if (!call->forward->uncounted) far_count_call(far_counter_named(kernel));
  return FAR_OK;
}

static bool sparse_pays(const far_device *device, const far_forward_args *args) {
  return device->gpu ? far_sparse_pays_on(&device->facts, args) : far_sparse_pays(args, far_cpu_grouping_cost(args));
}

bool far_runs_int8(const far_device *device, const far_forward_args *args) {
  if (args->int8 == FAR_NO_INT8 || (device->gpu && !far_has_int8(device->facts.family))) return false;
  if (far_rows(far_query_extents(args)) == 0) return false;
  if (args->int8 == FAR_INT8_ALWAYS || args->always_prepares) return true;
  return device->gpu ? far_int8_pays_on(&device->facts, args) : far_cpu_int8_pays(args);
}

/* The call, without the approximations that would not pay on this device. It may then point to `room`. */
static far_call as_it_pays(const far_device *device, const far_call *call, far_forward_args *room) {
  if (call->forward->keep == 0 && call->forward->int8 == FAR_NO_INT8) return *call;
  *room = *call->forward;
  room->int8 = FAR_NO_INT8;
  if (room->keep != 0 && !sparse_pays(device, room)) room->keep = 0;
  room->int8 = call->forward->int8;
  if (!far_runs_int8(device, room)) room->int8 = FAR_NO_INT8;
  far_call paying = *call;
  paying.forward = room;
  return paying;
}

far_status far_run(far_device *device, const far_call *asked, size_t *needed_bytes, far_error *error) {
  if (!has_work(asked)) return FAR_OK;
  far_forward_args exact;
  far_call paying = as_it_pays(device, asked, &exact), *call = &paying;
  if (!device->gpu) return run_on_cpu(call, error);

  const far_forward_args *args = call->forward;
  far_plan plan;
  if (!far_plan_call(&device->facts, call, &plan)) {
    return far_refuse_features(device->target, call->pass, far_needs(args), error);
  }
  const size_t given = args->workspace ? args->workspace_bytes : 0;
  if (given < plan.workspace_bytes && !needed_bytes) {
    call->is_frugal = true;
    (void)far_plan_call(&device->facts, call, &plan);
  }
  if (given >= plan.workspace_bytes) return far_launch_plan(device, &plan, args, error);
  if (!needed_bytes) {
    return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "workspace has %llu bytes; this call needs %llu",
                    (unsigned long long)given, (unsigned long long)plan.workspace_bytes);
  }
  *needed_bytes = plan.workspace_bytes;
  return FAR_OK;
}

far_status far_tell_workspace(const far_device *device, const far_call *call, size_t *bytes, far_error *error) {
  if (!bytes) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "bytes is NULL");
  *bytes = 0;
  if (!device->gpu || !has_work(call)) return FAR_OK;
  far_forward_args exact;
  const far_call paying = as_it_pays(device, call, &exact);
  *bytes = far_most_workspace(&device->facts, &paying);
  return FAR_OK;
}
