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

static void plan_merge(far_plan *plan, const far_forward_args *args) {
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
  const far_loop loop = {family, multiprocessors, variant, entry, .may_split = true, .products = 2};
  plan.grid = far_plan_loop(&loop, args, &plan.kernel_args);
  if (plan.kernel_args.splits > 1) plan_merge(&plan, args);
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

/* ---- Backward ---- */

#define TRADE(type, a, b) \
  do {                    \
    type was_a = (a);     \
    (a) = (b);            \
    (b) = was_a;          \
  } while (0)

far_forward_args far_transposed(const far_backward_args *args) {
  far_forward_args problem = *args->forward;
  problem.query_heads = problem.key_heads;
  problem.v = args->out_gradient;
  TRADE(far_tensor, problem.q, problem.k);
  TRADE(int64_t, problem.query_length, problem.key_length);
  TRADE(int64_t, problem.total_queries, problem.total_keys);
  TRADE(const int32_t *, problem.query_offsets, problem.key_offsets);
  TRADE(int64_t, problem.window_left, problem.window_right);
  TRADE(int64_t, problem.mask.query_stride, problem.mask.key_stride);
  return problem;
}

/* `loop` names the plain entry, which the general one follows. */
static void plan_gradients(far_backward_pass *pass, far_loop loop, const far_forward_args *problem) {
  const bool plain = far_suits_plain_kernel(&loop.variant->entries[loop.entry], problem);
  pass->entry = loop.entry = plain ? loop.entry : (far_entry)(loop.entry + 1);
  pass->kernel_args.problem = far_describe_problem(problem, plain);
  if (far_rows(far_query_extents(problem)) > 0) pass->grid = far_plan_loop(&loop, problem, &pass->kernel_args.problem);
}

size_t far_plan_backward_workspace(const far_forward_args *args) {
  return (size_t)far_rows(far_query_extents(args)) * sizeof(float);
}

/* An alternative tiling has the plain kernels alone, and serves only if both suit. */
static far_variant backward_variant_for(const far_family *family, const far_forward_args *queries,
                                        const far_forward_args *keys) {
  const far_variant wanted = far_choose_backward_variant(family, queries, (int)queries->tiling);
  const bool serves = queries->tiling <= 0 || (far_suits_plain_kernel(&wanted.entries[FAR_QUERIES_PLAIN], queries) &&
                                               far_suits_plain_kernel(&wanted.entries[FAR_KEYS_PLAIN], keys));
  return serves ? wanted : far_choose_backward_variant(family, queries, 0);
}

far_backward_plan far_plan_backward(const far_family *family, int multiprocessors, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const int32_t dtype = forward->dtype;
  const int64_t group = far_group(forward);
  const far_forward_args keys = far_transposed(args);
  far_backward_plan plan = {
      .variant = backward_variant_for(family, forward, &keys),
      .queries.kernel_args =
          {
              .partner = far_describe_tensor(&args->out_gradient, dtype),
              .gradients = {far_describe_tensor(&args->q_gradient, dtype)},
              .lse_gradient = args->lse_gradient,
              .deltas = forward->workspace,
              .passing_heads = 1,
              .softmax_scale = forward->softmax_scale,
          },
      .keys.kernel_args =
          {
              .partner = far_describe_tensor(&forward->v, dtype),
              .gradients = {far_describe_tensor(&args->k_gradient, dtype),
                            far_describe_tensor(&args->v_gradient, dtype)},
              .deltas = forward->workspace,
              .passing_heads = (int)group,
              .softmax_scale = forward->softmax_scale,
          },
  };
  plan.delta_grid = far_plan_items(far_rows(far_query_extents(forward)), FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES,
                                   &plan.variant.entries[FAR_DELTAS]);
  plan_gradients(&plan.queries, (far_loop){family, multiprocessors, &plan.variant, FAR_QUERIES_PLAIN, .products = 3},
                 forward);
  plan_gradients(&plan.keys, (far_loop){family, multiprocessors, &plan.variant, FAR_KEYS_PLAIN, .products = 4 * group},
                 &keys);
  return plan;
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
