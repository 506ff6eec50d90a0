/* The marshaller: from q, k, v and an Options record (_native/options.py) to the core's problem. */
#ifndef FAR_PYTHON_ARGUMENTS_H
#define FAR_PYTHON_ARGUMENTS_H

#include "python/views.h"

/* An order of the output in memory is an index into ORDERS of _native/layout.py, or this. */
enum { FAR_LIKE_QUERY = 6 };

typedef struct far_request {
  far_reader reader;
  PyObject *q;                    /* Borrowed. */
  far_forward_args args;          /* As a caller of the C API would give them, but for the results and the launch. */
  far_view queries, keys, values; /* In the axes FAR_TOKENS_FIRST. */
  bool is_backward;
  far_axes axes, out_axes;
  int out_order;
  int mask_rank;
  int64_t room; /* For one sequence's keys. */
} far_request;

/* Finds the fields of Options by their names. Returns false with an exception set. */
bool far_find_options(void);

/* Everything is checked that could take a kernel outside a tensor. An option that is set and is not read is refused.
 * `appended_keys`, unless it is negative, replaces that option. */
far_status far_read_request(far_request *request, PyObject *k, PyObject *v, PyObject *options, int64_t appended_keys);

/* A further tensor with q's dtype, in these axes, that must have the sizes of `like` and `channels`. */
far_status far_read_like(far_request *request, const char *name, PyObject *tensor, far_axes axes, const far_view *like,
                         int64_t channels, far_tensor *result);

#endif
