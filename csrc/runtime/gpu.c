#include "runtime/gpu.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "runtime/code_file.h"
#include "runtime/os.h"

/* Constants of the two APIs. The first two have the same values in both. */
enum { GPU_OUT_OF_MEMORY = 2, CAPTURE_MODE_RELAXED = 2, CUDA_MAX_DYNAMIC_SHARED_BYTES = 8 };
enum {
  CUDA_CLUSTER_SHAPE = 4,
  CUDA_STARTS_EARLY = 6,
  CUDA_MAP_OF_UINT16 = 1,
  CUDA_SWIZZLE_128 = 3,
  CUDA_L2_LINES_128 = 2,
  CUDA_MAP_BYTES = 128
};
enum { HIP_NOT_CAPTURING = 0, HIP_NOT_READY = 600 };
enum { CAPTURE_MODE_UNCHANGED = -1 };

/* CUlaunchAttribute and CUlaunchConfig. */
typedef struct cuda_attribute {
  int id;
  union {
    int flag;
    unsigned shape[3];
    uint64_t room[8];
  } value;
} cuda_attribute;

typedef struct cuda_launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  cuda_attribute *attributes;
  unsigned attribute_count;
} cuda_launch;

/* Every call but hip.error_string returns 0 or an error code. */
struct far_gpu {
  far_platform platform;
  int index;

  int (*init)(unsigned flags);
  int (*exchange_capture_mode)(int *mode);
  int (*load_module)(void **module, const void *image);
  int (*unload_module)(void *module);
  int (*get_function)(far_function **function, void *module, const char *name);
  int (*launch)(far_function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                void **extra);

  struct {
    int (*get_device)(int *index);
    int (*set_device)(int index);
    int (*is_capturing)(void *stream, int *status);
    int (*query_stream)(void *stream);
    int (*take_last_error)(void);
    const char *(*error_string)(int code);
  } hip;

  struct {
    int (*get_device)(int *device, int index);
    int (*retain_context)(void **context, int device);
    int (*release_context)(int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*set_attribute)(far_function *function, int attribute, int value);
    int (*error_string)(int code, const char **text);
    int (*launch_with)(const cuda_launch *launch, far_function *function, void **arguments, void **extra);
    int (*map_tensor)(void *map, int type, uint32_t rank, void *address, const uint64_t *lengths,
                      const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave, int swizzle,
                      int l2_lines, int fill);
    int device;
    void *context;
  } cuda;
};

struct far_module {
  void *handle;
  void *image; /* HIP may read it for as long as the module lives. */
};

static const char *platform_name(far_platform platform) { return platform == FAR_HIP ? "HIP" : "CUDA"; }

static far_status check(const far_gpu *gpu, int code, const char *action, const char *object, far_error *error) {
  if (code == 0) return FAR_OK;
  const char *text = NULL;
  if (gpu->platform == FAR_HIP) {
    text = gpu->hip.error_string(code);
    gpu->hip.take_last_error(); /* Or the caller's next check would report it as its own. */
  } else {
    gpu->cuda.error_string(code, &text);
  }
  return FAR_FAIL(error, code == GPU_OUT_OF_MEMORY ? FAR_OUT_OF_MEMORY : FAR_RUNTIME_ERROR,
                  "%s could not %s %s on device %d: %s (error %d)", platform_name(gpu->platform), action, object,
                  gpu->index, text ? text : "unknown error", code);
}

static far_status bind_functions(far_gpu *gpu, far_library *library, far_error *error) {
  const struct {
    void *slot;
    const char *names[2]; /* By platform. */
  } functions[] = {
      {(void *)&gpu->init, {"hipInit", "cuInit"}},
      {(void *)&gpu->exchange_capture_mode,
       {"hipThreadExchangeStreamCaptureMode", "cuThreadExchangeStreamCaptureMode"}},
      {(void *)&gpu->load_module, {"hipModuleLoadData", "cuModuleLoadData"}},
      {(void *)&gpu->unload_module, {"hipModuleUnload", "cuModuleUnload"}},
      {(void *)&gpu->get_function, {"hipModuleGetFunction", "cuModuleGetFunction"}},
      {(void *)&gpu->launch, {"hipModuleLaunchKernel", "cuLaunchKernel"}},
      {(void *)&gpu->hip.get_device, {"hipGetDevice", NULL}},
      {(void *)&gpu->hip.set_device, {"hipSetDevice", NULL}},
      {(void *)&gpu->hip.is_capturing, {"hipStreamIsCapturing", NULL}},
      {(void *)&gpu->hip.query_stream, {"hipStreamQuery", NULL}},
      {(void *)&gpu->hip.take_last_error, {"hipGetLastError", NULL}},
      {(void *)&gpu->hip.error_string, {"hipGetErrorString", NULL}},
      {(void *)&gpu->cuda.get_device, {NULL, "cuDeviceGet"}},
      {(void *)&gpu->cuda.retain_context, {NULL, "cuDevicePrimaryCtxRetain"}},
      {(void *)&gpu->cuda.release_context, {NULL, "cuDevicePrimaryCtxRelease_v2"}},
      {(void *)&gpu->cuda.push_context, {NULL, "cuCtxPushCurrent_v2"}},
      {(void *)&gpu->cuda.pop_context, {NULL, "cuCtxPopCurrent_v2"}},
      {(void *)&gpu->cuda.set_attribute, {NULL, "cuFuncSetAttribute"}},
      {(void *)&gpu->cuda.error_string, {NULL, "cuGetErrorString"}},
      {(void *)&gpu->cuda.launch_with, {NULL, "cuLaunchKernelEx"}},
      {(void *)&gpu->cuda.map_tensor, {NULL, "cuTensorMapEncodeTiled"}},
  };
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
    const char *name = functions[i].names[gpu->platform];
    if (!name) continue;
    const far_symbol symbol = far_os_find_symbol(library, name);
    if (!symbol)
      return FAR_FAIL(error, FAR_RUNTIME_ERROR, "the %s library lacks %s", platform_name(gpu->platform), name);
    memcpy(functions[i].slot, (const void *)&symbol, sizeof symbol);
  }
  return FAR_OK;
}

/* A process may hold two HIP runtimes, and torch's streams belong to the one that it links to. Where a symbol lookup
 * searches a library's dependencies, as on Linux, asking torch's own library finds that one. */
static far_library *find_loaded_runtime(far_platform platform) {
  static const struct {
    const char *stems[2], *symbol;
  } candidates[] = {[FAR_HIP] = {{"torch_hip", "amdhip64"}, "hipInit"}, [FAR_CUDA] = {{"cuda", "nvcuda"}, "cuInit"}};
  for (int i = 0; i < 2; i++) {
    far_library *library = far_os_find_loaded_library(candidates[platform].stems[i]);
    if (library && far_os_find_symbol(library, candidates[platform].symbol)) return library;
  }
  return NULL;
}

static far_status connect_runtime(far_gpu *gpu, const char *library_path, far_error *error) {
  far_library *library = NULL;
  if (library_path) {
    FAR_TRY(far_os_load_library(library_path, &library, error));
  } else {
    library = find_loaded_runtime(gpu->platform);
  }
  if (!library) {
    return FAR_FAIL(error, FAR_RUNTIME_ERROR, "this process has not loaded a %s library", platform_name(gpu->platform));
  }
  FAR_TRY(bind_functions(gpu, library, error));
  FAR_TRY(check(gpu, gpu->init(0), "start", "the runtime", error));
  if (gpu->platform == FAR_HIP) return FAR_OK;

  /* The primary context is the one that the CUDA runtime, and so torch, uses. */
  FAR_TRY(check(gpu, gpu->cuda.get_device(&gpu->cuda.device, gpu->index), "find", "the GPU", error));
  return check(gpu, gpu->cuda.retain_context(&gpu->cuda.context, gpu->cuda.device), "open", "the GPU", error);
}

far_status far_gpu_open(far_platform platform, const char *library_path, int index, far_gpu **gpu, far_error *error) {
  far_gpu *opened = calloc(1, sizeof *opened);
  if (!opened) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  opened->platform = platform;
  opened->index = index;
  const far_status status = connect_runtime(opened, library_path, error);
  if (status == FAR_OK) {
    *gpu = opened;
  } else {
    free(opened);
  }
  return status;
}

void far_gpu_close(far_gpu *gpu) {
  if (gpu->platform == FAR_CUDA) gpu->cuda.release_context(gpu->cuda.device);
  free(gpu);
}

far_status far_gpu_enter(const far_gpu *gpu, int *previous, far_error *error) {
  *previous = gpu->index;
  int code = gpu->platform == FAR_CUDA ? gpu->cuda.push_context(gpu->cuda.context) : gpu->hip.get_device(previous);
  if (code == 0 && *previous != gpu->index) code = gpu->hip.set_device(gpu->index);
  return check(gpu, code, "select", "the GPU", error);
}

far_status far_gpu_leave(const far_gpu *gpu, int previous, far_error *error) {
  void *context = NULL;
  int code = gpu->platform == FAR_CUDA ? gpu->cuda.pop_context(&context) : 0;
  if (previous != gpu->index) code = gpu->hip.set_device(previous);
  return check(gpu, code, "restore", "the caller's GPU", error);
}

/* Loading and unloading allocate and free device memory, which a graph capture in progress forbids unless this thread
 * opts out. Returns the mode to put back. A refusal matters only during a capture, where the load then fails. */
static int exchange_capture_mode(const far_gpu *gpu, int mode) {
  if (mode == CAPTURE_MODE_UNCHANGED) return mode;
  const far_status status = check(gpu, gpu->exchange_capture_mode(&mode), "change", "the capture mode", NULL);
  return status == FAR_OK ? mode : CAPTURE_MODE_UNCHANGED;
}

static far_status load_image(const far_gpu *gpu, const char *path, far_module *module, far_error *error) {
  FAR_TRY(far_read_code_object(path, &module->image, error));
  const int mode = exchange_capture_mode(gpu, CAPTURE_MODE_RELAXED);
  const int code = gpu->load_module(&module->handle, module->image);
  exchange_capture_mode(gpu, mode);
  return check(gpu, code, "load", path, error);
}

far_status far_gpu_load_module(const far_gpu *gpu, const char *path, far_module **module, far_error *error) {
  far_module *loaded = calloc(1, sizeof *loaded);
  if (!loaded) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  const far_status status = load_image(gpu, path, loaded, error);
  if (status == FAR_OK) {
    *module = loaded;
  } else {
    free(loaded->image);
    free(loaded);
  }
  return status;
}

void far_gpu_unload_module(const far_gpu *gpu, far_module *module) {
  const int mode = exchange_capture_mode(gpu, CAPTURE_MODE_RELAXED);
  (void)check(gpu, gpu->unload_module(module->handle), "unload", "a code object", NULL);
  exchange_capture_mode(gpu, mode);
  free(module->image);
  free(module);
}

far_status far_gpu_find_function(const far_gpu *gpu, const far_module *module, const char *name, uint32_t shared_bytes,
                                 far_function **function, far_error *error) {
  /* Either runtime may put the real load off until now. */
  const int mode = exchange_capture_mode(gpu, CAPTURE_MODE_RELAXED);
  int code = gpu->get_function(function, module->handle, name);
  if (code == 0 && gpu->platform == FAR_CUDA) {
    code = gpu->cuda.set_attribute(*function, CUDA_MAX_DYNAMIC_SHARED_BYTES, (int)shared_bytes);
  }
  exchange_capture_mode(gpu, mode);
  return check(gpu, code, "find", name, error);
}

far_status far_gpu_launch(const far_gpu *gpu, far_function *function, const far_launch *launch, far_error *error) {
  void *arguments[] = {launch->argument};
  int code = 0;
  if (launch->starts_early || launch->cluster) {
    cuda_attribute attributes[] = {{CUDA_STARTS_EARLY, {.flag = launch->starts_early}},
                                   {CUDA_CLUSTER_SHAPE, {.shape = {launch->cluster, 1, 1}}}};
    const cuda_launch whole = {
        {launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, launch->stream, attributes,
        launch->cluster ? 2 : 1};
    code = gpu->cuda.launch_with(&whole, function, arguments, NULL);
  } else {
    code = gpu->launch(function, launch->blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes, launch->stream,
                       arguments, NULL);
  }
  return check(gpu, code, "launch", "an attention kernel", error);
}

/* Asking whether a stream is idle makes HIP submit its work. The question would invalidate a capture on this stream,
 * and unless the mode is relaxed, one on any other. */
far_status far_gpu_submit(const far_gpu *gpu, void *stream, far_error *error) {
  if (gpu->platform != FAR_HIP) return FAR_OK;
  int capture = HIP_NOT_CAPTURING;
  FAR_TRY(check(gpu, gpu->hip.is_capturing(stream, &capture), "submit", "an attention kernel", error));
  if (capture != HIP_NOT_CAPTURING) return FAR_OK;
  const int mode = exchange_capture_mode(gpu, CAPTURE_MODE_RELAXED);
  const int code = gpu->hip.query_stream(stream);
  if (code == HIP_NOT_READY) gpu->hip.take_last_error(); /* No failure, but older runtimes keep it as one. */
  exchange_capture_mode(gpu, mode);
  return check(gpu, code == HIP_NOT_READY ? 0 : code, "submit", "an attention kernel", error);
}

far_status far_gpu_map_tensors(const far_gpu *gpu, const far_tensor_box *boxes, int count, void *maps,
                               far_error *error) {
  static const uint32_t steps[] = {1, 1, 1, 1, 1};
  int previous = 0, code = 0;
  FAR_TRY(far_gpu_enter(gpu, &previous, error));
  for (int i = 0; i < count && code == 0; i++) {
    code = gpu->cuda.map_tensor((char *)maps + (size_t)i * CUDA_MAP_BYTES, CUDA_MAP_OF_UINT16, 5, boxes[i].data,
                                boxes[i].lengths, boxes[i].strides, boxes[i].box, steps, 0, CUDA_SWIZZLE_128,
                                CUDA_L2_LINES_128, 0);
  }
  FAR_TRY(far_gpu_leave(gpu, previous, error));
  return check(gpu, code, "describe", "a tensor", error);
}
