/* What the host passes to Hopper's own loop. Compiled as C11 and as HIP. */
#ifndef FAR_KERNELS_HOPPER_ARGS_H
#define FAR_KERNELS_HOPPER_ARGS_H

#include "abi/args.h"
#include "hopper/tiles.h"

#ifdef __cplusplus
#define FAR_ALIGNED(bytes) alignas(bytes)
#else
#define FAR_ALIGNED(bytes) _Alignas(bytes)
#endif

/* The driver's description of a tensor to TMA, which reads zeros, and writes nothing, past the end of an
 * axis. To make that end any token, such as the last of a sequence in a varlen batch, the axes are:
 *   channel, head
 *   distance  FAR_MAP_TOKENS - end + token, with the token's stride
 *   offset    of token `end` in the batch entry, in steps of 16 bytes
 *   wrap      always FAR_MAP_TOKENS, with a stride that takes that many tokens off again, modulo 2^64
 * A lower base address would spare the last, but TMA touches the base for what lies past an end. */
enum { FAR_MAP_TOKENS = 1 << 30, FAR_MAP_OFFSET_BYTES = 16 };

typedef struct far_tensor_map {
  FAR_ALIGNED(64) unsigned long long opaque[16];
} far_tensor_map;

/* A work item: a tile of rows with some of its keys. */
typedef struct far_piece {
  int batch, head, token, token_end; /* Of the first row; and where its sequence ends. */
  int position;                      /* The key that a causal mask aligns with that row. */
  int entry, is_sound;               /* Of its sequence. */
  int key_batch, key_head, first_key;
  int key_begin, key_end;           /* From first_key. With none, the piece still takes one step. */
  int unmasked_begin, unmasked_end; /* Every row sees these keys. */
  int partial;                      /* Where its results wait for the merge kernel, or one of these two: */
} far_piece;
enum { FAR_WHOLE_TILE = -1, FAR_NO_PIECE = -2 };

/* A persistent kernel: one workgroup stays on each multiprocessor, and takes tile after tile. The tiles that would not
 * fill a last round go by stream-K: they are laid end to end, and each workgroup takes an equal share of their steps.
 * Its part of the n-th of them has partial results number n + its own index. */
typedef struct far_schedule {
  unsigned workgroups;
  unsigned whole_tiles, stream_k_tiles;
  unsigned tile_steps, share; /* In steps. */
  unsigned *claimed; /* Null if workgroups take tiles in turn; else how many they took after the first round. */
  far_piece *pieces; /* [stream_k_tiles], for the merge kernel. */
} far_schedule;

/* The tensors of a pass; see far_backward_kernel_args. The result is the output, or the gradient of problem.q. */
enum { FAR_MAP_Q, FAR_MAP_K, FAR_MAP_V, FAR_MAP_RESULT, FAR_MAP_DP_OPERAND, FAR_MAP_DV, FAR_MAP_COUNT };

typedef struct far_hopper_kernel_args {
  /* Its `group` is the query heads that are folded into a tile, a power of two, and its key heads are as many more. The
   * partial results are [partials, tile_rows, .]. */
  far_forward_kernel_args problem;
  far_schedule schedule;
  int group_shift;             /* log2(problem.group) */
  int key_head_uses;           /* How many of the problem's key heads are one and the same. */
  int tile_rows, merged_rows;  /* The second is less where no tile is full. */
  int streamed_heads, follows; /* These and the next three are as in far_backward_kernel_args. */
  const float *lse_gradient, *deltas, *key_centres;
  struct {
    unsigned batch, token;
  } offsets[FAR_MAP_COUNT]; /* The strides of each tensor, along its map's offset axis. */
  far_tensor_map maps[FAR_MAP_COUNT];
} far_hopper_kernel_args;

#endif
