/* Where each batch entry's tokens lie: in a dense batch, a varlen batch, a KV cache or pages. */
#ifndef FAR_CPU_SEQUENCES_H
#define FAR_CPU_SEQUENCES_H

#include "base/problem.h"
#include "cpu/spans.h"

/* Varlen tensors have a batch stride of 0, so the batch indices serve them too. */
typedef struct far_sequence {
  int64_t batch, first_query, queries;
  int64_t key_batch, first_key, keys;
  const int32_t *pages; /* NULL, or the entry's row of the block table, which replaces key_batch. */
} far_sequence;

/* Checks every value of the int32 arrays that a forward pass would use. What follows relies on it. */
far_status far_cpu_check_sequences(const far_forward_args *args, far_error *error);

/* Checks the pages that hold these keys of a sequence, if it has pages. */
far_status far_cpu_check_pages(const far_forward_args *args, const far_sequence *sequence, far_span keys,
                               far_error *error);

far_sequence far_cpu_sequence(const far_forward_args *args, int64_t batch);

/* Zero the tokens that belong to no entry of a varlen batch, in a tensor shaped like q or like k. */
void far_cpu_clear_stray_queries(const far_forward_args *args, const far_tensor *tensor, int64_t head_size);
void far_cpu_clear_stray_keys(const far_forward_args *args, const far_tensor *tensor, int64_t head_size);
/* Mark those rows as seeing no key: in the LSE and the remainders or, given `gradients`, in the sinks' shares. */
void far_cpu_clear_stray_rows(const far_forward_args *args, const far_backward_args *gradients);

/* The length of an entry's cache before the append. */
static inline int64_t cached_keys(const far_forward_args *args, int64_t batch) {
  return args->key_lengths ? args->key_lengths[batch] : args->key_length - args->appended_keys;
}

/* Indices along the first three axes of a tensor. */
typedef struct token_place {
  int64_t batch, token, head;
} token_place;

static inline char *token_address(const far_tensor *tensor, int32_t dtype, token_place place) {
  const int64_t offset =
      place.batch * tensor->batch_stride + place.token * tensor->token_stride + place.head * tensor->head_stride;
  return (char *)tensor->data + offset * far_dtype_bytes(dtype);
}

static inline token_place place_of_key(const far_forward_args *args, const far_sequence *sequence, int64_t head,
                                       int64_t key) {
  if (sequence->pages) return (token_place){sequence->pages[key / args->page_size], key % args->page_size, head};
  return (token_place){sequence->key_batch, sequence->first_key + key, head};
}

/* As many of the first of `keys` as lie one stride apart. */
static inline far_span unbroken_keys(const far_forward_args *args, far_span keys) {
  if (args->block_table) keys.end = min_of(keys.end, round_up(keys.begin + 1, args->page_size));
  return keys;
}

static inline int64_t lse_index(const far_forward_args *args, token_place query) {
  if (args->query_offsets) return query.head * args->total_queries + query.token;
  return (query.batch * args->query_heads + query.head) * args->query_length + query.token;
}

static inline size_t out_row_bytes(const far_forward_args *args) {
  return (size_t)(args->value_head_size * far_dtype_bytes(args->dtype));
}

static inline char *out_remainder_of(const far_forward_args *args, int64_t index_in_lse) {
  return (char *)args->out_remainder + (size_t)index_in_lse * out_row_bytes(args);
}

#endif
