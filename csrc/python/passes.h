/* The module's three passes; see _C.pyi. */
#ifndef FAR_PYTHON_PASSES_H
#define FAR_PYTHON_PASSES_H

#include <Python.h>

PyObject *far_python_forward(PyObject *module, PyObject *arguments);
PyObject *far_python_backward(PyObject *module, PyObject *arguments);
PyObject *far_python_append(PyObject *module, PyObject *arguments);

#endif
