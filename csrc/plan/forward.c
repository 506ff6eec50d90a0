/* The forward pass in the loops that all GPUs share. */
#include "plan/kernel_args.h"
#include "plan/survey.h"
#include "plan/variants.h"

enum { MOST_MERGE_SLICES = 32 };

/* The first that serves a call is the fastest for it. */
static const far_entry loops[] = {FAR_DECODE,   FAR_PAGED_DECODE, FAR_PLAIN,   FAR_BLOCKS,
                                  FAR_KEY_MASK, FAR_MASKED,       FAR_GENERAL, FAR_PAGED};
enum { LOOP_COUNT = sizeof loops / sizeof *loops };

static bool is_decode(const far_variant *variant, const far_forward_args *args) {
  const int64_t rows = args->query_length * far_group(args);
  return far_has_entry(variant, FAR_DECODE) && !args->block_mask.data &&
         (rows <= FAR_DECODE_ROWS || rows <= variant->entries[FAR_DECODE].rows);
}

/* See StagedRowMask in kernels/matrix/row_mask.h. */
static bool can_read_mask(const far_family *family, far_entry entry, const far_mask *mask) {
  if (entry != FAR_MASKED || family->platform != FAR_CUDA || !mask->data) return true;
  return mask->key_stride == 1 && mask->dtype != FAR_FLOAT32;
}

/* FAR_ENTRY_COUNT if there is none. */
static far_entry choose_entry(const far_family *family, const far_variant *variant, const far_forward_args *args) {
  const bool decode = is_decode(variant, args);
  for (int i = 0; i < LOOP_COUNT; i++) {
    if (far_is_decode_entry(loops[i]) != decode || !can_read_mask(family, loops[i], &args->mask)) continue;
    if (far_serves(variant, loops[i], args)) return loops[i];
  }
  return FAR_ENTRY_COUNT;
}

static far_grid plan_grid(const far_gpu_facts *gpu, const far_variant *variant, far_entry entry,
                          const far_forward_args *args, far_forward_kernel_args *kernel) {
  const far_loop loop = {gpu,          variant, entry, .partial_channels = args->value_head_size, .streamed_heads = 1,
                         .products = 2};
  return far_plan_loop(&loop, args, kernel);
}

size_t far_split_workspace(const far_forward_args *args, int splits) {
  const size_t partials = splits > 1 ? (size_t)(far_rows(far_query_extents(args)) * splits) : 0;
  return partials * ((size_t)args->value_head_size * sizeof(float) + sizeof(far_softmax_state));
}

far_stage *far_add_forward_stages(far_plan *plan, const far_variant *variant, far_entry entry, far_grid grid,
                                  far_forward_kernel_args *kernel, const far_forward_args *args) {
  if (kernel->splits == 1) return FAR_ADD_STAGE(plan, variant, entry, grid, *kernel);
  const int64_t channels = far_rows(far_query_extents(args)) * args->value_head_size;
  plan->workspace_bytes = far_split_workspace(args, kernel->splits);
  if (args->workspace && args->workspace_bytes >= plan->workspace_bytes) {
    kernel->partial_out = args->workspace;
    kernel->partial_states = (far_softmax_state *)(kernel->partial_out + channels * kernel->splits);
  }
  int slices = 1;
  while (slices < MOST_MERGE_SLICES && slices * FAR_SLICE_SPLITS < kernel->splits) slices *= 2;
  kernel->merge_slices = slices;

  far_stage *loop = FAR_ADD_STAGE(plan, variant, entry, grid, *kernel);
  const far_grid merge =
      far_plan_items(channels / FAR_MERGE_CHANNELS, FAR_MERGE_THREADS / slices, &variant->entries[FAR_MERGE]);
  FAR_ADD_STAGE(plan, variant, FAR_MERGE, merge, *kernel);
  return loop;
}

/* The kind of kernel is the same in every tiling. */
static bool plan_forward(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_forward_args *args = call->forward;
  far_variant variant = far_forward_variant(gpu->family, args, 0);
  const far_entry entry = choose_entry(gpu->family, &variant, args);
  if (entry == FAR_ENTRY_COUNT) return false;
  if (args->tiling > 0) {
    const far_variant wanted = far_forward_variant(gpu->family, args, args->tiling);
    if (choose_entry(gpu->family, &wanted, args) == entry) variant = wanted;
  }

  /* A tile of the `blocks` kernel is one row of the block mask, so each query head counts as a key head. */
  far_forward_args ungrouped;
  if (entry == FAR_BLOCKS) {
    ungrouped = *args;
    ungrouped.key_heads = args->query_heads;
    args = &ungrouped;
  }
  const bool has_raw_scores =
      entry == FAR_PLAIN || (entry == FAR_BLOCKS && variant.object->source == FAR_SOURCE_FORWARD);
  far_forward_kernel_args kernel = far_describe_problem(args, has_raw_scores);
  kernel.shared_heads = (int)(args->key_heads / call->forward->key_heads);
  const far_grid grid = plan_grid(gpu, &variant, entry, args, &kernel);

  far_survey survey;
  if (!far_is_decode_entry(entry)) {
    far_begin_survey(&survey, plan, gpu, call, args, far_split_workspace(args, kernel.splits));
    far_add_visits(&survey, plan, &variant.entries[entry], false, &kernel);
  }
  far_add_forward_stages(plan, &variant, entry, grid, &kernel, args);
  if (!far_is_decode_entry(entry)) plan->workspace_bytes = survey.workspace.used;
  return true;
}

static int most_splits(const far_gpu_facts *gpu, const far_forward_args *args, int64_t tiling) {
  const far_variant variant = far_forward_variant(gpu->family, args, tiling);
  const bool decode = is_decode(&variant, args);
  int most = 1;
  for (int i = 0; i < LOOP_COUNT; i++) {
    if (!far_has_entry(&variant, loops[i]) || far_is_decode_entry(loops[i]) != decode || loops[i] == FAR_BLOCKS)
      continue;
    far_forward_kernel_args planned;
    plan_grid(gpu, &variant, loops[i], args, &planned);
    most = FAR_LARGER(most, planned.splits);
  }
  return most;
}

static size_t most_workspace(const far_gpu_facts *gpu, const far_call *call) {
  const far_forward_args *args = call->forward;
  const int usual = most_splits(gpu, args, 0), wanted = args->tiling > 0 ? most_splits(gpu, args, args->tiling) : 1;
  return far_split_workspace(args, FAR_LARGER(usual, wanted));
}

const far_planner far_forward_planner = {FAR_FORWARD_PASS, plan_forward, most_workspace};
