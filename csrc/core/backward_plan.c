#include "core/backward_plan.h"

#include "core/kernel_args.h"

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
  problem.splits = args->splits;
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

static far_loop keys_loop(const far_family *family, int multiprocessors, const far_variant *variant, far_entry entry,
                          const far_forward_args *forward) {
  return (far_loop){family,
                    multiprocessors,
                    variant,
                    entry,
                    .partial_channels = forward->head_size + forward->value_head_size,
                    .passing_heads = far_group(forward),
                    .products = 4};
}

/* Of one split's dK and dV. */
static int64_t partial_floats(const far_forward_args *forward) {
  return far_rows(far_key_extents(forward)) * (forward->head_size + forward->value_head_size);
}

/* Where each part of the workspace starts, in floats and on a multiple of 16 bytes. The deltas come first. */
typedef struct workspace_layout {
  int64_t centres, units, scaled_gradient, partials;
} workspace_layout;

static bool counts_in_units(const far_family *family, const far_forward_args *forward) {
  return family->flushes_subnormals && forward->dtype == FAR_FLOAT16;
}

static workspace_layout lay_out_workspace(const far_family *family, const far_forward_args *forward) {
  const int64_t rows = far_rows(far_query_extents(forward));
  const int64_t row_floats = far_divide_up(rows, FAR_MERGE_CHANNELS) * FAR_MERGE_CHANNELS;
  const bool scales = counts_in_units(family, forward);
  workspace_layout layout = {.centres = row_floats};
  layout.units = layout.centres + (rows > 0 ? forward->batch * forward->key_heads * forward->head_size : 0);
  layout.scaled_gradient = layout.units + (scales ? row_floats : 0);
  layout.partials = layout.scaled_gradient + (scales ? rows * forward->value_head_size / 2 : 0);
  return layout;
}

/* NULL in a workspace that is too small, with which nothing is launched. */
static float *in_workspace(const far_forward_args *forward, int64_t first_float) {
  const bool fits = forward->workspace && forward->workspace_bytes / sizeof(float) > (size_t)first_float;
  return fits ? (float *)forward->workspace + first_float : NULL;
}

static int64_t most_splits(const far_family *family, int multiprocessors, const far_backward_args *args, int tiling) {
  const far_forward_args keys = far_transposed(args);
  const far_variant variant = far_choose_backward_variant(family, args->forward, tiling);
  int64_t most = 1;
  for (far_entry entry = FAR_KEYS_PLAIN; entry <= FAR_KEYS_GENERAL; entry++) {
    if (variant.entries[entry].threads == 0 || partial_floats(args->forward) == 0) continue;
    const far_loop loop = keys_loop(family, multiprocessors, &variant, entry, args->forward);
    far_forward_kernel_args planned;
    far_plan_loop(&loop, &keys, &planned);
    most = FAR_LARGER(most, planned.splits);
  }
  return most;
}

size_t far_plan_backward_workspace(const far_family *family, int multiprocessors, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const int64_t usual = most_splits(family, multiprocessors, args, 0);
  const int64_t wanted = forward->tiling > 0 ? most_splits(family, multiprocessors, args, (int)forward->tiling) : 1;
  const int64_t splits = FAR_LARGER(usual, wanted);
  const int64_t floats =
      lay_out_workspace(family, forward).partials + (splits > 1 ? splits * partial_floats(forward) : 0);
  return (size_t)floats * sizeof(float);
}

static void plan_merge(far_backward_plan *plan, const far_family *family, const far_forward_args *forward) {
  plan->keys.kernel_args.problem.partial_out = in_workspace(forward, lay_out_workspace(family, forward).partials);
  plan->merge_grid = far_plan_items(partial_floats(forward) / FAR_MERGE_CHANNELS, FAR_MERGE_THREADS,
                                    &plan->variant.entries[FAR_MERGE]);
}

/* An alternative tiling has the plain kernels alone, and serves only if both suit. */
static far_variant backward_variant_for(const far_family *family, const far_forward_args *queries,
                                        const far_forward_args *keys) {
  const far_variant wanted = far_choose_backward_variant(family, queries, (int)queries->tiling);
  const bool serves = queries->tiling <= 0 || (far_suits_plain_kernel(&wanted.entries[FAR_QUERIES_PLAIN], queries) &&
                                               far_suits_plain_kernel(&wanted.entries[FAR_KEYS_PLAIN], keys));
  return serves ? wanted : far_choose_backward_variant(family, queries, 0);
}

/* Whether dQ is corrected by the keys' centre (kernels/residues.h). Delta's error only matters beside a dQ that many
 * keys have averaged down, or in fp32. And the centre must come from keys that each row sees. */
static bool wants_centres(const far_backward_args *args) {
  enum { FEWEST_KEYS = 2048 };
  const far_forward_args *forward = args->forward;
  const far_mask *mask = &forward->mask;
  const bool mask_parts_rows = mask->data && (mask->query_stride || (mask->head_stride && far_group(forward) > 1));
  const int64_t keys = far_smaller(far_key_room(forward), forward->window_left + forward->window_right + 1);
  return args->has_all_keys && !mask_parts_rows && (keys >= FEWEST_KEYS || forward->dtype == FAR_FLOAT32);
}

/* What all three kernels are told, but for their problem and gradients. */
static far_backward_kernel_args describe_shared(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const workspace_layout layout = lay_out_workspace(family, forward);
  const bool has_centres = wants_centres(args) && layout.units > layout.centres;
  return (far_backward_kernel_args){
      .partner = far_describe_tensor(&args->out_gradient, forward->dtype),
      .lse_gradient = args->lse_gradient,
      .deltas = forward->workspace,
      .key_centres = has_centres ? in_workspace(forward, layout.centres) : NULL,
      .gradient_units = counts_in_units(family, forward) ? in_workspace(forward, layout.units) : NULL,
      .passing_heads = 1,
      .softmax_scale = forward->softmax_scale,
  };
}

/* The output's gradient as the loops read it: the caller's, or its copy in units. */
static far_tensor gradient_for_loops(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  if (!counts_in_units(family, forward)) return args->out_gradient;
  const far_extents rows = far_query_extents(forward);
  const int64_t head_stride = rows.tokens * forward->value_head_size;
  return (far_tensor){in_workspace(forward, lay_out_workspace(family, forward).scaled_gradient),
                      rows.heads * head_stride, forward->value_head_size, head_stride};
}

static void plan_deltas(far_backward_pass *pass, const far_geometry *geometry, const far_forward_args *forward) {
  pass->entry = FAR_DELTAS;
  pass->kernel_args.problem = far_describe_problem(forward, false);
  pass->grid = far_plan_items(far_rows(far_query_extents(forward)), FAR_ROW_KERNEL_THREADS / FAR_DELTA_LANES, geometry);
  if (pass->kernel_args.key_centres) pass->grid.blocks += (uint32_t)(forward->batch * forward->key_heads);
}

far_backward_plan far_plan_backward(const far_family *family, int multiprocessors, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  const int32_t dtype = forward->dtype;
  far_forward_args keys = far_transposed(args);
  keys.v = gradient_for_loops(family, args);
  far_backward_plan plan = {.variant = backward_variant_for(family, forward, &keys)};
  plan.deltas.kernel_args = plan.queries.kernel_args = plan.keys.kernel_args = describe_shared(family, args);
  plan.deltas.kernel_args.gradients[0] = plan.queries.kernel_args.partner = far_describe_tensor(&keys.v, dtype);
  plan.queries.kernel_args.gradients[0] = far_describe_tensor(&args->q_gradient, dtype);
  plan.keys.kernel_args.partner = far_describe_tensor(&forward->v, dtype);
  plan.keys.kernel_args.gradients[0] = far_describe_tensor(&args->k_gradient, dtype);
  plan.keys.kernel_args.gradients[1] = far_describe_tensor(&args->v_gradient, dtype);
  plan.keys.kernel_args.passing_heads = (int)far_group(forward);

  plan_deltas(&plan.deltas, &plan.variant.entries[FAR_DELTAS], forward);
  plan_gradients(
      &plan.queries,
      (far_loop){family, multiprocessors, &plan.variant, FAR_QUERIES_PLAIN, .passing_heads = 1, .products = 3},
      forward);
  plan_gradients(&plan.keys, keys_loop(family, multiprocessors, &plan.variant, FAR_KEYS_PLAIN, forward), &keys);
  if (plan.keys.kernel_args.problem.splits > 1) plan_merge(&plan, family, forward);
  plan.queries.kernel_args.follows = far_keys_go_first(plan.queries.grid.blocks, plan.keys.grid.blocks);
  plan.keys.kernel_args.follows = !plan.queries.kernel_args.follows;
  return plan;
}
