/* The torch ops flash_attn_rocm::*_out, and the devices that they run on. */
#ifndef FAR_PYTHON_OPS_H
#define FAR_PYTHON_OPS_H

#include "flash_attn_rocm.h"

/* Both are called with the GIL held, and do nothing the second time. */
far_status far_register_ops(far_error *error);
far_status far_open_torch_gpu(const far_device_info *info, far_error *error);

far_device *far_torch_cpu(void);

/* The GPU that was opened under torch's device index. */
far_status far_find_torch_gpu(int index, far_device **device, far_error *error);

#endif
