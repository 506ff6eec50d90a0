/* The rules here were measured on an H100 and an H200. One workgroup on each of about three multiprocessors in four
 * uses all of the memory's bandwidth. With more, some share a multiprocessor and end late. */
#include "core/cluster_plan.h"

#include "core/kernel_args.h"

enum {
  PAIR = 2,
  SHORT_HEAD_BYTES = 1 << 20, /* Of K and V. Up to here a merge kernel costs more than an even load saves. */
};

static int64_t key_heads(const far_forward_args *args) { return args->batch * args->key_heads; }

static bool fills_gpu(int64_t workgroups, int64_t multiprocessors) { return workgroups * 10 >= multiprocessors * 7; }

static bool is_short(const far_forward_args *args, const far_geometry *geometry) {
  const int64_t key_bytes = (args->head_size + args->value_head_size) * far_dtype_bytes(args->dtype);
  return far_visible_keys(args, geometry) * key_bytes <= SHORT_HEAD_BYTES;
}

bool far_may_suit_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  if (!far_has_own_kernel(family, args, FAR_MAX_HOPPER_HEAD_SIZE) || args->query_offsets || args->splits != 0 ||
      args->key_length == 0 || args->query_length * far_group(args) > FAR_BLOCK) {
    return false;
  }
  if (key_heads(args) * PAIR <= multiprocessors) return true;
  /* Pairs that share multiprocessors beat only a merge after few keys, and the shared loop's way with pages. */
  const far_geometry geometry = far_choose_cluster_variant(family, args).entries[FAR_DECODE];
  return key_heads(args) * PAIR <= (int64_t)multiprocessors * geometry.resident &&
         (is_short(args, &geometry) || (args->block_table && fills_gpu(key_heads(args), multiprocessors)));
}

bool far_suits_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  const far_geometry one_wave = {.threads = family->wave_size, .keys = FAR_BLOCK};
  return far_may_suit_clusters(family, multiprocessors, args) && far_suits_plain_kernel(&one_wave, args);
}

/* A cluster lies within one group of multiprocessors, and those are unequal, so only pairs can count on every one. */
far_plan far_plan_clusters(const far_family *family, int multiprocessors, const far_forward_args *args) {
  far_plan plan = {.variant = far_choose_cluster_variant(family, args),
                   .entry = args->block_table ? FAR_PAGED_DECODE : FAR_DECODE,
                   .kernel_args = far_describe_problem(args, true)};
  far_geometry *geometry = &plan.variant.entries[plan.entry];
  const int64_t heads = key_heads(args), steps = far_divide_up(far_visible_keys(args, geometry), geometry->keys);

  int64_t cluster = far_clamp(far_smaller(multiprocessors * 3 / 4 / heads, steps), PAIR, FAR_LARGEST_CLUSTER);
  int64_t splits = 1;
  if (!fills_gpu(heads * cluster, multiprocessors) && !is_short(args, geometry)) {
    const int64_t pairs = multiprocessors / PAIR / heads;
    const int64_t doubled_up = (int64_t)multiprocessors * geometry->resident / PAIR / heads;
    cluster = PAIR;
    splits = far_smaller(pairs > 1 ? pairs : doubled_up, steps / PAIR);
  }
  geometry->cluster = (int)cluster;
  plan.kernel_args.splits = (int)splits;
  plan.grid = far_plan_items(heads * splits * cluster, 1, geometry);
  if (splits > 1) far_plan_merge(&plan, args);
  return plan;
}
