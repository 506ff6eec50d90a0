#include "runtime/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/validate.h"
#include "base/error.h"
#include "runtime/os.h"

enum { NAME_BYTES = 64, MOST_MULTIPROCESSORS = 4096 };

static const char *const dtype_names[FAR_DTYPE_COUNT] = {
    [FAR_FLOAT16] = "fp16", [FAR_BFLOAT16] = "bf16", [FAR_FLOAT32] = "fp32"};

/* "GFX1100:xnack-" becomes "gfx1100". */
static void copy_bare_target(char bare[FAR_TARGET_BYTES], const char *target) {
  for (int i = 0; i < FAR_TARGET_BYTES - 1 && target[i] && target[i] != ':'; i++) {
    bare[i] = (char)(target[i] >= 'A' && target[i] <= 'Z' ? target[i] - 'A' + 'a' : target[i]);
  }
}

static far_status open_gpu(far_device *device, const far_device_info *info, far_error *error) {
  device->facts.family = far_family_of(device->target);
  if (!device->facts.family) {
    return FAR_FAIL(error, FAR_UNSUPPORTED_DEVICE, "target is \"%s\"; it must be cpu, %s", info->target,
                    FAR_SUPPORTED_TARGETS);
  }
  if (!info->code_object_directory) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "code_object_directory is NULL");
  if (info->index < 0) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "index is %d; it must be 0 or more", info->index);
  if (info->multiprocessors < 1 || info->multiprocessors > MOST_MULTIPROCESSORS) {
    return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "multiprocessors is %d; it must be from 1 to %d",
                    info->multiprocessors, MOST_MULTIPROCESSORS);
  }
  device->facts.multiprocessors = info->multiprocessors;
  return far_gpu_open(device->facts.family->platform, info->runtime_library, info->index, &device->gpu, error);
}

far_status far_device_open(const far_device_info *info, far_device **device, far_error *error) {
  far_device_info ours;
  FAR_TRY(far_read_struct(&ours, sizeof ours, info, FAR_SIZE_THROUGH(far_device_info, multiprocessors), "info", error));
  if (!device) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "device is NULL");
  if (!ours.target) return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "target is NULL");

  const char *directory = ours.code_object_directory ? ours.code_object_directory : "";
  const size_t directory_bytes = strlen(directory) + 1;
  far_device *opened = calloc(1, sizeof *opened + directory_bytes);
  if (!opened) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  memcpy(opened->directory, directory, directory_bytes);
  copy_bare_target(opened->target, ours.target);

  const far_status status = strcmp(opened->target, "cpu") == 0 ? FAR_OK : open_gpu(opened, &ours, error);
  if (status == FAR_OK) {
    *device = opened;
  } else {
    free(opened);
  }
  return status;
}

void far_device_close(far_device *device) {
  if (device && device->gpu) {
    int previous = 0;
    const bool entered = far_gpu_enter(device->gpu, &previous, NULL) == FAR_OK;
    for (int dtype = 0; dtype < FAR_DTYPE_COUNT; dtype++) {
      for (int index = 0; index < FAR_OBJECT_COUNT; index++) {
        far_module *module = device->code_objects[dtype][index].module;
        if (module) far_gpu_unload_module(device->gpu, module);
      }
    }
    if (entered) (void)far_gpu_leave(device->gpu, previous, NULL);
    far_gpu_close(device->gpu);
  }
  free(device);
}

static far_status load_code_object(const far_device *device, const far_stage *stage, far_module **module,
                                   far_error *error) {
  const size_t path_bytes = strlen(device->directory) + FAR_TARGET_BYTES + NAME_BYTES;
  char *path = malloc(path_bytes);
  if (!path) return FAR_FAIL(error, FAR_OUT_OF_MEMORY, "out of host memory");
  (void)snprintf(path, path_bytes, "%s/%s/%s_%s_d%d.%s", device->directory, device->target, stage->object->name,
                 dtype_names[stage->dtype], stage->object->head_size,
                 device->facts.family->platform == FAR_HIP ? "hsaco" : "cubin");
  const far_status status = far_gpu_load_module(device->gpu, path, module, error);
  free(path);
  return status;
}

static far_status load_kernel(const far_device *device, const far_stage *stage, far_code_object *object,
                              far_error *error) {
  far_kernel *kernel = &object->kernels[stage->entry];
  if (atomic_load(&kernel->function)) return FAR_OK; /* Loaded while this thread waited for the lock. */
  const bool is_first = !object->module;
  if (is_first) FAR_TRY(load_code_object(device, stage, &object->module, error));

  char name[FAR_TARGET_BYTES + NAME_BYTES]; /* "<target>/<symbol>" */
  (void)snprintf(name, sizeof name, "%s/%s_%s_%s_d%d", device->target, stage->object->name,
                 stage->object->entries[stage->entry].name, dtype_names[stage->dtype], stage->object->head_size);
  const char *symbol = name + strlen(device->target) + 1;
  const uint32_t shared_bytes = (uint32_t)stage->geometry.shared_bytes;
  far_function *function = NULL;
  const far_status status = far_gpu_find_function(device->gpu, object->module, symbol, shared_bytes, &function, error);
  if (status == FAR_OK) {
    kernel->counter = far_counter_named(name);
    atomic_store(&kernel->function, function);
  } else if (is_first) { /* It may be the wrong file, and be repaired before the next call. */
    far_gpu_unload_module(device->gpu, object->module);
    object->module = NULL;
  }
  return status;
}

far_status far_device_kernel(far_device *device, const far_stage *stage, const far_kernel **kernel, far_error *error) {
  far_code_object *object = &device->code_objects[stage->dtype][stage->object - far_objects];
  *kernel = &object->kernels[stage->entry];
  if (atomic_load(&object->kernels[stage->entry].function)) return FAR_OK;

  far_os_lock();
  const far_status status = load_kernel(device, stage, object, error);
  far_os_unlock();
  return status;
}
