/* The core's device for each of torch's. */
#ifndef FAR_PYTHON_DEVICES_H
#define FAR_PYTHON_DEVICES_H

#include "flash_attn_rocm.h"

/* The caller holds the GIL. Index -1 is the CPU. Opening one twice does nothing. */
far_status far_open_torch_device(const far_device_info *info, far_error *error);
far_status far_find_torch_device(int64_t index, far_device **device, far_error *error);

/* torch's thread pool, or NULL before torch 2.10 and after far_leave_torch_threads. */
far_parallel_for_fn far_torch_threads(void);
void far_find_torch_threads(void);
void far_leave_torch_threads(void);

#endif
