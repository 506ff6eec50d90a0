/* Which code object serves a dtype and head sizes, and the shape of its kernels. */
#ifndef FAR_CORE_VARIANT_H
#define FAR_CORE_VARIANT_H

#include "core/family.h"
#include "flash_attn_rocm.h"

/* The kernels of a code object. A general one has every option; the others are special cases. */
typedef enum far_entry {
  FAR_PLAIN,    /* Causal and window masks only, with a positive scale and 32-bit offsets within a step. */
  FAR_KEY_MASK, /* Those, any scale, and a mask that is the same for all of a key head's rows. */
  FAR_GENERAL,  /* Every option. */
  FAR_DECODE,   /* Every option, for a few rows against many keys. */
  FAR_PAGED,    /* These two read K and V through a block table. */
  FAR_PAGED_DECODE,
  FAR_MERGE,

  FAR_ROWS_64, /* Hopper's own loop, which has a merge kernel too. */
  FAR_ROWS_128,
  FAR_ROWS_192,
  FAR_RESET,

  FAR_DELTAS, /* The backward pass, likewise. */
  FAR_QUERIES_PLAIN,
  FAR_QUERIES_GENERAL,
  FAR_KEYS_PLAIN,
  FAR_KEYS_GENERAL,
  FAR_ENTRY_COUNT,
} far_entry;

static inline bool far_is_decode_entry(far_entry entry) { return entry == FAR_DECODE || entry == FAR_PAGED_DECODE; }

typedef struct far_geometry {
  int threads;      /* Per workgroup; 0 if the code object lacks this entry. */
  int rows, keys;   /* Per workgroup, and per step of its loop. */
  int shared_bytes; /* To request at launch. */
  int resident;     /* How many workgroups fill one multiprocessor. */
  int step_ns;      /* Hopper's own loop only. */
  int cluster;      /* Workgroups that are launched as one cluster, or 0. The planner sets it. */
} far_geometry;

enum { FAR_MOST_VARIANTS = 49 }; /* Per dtype. */

/* Built from kernels/<source>.hip into <source>_<dtype>_d<head_size>, with symbols
 * <source>_<entry>_<dtype>_d<head_size>. */
typedef struct far_variant {
  const char *source;
  far_dtype dtype;
  int head_size; /* Padded. */
  int index;     /* Tells the variants of one dtype on one device apart. */
  int gflops;    /* The least that one multiprocessor sustains. */
  far_geometry entries[FAR_ENTRY_COUNT];
} far_variant;

/* By the dtype and the head sizes. An alternative tiling has only some of the default's entries. */
far_variant far_choose_variant(const far_family *family, const far_forward_args *args, int tiling);
far_variant far_choose_backward_variant(const far_family *family, const far_forward_args *args, int tiling);
far_variant far_choose_hopper_variant(const far_forward_args *args);
far_variant far_choose_hopper_backward_variant(const far_forward_args *args);
far_variant far_choose_cluster_variant(const far_family *family, const far_forward_args *args);
far_variant far_choose_append_variant(far_dtype dtype);

#endif
