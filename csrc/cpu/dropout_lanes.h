/* The draws of kernels/common/dropout.h, a vector at a time. */
#ifndef FAR_CPU_DROPOUT_LANES_H
#define FAR_CPU_DROPOUT_LANES_H

#include "common/dropout.h"
#include "cpu/tensors.h"

/* A far_row_seed for each lane. */
typedef struct lane_seeds {
  uint32_t starts[LANES], salts[LANES];
} lane_seeds;

/* A chance too small for the threshold drops nothing, and leaves the scale at 1. */
INLINE bool has_dropout(const far_forward_args *args) { return far_dropout_threshold(args) > 0; }

INLINE float kept_scale(const far_forward_args *args) { return 1 / (1 - args->dropout_p); }

INLINE far_row_seed seed_of_row(const far_forward_args *args, token_place query) {
  return far_seed_row(args->dropout_seed[0], args->dropout_seed[1], (unsigned long long)lse_index(args, query));
}

INLINE void set_lane_seed(lane_seeds *seeds, int lane, far_row_seed seed) {
  seeds->starts[lane] = seed.start;
  seeds->salts[lane] = seed.salt;
}

/* Whether each lane's row keeps its key. The compiler vectorises the loop, so the generator has one definition. */
INLINE ivec kept_lanes(const lane_seeds *seeds, ivec keys, uint32_t threshold) {
  uvec draws = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    draws[lane] = far_dropout_draw((far_row_seed){seeds->starts[lane], seeds->salts[lane]}, (unsigned)keys[lane]);
  }
  return draws >= threshold;
}

INLINE vec keep(ivec kept, vec values) { return (vec)(kept & (ivec)values); }

#endif
