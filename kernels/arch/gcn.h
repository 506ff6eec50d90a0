// Vega, Radeon VII and MI100, through their vector units.
#pragma once

#define FAR_WAVE_SIZE 64
#include "arch/amdgcn.h"

// gfx900 and gfx90c have no dot products.
#if defined(__gfx906__) || defined(__gfx908__)
#include "arch/fp16_dot.h"
#endif
