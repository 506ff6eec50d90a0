/* Every operating-system call. os_posix.c and os_windows.c implement it. Paths are UTF-8. */
#ifndef FAR_RUNTIME_OS_H
#define FAR_RUNTIME_OS_H

#include "flash_attn_rocm.h"

/* Libraries stay loaded for the life of the process. */
typedef struct far_library far_library;
typedef void (*far_symbol)(void);

/* A library that the process has already loaded, or NULL. `stem` is the start of its file name without any "lib"
 * prefix: "amdhip64" finds libamdhip64.so.6 and amdhip64_7.dll. */
far_library *far_os_find_loaded_library(const char *stem);
far_status far_os_load_library(const char *path, far_library **library, far_error *error);
far_symbol far_os_find_symbol(far_library *library, const char *name);

/* The caller frees `contents`. */
far_status far_os_read_file(const char *path, void **contents, size_t *bytes, far_error *error);

/* An environment variable in UTF-8, or NULL. The result may lie in `room`, and is then cut to fit. */
typedef struct far_variable_room {
  char text[512];
} far_variable_room;
const char *far_os_read_variable(const char *name, far_variable_room *room);

/* One lock for the whole library, held around first-use work only. Not recursive. */
void far_os_lock(void);
void far_os_unlock(void);

/* Calls body(i, i + 1, context) for each i in [0, threads), on a thread each, and waits for all. Where a thread cannot
 * start, the caller runs its share. */
void far_os_run_threads(int64_t threads, far_range_fn body, void *context);

#endif
