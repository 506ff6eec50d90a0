/* A Windows HIP library with two GPUs. It runs nothing, and keeps what the last launch asked for. */
#include <stdio.h>

#define EXPORT __declspec(dllexport)

enum { TARGET_OFFSET = 1160 }; /* Of gcnArchName in hipDeviceProp_t. */

static int current_device;
EXPORT const void *loaded_image;
EXPORT char last_launch[256];

EXPORT int hipInit(unsigned flags) { return (int)flags; }
EXPORT int hipGetLastError(void) { return 0; }
EXPORT const char *hipGetErrorString(int code) { return code ? "error" : "no error"; }
EXPORT int hipThreadExchangeStreamCaptureMode(int *mode) { return mode == NULL; }
EXPORT int hipStreamIsCapturing(void *stream, int *status) { return *status = stream == NULL; }
EXPORT int hipStreamQuery(void *stream) { return stream == NULL; }
EXPORT int hipModuleUnload(void *module) { return module == NULL; }

EXPORT int hipGetDeviceCount(int *count) {
  *count = 2;
  return 0;
}

EXPORT int hipGetDevicePropertiesR0600(char *properties, int index) {
  return snprintf(properties + TARGET_OFFSET, 256, "%s", index ? "gfx1201:xnack-" : "gfx1103") < 0;
}

EXPORT int hipGetDevice(int *index) {
  *index = current_device;
  return 0;
}

EXPORT int hipSetDevice(int index) {
  current_device = index;
  return 0;
}

EXPORT int hipModuleLoadData(const void **module, const void *image) {
  *module = loaded_image = image;
  return 0;
}

EXPORT int hipModuleGetFunction(char **function, void *module, const char *name) {
  static char kept_name[128];
  *function = kept_name;
  return module == NULL || snprintf(kept_name, sizeof kept_name, "%s", name) < 0;
}

EXPORT int hipModuleLaunchKernel(const char *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 void *stream, void **arguments, void **extra) {
  (void)shared_bytes;
  if (grid_x * grid_y * grid_z == 0 || block_x * block_y * block_z % 32 != 0 || !arguments == !extra) return 1;
  return snprintf(last_launch, sizeof last_launch, "%s on device %d, stream %zx", function, current_device,
                  (size_t)stream) < 0;
}
