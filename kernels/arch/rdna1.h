// RDNA1: no matrix unit.
#pragma once

#define FAR_WAVE_SIZE 32
#include "arch/amdgcn.h"

// gfx1010 and gfx1013 have no dot products.
#if defined(__gfx1011__) || defined(__gfx1012__)
#include "arch/fp16_dot.h"
#endif
