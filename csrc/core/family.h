/* What the planner knows about each family of GPUs. */
#ifndef FAR_CORE_FAMILY_H
#define FAR_CORE_FAMILY_H

#include "runtime/gpu.h"
#include "tiles.h"

typedef struct far_family {
  far_platform platform;
  int wave_size;
  int has_dot_products; /* Without a matrix unit: fp16 goes through packed dot products. */

  /* One entry per padded head size, ascending. NULL without a matrix unit. */
  const far_tile_set *tiles;
  const far_wide_tile *wide_tiles;
  const far_backward_tile_set *backward_tiles;
  const far_alternatives *alternatives;

  bool flushes_subnormals; /* Its matrix unit takes them as zero, so the backward pass scales an fp16 gradient first. */
  bool is_hopper;          /* It has loops of its own, and can start a kernel before the one ahead of it has ended. */

  int resident_waves;        /* How many waves fill one multiprocessor: of a large tile, */
  int resident_decode_waves; /* and of a decode tile. */
  int decode_bytes;      /* If not 0, as many decode tiles as have so much of K on its way at once, if that is more. */
  int paged_decoders;    /* The fewest workgroups for paged decode, whose loads also wait for their page numbers. */
  long long cache_bytes; /* How much of K and V may be in use at once and stay in the last-level cache. */

  /* What one multiprocessor sustains at the least: about a quarter of its peak, which allows for a throttled clock. */
  int matrix_gflops, vector_gflops;
} far_family;

/* NULL if no kernel serves the target. */
const far_family *far_family_of(const char *target);

/* For messages. */
extern const char far_supported_targets[];

#endif
