#include "python/direct.h"

#include <float.h>
#include <string.h>

#include "api/validate.h"
#include "base/error.h"
#include "python/arguments.h"
#include "python/ops.h"

/* ---- Checking ---- */

/* Where a storage has no memory, as a functional tensor's has not, torch adds the offset to NULL. */
static bool has_memory(const far_op_call *call, int slot, int32_t dtype) {
  int64_t offset = 0;
  if (far_torch.get_storage_offset(far_as_pointer(call->values[slot]), &offset)) return false;
  return (uintptr_t)call->views[slot].data != (uintptr_t)offset * (unsigned)far_dtype_bytes(dtype);
}

/* The core sees fp32, and rounding to it may turn a number that is refused into one that is not. */
static bool rounds_harmlessly(double number) {
  const double size = number < 0 ? -number : number;
  return size == 0 || (size >= FLT_MIN && size <= FLT_MAX);
}

/* The output is allocated only for a problem that passes, so an aligned address stands in for it. */
static far_status check_and_lay_out(const far_op_call *call, far_forward_args *args) {
  static _Alignas(16) char unwritten;
  const bool on_gpu = call->views[SLOT_q].device_type != far_torch.device_type_cpu();
  far_forward_args problem;
  FAR_TRY(far_read_problem(&problem, args, on_gpu, NULL));
  for (int slot = SLOT_q; slot <= SLOT_v; slot++) {
    if (!has_memory(call, slot, args->dtype)) return FAR_INVALID_ARGUMENT;
  }
  const int64_t token_stride = args->query_heads * args->value_head_size;
  args->out = (far_tensor){&unwritten, args->query_length * token_stride, token_stride, args->value_head_size};
  problem.out = args->out;
  return far_validate_forward(&problem, on_gpu, NULL);
}

PyObject *far_direct_problem(PyObject *module, PyObject *arguments) {
  (void)module;
  torch_value implementations[3];
  int causal = 0;
  double softmax_scale = 0, softcap = 0;
  int64_t window_left = 0, window_right = 0;
  if (!PyArg_ParseTuple(arguments, "KKKddp(LL)", &implementations[SLOT_q], &implementations[SLOT_k],
                        &implementations[SLOT_v], &softmax_scale, &softcap, &causal, &window_left, &window_right)) {
    return NULL;
  }
  /* A handle points to an at::Tensor, whose only member points to the implementation. These are borrowed. */
  far_op_call call = {0};
  for (int slot = SLOT_q; slot <= SLOT_v; slot++) call.values[slot] = (uintptr_t)&implementations[slot];
  if (!rounds_harmlessly(softmax_scale) || !rounds_harmlessly(softcap) || far_read_views(&call, NULL) != FAR_OK) {
    return Py_BuildValue("");
  }
  far_forward_args args = far_forward_args_of(&call);
  args.softmax_scale = (float)softmax_scale;
  args.softcap = (float)softcap;
  args.causal = causal;
  args.window_left = window_left;
  args.window_right = window_right;
  if (check_and_lay_out(&call, &args) != FAR_OK) return Py_BuildValue("");
  return PyBytes_FromStringAndSize((const char *)&args, sizeof args);
}

/* ---- Running ---- */

static far_status run_or_ask(int index, const far_forward_args *args, size_t *missing_bytes, far_error *error) {
  far_device *device = far_torch_cpu();
  if (index >= 0) {
    FAR_TRY(far_find_torch_gpu(index, &device, error));
    if (!args->workspace) FAR_TRY(far_forward_workspace(device, args, missing_bytes, error));
    if (*missing_bytes) return FAR_OK;
  }
  PyThreadState *thread = PyEval_SaveThread(); /* A launch may wait too, for room in the stream's queue. */
  const far_status status = far_forward(device, args, error);
  PyEval_RestoreThread(thread);
  return status;
}

PyObject *far_direct_forward(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *problem = NULL;
  int index = 0;
  int64_t tiling = 0, threads = 0;
  torch_value stream = 0, out = 0, lse = 0, workspace = 0, workspace_bytes = 0;
  char *bytes = NULL;
  Py_ssize_t size = 0;
  if (!PyArg_ParseTuple(arguments, "OiLKLKK|KK", &problem, &index, &tiling, &stream, &threads, &out, &lse, &workspace,
                        &workspace_bytes) ||
      PyBytes_AsStringAndSize(problem, &bytes, &size) != 0) {
    return NULL;
  }
  far_forward_args args;
  if (size != sizeof args) return PyErr_Format(PyExc_ValueError, "the problem must come from direct_problem");
  memcpy(&args, bytes, sizeof args);
  args.tiling = tiling;
  args.stream = far_as_pointer(stream);
  args.threads = threads;
  args.out.data = far_as_pointer(out);
  args.lse = far_as_pointer(lse);
  args.workspace = far_as_pointer(workspace);
  args.workspace_bytes = workspace_bytes;

  far_error error;
  size_t missing_bytes = 0;
  if (run_or_ask(index, &args, &missing_bytes, &error) == FAR_OK) return PyLong_FromSize_t(missing_bytes);
  return PyErr_Format(PyExc_RuntimeError, "%s", error.message); /* What the op raises, whatever the status. */
}
