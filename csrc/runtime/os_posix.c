#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): dl_iterate_phdr */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "runtime/os.h"

typedef struct library_search {
  const char *stem;
  char path[PATH_MAX];
} library_search;

static int match_library(struct dl_phdr_info *info, size_t info_size, void *context) {
  (void)info_size;
  library_search *search = context;
  const char *slash = strrchr(info->dlpi_name, '/');
  const char *name = slash ? slash + 1 : info->dlpi_name;
  const size_t length = strlen(search->stem);
  if (strncmp(name, "lib", 3) != 0 || strncmp(name + 3, search->stem, length) != 0) return 0;
  /* "cuda" must not find libcudart. Wheels may append "-<hash>" to a bundled library's name. */
  if (name[3 + length] != '.' && name[3 + length] != '-') return 0;
  (void)snprintf(search->path, sizeof search->path, "%s", info->dlpi_name);
  return 1;
}

far_library *far_os_find_loaded_library(const char *stem) {
  library_search search = {.stem = stem};
  return dl_iterate_phdr(match_library, &search) ? dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

far_status far_os_load_library(const char *path, far_library **library, far_error *error) {
  *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return *library ? FAR_OK : FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot load %s: %s", path, dlerror());
}

far_symbol far_os_find_symbol(far_library *library, const char *name) { return (far_symbol)dlsym(library, name); }

static far_status read_stream(FILE *file, const char *path, void **contents, size_t *bytes, far_error *error) {
  /* A folder opens like a file, and claims any length. Only reading it fails. */
  const bool readable = fgetc(file) != EOF || !ferror(file);
  const long size = readable && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  if (size < 0 || fseek(file, 0, SEEK_SET) != 0) {
    return FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot read %s: %s", path, strerror(errno));
  }
  void *buffer = malloc((size_t)size + 1); /* An empty file still gets a buffer. */
  if (!buffer) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of memory reading %s", path);
  if (fread(buffer, 1, (size_t)size, file) != (size_t)size) {
    free(buffer);
    return FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot read all of %s", path);
  }
  *contents = buffer;
  *bytes = (size_t)size;
  return FAR_OK;
}

far_status far_os_read_file(const char *path, void **contents, size_t *bytes, far_error *error) {
  FILE *file = fopen(path, "rbe");
  if (!file) return FAR_FAIL(error, FAR_RUNTIME_ERROR, "cannot open %s: %s", path, strerror(errno));
  const far_status status = read_stream(file, path, contents, bytes, error);
  (void)fclose(file);
  return status;
}

static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;

void far_os_lock(void) { pthread_mutex_lock(&library_lock); }
void far_os_unlock(void) { pthread_mutex_unlock(&library_lock); }

typedef struct worker {
  pthread_t thread;
  bool started;
  int64_t index;
  far_range_fn body;
  void *context;
} worker;

static void *run_worker(void *argument) {
  const worker *self = argument;
  self->body(self->index, self->index + 1, self->context);
  return NULL;
}

void far_os_run_threads(int64_t threads, far_range_fn body, void *context) {
  worker *workers = calloc((size_t)threads, sizeof *workers);
  for (int64_t i = 1; workers && i < threads; i++) {
    workers[i] = (worker){.index = i, .body = body, .context = context};
    workers[i].started = pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]) == 0;
  }
  for (int64_t i = 0; i < threads; i++) {
    if (workers && workers[i].started) {
      pthread_join(workers[i].thread, NULL);
    } else {
      body(i, i + 1, context);
    }
  }
  free(workers);
}

const char *far_os_read_variable(const char *name, far_variable_room *room) {
  (void)room;
  return getenv(name);
}
