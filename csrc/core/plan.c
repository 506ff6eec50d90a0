#include "core/plan.h"

#include "core/kernel_args.h"

enum {
  MOST_MERGE_SLICES = 32,
};

/* ---- Forward ---- */

static bool is_decode(const far_variant *variant, const far_forward_args *args) {
  const int64_t rows = args->query_length * far_group(args);
  const far_geometry *decode = &variant->entries[FAR_DECODE];
  return decode->threads > 0 && (rows <= FAR_DECODE_ROWS || rows <= decode->rows);
}

static far_entry choose_entry(const far_variant *variant, const far_forward_args *args) {
  if (args->block_table) return is_decode(variant, args) ? FAR_PAGED_DECODE : FAR_PAGED;
  if (is_decode(variant, args)) return FAR_DECODE;
  if (far_suits_plain_kernel(&variant->entries[FAR_PLAIN], args)) return FAR_PLAIN;
  const bool suits = far_has_key_mask(args) && far_suits_special_kernel(&variant->entries[FAR_KEY_MASK], args);
  return suits ? FAR_KEY_MASK : FAR_GENERAL;
}

void far_plan_merge(far_plan *plan, const far_forward_args *args) {
  far_forward_kernel_args *kernel = &plan->kernel_args;
  const int64_t outputs = far_rows(far_query_extents(args));
  const size_t partials = (size_t)(outputs * kernel->splits);
  const size_t out_floats = partials * (size_t)args->value_head_size;
  plan->workspace_bytes = out_floats * sizeof(float) + partials * sizeof(far_softmax_state);
  if (args->workspace && args->workspace_bytes >= plan->workspace_bytes) {
    kernel->partial_out = args->workspace;
    kernel->partial_states = (far_softmax_state *)(kernel->partial_out + out_floats);
  }

  int slices = 1;
  while (slices < MOST_MERGE_SLICES && slices * FAR_SLICE_SPLITS < kernel->splits) slices *= 2;
  kernel->merge_slices = slices;
  const int64_t items = outputs * args->value_head_size / FAR_MERGE_CHANNELS;
  plan->merge_grid = far_plan_items(items, FAR_MERGE_THREADS / slices, &plan->variant.entries[FAR_MERGE]);
}

static far_plan make_plan(const far_family *family, int multiprocessors, const far_forward_args *args,
                          const far_variant *variant, far_entry entry) {
  far_plan plan = {.variant = *variant, .entry = entry, .kernel_args = far_describe_problem(args, entry == FAR_PLAIN)};
  const far_loop loop = {
      family,       multiprocessors, variant, entry, .partial_channels = args->value_head_size, .passing_heads = 1,
      .products = 2};
  plan.grid = far_plan_loop(&loop, args, &plan.kernel_args);
  if (plan.kernel_args.splits > 1) far_plan_merge(&plan, args);
  return plan;
}

/* The kind of kernel is the same in every tiling. */
far_plan far_plan_forward(const far_family *family, int multiprocessors, const far_forward_args *args) {
  const far_variant usual = far_choose_variant(family, args, 0);
  const far_entry entry = choose_entry(&usual, args);
  if (args->tiling > 0) {
    const far_variant wanted = far_choose_variant(family, args, (int)args->tiling);
    if (wanted.entries[entry].threads > 0 && choose_entry(&wanted, args) == entry) {
      return make_plan(family, multiprocessors, args, &wanted, entry);
    }
  }
  return make_plan(family, multiprocessors, args, &usual, entry);
}

static size_t tiling_workspace(const far_family *family, int multiprocessors, const far_forward_args *args,
                               int tiling) {
  const far_variant variant = far_choose_variant(family, args, tiling);
  const bool decode = is_decode(&variant, args);
  size_t most = 0;
  for (far_entry entry = FAR_PLAIN; entry <= FAR_PAGED_DECODE; entry++) {
    if (variant.entries[entry].threads == 0 || far_is_decode_entry(entry) != decode) continue;
    const size_t bytes = make_plan(family, multiprocessors, args, &variant, entry).workspace_bytes;
    if (bytes > most) most = bytes;
  }
  return most;
}

size_t far_plan_workspace(const far_family *family, int multiprocessors, const far_forward_args *args) {
  const size_t usual = tiling_workspace(family, multiprocessors, args, 0);
  const size_t wanted = args->tiling > 0 ? tiling_workspace(family, multiprocessors, args, (int)args->tiling) : 0;
  return FAR_LARGER(usual, wanted);
}

/* ---- Append ---- */

far_append_plan far_plan_append(const far_append_args *args) {
  const far_forward_args *forward = args->forward;
  far_append_plan plan = {
      .variant = far_choose_append_variant((far_dtype)forward->dtype),
      .kernel_args =
          {
              .problem = far_describe_problem(forward, false),
              .new_k = far_describe_tensor(&args->new_k, forward->dtype),
              .new_v = far_describe_tensor(&args->new_v, forward->dtype),
          },
  };
  int64_t rows = forward->batch * forward->appended_keys * forward->key_heads;
  if (args->rotary_cos) {
    far_append_kernel_args *kernel = &plan.kernel_args;
    kernel->problem.out = far_describe_tensor(&args->rotated_q, forward->dtype);
    kernel->rotary_cos = args->rotary_cos;
    kernel->rotary_sin = args->rotary_sin;
    kernel->rotary_positions = (int)args->rotary_positions;
    kernel->rotary_size = (int)args->rotary_size;
    kernel->rotary_interleaved = args->rotary_interleaved;
    kernel->queries_advance = far_queries_advance(forward);
    rows += far_rows(far_query_extents(forward));
  }
  plan.grid = far_plan_items(rows, FAR_ROW_KERNEL_THREADS / FAR_APPEND_LANES, &plan.variant.entries[FAR_GENERAL]);
  return plan;
}
