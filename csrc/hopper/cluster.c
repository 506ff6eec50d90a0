/* Hopper's own decoding loop. The rules here were measured on an H100 and an H200. One workgroup on each of about three
 * multiprocessors in four uses all of the memory's bandwidth. With more, some share a multiprocessor and end late. */
#include "hopper/planners.h"

#include "plan/kernel_args.h"

enum {
  PAIR = 2,
  SHARED_BYTES = 226 * 1024,  /* Of a multiprocessor, less what two workgroups reserve. */
  SHORT_HEAD_BYTES = 1 << 20, /* Of K and V. Up to here a merge kernel costs more than an even load saves. */
};

static int64_t key_heads(const far_forward_args *args) { return args->batch * args->key_heads; }

static bool fills_gpu(int64_t workgroups, int64_t multiprocessors) { return workgroups * 10 >= multiprocessors * 7; }

static bool is_short(const far_forward_args *args, const far_geometry *geometry) {
  const int64_t key_bytes = (args->head_size + args->value_head_size) * far_dtype_bytes(args->dtype);
  return far_visible_keys(args, geometry) * key_bytes <= SHORT_HEAD_BYTES;
}

static far_entry entry_for(const far_forward_args *args) { return args->block_table ? FAR_PAGED_DECODE : FAR_DECODE; }

/* By what a workspace may depend on. If so, it fills `variant`. */
static bool may_suit(const far_gpu_facts *gpu, const far_forward_args *args, far_variant *variant) {
  if (args->key_length == 0 || args->query_length * far_group(args) > FAR_BLOCK) return false;
  const far_object *object = far_find_hopper_object(gpu, FAR_SOURCE_HOPPER_CLUSTER, args);
  if (!object || !far_declares(object, entry_for(args), far_needs(args) & FAR_SIZING_FEATURES)) return false;
  const far_cluster_tile *tile = FAR_TILE_ROW(far_hopper_cluster_tiles, object->head_size);
  const far_geometry geometry = {
      .threads = tile->waves * gpu->family->wave_size,
      .rows = FAR_BLOCK,
      .keys = tile->waves * FAR_BLOCK,
      .shared_bytes = FAR_CLUSTER_LDS_BYTES(*tile),
      .occupancy = SHARED_BYTES / FAR_CLUSTER_LDS_BYTES(*tile),
  };
  *variant = (far_variant){object, (far_dtype)args->dtype, .entries[FAR_MERGE] = {.threads = FAR_MERGE_THREADS}};
  variant->entries[entry_for(args)] = geometry;

  const int64_t multiprocessors = gpu->multiprocessors;
  if (key_heads(args) * PAIR <= multiprocessors) return true;
  /* Pairs that share multiprocessors beat only a merge after few keys, and the shared loop's way with pages. */
  return key_heads(args) * PAIR <= multiprocessors * geometry.occupancy &&
         (is_short(args, &geometry) || (args->block_table && fills_gpu(key_heads(args), multiprocessors)));
}

typedef struct division {
  int cluster, splits;
} division;

/* A cluster lies within one group of multiprocessors, and those are unequal, so only pairs can count on every one. */
static division divide_keys(int multiprocessors, const far_forward_args *args, const far_geometry *geometry) {
  const int64_t heads = key_heads(args), steps = far_divide_up(far_visible_keys(args, geometry), geometry->keys);
  int64_t cluster = far_clamp(far_smaller(multiprocessors * 3 / 4 / heads, steps), PAIR, FAR_LARGEST_CLUSTER);
  int64_t splits = 1;
  if (!fills_gpu(heads * cluster, multiprocessors) && !is_short(args, geometry)) {
    const int64_t pairs = multiprocessors / PAIR / heads;
    const int64_t doubled_up = (int64_t)multiprocessors * geometry->occupancy / PAIR / heads;
    cluster = PAIR;
    splits = far_smaller(pairs > 1 ? pairs : doubled_up, steps / PAIR);
  }
  return (division){(int)cluster, (int)splits};
}

static bool plan_clusters(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_forward_args *args = call->forward;
  const far_entry entry = entry_for(args);
  far_variant variant;
  if (!may_suit(gpu, args, &variant) || !far_serves(&variant, entry, args)) return false;
  const division parts = divide_keys(gpu->multiprocessors, args, &variant.entries[entry]);
  far_forward_kernel_args kernel = far_describe_problem(args, true);
  kernel.splits = parts.splits;
  const far_grid grid = far_plan_items(key_heads(args) * parts.splits * parts.cluster, 1, &variant.entries[entry]);
  far_add_forward_stages(plan, &variant, entry, grid, &kernel, args)->cluster = parts.cluster;
  return true;
}

static size_t most_workspace(const far_gpu_facts *gpu, const far_call *call) {
  const far_forward_args *args = call->forward;
  far_variant variant;
  if (!may_suit(gpu, args, &variant)) return 0;
  return far_split_workspace(args, divide_keys(gpu->multiprocessors, args, &variant.entries[entry_for(args)]).splits);
}

const far_planner far_cluster_planner = {FAR_FORWARD_PASS, plan_clusters, most_workspace};
