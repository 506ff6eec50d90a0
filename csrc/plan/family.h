/* What the planner knows about each family of GPUs. */
#ifndef FAR_PLAN_FAMILY_H
#define FAR_PLAN_FAMILY_H

#include "manifest.h"
#include "runtime/gpu.h"
#include "tiles/shapes.h"

typedef struct far_family {
  far_platform platform;
  int wave_size;
  unsigned char builds[FAR_SOURCE_COUNT][FAR_TILINGS]; /* The manifest's dtypes, with a bit for each far_dtype. */

  /* For loops of its own. They are asked before the shared planners. */
  const struct far_planner *const *own_planners;
  size_t own_planner_count;

  /* One entry per padded head size, ascending. NULL without a matrix unit. */
  const far_tile_set *tiles;
  const far_sparse_tile_set *sparse_tiles;
  const far_wide_tile *wide_tiles;
  const far_backward_tile_set *backward_tiles;
  const far_alternatives *alternatives;

  bool flushes_subnormals; /* Its matrix unit takes them as zero, so the backward pass scales an fp16 gradient first. */
  bool has_dot_products;   /* Without a matrix unit: fp16 goes through packed dot products. */
  bool has_dependent_launch; /* It can start a kernel before the one ahead of it has ended. */

  int occupying_waves;        /* How many waves fill one multiprocessor: of a large tile, */
  int occupying_decode_waves; /* and of a decode tile. */
  int decode_bytes;      /* If not 0, as many decode tiles as have so much of K on its way at once, if that is more. */
  int paged_decoders;    /* The fewest workgroups for paged decode, whose loads also wait for their page numbers. */
  long long cache_bytes; /* How much of K and V may be in use at once and stay in the last-level cache. */

  /* What one multiprocessor sustains at the least: about a quarter of its peak, which allows for a throttled clock. */
  int matrix_gflops, vector_gflops;
  int int8_percent[2]; /* The 8-bit loop's speed over the fp16 one's, at each of its head sizes. */
} far_family;

#define FAR_DECLARE_FAMILY(name) extern const far_family far_##name##_family;
FAR_FAMILIES(FAR_DECLARE_FAMILY)

/* What NVIDIA's families have in common. Occupancy, cache share and the gain of 8 bits were measured on sm_90. */
#define FAR_NVIDIA_FACTS                                                                                     \
  .platform = FAR_CUDA, .wave_size = 32, .tiles = far_nvidia_tiles, .sparse_tiles = far_nvidia_sparse_tiles, \
  .alternatives = &far_nvidia_alternatives, .occupying_waves = 8, .occupying_decode_waves = 3,               \
  .decode_bytes = 48 * 1024, .paged_decoders = 4, .cache_bytes = 16 << 20, .int8_percent = {100, 118}

/* NULL if no kernel serves the target. */
const far_family *far_family_of(const char *target);

/* All that a plan may depend on beside the call. */
typedef struct far_gpu_facts {
  const far_family *family;
  int multiprocessors;
} far_gpu_facts;

#endif
