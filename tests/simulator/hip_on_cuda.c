/* A stand-in for libamdhip64 whose one device is the first NVIDIA GPU, and whose code objects are cubins. The two APIs
 * agree on these prototypes, and on 0 for success. */
#include <dlfcn.h>
#include <stddef.h>

enum { INVALID_DEVICE = 101, NO_DRIVER = 34, MAX_DYNAMIC_SHARED_BYTES = 8, LDS_BYTES = 64 * 1024 };

static void *driver;

#define CUDA(name, ...) ((int (*)(__VA_ARGS__))dlsym(driver, #name))

/* Makes the context that torch uses current in this thread. */
int hipInit(unsigned flags) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return NO_DRIVER;
  int device = 0;
  void *context = NULL;
  int code = CUDA(cuInit, unsigned)(flags);
  if (!code) code = CUDA(cuDeviceGet, int *, int)(&device, 0);
  if (!code) code = CUDA(cuDevicePrimaryCtxRetain, void **, int)(&context, device);
  return code ? code : CUDA(cuCtxSetCurrent, void *)(context);
}

const char *hipGetErrorString(int code) {
  const char *text = NULL;
  if (driver) CUDA(cuGetErrorString, int, const char **)(code, &text);
  return text ? text : "no CUDA driver, or an error that it does not know";
}

int hipGetLastError(void) { return 0; }
int hipSetDevice(int index) { return index == 0 ? 0 : INVALID_DEVICE; }
int hipGetDevice(int *index) { return *index = 0; }
int hipDeviceSynchronize(void) { return CUDA(cuCtxSynchronize, void)(); }
int hipThreadExchangeStreamCaptureMode(int *mode) { return CUDA(cuThreadExchangeStreamCaptureMode, int *)(mode); }
int hipStreamIsCapturing(void *stream, int *status) { return CUDA(cuStreamIsCapturing, void *, int *)(stream, status); }
int hipStreamQuery(void *stream) { return CUDA(cuStreamQuery, void *)(stream); }

int hipModuleLoadData(void **module, const void *image) {
  return CUDA(cuModuleLoadData, void **, const void *)(module, image);
}

int hipModuleUnload(void *module) { return CUDA(cuModuleUnload, void *)(module); }

int hipModuleGetFunction(void **function, void *module, const char *name) {
  const int code = CUDA(cuModuleGetFunction, void **, void *, const char *)(function, module, name);
  return code ? code : CUDA(cuFuncSetAttribute, void *, int, int)(*function, MAX_DYNAMIC_SHARED_BYTES, LDS_BYTES);
}

int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra) {
  return CUDA(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,
              void **, void **)(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, LDS_BYTES + shared_bytes,
                                stream, arguments, extra);
}
