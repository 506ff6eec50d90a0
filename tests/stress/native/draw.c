/* Random calls that the header allows. */
#include "stress.h"

static int64_t draw_count(int64_t least, int64_t most) { return magnitude(least, one_in(2) ? LEAST(most, 5) : most); }

static int64_t draw_head_size(int64_t most, bool on_gpu) {
  if (on_gpu) return 8 * magnitude(1, most / 8);
  return magnitude(1, one_in(30) ? most : 72);
}

static void draw_sizes(far_forward_args *args, pass which, bool paged, bool on_gpu) {
  const int64_t most_heads = !on_gpu ? 12 : one_in(2) ? 64 : FAR_MAX_EXTENT;
  args->key_heads = draw_count(1, most_heads);
  args->query_heads = args->key_heads * draw_count(1, most_heads / args->key_heads);
  args->batch = draw_count(1, most_heads / args->query_heads);
  const int64_t heads = args->batch * args->query_heads, key_heads = args->batch * args->key_heads;
  const int64_t most_rows = on_gpu ? 2 * FAR_MAX_EXTENT : 400, most_keys = on_gpu ? FAR_MAX_EXTENT : 1500 / key_heads;
  args->query_length = magnitude(0, LEAST(most_rows / heads, FAR_MAX_EXTENT));
  args->key_length = magnitude(0, which == BACKWARD ? LEAST(most_rows / key_heads, most_keys) : most_keys);

  const int64_t widest = which == BACKWARD ? FAR_MAX_BACKWARD_HEAD_SIZE
                         : paged           ? FAR_MAX_PAGED_HEAD_SIZE
                                           : FAR_MAX_HEAD_SIZE;
  args->head_size = draw_head_size(widest, on_gpu);
  args->value_head_size = one_in(3) ? draw_head_size(widest, on_gpu) : args->head_size;
}

static int64_t draw_splits(void) { return one_in(4) ? PICK(1, 2, 3, 128, 500, INT64_MAX) : 0; }

static void draw_options(far_forward_args *args) {
  args->dtype = (int32_t)between(FAR_FLOAT16, FAR_FLOAT32);
  args->causal = one_in(3);
  if (one_in(3)) args->window_left = one_in(9) ? INT64_MAX : magnitude(0, args->key_length + 1);
  if (one_in(3)) args->window_right = one_in(9) ? INT64_MAX : magnitude(0, args->key_length + 1);
  args->softmax_scale = one_in(9) ? (float)between(-1, 0) : 0.2F;
  args->softcap = one_in(6) ? 3 : 0;
  args->alibi_slopes = one_in(6) ? WANTED : NULL;
  args->alibi_batch_stride = PICK(0, args->query_heads);
  args->sinks = one_in(6) ? WANTED : NULL;
  args->dropout_p = one_in(6) ? 0.3F : 0;
  args->dropout_seed = args->dropout_p > 0 ? WANTED : NULL;
  args->splits = draw_splits();
  args->tiling = one_in(3) ? 0 : between(FAR_SHARED_LOOP, FAR_TILINGS - 1);
  args->threads = between(0, 9);
  args->parallel_for = one_in(4) ? NULL : (far_parallel_for_fn)WANTED;
}

static void draw_varlen(far_forward_args *args) {
  args->query_offsets = args->key_offsets = WANTED;
  args->total_queries = magnitude(0, LEAST(args->batch * args->query_length, FAR_MAX_EXTENT));
  args->total_keys = magnitude(0, LEAST(args->batch * args->key_length, FAR_MAX_EXTENT));
}

static void draw_cache(far_forward_args *args, bool paged) {
  args->key_lengths = one_in(4) ? NULL : WANTED;
  args->key_starts = !paged && one_in(2) ? WANTED : NULL;
  args->key_batches = !paged && one_in(2) ? WANTED : NULL;
  args->appended_keys = magnitude(0, LEAST(args->key_length, FAR_MAX_EXTENT / args->batch / args->key_heads));
}

void draw_pages(far_forward_args *args, bool on_gpu) {
  args->block_table = WANTED;
  args->page_size = 16 * draw_count(1, on_gpu ? FAR_MAX_EXTENT / 16 : 16);
  args->block_table_stride = (args->key_length + args->page_size - 1) / args->page_size + between(0, 2);
}

/* The axes come in any order, with gaps. Since nothing looks at a GPU's tensors, they may overlap themselves. */
static void draw_strides(int64_t *const strides[], const int64_t lengths[], int axes, int64_t channels, bool written,
                         bool on_gpu) {
  const int first = (int)between(0, axes - 1), direction = one_in(2) ? 1 : axes - 1;
  int64_t span = channels;
  for (int i = 0; i < axes; i++) {
    const int axis = (first + i * direction) % axes;
    const int64_t length = MOST(lengths[axis], 1), most = (INT64_C(1) << 58) / length;
    if (on_gpu) {
      *strides[axis] = one_in(9) ? 8 * magnitude((channels + 7) / 8, most / 8) : channels;
    } else {
      *strides[axis] = span + PICK(0, 0, 0, 1, 5);
      span = *strides[axis] * length;
    }
    if (!written && one_in(axes == 4 ? 2 : 12)) *strides[axis] = 0;
  }
}

static far_tensor draw_tensor(far_extents extents, int64_t channels, bool written, bool on_gpu) {
  far_tensor tensor = {.data = WANTED};
  draw_strides((int64_t *[]){&tensor.batch_stride, &tensor.token_stride, &tensor.head_stride},
               (int64_t[]){extents.batch, extents.tokens, extents.heads}, 3, channels, written, on_gpu);
  return tensor;
}

void lay_out_call(call *drawn, bool on_gpu) {
  far_forward_args *args = &drawn->forward;
  const far_extents queries = far_query_extents(args), keys = far_key_extents(args);
  const far_extents appended = {args->batch, args->appended_keys, args->key_heads};
  const int64_t size = args->head_size, value_size = args->value_head_size;
  args->q = draw_tensor(queries, size, false, on_gpu);
  args->k = draw_tensor(keys, size, drawn->pass == APPEND, on_gpu);
  args->v = draw_tensor(keys, value_size, drawn->pass == APPEND, on_gpu);
  args->out = draw_tensor(queries, value_size, true, on_gpu);
  drawn->backward.out_gradient = draw_tensor(queries, value_size, false, on_gpu);
  drawn->backward.q_gradient = draw_tensor(queries, size, true, on_gpu);
  drawn->backward.k_gradient = draw_tensor(keys, size, true, on_gpu);
  drawn->backward.v_gradient = draw_tensor(keys, value_size, true, on_gpu);
  drawn->append.new_k = draw_tensor(appended, size, false, on_gpu);
  drawn->append.new_v = draw_tensor(appended, value_size, false, on_gpu);
  drawn->append.rotated_q = draw_tensor(queries, size, true, on_gpu);

  far_mask *mask = &args->mask;
  draw_strides((int64_t *[]){&mask->batch_stride, &mask->head_stride, &mask->query_stride, &mask->key_stride},
               (int64_t[]){args->batch, args->query_heads, args->query_length, args->key_length}, 4, 1, false, on_gpu);
  if (args->keep != 0) mask->head_stride = mask->query_stride = 0;
  mask = &args->block_mask;
  draw_strides((int64_t *[]){&mask->batch_stride, &mask->head_stride, &mask->query_stride, &mask->key_stride},
               (int64_t[]){args->batch, args->query_heads, args->query_length / FAR_MASK_BLOCK + 1,
                           args->key_length / FAR_MASK_BLOCK + 1},
               4, 1, false, on_gpu);
}

static void drop_what_approximations_lack(far_forward_args *args) {
  args->window_left = args->window_right = -1;
  args->softcap = args->dropout_p = 0;
  args->splits = 0;
  args->block_mask.data = args->alibi_slopes = args->sinks = args->out_remainder = args->lse_remainder = NULL;
}

static void make_sparse(far_forward_args *args) {
  drop_what_approximations_lack(args);
  args->head_size = args->value_head_size = PICK(FAR_SPARSE_HEAD_SIZES);
  args->causal = 0;
  args->mask.dtype = FAR_BOOL;
  args->keep = (float)between(1, 20) / 20;
  args->protected_queries = one_in(3) ? WANTED : NULL;
  args->protected_keys = one_in(3) ? WANTED : NULL;
}

call draw_call(bool on_gpu) {
  call drawn = {.pass = (pass)PICK(FORWARD, FORWARD, FORWARD, BACKWARD, BACKWARD, APPEND),
                .forward = FAR_FORWARD_ARGS_INIT,
                .backward = {.struct_size = sizeof drawn.backward, .forward = WANTED},
                .append = {.struct_size = sizeof drawn.append, .forward = WANTED}};
  far_forward_args *args = &drawn.forward;
  const bool varlen = drawn.pass != APPEND && one_in(3), paged = drawn.pass != BACKWARD && one_in(4);
  const bool cached = drawn.pass == APPEND || (drawn.pass == FORWARD && !varlen && one_in(3));
  draw_sizes(args, drawn.pass, paged, on_gpu);
  draw_options(args);
  if (varlen) draw_varlen(args);
  if (cached) draw_cache(args, paged);
  if (paged) draw_pages(args, on_gpu);
  args->cache_entries = draw_count(1, on_gpu ? FAR_MAX_EXTENT : 5);
  const bool dense = !varlen && !cached && !paged;
  const double scores =
      (double)(args->batch * args->query_heads * (args->query_length + 64)) * (double)(args->key_length + 64);
  args->block_mask = (far_mask){dense && scores < 1e11 && one_in(4) ? WANTED : NULL, .dtype = FAR_BOOL};
  args->always_prepares = one_in(3);
  args->mask.data = dense && one_in(2) ? WANTED : NULL;
  args->mask.dtype = (int32_t)PICK(FAR_BOOL, FAR_FLOAT32, args->dtype);
  args->lse = drawn.pass == BACKWARD || one_in(2) ? WANTED : NULL;
  args->lse_remainder = one_in(2) ? args->lse : NULL;
  args->out_remainder = args->dtype != FAR_FLOAT32 && one_in(2) ? WANTED : NULL;
  drawn.backward.lse_gradient = one_in(2) ? WANTED : NULL;
  drawn.backward.sink_gradients = args->sinks ? WANTED : NULL;
  drawn.backward.splits = draw_splits();
  drawn.backward.has_all_keys = one_in(2);
  if (args->head_size > 1 && one_in(2)) {
    drawn.append.rotary_cos = drawn.append.rotary_sin = WANTED;
    drawn.append.rotary_positions = LEAST(args->key_length + MOST(args->query_length, 1), FAR_MAX_EXTENT);
    drawn.append.rotary_size = 2 * between(1, args->head_size / 2);
    drawn.append.rotary_interleaved = one_in(2);
  }
  if (drawn.pass == FORWARD && dense && one_in(4)) make_sparse(args);
  if (drawn.pass == FORWARD && dense && one_in(3)) {
    drop_what_approximations_lack(args);
    args->int8 = PICK(FAR_INT8_IF_FASTER, FAR_INT8_ALWAYS);
  }
  lay_out_call(&drawn, on_gpu);
  return drawn;
}
