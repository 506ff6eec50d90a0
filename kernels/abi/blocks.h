/* Block masks, and the recipe of sparse attention that the GPUs and the CPU share. See docs/architecture.md. */
#ifndef FAR_ABI_BLOCKS_H
#define FAR_ABI_BLOCKS_H

enum {
  FAR_MASK_BLOCK = 64, /* The queries, and the keys, of one element of a block mask. */

  FAR_SPARSE_ROWS = 128,  /* A tile: rows that attend to the same blocks. */
  FAR_SPARSE_KEYS = 64,   /* A block: keys that are kept or summarised together. */
  FAR_CLUSTER = 32,       /* The leaves of the ordering: keys that share a summary, and rows that share a mean. */
  FAR_FEATURES = 64,      /* A token's scores with as many landmarks from the other side. */
  FAR_LANDMARK_TERMS = 8, /* Sampled tokens that are added, or subtracted, to make a landmark. */
  FAR_POWER_ITERATIONS = 2,
  FAR_FEWEST_KEPT = 2, /* Blocks. A ragged one comes first, and the best must be kept too. */

  FAR_MOST_SPARSE_TOKENS = 1 << 22, /* Of one key head: its keys, and its rows. */
};

/* A block's rank for a cluster of rows is their means' logit, plus these times the block's radius and its logarithm:
 * roughly the logarithm of the error that its summaries would make. */
#define FAR_RADIUS_WEIGHT 1.0F
#define FAR_LOG_RADIUS_WEIGHT 1.5F

#define FAR_LOG_CLUSTER 3.46573590F /* What a summary's logit gains by standing for FAR_CLUSTER keys. */

#endif
