#include "python/views.h"

/* ---- Reading. Once an exception is set, the following reads do nothing. ---- */

static PyObject *get(PyObject *tensor, PyObject *name) {
  return PyErr_Occurred() ? NULL : PyObject_GetAttr(tensor, name);
}

static PyObject *call(PyObject *tensor, PyObject *name) {
  return PyErr_Occurred() ? NULL : PyObject_CallMethodObjArgs(tensor, name, NULL);
}

/* These four release what they are given, which may be NULL. */
static bool as_truth(PyObject *value) {
  const bool is_true = value == far_bound.true_;
  Py_DecRef(value);
  return is_true;
}

static void *as_address(PyObject *value) {
  void *address = value ? PyLong_AsVoidPtr(value) : NULL;
  Py_DecRef(value);
  return address;
}

/* Returns the tuple's length. */
static int as_numbers(PyObject *tuple, int64_t numbers[4]) {
  const Py_ssize_t count = tuple ? PyTuple_Size(tuple) : 0;
  for (int i = 0; i < count && i < 4; i++) numbers[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i));
  Py_DecRef(tuple);
  return (int)count;
}

/* FAR_BOUND_DTYPES for any other. */
static int32_t as_dtype(PyObject *dtype) {
  int32_t index = 0;
  while (index < FAR_BOUND_DTYPES && PyTuple_GetItem(far_bound.dtypes, index) != dtype) index++;
  Py_DecRef(dtype);
  return index;
}

static bool is_on_the_device(far_reader *reader, PyObject *tensor) {
  PyObject *device = get(tensor, far_bound.device);
  if (!reader->device) return (reader->device = device) != NULL;
  const bool is_same = device && PyObject_RichCompareBool(device, reader->device, Py_EQ) == 1;
  Py_DecRef(device);
  return is_same;
}

/* Where a storage has no memory, as a functional tensor's has not, torch adds the offset to NULL. */
static bool has_memory(PyObject *tensor, const far_view *view) {
  if ((uintptr_t)view->data >> 44) return true; /* No offset is that large, and most addresses are. */
  const int bytes = view->dtype == FAR_INT64 ? 8 : view->dtype == FAR_INT32 ? 4 : far_dtype_bytes(view->dtype);
  return (uintptr_t)view->data != (uintptr_t)as_address(call(tensor, far_bound.storage_offset)) * (unsigned)bytes;
}

far_status far_read_view(far_reader *reader, const char *name, PyObject *tensor, bool gets_gradient, far_view *view) {
  *view = (far_view){0};
  const bool is_plain = far_is_exactly(tensor, far_bound.Tensor) || far_is_exactly(tensor, far_bound.Parameter);
  if (!is_plain && reader->flags & FAR_UNCHECKED) return FAR_REFUSE("%s is no plain tensor", name);
  view->data = as_address(call(tensor, far_bound.data_ptr));
  view->rank = as_numbers(get(tensor, far_bound.shape), view->sizes);
  as_numbers(call(tensor, far_bound.stride), view->strides);
  view->dtype = as_dtype(get(tensor, far_bound.dtype));
  bool is_empty = false;
  for (int axis = 0; axis < view->rank && axis < 4; axis++) is_empty |= view->sizes[axis] == 0;
  if (is_empty) view->data = NULL;
  const bool is_readable = !as_truth(call(tensor, far_bound.is_neg)) && (is_empty || has_memory(tensor, view));
  const bool is_here = is_on_the_device(reader, tensor);
  const bool loses_gradient =
      reader->flags & FAR_RECORDING && !gets_gradient && as_truth(get(tensor, far_bound.requires_grad));
  if (PyErr_Occurred() || !is_readable) { /* Those reads raise for a sparse or nested tensor. */
    PyErr_Clear();
    return FAR_REFUSE("%s must be a dense tensor with its values in memory", name);
  }
  if (loses_gradient) return FAR_REFUSE("%s requires a gradient", name);
  return is_here && view->rank <= 4 ? FAR_OK : far_misfit(reader, name);
}

/* ---- Checking ---- */

static void arrange(far_view *view, const int64_t sizes[4], const int64_t strides[4]) {
  view->rank = 4;
  for (int axis = 0; axis < 4; axis++) view->sizes[axis] = sizes[axis], view->strides[axis] = strides[axis];
}

bool far_reorder(far_view *view, far_axes axes, int64_t merged_head_size) {
  const int64_t *n = view->sizes, *step = view->strides, size = merged_head_size;
  if (view->rank != (axes == FAR_TOKENS_FIRST || axes == FAR_HEADS_FIRST ? 4 : 3)) return false;
  switch (axes) {
    case FAR_TOKENS_FIRST:
      return true;
    case FAR_HEADS_FIRST:
      arrange(view, (int64_t[]){n[0], n[2], n[1], n[3]}, (int64_t[]){step[0], step[2], step[1], step[3]});
      return true;
    case FAR_MERGED_HEADS:
      if (size < 1 || n[2] % size != 0 || step[2] != 1) return false;
      arrange(view, (int64_t[]){n[0], n[1], n[2] / size, size}, (int64_t[]){step[0], step[1], size, 1});
      return true;
    case FAR_NO_BATCH:
      arrange(view, (int64_t[]){1, n[0], n[1], n[2]}, (int64_t[]){0, step[0], step[1], step[2]});
      return true;
  }
  return false;
}

far_status far_misfit(far_reader *reader, const char *name) {
  return FAR_REFUSE("%s has the wrong shape, strides, dtype or device for this q", name);
}

far_status far_expect(far_reader *reader, const char *name, const far_view *view, int32_t dtype, int dense_axes,
                      size_t rank, const int64_t *sizes) {
  if (view->dtype != dtype || (size_t)view->rank != rank) return far_misfit(reader, name);
  int64_t dense_stride = 1;
  for (int axis = view->rank - 1; axis >= 0; axis--) {
    const bool stride_matters = axis >= view->rank - dense_axes && sizes[axis] > 1 && view->data;
    if (view->sizes[axis] != sizes[axis]) {
      return FAR_REFUSE("%s has the wrong shape: a size is %lld, and must be %lld", name, (long long)view->sizes[axis],
                        (long long)sizes[axis]);
    }
    if (stride_matters && view->strides[axis] != dense_stride) return far_misfit(reader, name);
    if (stride_matters) dense_stride *= sizes[axis];
  }
  return FAR_OK;
}

/* ---- Allocating ---- */

static PyObject *as_tuple(int count, const int64_t *numbers) {
  if (!numbers) return NULL;
  static const char *const formats[] = {"()", "(L)", "(LL)", "(LLL)", "(LLLL)"};
  long long n[4] = {0};
  for (int i = 0; i < count; i++) n[i] = numbers[i];
  return Py_BuildValue(formats[count], n[0], n[1], n[2], n[3]);
}

far_status far_allocate(PyObject *function, PyObject *like, int rank, const int64_t *sizes, const int64_t *strides,
                        PyObject **tensor, void **data) {
  PyObject *shape = as_tuple(rank, sizes), *steps = shape ? as_tuple(rank, strides) : NULL;
  *tensor = PyErr_Occurred() ? NULL : PyObject_CallFunctionObjArgs(function, like, shape, steps, NULL);
  Py_DecRef(shape);
  Py_DecRef(steps);
  *data = *tensor ? as_address(call(*tensor, far_bound.data_ptr)) : NULL;
  return PyErr_Occurred() ? FAR_RUNTIME_ERROR : FAR_OK;
}
