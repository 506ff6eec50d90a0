#include "python/bound.h"

struct far_bound_objects far_bound;

static bool keep(PyObject **field, PyObject *object) {
  *field = object;
  return object != NULL;
}

#define TAKE(name) &&keep(&far_bound.name, PyObject_GetAttrString(objects, #name))
#define INTERN(name) &&keep(&far_bound.name, PyUnicode_InternFromString(#name))

bool far_bind(PyObject *objects) { return objects FAR_BOUND_OBJECTS(TAKE) FAR_TENSOR_ATTRIBUTES(INTERN); }
