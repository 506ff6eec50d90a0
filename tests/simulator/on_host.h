// Included before a kernel's source to build it for the lane simulator, as a shared library that serves as code object.
#pragma once

#include "primitives.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

#define FAR_DEVICE inline
#define FAR_LDS static

// The macro never sees the kernel's name. So it leaves the size in a numbered function, which comes just before the
// kernel in unoptimised code.
#define SIM_PASTE(stem, number) stem##number
#define SIM_KERNEL(threads, number)                                         \
  SIM_EXPORT unsigned SIM_PASTE(sim_threads_, number)() { return threads; } \
  SIM_EXPORT
#define FAR_KERNEL(threads) SIM_KERNEL(threads, __COUNTER__)

SIM_EXPORT const char sim_target[] = SIM_TARGET;

#include "amdgcn_model.h"
