/* flash_attn_rocm._C; its functions are described in _C.pyi. */
#include <Python.h>

#include "base/shared_counts.h"
#include "python/arguments.h"
#include "python/devices.h"
#include "python/passes.h"

static PyObject *raise_error(far_status status, const far_error *error) {
  /* A message cut at its limit may end inside a character; formatting replaces that instead of failing. */
  return PyErr_Format(status == FAR_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError, "%s", error->message);
}

static PyObject *bind(PyObject *module, PyObject *objects) {
  (void)module;
  if (!far_bind(objects) || !far_find_options()) return NULL;
  far_find_torch_threads();
  far_error error;
  const far_status status =
      far_open_torch_device(&(far_device_info){sizeof(far_device_info), "cpu", .index = -1}, &error);
  return status == FAR_OK ? Py_BuildValue("") : raise_error(status, &error);
}

static PyObject *leave_torch_threads(PyObject *module, PyObject *unused) {
  (void)module;
  (void)unused;
  far_leave_torch_threads();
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
  const far_status status = far_open_torch_device(&info, &error);
  return status == FAR_OK ? Py_BuildValue("") : raise_error(status, &error);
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

static PyObject *share_counts(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *owner = NULL, *address = NULL;
  unsigned bytes = 0;
  if (!PyArg_ParseTuple(arguments, "OOI", &owner, &address, &bytes)) return NULL;
  void *table = PyLong_AsVoidPtr(address);
  /* The new reference is never dropped: a thread may still count while Python shuts down. */
  if (PyErr_Occurred() || !Py_BuildValue("O", owner)) return NULL;
  far_share_counts(table, bytes);
  return Py_BuildValue("");
}

static PyObject *add_shared_count(PyObject *module, PyObject *arguments) {
  (void)module;
  const char *name = NULL;
  if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
  far_add_shared_count(name);
  return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_O, NULL},
    {"leave_torch_threads", leave_torch_threads, METH_NOARGS, NULL},
    {"open_gpu", open_gpu, METH_VARARGS, NULL},
    {"kernel_calls", kernel_calls, METH_VARARGS, NULL},
    {"share_counts", share_counts, METH_VARARGS, NULL},
    {"add_shared_count", add_shared_count, METH_VARARGS, NULL},
    {"forward", far_python_forward, METH_VARARGS, NULL},
    {"backward", far_python_backward, METH_VARARGS, NULL},
    {"append", far_python_append, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "flash_attn_rocm._C", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
