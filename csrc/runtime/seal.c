#include "runtime/seal.h"

#include <string.h>

#include "base/error.h"

enum { ANY_SOURCES = 0 }; /* For the kernels that tests build. */
#ifndef FAR_KERNEL_SOURCES
#define FAR_KERNEL_SOURCES ANY_SOURCES
#endif

typedef struct file_seal {
  uint32_t sources;  /* A digest of kernels/. */
  uint32_t checksum; /* Of all that comes before it. */
} file_seal;
_Static_assert(sizeof(file_seal) == FAR_SEAL_BYTES, "build_tools/seal.py writes eight bytes");

/* As zlib computes it. */
static uint32_t crc32_of(const unsigned char *data, size_t bytes) {
  uint32_t table[256];
  for (uint32_t i = 0; i < 256; i++) {
    table[i] = i;
    for (int bit = 0; bit < 8; bit++) table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xEDB88320 : 0);
  }
  uint32_t remainder = UINT32_MAX;
  for (size_t i = 0; i < bytes; i++) remainder = remainder >> 8 ^ table[(remainder ^ data[i]) & 0xFF];
  return ~remainder;
}

far_status far_check_seal(const void *contents, size_t bytes, const char *path, far_error *error) {
  file_seal seal = {0};
  if (bytes > sizeof seal) memcpy(&seal, (const char *)contents + bytes - sizeof seal, sizeof seal);
  if (bytes <= sizeof seal || seal.checksum != crc32_of(contents, bytes - sizeof seal.checksum)) {
    return FAR_FAIL(error, FAR_RUNTIME_ERROR, "%s is damaged or cut short; reinstall flash_attn_rocm", path);
  }
  if (seal.sources == ANY_SOURCES) return FAR_OK;
  if (seal.sources == FAR_KERNEL_SOURCES) return FAR_OK;
  return FAR_FAIL(error, FAR_RUNTIME_ERROR,
                  "%s is from another build of flash_attn_rocm than the one that this process has loaded; restart the "
                  "program, and if that does not help, reinstall flash_attn_rocm",
                  path);
}
