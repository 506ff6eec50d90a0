/* The part of CPython's stable ABI that the module uses. A portable Python has no include folder, nor has a Linux one
 * without its development package. To use more, copy its declaration here; a test compares these with CPython's. */
#ifndef FAR_PYTHON_ABI3_PYTHON_H
#define FAR_PYTHON_ABI3_PYTHON_H

#include <stddef.h>

#ifdef _WIN32
#include "far_import.h"
#define PyMODINIT_FUNC __declspec(dllexport) PyObject *
#else
/* Weak, so that a program without Python can load the module for its C API. */
#define FAR_IMPORT __attribute__((visibility("default"), weak)) extern
#define PyMODINIT_FUNC __attribute__((visibility("default"))) PyObject *
#endif

typedef ptrdiff_t Py_ssize_t;

typedef struct PyObject {
  Py_ssize_t ob_refcnt;
  struct PyTypeObject *ob_type;
} PyObject;

typedef struct _ts PyThreadState; /* NOLINT: the tag is CPython's. */

typedef struct PyMethodDef {
  const char *ml_name;
  PyObject *(*ml_meth)(PyObject *self, PyObject *arguments);
  int ml_flags;
  const char *ml_doc;
} PyMethodDef;

#define METH_VARARGS 0x1
#define METH_NOARGS 0x4
#define METH_O 0x8
#define Py_EQ 2

typedef struct PyModuleDef {
  struct {
    PyObject ob_base;
    PyObject *(*m_init)(void);
    Py_ssize_t m_index;
    PyObject *m_copy;
  } m_base;
  const char *m_name;
  const char *m_doc;
  Py_ssize_t m_size;
  PyMethodDef *m_methods;
  void *m_slots, *m_traverse, *m_clear, *m_free;
} PyModuleDef;

#define PyModuleDef_HEAD_INIT {{1, NULL}, NULL, 0, NULL}
#define PYTHON_ABI_VERSION 3
#define PyModule_Create(definition) PyModule_Create2((definition), PYTHON_ABI_VERSION)

FAR_IMPORT PyObject *PyExc_RuntimeError;
FAR_IMPORT PyObject *PyExc_ValueError;

/* Formats with '#' need other entry points before Python 3.13. */
FAR_IMPORT int PyArg_ParseTuple(PyObject *arguments, const char *format, ...);
FAR_IMPORT PyObject *Py_BuildValue(const char *format, ...);

FAR_IMPORT void Py_DecRef(PyObject *object_or_null);
FAR_IMPORT void PyErr_Clear(void);
FAR_IMPORT PyObject *PyErr_Format(PyObject *exception, const char *format, ...);
FAR_IMPORT PyObject *PyErr_Occurred(void);
FAR_IMPORT void PyEval_RestoreThread(PyThreadState *thread);
FAR_IMPORT PyThreadState *PyEval_SaveThread(void);
FAR_IMPORT double PyFloat_AsDouble(PyObject *number);
FAR_IMPORT long long PyLong_AsLongLong(PyObject *number);
FAR_IMPORT long long PyLong_AsLongLongAndOverflow(PyObject *number, int *overflow);
FAR_IMPORT void *PyLong_AsVoidPtr(PyObject *number);
FAR_IMPORT PyObject *PyModule_Create2(PyModuleDef *definition, int abi_version);
FAR_IMPORT PyObject *PyObject_CallFunction(PyObject *function, const char *format, ...);
FAR_IMPORT PyObject *PyObject_CallFunctionObjArgs(PyObject *function, ...);
FAR_IMPORT PyObject *PyObject_CallMethodObjArgs(PyObject *object, PyObject *name, ...);
FAR_IMPORT PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
FAR_IMPORT PyObject *PyObject_GetAttrString(PyObject *object, const char *name);
FAR_IMPORT int PyObject_RichCompareBool(PyObject *first, PyObject *second, int operation);
FAR_IMPORT PyObject *PySequence_Tuple(PyObject *sequence);
FAR_IMPORT PyObject *PyTuple_GetItem(PyObject *tuple, Py_ssize_t index);
FAR_IMPORT Py_ssize_t PyTuple_Size(PyObject *tuple);
FAR_IMPORT const char *PyUnicode_AsUTF8AndSize(PyObject *text, Py_ssize_t *size);
FAR_IMPORT PyObject *PyUnicode_InternFromString(const char *text);

#endif
