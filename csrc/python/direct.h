/* The forward pass without torch's dispatcher. Both functions are described in _C.pyi. */
#ifndef FAR_PYTHON_DIRECT_H
#define FAR_PYTHON_DIRECT_H

#include <Python.h>

PyObject *far_direct_problem(PyObject *module, PyObject *arguments);
PyObject *far_direct_forward(PyObject *module, PyObject *arguments);

#endif
