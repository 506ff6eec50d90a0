#include "core/variant.h"

#include "core/problem.h"
#include "forward_args.h"

static const int forward_sizes[] = {FAR_FORWARD_HEAD_SIZES};
static const int wide_sizes[] = {FAR_WIDE_HEAD_SIZES};
static const int vector_sizes[] = {FAR_VECTOR_HEAD_SIZES};
static const int backward_sizes[] = {FAR_BACKWARD_HEAD_SIZES};
static const int hopper_sizes[] = {FAR_HOPPER_HEAD_SIZES};
static const int hopper_backward_sizes[] = {FAR_HOPPER_BACKWARD_HEAD_SIZES};
static const int cluster_sizes[] = {FAR_HOPPER_CLUSTER_HEAD_SIZES};
static const int vector_backward_sizes[] = {FAR_VECTOR_BACKWARD_HEAD_SIZES};
enum {
  FORWARD_COUNT = sizeof forward_sizes / sizeof(int),
  WIDE_COUNT = sizeof wide_sizes / sizeof(int),
  VECTOR_COUNT = sizeof vector_sizes / sizeof(int),
  FIRST_BACKWARD = FAR_LARGER(FORWARD_COUNT + WIDE_COUNT, VECTOR_COUNT),
  FIRST_ALTERNATIVE = FIRST_BACKWARD + FAR_LARGER(sizeof backward_sizes, sizeof vector_backward_sizes) / sizeof(int),
  FIRST_BACKWARD_ALTERNATIVE = FIRST_ALTERNATIVE + FAR_ALTERNATIVES * FAR_ALTERNATIVE_SIZES,
  FIRST_HOPPER = FIRST_BACKWARD_ALTERNATIVE + FAR_BACKWARD_ALTERNATIVE_SIZES,
  FIRST_HOPPER_BACKWARD = FIRST_HOPPER + sizeof hopper_sizes / sizeof(int),
  FIRST_CLUSTER = FIRST_HOPPER_BACKWARD + sizeof hopper_backward_sizes / sizeof(int),
  APPEND = FIRST_CLUSTER + sizeof cluster_sizes / sizeof(int),
  HOPPER_SHARED_BYTES = 226 * 1024, /* Of a multiprocessor, less what two workgroups reserve. */
  RESIDENT_VECTOR_DECODERS = 4,     /* Workgroups; shared memory limits them. */
};
/* On one device a dtype has either the matrix variants or the vector ones. */
_Static_assert(APPEND + 1 <= FAR_MOST_VARIANTS, "each variant needs an index");
_Static_assert(FAR_ALTERNATIVES + 1 == FAR_TILINGS, "the header counts the default too");

static int first_at_least(const int *sizes, int size) {
  int index = 0;
  while (sizes[index] < size) index++;
  return index;
}

static int resident_workgroups(const far_family *family, int threads) {
  return (family->resident_waves * family->wave_size + threads - 1) / threads;
}

static int vector_gflops(const far_family *family, far_dtype dtype) {
  return family->vector_gflops * (dtype == FAR_FLOAT16 && family->has_dot_products ? 2 : 1);
}

static bool uses_matrix_unit(const far_family *family, far_dtype dtype) {
  return family->tiles && dtype != FAR_FLOAT32;
}

/* ---- Forward ---- */

static far_geometry forward_geometry(const far_family *family, int head_size, far_tile tile, int resident_waves) {
  if (tile.waves == 0) return (far_geometry){0};
  return (far_geometry){
      .threads = tile.waves * family->wave_size,
      .rows = tile.waves * tile.query_blocks * FAR_BLOCK,
      .keys = tile.keys,
      .shared_bytes = family->platform == FAR_CUDA ? FAR_NVIDIA_SHARED_BYTES(head_size, tile) : 0,
      .resident = (resident_waves + tile.waves - 1) / tile.waves,
  };
}

static far_variant forward_variant(const far_family *family, const char *source, int index, const far_tile_set *tiles) {
  const int size = tiles->head_size;
  const int decode_waves =
      FAR_LARGER(family->resident_decode_waves, family->decode_bytes / (2 * size * tiles->decode.keys));
  return (far_variant){
      .source = source,
      .head_size = size,
      .index = index,
      .gflops = family->matrix_gflops,
      .entries[FAR_PLAIN] = forward_geometry(family, size, tiles->plain, family->resident_waves),
      .entries[FAR_KEY_MASK] = forward_geometry(family, size, tiles->plain, family->resident_waves),
      .entries[FAR_GENERAL] = forward_geometry(family, size, tiles->general, family->resident_waves),
      .entries[FAR_DECODE] = forward_geometry(family, size, tiles->decode, decode_waves),
  };
}

/* The head size of Q and K is a run-time loop there, so V's alone picks the code object. */
static far_variant wide_variant(const far_family *family, int value_head_size) {
  const int index = first_at_least(wide_sizes, value_head_size);
  const far_wide_tile tile = family->wide_tiles[index];
  const far_geometry geometry = {
      .threads = tile.waves * family->wave_size,
      .rows = tile.query_blocks * FAR_BLOCK,
      .keys = tile.keys,
      .shared_bytes = family->platform == FAR_CUDA ? FAR_NVIDIA_WIDE_SHARED_BYTES(tile) : 0,
      .resident = resident_workgroups(family, tile.waves * family->wave_size),
  };
  return (far_variant){
      .source = "wide",
      .head_size = tile.head_size,
      .index = FORWARD_COUNT + index,
      .gflops = family->matrix_gflops,
      .entries[FAR_PLAIN] = geometry,
      .entries[FAR_GENERAL] = geometry,
  };
}

static far_geometry vector_geometry(const far_family *family, int head_size, far_vector_tile tile, int resident) {
  if (tile.threads == 0) return (far_geometry){0};
  return (far_geometry){
      .threads = tile.threads,
      .rows = FAR_VECTOR_ROWS(tile),
      .keys = FAR_VECTOR_KEYS(tile),
      .shared_bytes = family->platform == FAR_CUDA ? FAR_VECTOR_SHARED_BYTES(head_size, tile) : 0,
      .resident = resident,
  };
}

static far_variant vector_variant(const far_family *family, far_dtype dtype, const char *source, int index,
                                  const far_vector_tile_set *tiles) {
  const int resident = resident_workgroups(family, tiles->general.threads);
  return (far_variant){
      .source = source,
      .head_size = tiles->head_size,
      .index = index,
      .gflops = vector_gflops(family, dtype),
      .entries[FAR_GENERAL] = vector_geometry(family, tiles->head_size, tiles->general, resident),
      .entries[FAR_DECODE] = vector_geometry(family, tiles->head_size, tiles->decode, RESIDENT_VECTOR_DECODERS),
  };
}

static int alternative_index(int tiling, int size_index) {
  return FIRST_ALTERNATIVE + (tiling - 1) * FAR_ALTERNATIVE_SIZES + size_index;
}

/* This and the next give the default tiling where the padded head size lacks the wanted one. */
static far_variant choose_matrix_variant(const far_family *family, int head_size, int value_head_size, int tiling) {
  static const char *const sources[FAR_TILINGS] = {"forward", "forward_t1", "forward_t2"};
  const int larger = FAR_LARGER(head_size, value_head_size);
  if (larger > forward_sizes[FORWARD_COUNT - 1]) return wide_variant(family, value_head_size);

  const int index = first_at_least(forward_sizes, larger);
  for (int i = 0; tiling > 0 && i < FAR_ALTERNATIVE_SIZES; i++) {
    const far_tile_set *tiles = &family->alternatives->forward[tiling - 1][i];
    if (tiles->head_size == forward_sizes[index]) {
      return forward_variant(family, sources[tiling], alternative_index(tiling, i), tiles);
    }
  }
  return forward_variant(family, sources[0], index, &family->tiles[index]);
}

/* Here too, V's head size alone picks the code object. */
static far_variant choose_vector_variant(const far_family *family, far_dtype dtype, int value_head_size, int tiling) {
  static const char *const sources[FAR_TILINGS] = {"vector", "vector_t1", "vector_t2"};
  const int index = first_at_least(vector_sizes, value_head_size);
  for (int i = 0; tiling > 0 && dtype != FAR_FLOAT32 && i < FAR_ALTERNATIVE_SIZES; i++) {
    const far_vector_tile_set *tiles = &far_vector_alternatives[tiling - 1][i];
    if (tiles->head_size == vector_sizes[index]) {
      return vector_variant(family, dtype, sources[tiling], alternative_index(tiling, i), tiles);
    }
  }
  return vector_variant(family, dtype, sources[0], index, &far_vector_tiles[index]);
}

far_variant far_choose_variant(const far_family *family, const far_forward_args *args, int tiling) {
  const far_dtype dtype = (far_dtype)args->dtype;
  const int head_size = (int)args->head_size, value_head_size = (int)args->value_head_size;
  far_variant variant = uses_matrix_unit(family, dtype)
                            ? choose_matrix_variant(family, head_size, value_head_size, tiling)
                            : choose_vector_variant(family, dtype, value_head_size, tiling);
  variant.dtype = dtype;
  if (variant.head_size <= FAR_MAX_PAGED_HEAD_SIZE && variant.index < FIRST_ALTERNATIVE) {
    variant.entries[FAR_PAGED] = variant.entries[FAR_GENERAL];
    variant.entries[FAR_PAGED_DECODE] = variant.entries[FAR_DECODE];
    variant.entries[FAR_PAGED_DECODE].resident =
        FAR_LARGER(variant.entries[FAR_DECODE].resident, family->paged_decoders);
  }
  variant.entries[FAR_MERGE] = (far_geometry){.threads = FAR_MERGE_THREADS};
  return variant;
}

/* ---- Backward ---- */

static far_geometry backward_geometry(const far_family *family, int head_size, far_backward_tile tile, bool keys) {
  if (tile.waves == 0) return (far_geometry){0};
  return (far_geometry){
      .threads = tile.waves * family->wave_size,
      .rows = FAR_BACKWARD_ROWS(tile),
      .keys = tile.passing,
      .shared_bytes = family->platform == FAR_CUDA ? FAR_NVIDIA_BACKWARD_SHARED_BYTES(head_size, tile, keys) : 0,
      .resident = resident_workgroups(family, tile.waves * family->wave_size),
  };
}

static far_variant backward_variant(const far_family *family, const char *source, int index,
                                    const far_backward_tile_set *tiles) {
  const int size = tiles->head_size;
  return (far_variant){
      .source = source,
      .head_size = size,
      .index = index,
      .gflops = family->matrix_gflops,
      .entries[FAR_QUERIES_PLAIN] = backward_geometry(family, size, tiles->queries_plain, false),
      .entries[FAR_QUERIES_GENERAL] = backward_geometry(family, size, tiles->queries_general, false),
      .entries[FAR_KEYS_PLAIN] = backward_geometry(family, size, tiles->keys_plain, true),
      .entries[FAR_KEYS_GENERAL] = backward_geometry(family, size, tiles->keys_general, true),
  };
}

static far_variant choose_backward_variant(const far_family *family, int head_size, int tiling) {
  const int index = first_at_least(backward_sizes, head_size);
  for (int i = 0; tiling == 1 && i < FAR_BACKWARD_ALTERNATIVE_SIZES; i++) {
    const far_backward_tile_set *tiles = &family->alternatives->backward[i];
    if (tiles->head_size == backward_sizes[index]) {
      return backward_variant(family, "backward_t1", FIRST_BACKWARD_ALTERNATIVE + i, tiles);
    }
  }
  return backward_variant(family, "backward", FIRST_BACKWARD + index, &family->backward_tiles[index]);
}

static far_geometry vector_backward_geometry(const far_family *family, int head_size, far_vector_tile tile, bool keys) {
  far_geometry geometry = vector_geometry(family, head_size, tile, resident_workgroups(family, tile.threads));
  if (family->platform == FAR_CUDA) geometry.shared_bytes = FAR_VECTOR_BACKWARD_SHARED_BYTES(head_size, tile, keys);
  return geometry;
}

static far_variant vector_backward_variant(const far_family *family, far_dtype dtype, int head_size) {
  const int index = first_at_least(vector_backward_sizes, head_size);
  const far_vector_backward_tile_set *tiles = &far_vector_backward_tiles[index];
  return (far_variant){
      .source = "vector_backward",
      .head_size = tiles->head_size,
      .index = FIRST_BACKWARD + index,
      .gflops = vector_gflops(family, dtype),
      .entries[FAR_QUERIES_GENERAL] = vector_backward_geometry(family, tiles->head_size, tiles->queries, false),
      .entries[FAR_KEYS_GENERAL] = vector_backward_geometry(family, tiles->head_size, tiles->keys, true),
  };
}

far_variant far_choose_backward_variant(const far_family *family, const far_forward_args *args, int tiling) {
  const far_dtype dtype = (far_dtype)args->dtype;
  const int larger = (int)FAR_LARGER(args->head_size, args->value_head_size);
  far_variant variant = uses_matrix_unit(family, dtype) ? choose_backward_variant(family, larger, tiling)
                                                        : vector_backward_variant(family, dtype, larger);
  variant.dtype = dtype;
  variant.entries[FAR_DELTAS] = (far_geometry){.threads = FAR_ROW_KERNEL_THREADS};
  variant.entries[FAR_MERGE] = (far_geometry){.threads = FAR_MERGE_THREADS};
  return variant;
}

/* ---- Hopper's own loops ---- */

static far_geometry hopper_geometry(int head_size, far_hopper_tile tile, int own_operands) {
  if (tile.consumers == 0) return (far_geometry){0};
  return (far_geometry){
      .threads = (1 + tile.consumers) * FAR_WARPGROUP_THREADS,
      .rows = tile.consumers * FAR_CONSUMER_ROWS,
      .keys = tile.keys,
      .shared_bytes = FAR_HOPPER_SHARED_BYTES(head_size, tile, own_operands),
      .step_ns = tile.step_ns,
  };
}

far_variant far_choose_hopper_variant(const far_forward_args *args) {
  const int index = first_at_least(hopper_sizes, (int)FAR_LARGER(args->head_size, args->value_head_size));
  far_variant variant = {
      .source = "hopper",
      .dtype = (far_dtype)args->dtype,
      .head_size = hopper_sizes[index],
      .index = FIRST_HOPPER + index,
      .entries[FAR_RESET] = {.threads = FAR_WARPGROUP_THREADS},
      .entries[FAR_MERGE] = {.threads = FAR_MERGE_THREADS},
  };
  for (int i = 0; i < FAR_MOST_CONSUMERS; i++) {
    variant.entries[FAR_ROWS_64 + i] =
        hopper_geometry(variant.head_size, far_hopper_own_tiles[index].by_consumers[i], 1);
  }
  return variant;
}

far_variant far_choose_hopper_backward_variant(const far_forward_args *args) {
  const int index = first_at_least(hopper_backward_sizes, (int)FAR_LARGER(args->head_size, args->value_head_size));
  const far_hopper_backward_tile_set *tiles = &far_hopper_own_backward_tiles[index];
  return (far_variant){
      .source = "hopper_backward",
      .dtype = (far_dtype)args->dtype,
      .head_size = tiles->head_size,
      .index = FIRST_HOPPER_BACKWARD + index,
      .entries[FAR_DELTAS] = {.threads = FAR_ROW_KERNEL_THREADS},
      .entries[FAR_QUERIES_PLAIN] = hopper_geometry(tiles->head_size, tiles->queries, 2),
      .entries[FAR_KEYS_PLAIN] = hopper_geometry(tiles->head_size, tiles->keys, 2),
  };
}

far_variant far_choose_cluster_variant(const far_family *family, const far_forward_args *args) {
  const int index = first_at_least(cluster_sizes, (int)FAR_LARGER(args->head_size, args->value_head_size));
  const far_cluster_tile tile = far_hopper_cluster_tiles[index];
  const far_geometry geometry = {
      .threads = tile.waves * family->wave_size,
      .rows = FAR_BLOCK,
      .keys = tile.waves * FAR_BLOCK,
      .shared_bytes = FAR_CLUSTER_SHARED_BYTES(tile),
      .resident = HOPPER_SHARED_BYTES / FAR_CLUSTER_SHARED_BYTES(tile),
  };
  return (far_variant){
      .source = "hopper_cluster",
      .dtype = (far_dtype)args->dtype,
      .head_size = tile.head_size,
      .index = FIRST_CLUSTER + index,
      .entries[FAR_DECODE] = geometry,
      .entries[FAR_PAGED_DECODE] = geometry,
      .entries[FAR_MERGE] = {.threads = FAR_MERGE_THREADS},
  };
}

/* ---- Append ---- */

far_variant far_choose_append_variant(far_dtype dtype) {
  return (far_variant){
      .source = "append",
      .dtype = dtype,
      .head_size = FAR_APPEND_HEAD_SIZES,
      .index = APPEND,
      .entries[FAR_GENERAL] = {.threads = FAR_ROW_KERNEL_THREADS},
  };
}
