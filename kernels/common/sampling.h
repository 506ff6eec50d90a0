/* Which tokens sparse and 8-bit attention sample. Compiled as C11 and as HIP. */
#ifndef FAR_KERNELS_SAMPLING_H
#define FAR_KERNELS_SAMPLING_H

#include "common/dropout.h"

/* A place below `count` in stretch `index` of `samples` equal ones. At even steps, a sample could meet only one column
 * of a picture, or one head of a group. count * samples is at most 2^32. */
FAR_PORTABLE unsigned far_sample_place(unsigned index, unsigned samples, unsigned count) {
  const unsigned draw = (index + 1) * (index + 7) * 0x9e3779b9U;
  return (index * count + (unsigned)((unsigned long long)draw * count >> 32)) / samples;
}

/* The same, but no token is drawn twice. Past the last sample it is `count`. */
FAR_PORTABLE unsigned far_distinct_place(unsigned index, unsigned samples, unsigned count) {
  if (count > samples) return far_sample_place(index, samples, count);
  return index < count ? index : count;
}

/* One of the three queries that stand for all in asking a mask whether a key is padding. Between them they see the keys
 * of a band, a triangle, diagonal blocks and padding at either end. */
enum { FAR_WITNESSES = 3 };
FAR_PORTABLE unsigned far_witness(int which, unsigned key, unsigned queries, unsigned keys) {
  const unsigned diagonal = (unsigned)(((float)key + 0.5F) * ((float)queries / (float)keys));
  if (which == 0) return diagonal < queries ? diagonal : queries - 1;
  return which == 1 ? 0 : queries - 1;
}

#endif
