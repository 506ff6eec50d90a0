/* flash_attn_rocm._C; its functions are described in _C.pyi. */
#include <Python.h>

#include "python/direct.h"
#include "python/ops.h"
#include "python/torch_shim.h"

static PyObject *raise_error(far_status status, const far_error *error) {
  /* A message cut at its limit may end inside a character; formatting replaces that instead of failing. */
  return PyErr_Format(status == FAR_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError, "%s", error->message);
}

static PyObject *register_ops(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  far_error error;
  const far_status status = far_register_ops(&error);
  return status == FAR_OK ? Py_BuildValue("") : raise_error(status, &error);
}

static PyObject *leave_torch_threads(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  far_torch.parallel_for = NULL;
  return Py_BuildValue("");
}

static PyObject *open_gpu(PyObject *module, PyObject *arguments) {
  (void)module;
  far_device_info info = {.struct_size = sizeof info};
  if (!PyArg_ParseTuple(arguments, "isiy", &info.index, &info.target, &info.multiprocessors,
                        &info.code_object_directory)) {
    return NULL;
  }
  far_error error;
  const far_status status = far_open_torch_gpu(&info, &error);
  return status == FAR_OK ? Py_BuildValue("") : raise_error(status, &error);
}

static PyObject *workspace(PyObject *module, PyObject *arguments) {
  (void)module;
  int backward = 0, index = 0;
  far_forward_args args = FAR_FORWARD_ARGS_INIT;
  int packed = 0;
  if (!PyArg_ParseTuple(arguments, "piiLLLLLLLpLLL|LLLpLL", &backward, &index, &args.dtype, &args.batch,
                        &args.query_length, &args.key_length, &args.query_heads, &args.key_heads, &args.head_size,
                        &args.value_head_size, &args.causal, &args.window_left, &args.window_right, &args.tiling,
                        &args.splits, &args.page_size, &args.block_table_columns, &packed, &args.total_queries,
                        &args.total_keys)) {
    return NULL;
  }
  static const int32_t unread; /* The size depends only on which arrays there are. */
  if (packed) args.query_offsets = args.key_offsets = &unread;
  if (args.page_size) args.block_table = &unread;
  args.cache_entries = args.page_size != 0;
  far_error error;
  far_device *device = NULL;
  size_t bytes = 0;
  far_status status = far_find_torch_gpu(index, &device, &error);
  const far_backward_args gradients = {.struct_size = sizeof gradients, .forward = &args, .splits = args.splits};
  if (status == FAR_OK) {
    status = backward ? far_backward_workspace(device, &gradients, &bytes, &error)
                      : far_forward_workspace(device, &args, &bytes, &error);
  }
  return status == FAR_OK ? PyLong_FromSize_t(bytes) : raise_error(status, &error);
}

static PyObject *kernel_calls(PyObject *module, PyObject *arguments) {
  (void)module;
  unsigned index = 0;
  if (!PyArg_ParseTuple(arguments, "I", &index)) return NULL;
  const char *name = NULL;
  uint64_t calls = 0;
  if (!far_kernel_calls(index, &name, &calls)) return Py_BuildValue("");
  return Py_BuildValue("sK", name, (unsigned long long)calls);
}

static PyMethodDef methods[] = {
    {"register_ops", register_ops, METH_NOARGS, NULL},
    {"leave_torch_threads", leave_torch_threads, METH_NOARGS, NULL},
    {"open_gpu", open_gpu, METH_VARARGS, NULL},
    {"workspace", workspace, METH_VARARGS, NULL},
    {"kernel_calls", kernel_calls, METH_VARARGS, NULL},
    {"direct_problem", far_direct_problem, METH_VARARGS, NULL},
    {"direct_forward", far_direct_forward, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "flash_attn_rocm._C", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
