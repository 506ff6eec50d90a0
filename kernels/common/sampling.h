/* Which tokens sparse attention samples. Compiled as C11 and as HIP. */
#ifndef FAR_KERNELS_SAMPLING_H
#define FAR_KERNELS_SAMPLING_H

#include "common/dropout.h"

/* A place below `count` in stretch `index` of `samples` equal ones. At even steps, a sample could meet only one column
 * of a picture, or one head of a group. count * samples is at most 2^32. */
FAR_PORTABLE unsigned far_sample_place(unsigned index, unsigned samples, unsigned count) {
  const unsigned draw = (index + 1) * (index + 7) * 0x9e3779b9U;
  return (index * count + (unsigned)((unsigned long long)draw * count >> 32)) / samples;
}

#endif
