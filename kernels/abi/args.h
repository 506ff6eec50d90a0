/* What the host passes to the kernels. Compiled as C11 and as HIP, so it includes nothing. */
#ifndef FAR_ABI_ARGS_H
#define FAR_ABI_ARGS_H

/* [batch, tokens, heads, head_size]. Strides count bytes; all are multiples of 16, as is `data`. */
typedef struct far_kernel_tensor {
  char *data;
  long long batch_stride;
  long long token_stride;
  long long head_stride;
} far_kernel_tensor;

typedef enum far_mask_kind {
  FAR_NO_MASK,
  FAR_BOOL_MASK,  /* Non-zero keeps the key. */
  FAR_HALF_MASK,  /* Added; the 16-bit dtype of q. */
  FAR_FLOAT_MASK, /* Added. */
} far_mask_kind;

/* [batch, query heads, query_length, key_length], aligned to its elements only. Strides count bytes. */
typedef struct far_kernel_mask {
  const char *data;
  long long batch_stride;
  long long head_stride;
  long long query_stride;
  long long key_stride;
  int kind;             /* A far_mask_kind. */
  int paired_keys;      /* Keys are dense, and each even key is aligned to two elements. */
  int has_aligned_rows; /* Each starts at a multiple of 16 bytes. */
} far_kernel_mask;

/* How each batch entry finds lengths of its own; all pointers are null in a dense problem. See far_forward_args.
 * A varlen problem has batch 1 and its totals as lengths, or with a block_table the room in it as key_length. */
typedef struct far_kernel_sequences {
  const int *query_offsets, *key_offsets;
  const int *key_starts, *key_lengths, *key_batches;
  const int *block_table;
  int count; /* Of varlen sequences. */
  int appended_keys, cache_entries;
  int block_table_stride, page_blocks;  /* A page holds page_blocks times FAR_BLOCK keys. */
  unsigned page_multiplier, page_shift; /* n / page_blocks is n * page_multiplier >> page_shift, for n below 2^31. */
} far_kernel_sequences;

/* 32 steps of one tile's loop, a bit for each. Step s starts at s times the keys of a step. */
typedef struct far_visit_word {
  unsigned visited;
  unsigned masked; /* The masks change some of its scores. For a sparse call, see far_kernel_order. */
} far_visit_word;

/* Which steps each tile takes. Without `words` it takes all, and all are masked. */
typedef struct far_kernel_visits {
  far_visit_word *words;         /* [batch, key_heads, row_tiles, tile_words] */
  int batch_stride, head_stride; /* In tiles; 0 where the masks are the same. */
  int tile_words;
} far_kernel_visits;

/* Of one batch entry's rows or keys in their new order: the protected ones come first, and hidden keys are left out. */
typedef struct far_order_extent {
  int protected_count, count;
} far_order_extent;

/* A sparse call's k and v start with summary_keys summaries, two for each block of the ordered keys that follow. In its
 * visits, `masked` has a bit for each of those blocks, which says that its summaries count. */
typedef struct far_kernel_order {
  const int *rows;                 /* [batch, key_heads, query_length * group]: the row at each place. */
  const far_order_extent *extents; /* [batch] */
  int summary_keys;
} far_kernel_order;

/* A row's softmax over some of its keys: the sum, in the kernel's unit of weight, of exp(logit_scale * (score - max)).
 */
typedef struct far_softmax_state {
  float max;
  float sum;
  float rounded_sum; /* 0, or as in matrix/rounded_sums.h. */
} far_softmax_state;

typedef struct far_forward_kernel_args {
  far_kernel_tensor q, k, v, out;
  float *lse;                /* Null, or [outputs], where outputs = batch * query heads * query_length. */
  float *lse_remainder;      /* Null, or the same. */
  char *out_remainder;       /* Null, or [outputs, value_head_size] in the output's 16 bits. */
  const float *alibi_slopes; /* Null, or [query heads] per batch entry. */
  long long alibi_batch_stride;
  far_kernel_mask mask;
  far_kernel_sequences sequences;

  const unsigned long long *dropout_seed; /* Null without dropout. */
  unsigned dropout_threshold;
  float kept_scale; /* 1 / (1 - dropout_p) */

  /* With splits > 1 (split-K), each workgroup leaves its share of the keys here, and the merge kernel finishes. */
  float *partial_out;                /* [outputs, splits, value_head_size], not yet divided by the sum. */
  far_softmax_state *partial_states; /* [outputs, splits] */

  int batch, query_length, key_length, key_heads;
  int head_size, value_head_size; /* Multiples of 8. */
  int group; /* Query heads per key head. A key head's rows are its (token, head of the group) pairs, token-major. */
  int window_left, window_right; /* Never negative; huge when unlimited. */

  int row_tiles;         /* Workgroups along a key head's rows. */
  int splits;            /* Workgroups along its keys. */
  int heads_per_section; /* Key heads whose workgroups are interleaved in launch order. */
  int merge_slices;      /* Threads of the merge kernel that share one output's splits; a power of two. */
  unsigned first_block;  /* Where this launch starts, when one grid cannot hold all the workgroups. */

  /* The plain kernel keeps raw products as scores and leaves the softmax scale in logit_scale.
   * The others multiply by score_scale first (softmax scale / softcap, when capped), and logit_scale is 1. */
  float score_scale, softcap, logit_scale;

  const float *sinks; /* Null, or [query heads]. */

  far_kernel_mask block_mask; /* Its last two axes count blocks. It comes only with visits. */
  far_kernel_visits visits;
  int shared_heads; /* Some kernels have a group of 1, and so many of their key heads read one head of k and v. */
  far_kernel_order order;
  unsigned whole_tiles; /* Unless 0, each tile after so many takes two workgroups, with half of its rows each. */
} far_forward_kernel_args;

/* The part of a backward problem that one launch takes: some key heads, counted across the batch, and of each some rows
 * and columns. Its grid has problem.row_tiles from first_row. Panels run one after the other, in rising columns. */
typedef struct far_panel {
  int first_head, heads;
  int first_row; /* A whole number of tiles. */
  int first_column,
      end_column;      /* In whole blocks, or with visits in whole steps. An end of 0 stands for all columns. */
  int carried_rows;    /* Of each head in partial_out, from first_row. */
  int starts_at_block; /* A tile's first step does, as passing dS needs. */
} far_panel;

/* A panel's dS, on its way from the loop of dK and dV to that of dQ: [query heads, blocks of queries, blocks of keys]
 * of FAR_PASSED_BLOCK_BYTES. Only elements that the windows show are sure to have been written. */
typedef struct far_passed {
  char *data;                       /* Null where dQ's loop finds dS again. */
  unsigned head_stride, row_stride; /* In bytes. */
} far_passed;

/* The gradients of the rows of problem.q, the stationary operand. dK and dV come from the dK/dV problem, in which keys
 * and queries have changed places: its q is K, its k is Q and its v is dO, with lengths, windows and mask strides to
 * match. Its LSE is still one for each true query. It alone may be split.
 *
 * partial_out has the sums that wait for a later panel or for the merge: [panel.heads, panel.carried_rows, splits],
 * each with the channels of all gradients. There are no partial_states. */
typedef struct far_backward_kernel_args {
  far_forward_kernel_args problem;
  far_kernel_tensor dp_operand;   /* Makes dP with problem.v, as problem.q makes S with problem.k: dO, or V. */
  far_kernel_tensor gradients[2]; /* dQ; or dK and dV. */
  const float *lse_gradient;      /* Null, or [outputs]. */
  float *deltas;                  /* [outputs]: rowsum(dO * O), less the LSE's gradient. */
  float *key_centres;             /* Null, or [sequences.count, key_heads, head_size]; see gradients/residues.h. */

  /* Only for fp16 on a matrix unit that takes subnormals as zero: [outputs]. The deltas' kernel copies each row of the
   * output's gradient to its gradients[0], counted in this power of two, and the loops read that copy. */
  float *gradient_units;

  int streamed_heads; /* Heads of problem.k for each of problem.q: in the dK/dV problem, the group. */
  float softmax_scale;
  int follows;           /* This loop is the second of the two. */
  float *sink_gradients; /* Null, or [outputs]: the dS of each row's sink. The deltas' kernel writes them. */
  far_panel panel;
  far_passed passed;
} far_backward_kernel_args;

/* See far_append_args. problem.out takes the rotated queries. These tensors are aligned to their elements only. */
typedef struct far_append_kernel_args {
  far_forward_kernel_args problem;
  far_kernel_tensor new_k, new_v;
  const char *rotary_cos, *rotary_sin;
  int rotary_positions, rotary_size, rotary_interleaved; /* rotary_size is 0 without rotation. */
  int queries_advance;
} far_append_kernel_args;

/* What attn_mask does to FAR_BAND queries by FAR_MASK_BLOCK keys. */
typedef enum far_cell {
  FAR_HIDDEN_CELL,
  FAR_FAINT_CELL, /* Every bias is hugely negative, and some are finite. */
  FAR_KEPT_CELL,
  FAR_MIXED_CELL,
} far_cell;

/* For kernels/prepare/survey.hip. `problem` is the forward pass's, whichever loop the visits are for. */
typedef struct far_survey_kernel_args {
  far_forward_kernel_args problem;

  /* Null without attn_mask, or [mask_batch, mask_heads, bands, columns]. The first three are 1 where it is broadcast.
   */
  unsigned char *cells;
  int mask_batch, mask_heads, bands, columns;

  /* Null where faint cells must be visited. Or for each band, its highest faint bias negated, or 0 if one of its rows
   * may see no other key. */
  float *depths;
  unsigned *reaches; /* [2, FAR_REACH_PARTS]: the bits of the largest squared length in a part of q, and of k. */

  /* The loop. Its visits are problem.visits, which has problem.row_tiles for each of `slices`. */
  int slices, tile_rows, step_keys, is_dkdv;
} far_survey_kernel_args;

enum { FAR_ROW_SIDE, FAR_KEY_SIDE };

/* The rows, or the keys, of a sparse call. Arrays start with an axis of batch * key_heads, unless they say otherwise.
 */
typedef struct far_sparse_side {
  const unsigned char *protected_tokens; /* Null, or the caller's. */
  far_order_extent *extents;             /* [batch] */
  int *order, *next_order;               /* [tokens]: the token at each place, before a split and after it. */
  unsigned char *bins;                   /* [tokens], by place. */
  char *landmarks;                       /* [FAR_FEATURES, head_size] in q's dtype. */
  char *features;                        /* [tokens, FAR_FEATURES] in fp16. */
  int tokens;

  int blocks;      /* This stage's workgroups for each head. */
  int level, span; /* Of a split. Within a tile or a block, `span` is a node's tokens; above that it is 0. */
} far_sparse_side;

/* For kernels/sparse/. `problem` is the caller's, with the loop's row_tiles, visits and summary_keys. */
typedef struct far_sparse_kernel_args {
  far_forward_kernel_args problem;
  far_sparse_side sides[2];
  far_kernel_tensor ordered_k, ordered_v; /* The loop's k and v, with the same strides, */
  int *key_lengths;                       /* and its [batch] lengths. */

  /* For each head, what ranks its key_blocks. */
  float *block_bonuses; /* [key_blocks]: what a block's radius adds. */
  char *block_means;    /* [chunks, key_blocks] chunks of the mean keys. */
  float *row_means;     /* [clusters, head_size] */
  int key_blocks;
  float keep;
} far_sparse_kernel_args;

/* Beyond this size, a score's last bits matter to its probability. */
#define FAR_HUGE_LSE 512.0F

enum {
  FAR_ROW_KERNEL_THREADS = 256, /* The kernels that append, and that find the deltas, */
  FAR_APPEND_LANES = 64,        /* give each row so many threads. */
  FAR_DELTA_LANES = 8,
  FAR_MERGE_THREADS = 128,
  FAR_MERGE_CHANNELS = 4, /* Per thread, */
  FAR_SLICE_SPLITS = 2,   /* which reads so many splits at once. */
};

enum { FAR_BAND = 16, FAR_REACH_PARTS = 256, FAR_WORD_STEPS = 32 };
enum { /* The workgroups of kernels/sparse/. */
       FAR_BEGIN_THREADS = 512,
       FAR_PROJECTED_TOKENS = 128,
       FAR_PROJECTING_WAVES = 4,
       FAR_LARGE_SPLIT_WAVES = 16, /* Of 32 lanes. As many of 64 would leave GCN too few registers. */
       FAR_SPLIT_WAVES = 4,
       FAR_ROUTE_THREADS = 128,
};

#endif
