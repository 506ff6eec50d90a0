/* The Python objects that the module works with. It reads tensors by their public attributes, and calls no libtorch. */
#ifndef FAR_PYTHON_BOUND_H
#define FAR_PYTHON_BOUND_H

#include <Python.h>

#include "base/problem.h"

/* clang-format off */
/* What _native/extension.py hands over, by name. */
#define FAR_BOUND_OBJECTS(X)                                                                        \
  X(RefusedError) X(Tensor) X(Parameter) X(Float) X(Int) X(Bool) X(Tuple) X(List) X(true_) X(none)  \
  X(empty_like) X(new_empty) X(new_empty_strided) X(new_floats) X(dtypes) X(option_names)           \
  X(option_defaults)
/* The attributes of a tensor that are read. */
#define FAR_TENSOR_ATTRIBUTES(X)                                                                    \
  X(data_ptr) X(shape) X(stride) X(storage_offset) X(dtype) X(device) X(is_neg) X(requires_grad)    \
  X(is_cuda) X(is_cpu) X(get_device)
/* clang-format on */

#define FAR_OBJECT_FIELD(name) PyObject *name;
extern struct far_bound_objects {
  FAR_BOUND_OBJECTS(FAR_OBJECT_FIELD)
  FAR_TENSOR_ATTRIBUTES(FAR_OBJECT_FIELD) /* Their names. */
} far_bound;

/* `dtypes` has torch's dtype for each far_dtype, and then for these. */
enum { FAR_INT32 = FAR_BOOL + 1, FAR_INT64, FAR_BOUND_DTYPES };

/* Takes each object from the attribute of that name, for ever. Returns false with an exception set. */
bool far_bind(PyObject *objects);

static inline bool far_is_exactly(const PyObject *object, const PyObject *type) {
  return (const void *)object->ob_type == type;
}

#endif
