/* How every layer reports a failure. */
#ifndef FAR_BASE_ERROR_H
#define FAR_BASE_ERROR_H

#include "flash_attn_rocm.h"

/* Formats the message into `error`, which may be NULL. */
__attribute__((format(printf, 2, 3))) void far_set_error(far_error *error, const char *format, ...);

/* Sets the message and evaluates to `status`. */
#define FAR_FAIL(error, status, ...) (far_set_error((error), __VA_ARGS__), (status))

/* Returns from the calling function if `call` fails. */
#define FAR_TRY(call)                  \
  do {                                 \
    const far_status tried = (call);   \
    if (tried != FAR_OK) return tried; \
  } while (0)

#endif
