#include "runtime/code_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "runtime/os.h"
#include "runtime/seal.h"

/* Then come the changes, each a uint32_t of `offset << 8 | byte`, and the seal. */
typedef struct twin_header {
  char magic[8];
  char original[16]; /* A target, padded with zeros. */
} twin_header;

static far_status read_sealed(const char *path, void **contents, size_t *bytes, far_error *error) {
  FAR_TRY(far_os_read_file(path, contents, bytes, error));
  return far_check_seal(*contents, *bytes, path, error);
}

/* The offset just past the last slash before `end`, or 0. */
static int after_slash(const char *path, int end) {
  while (end > 0 && path[end - 1] != '/') end--;
  return end;
}

static far_status read_original(const char *path, const twin_header *twin, void **image, size_t *bytes,
                                far_error *error) {
  const int name = after_slash(path, (int)strlen(path)), target = after_slash(path, name - 1);
  const size_t path_bytes = strlen(path) + sizeof twin->original + 2;
  char *original = malloc(path_bytes);
  if (!original) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  (void)snprintf(original, path_bytes, "%.*s%.*s/%s", target, path, (int)sizeof twin->original, twin->original,
                 path + name);
  const far_status status = read_sealed(original, image, bytes, error);
  free(original);
  return status;
}

static far_status restore_twin(const char *path, const twin_header *twin, size_t twin_bytes, void **image,
                               far_error *error) {
  size_t bytes = 0;
  FAR_TRY(read_original(path, twin, image, &bytes, error));
  for (size_t at = sizeof *twin; at + sizeof(uint32_t) + FAR_SEAL_BYTES <= twin_bytes; at += sizeof(uint32_t)) {
    uint32_t change = 0;
    memcpy(&change, (const char *)twin + at, sizeof change);
    if (change >> 8 < bytes) ((unsigned char *)*image)[change >> 8] = (unsigned char)change;
  }
  /* The changes include the seal's, so this proves the result to be what the compiler made. */
  return far_check_seal(*image, bytes, path, error);
}

far_status far_read_code_object(const char *path, void **image, far_error *error) {
  size_t bytes = 0;
  *image = NULL;
  FAR_TRY(read_sealed(path, image, &bytes, error));
  twin_header *twin = *image;
  if (bytes < sizeof *twin || memcmp(twin->magic, "far twin", sizeof twin->magic) != 0) return FAR_OK;
  *image = NULL;
  const far_status status = restore_twin(path, twin, bytes, image, error);
  free(twin);
  return status;
}
