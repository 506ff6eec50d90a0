/* The rules here were measured on an H200, where it takes about three multiprocessors in four to use all of the
 * memory's bandwidth, and a second round of workgroups costs far more than a merge kernel. */
#include "core/cluster_plan.h"

#include "core/kernel_args.h"

enum {
  PAIR = 2,
  SHORT_HEAD_BYTES = 1
      << 20, /* Up to here one cluster reads a key head's K and V in less time than a merge would save. */
};

static int64_t key_heads(const far_forward_args *args) { return args->batch * args->key_heads; }

static bool fills_gpu(int64_t workgroups, int64_t multiprocessors) { return workgroups * 10 >= multiprocessors * 7; }

/* A cluster lies within one group of multiprocessors, and those are unequal, so only pairs can count on every place. */
static int64_t largest_cluster(const far_geometry *geometry, int64_t multiprocessors, const far_forward_args *args) {
  const int64_t places = multiprocessors * geometry->resident;
  const int64_t paired = far_smaller(places / key_heads(args), PAIR);
  return far_clamp(places * 3 / 4 / key_heads(args), paired, FAR_LARGEST_CLUSTER);
}

bool far_may_suit_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  if (!far_has_own_kernel(family, args, FAR_MAX_HOPPER_HEAD_SIZE) || args->query_offsets || args->splits != 0 ||
      args->key_length == 0 || args->query_length * far_group(args) > FAR_BLOCK) {
    return false;
  }
  /* With only a pair for each key head the other loops are as fast, unless they have pages to look up. */
  const far_variant variant = far_choose_cluster_variant(family, args);
  const int64_t cluster = largest_cluster(&variant.entries[FAR_DECODE], multiprocessors, args);
  return cluster > PAIR || (cluster == PAIR && args->block_table && fills_gpu(PAIR * key_heads(args), multiprocessors));
}

bool far_suits_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  const far_geometry one_wave = {.threads = family->wave_size, .keys = FAR_BLOCK};
  return far_may_suit_clusters(family, multiprocessors, args) && far_suits_plain_kernel(&one_wave, args);
}

far_plan far_plan_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  far_plan plan = {.variant = far_choose_cluster_variant(family, args),
                   .entry = args->block_table ? FAR_PAGED_DECODE : FAR_DECODE,
                   .kernel_args = far_describe_problem(args, true)};
  far_geometry *geometry = &plan.variant.entries[plan.entry];
  const int64_t heads = key_heads(args), keys = far_visible_keys(args, geometry);
  const int64_t steps = far_divide_up(keys, geometry->keys);
  const int64_t head_bytes = keys * (args->head_size + args->value_head_size) * far_dtype_bytes(args->dtype);

  int64_t cluster = far_clamp(steps, PAIR, largest_cluster(geometry, multiprocessors, args)), splits = 1;
  if (!fills_gpu(heads * cluster, multiprocessors) && head_bytes > SHORT_HEAD_BYTES) {
    cluster = PAIR;
    splits = far_clamp(multiprocessors / heads, PAIR, steps) / PAIR;
  }
  geometry->cluster = (int)cluster;
  plan.kernel_args.splits = (int)splits;
  plan.grid = far_plan_items(heads * splits * cluster, 1, geometry);
  if (splits > 1) far_plan_merge(&plan, args);
  return plan;
}
