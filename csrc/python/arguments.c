#include "python/arguments.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* ---- The record ---- */

/* clang-format off */
#define OPTIONS(X)                                                                                              \
  X(softmax_scale) X(causal) X(window_size) X(softcap) X(alibi_slopes) X(attn_mask) X(dropout_p) X(sinks)       \
  X(dropout_seed) X(query_offsets) X(key_offsets) X(most_queries) X(most_keys) X(key_starts) X(key_lengths)     \
  X(key_batches) X(block_table) X(appended_keys) X(splits) X(top_left) X(axes) X(heads) X(out_axes) X(out_order) \
  X(block_mask) X(keep) X(protected_queries) X(protected_keys) X(always_prepares) X(int8)
/* clang-format on */

enum { MOST_OPTIONS = 64 };

#define POSITION(name) int name;
static struct {
  OPTIONS(POSITION)
} positions;
static int option_count;
static PyObject *defaults[MOST_OPTIONS];

static const char *option_name(int position) {
  return PyUnicode_AsUTF8AndSize(PyTuple_GetItem(far_bound.option_names, position), NULL);
}

static bool find_option(const char *name, int *position) {
  for (*position = 0; *position < option_count; ++*position) {
    if (strcmp(option_name(*position), name) == 0) return true;
  }
  PyErr_Format(PyExc_ValueError, "Options has no field %s", name);
  return false;
}

#define FIND(name) &&find_option(#name, &positions.name)

bool far_find_options(void) {
  const Py_ssize_t count = PyTuple_Size(far_bound.option_defaults);
  option_count = count < MOST_OPTIONS ? (int)count : MOST_OPTIONS;
  for (int i = 0; i < option_count; i++) defaults[i] = PyTuple_GetItem(far_bound.option_defaults, i);
  return count >= 0 OPTIONS(FIND);
}

/* One option's value, or NULL where it has its default. */
typedef struct option {
  const char *name;
  PyObject *value;
} option;

static option take(PyObject **unread, int position, const char *name) {
  const option taken = {name, unread[position]};
  unread[position] = NULL;
  return taken;
}
#define TAKE(name) take(unread, positions.name, #name)

/* ---- Numbers. Each function leaves its result alone for a default. ---- */

static far_status read_flag(far_reader *reader, option given, int32_t *flag) {
  if (!given.value) return FAR_OK;
  *flag = given.value == far_bound.true_;
  return far_is_exactly(given.value, far_bound.Bool) ? FAR_OK : FAR_REFUSE("%s is no bool", given.name);
}

static far_status read_integer(far_reader *reader, option given, int64_t least, int64_t most, int64_t *number) {
  if (!given.value) return FAR_OK;
  int is_wrong = !far_is_exactly(given.value, far_bound.Int);
  if (!is_wrong) *number = PyLong_AsLongLongAndOverflow(given.value, &is_wrong);
  if (!is_wrong && *number >= least && *number <= most) return FAR_OK;
  return FAR_REFUSE("%s must be an int from %lld to %lld", given.name, (long long)least, (long long)most);
}

static far_status read_count(far_reader *reader, option given, int64_t *count) {
  return read_integer(reader, given, 0, FAR_MAX_EXTENT, count);
}

/* The core sees fp32, and rounding to it may turn a number that is refused into one that is not. */
static far_status read_float(far_reader *reader, option given, float *result) {
  if (!given.value) return FAR_OK;
  int64_t whole = 0;
  const bool is_float = far_is_exactly(given.value, far_bound.Float);
  if (!is_float) FAR_TRY(read_integer(reader, given, INT64_MIN, INT64_MAX, &whole));
  const double number = is_float ? PyFloat_AsDouble(given.value) : (double)whole, size = number < 0 ? -number : number;
  if (size > FLT_MAX || (reader->flags & FAR_UNCHECKED && size > 0 && size < FLT_MIN)) {
    return FAR_REFUSE("%s is beyond fp32", given.name);
  }
  *result = (float)number;
  return FAR_OK;
}

static far_status read_window(far_reader *reader, option given, far_forward_args *args) {
  if (!given.value) return FAR_OK;
  const bool is_sequence = far_is_exactly(given.value, far_bound.Tuple) || far_is_exactly(given.value, far_bound.List);
  PyObject *sides = is_sequence ? PySequence_Tuple(given.value) : NULL;
  far_status status = sides && PyTuple_Size(sides) == 2 ? FAR_OK : FAR_REFUSE("window_size must be two integers");
  int64_t *results[] = {&args->window_left, &args->window_right};
  for (int i = 0; i < 2 && status == FAR_OK; i++) {
    status = read_integer(reader, (option){given.name, PyTuple_GetItem(sides, i)}, INT64_MIN, INT64_MAX, results[i]);
    if (*results[i] < 0) *results[i] = -1;
  }
  Py_DecRef(sides);
  return status;
}

/* ---- q, k and v ---- */

static far_status read_axes(far_request *request, PyObject **unread, int64_t *heads) {
  far_reader *reader = &request->reader;
  int64_t axes = 0, out_axes = 0, out_order = 0;
  FAR_TRY(read_integer(reader, TAKE(axes), 0, FAR_NO_BATCH, &axes));
  FAR_TRY(read_integer(reader, TAKE(out_axes), 0, FAR_NO_BATCH, &out_axes));
  FAR_TRY(read_integer(reader, TAKE(out_order), 0, FAR_LIKE_QUERY - 1, &out_order));
  request->axes = (far_axes)axes;
  request->out_axes = (far_axes)out_axes;
  request->out_order = (int)out_order;
  return read_count(reader, TAKE(heads), heads);
}

/* Pages always have four axes. */
static far_status read_inputs(far_request *request, PyObject *k, PyObject *v, int64_t merged_heads, bool is_paged) {
  far_reader *reader = &request->reader;
  far_view *q = &request->queries, *keys = &request->keys, *values = &request->values;
  const bool gets_gradients = reader->flags & FAR_FOR_GRADIENTS;
  FAR_TRY(far_read_view(reader, "q", request->q, gets_gradients, q));
  FAR_TRY(far_read_view(reader, "k", k, gets_gradients, keys));
  FAR_TRY(far_read_view(reader, "v", v, gets_gradients, values));
  const int64_t merged_size = merged_heads && q->sizes[2] % merged_heads == 0 ? q->sizes[2] / merged_heads : 0;
  const far_axes key_axes = is_paged ? FAR_TOKENS_FIRST : request->axes;
  if (!far_reorder(q, request->axes, merged_size) || !far_reorder(keys, key_axes, merged_size) ||
      !far_reorder(values, key_axes, merged_size) || values->sizes[3] == 0 ||
      (request->out_axes == FAR_NO_BATCH && q->sizes[0] != 1)) {
    return FAR_REFUSE("q, k and v do not have the axes of this call");
  }
  const int64_t *n = keys->sizes;
  FAR_TRY(FAR_EXPECT(reader, "q", q, q->dtype, 1, q->sizes[0], q->sizes[1], q->sizes[2], q->sizes[3]));
  FAR_TRY(FAR_EXPECT(reader, "k", keys, q->dtype, 1, n[0], n[1], n[2], q->sizes[3]));
  FAR_TRY(FAR_EXPECT(reader, "v", values, q->dtype, 1, n[0], n[1], n[2], values->sizes[3]));
  if (reader->flags & FAR_UNCHECKED && !(q->data && keys->data)) return FAR_REFUSE("q or k is empty");
  if (reader->flags & FAR_UNGROUPED && q->sizes[2] != n[2]) return far_misfit(reader, "k");

  request->args = (far_forward_args){
      .struct_size = sizeof(far_forward_args),
      .batch = q->sizes[0],
      .query_length = q->sizes[1],
      .key_length = n[1],
      .query_heads = q->sizes[2],
      .key_heads = n[2],
      .head_size = q->sizes[3],
      .value_head_size = values->sizes[3],
      .dtype = q->dtype,
      .window_left = -1,
      .window_right = -1,
      .softmax_scale = q->sizes[3] ? (float)pow((double)q->sizes[3], -0.5) : 0,
      .q = far_as_tensor(q),
      .k = far_as_tensor(keys),
      .v = far_as_tensor(values),
  };
  return FAR_OK;
}

far_status far_read_like(far_request *request, const char *name, PyObject *tensor, far_axes axes, const far_view *like,
                         int64_t channels, far_tensor *result) {
  far_reader *reader = &request->reader;
  far_view view;
  FAR_TRY(far_read_view(reader, name, tensor, false, &view));
  if (!far_reorder(&view, axes, channels)) return far_misfit(reader, name);
  *result = far_as_tensor(&view);
  return FAR_EXPECT(reader, name, &view, request->args.dtype, 1, like->sizes[0], like->sizes[1], like->sizes[2],
                    channels);
}

/* ---- Sequences ---- */

static far_status read_vector(far_reader *reader, option given, int32_t dtype, int64_t length, const void **data) {
  far_view view;
  FAR_TRY(far_read_view(reader, given.name, given.value, false, &view));
  *data = view.data;
  return FAR_EXPECT(reader, given.name, &view, dtype, 1, length);
}

static far_status read_indices(far_reader *reader, option given, int64_t length, const int32_t **indices) {
  const void *data = NULL;
  if (given.value) FAR_TRY(read_vector(reader, given, FAR_INT32, length, &data));
  *indices = data;
  return FAR_OK;
}

/* A varlen batch arrives as a batch of one. */
static far_status read_varlen(far_request *request, PyObject **unread, bool is_paged) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  const option offsets = TAKE(query_offsets);
  if (!offsets.value) return request->axes == FAR_NO_BATCH ? FAR_REFUSE("query_offsets is None") : FAR_OK;
  far_view view;
  FAR_TRY(far_read_view(reader, offsets.name, offsets.value, false, &view));
  if (args->batch != 1) return far_misfit(reader, offsets.name);
  FAR_TRY(FAR_EXPECT(reader, offsets.name, &view, FAR_INT32, 1, view.sizes[0]));
  args->query_offsets = view.data;
  args->batch = view.sizes[0] - 1;
  args->total_queries = args->query_length;
  args->total_keys = is_paged ? 0 : args->key_length;
  args->query_length = args->key_length = 0;
  FAR_TRY(read_count(reader, TAKE(most_queries), &args->query_length));
  FAR_TRY(read_count(reader, TAKE(most_keys), &args->key_length));
  return read_indices(reader, TAKE(key_offsets), args->batch + 1, &args->key_offsets);
}

static far_status read_pages(far_request *request, option table) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  far_view view;
  FAR_TRY(far_read_view(reader, table.name, table.value, false, &view));
  FAR_TRY(FAR_EXPECT(reader, table.name, &view, FAR_INT32, 1, args->batch, view.sizes[1]));
  args->page_size = request->keys.sizes[1];
  if (!view.data || args->page_size > FAR_MAX_EXTENT / view.sizes[1]) return far_misfit(reader, table.name);
  args->block_table = view.data;
  args->block_table_stride = view.strides[0];
  args->block_table_columns = view.sizes[1];
  request->room = view.sizes[1] * args->page_size;
  if (!args->query_offsets) args->key_length = request->room;
  return FAR_OK;
}

/* One length for all sequences is the same as a shorter cache, and needs no tensor. But a window may be unlimited in
 * that and not in the real one, which matters unless the call is causal. */
static far_status read_lengths(far_request *request, option given) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  if (!given.value || !far_is_exactly(given.value, far_bound.Int)) {
    return read_indices(reader, given, args->batch, &args->key_lengths);
  }
  const bool has_window = args->window_left >= 0 || args->window_right >= 0;
  if ((has_window && !args->causal && args->window_right != 0) || args->query_offsets || args->key_starts) {
    return FAR_REFUSE("%s must be a tensor in this call", given.name);
  }
  FAR_TRY(read_integer(reader, given, 0, request->room - args->appended_keys, &args->key_length));
  args->key_length += args->appended_keys;
  return FAR_OK;
}

static far_status read_cache(far_request *request, PyObject **unread, option table) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  request->room = request->keys.sizes[1];
  if (table.value) FAR_TRY(read_pages(request, table));
  FAR_TRY(read_indices(reader, TAKE(key_starts), args->batch, &args->key_starts));
  FAR_TRY(read_indices(reader, TAKE(key_batches), args->batch, &args->key_batches));
  const int64_t entries = request->keys.sizes[0], needed = request->queries.sizes[0];
  if (args->key_batches || table.value) {
    args->cache_entries = entries;
  } else if (entries < needed || (entries > needed && !(reader->flags & FAR_SPARE_ENTRIES))) {
    return far_misfit(reader, "k");
  }
  return read_lengths(request, TAKE(key_lengths));
}

/* ---- Scores ---- */

static far_status read_slopes(far_reader *reader, option given, far_forward_args *args) {
  if (!given.value) return FAR_OK;
  far_view view;
  FAR_TRY(far_read_view(reader, given.name, given.value, false, &view));
  args->alibi_slopes = view.data;
  if (view.rank == 1) return FAR_EXPECT(reader, given.name, &view, FAR_FLOAT32, 1, args->query_heads);
  args->alibi_batch_stride = view.strides[0];
  return FAR_EXPECT(reader, given.name, &view, FAR_FLOAT32, 1, args->batch, args->query_heads);
}

static far_status read_sinks(far_reader *reader, option given, far_forward_args *args) {
  if (!given.value) return FAR_OK;
  far_view view;
  FAR_TRY(far_read_view(reader, given.name, given.value, reader->flags & FAR_FOR_GRADIENTS, &view));
  args->sinks = view.data;
  return FAR_EXPECT(reader, given.name, &view, FAR_FLOAT32, 1, args->query_heads);
}

/* Each of its elements stands for `tokens` queries and as many keys. */
static far_status read_mask(far_request *request, option given, int64_t tokens, far_mask *mask, int *rank) {
  if (!given.value) return FAR_OK;
  far_reader *reader = &request->reader;
  const far_forward_args *args = &request->args;
  far_view view;
  FAR_TRY(far_read_view(reader, given.name, given.value, false, &view));
  const int64_t full[] = {args->batch, args->query_heads, (args->query_length + tokens - 1) / tokens,
                          (args->key_length + tokens - 1) / tokens};
  int64_t strides[4] = {0};
  for (int own = 0, axis = 4 - view.rank; axis < 4; own++, axis++) {
    if (view.sizes[own] != 1 && view.sizes[own] != full[axis]) return far_misfit(reader, given.name);
    if (view.sizes[own] != 1) strides[axis] = view.strides[own];
  }
  *mask = (far_mask){view.data, strides[0], strides[1], strides[2], strides[3], view.dtype};
  if (rank) *rank = view.rank;
  return FAR_OK;
}

static far_status read_marks(far_reader *reader, option given, int64_t length, const uint8_t **marks) {
  const void *data = NULL;
  if (given.value) FAR_TRY(read_vector(reader, given, FAR_BOOL, length, &data));
  *marks = data;
  return FAR_OK;
}

static far_status read_approximations(far_request *request, PyObject **unread) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  FAR_TRY(read_float(reader, TAKE(keep), &args->keep));
  FAR_TRY(read_integer(reader, TAKE(int8), FAR_NO_INT8, FAR_INT8_ALWAYS, &args->int8));
  if ((args->keep != 0 || args->int8) && (request->is_backward || reader->flags & FAR_FOR_GRADIENTS)) {
    return FAR_REFUSE("%s attention has no gradients", args->keep != 0 ? "sparse" : "8-bit");
  }
  FAR_TRY(read_marks(reader, TAKE(protected_queries), args->query_length, &args->protected_queries));
  return read_marks(reader, TAKE(protected_keys), args->key_length, &args->protected_keys);
}

static far_status read_dropout(far_reader *reader, PyObject **unread, far_forward_args *args) {
  const option seed = TAKE(dropout_seed);
  const void *words = NULL;
  if (seed.value) FAR_TRY(read_vector(reader, seed, FAR_INT64, 2, &words));
  args->dropout_seed = words;
  FAR_TRY(read_float(reader, TAKE(dropout_p), &args->dropout_p));
  return args->dropout_p != 0 && !words ? FAR_REFUSE("dropout_p is not 0, but dropout_seed is None") : FAR_OK;
}

/* Aligned to the top left, no query sees the keys past the last query. Python divides the other cases into passes. */
static far_status align_causal_mask(far_reader *reader, option given, far_forward_args *args, bool is_forward) {
  int32_t top_left = 0;
  FAR_TRY(read_flag(reader, given, &top_left));
  if (!top_left || !args->causal || args->query_length == args->key_length) return FAR_OK;
  if (!is_forward || args->query_length > args->key_length) return FAR_REFUSE("top_left needs more than one pass");
  args->key_length = args->query_length;
  return FAR_OK;
}

far_status far_read_request(far_request *request, PyObject *k, PyObject *v, PyObject *options, int64_t appended_keys) {
  far_reader *reader = &request->reader;
  far_forward_args *args = &request->args;
  if (PyTuple_Size(options) != option_count) return FAR_REFUSE("options is no Options");
  PyObject *unread[MOST_OPTIONS] = {0};
  for (int i = 0; i < option_count; i++) {
    PyObject *value = PyTuple_GetItem(options, i);
    if (value != defaults[i]) unread[i] = value;
  }

  const option table = TAKE(block_table);
  int64_t merged_heads = 0;
  FAR_TRY(read_axes(request, unread, &merged_heads));
  FAR_TRY(read_inputs(request, k, v, merged_heads, table.value));
  FAR_TRY(read_float(reader, TAKE(softmax_scale), &args->softmax_scale));
  FAR_TRY(read_float(reader, TAKE(softcap), &args->softcap));
  FAR_TRY(read_flag(reader, TAKE(causal), &args->causal));
  FAR_TRY(read_window(reader, TAKE(window_size), args));
  FAR_TRY(read_count(reader, TAKE(splits), &args->splits));
  FAR_TRY(read_count(reader, TAKE(appended_keys), &args->appended_keys));
  if (appended_keys >= 0) args->appended_keys = appended_keys;
  FAR_TRY(read_varlen(request, unread, table.value));
  if (appended_keys >= 0 && !unread[positions.key_lengths]) return FAR_REFUSE("key_lengths is None");
  FAR_TRY(read_cache(request, unread, table));
  FAR_TRY(read_slopes(reader, TAKE(alibi_slopes), args));
  FAR_TRY(read_sinks(reader, TAKE(sinks), args));
  FAR_TRY(read_mask(request, TAKE(attn_mask), 1, &args->mask, &request->mask_rank));
  FAR_TRY(read_mask(request, TAKE(block_mask), FAR_MASK_BLOCK, &args->block_mask, NULL));
  FAR_TRY(read_approximations(request, unread));
  FAR_TRY(read_integer(reader, TAKE(always_prepares), 0, 1, &args->always_prepares));
  FAR_TRY(read_dropout(reader, unread, args));
  FAR_TRY(align_causal_mask(reader, TAKE(top_left), args, !request->is_backward));

  for (int i = 0; i < option_count; i++) {
    if (unread[i]) return FAR_REFUSE("%s is set, and this call does not support it", option_name(i));
  }
  return FAR_OK;
}
