#include "plan/survey.h"

#include "plan/kernel_args.h"

enum {
  /* For each multiprocessor. With fewer, the survey's launches would cost more than a few percent; and a key mask is
   * cheap to apply, so where it hides little, nothing makes up for them. Measured on an H200. */
  FEWEST_SCORES = 1 << 19,
  FEWEST_KEY_MASKED_SCORES = 1 << 21,
  FEWEST_TOKENS = 256,
  MOST_WORDS = 1 << 28, /* Kernels count them in 32 bits. */
};

static int64_t slices(const far_forward_args *args) {
  return (far_masks_vary_with_batch(args) ? args->batch : 1) * (far_masks_vary_with_head(args) ? args->key_heads : 1);
}

/* ALiBi or a block mask could take a row's anchor away; see kernels/prepare/faint.h. */
static bool may_hide_faint_cells(const far_forward_args *args) {
  return args->mask.dtype != FAR_BOOL && !args->alibi_slopes && !args->block_mask.data &&
         far_rows(far_key_extents(args)) <= 2 * FAR_MAX_EXTENT;
}

/* Under a window, even a key mask anchors some rows and not others. */
static void shape_cells(far_survey_kernel_args *kernel, const far_forward_args *args) {
  const bool has_window = args->window_left != FAR_UNLIMITED_WINDOW || args->window_right != FAR_UNLIMITED_WINDOW;
  const bool has_bands = args->mask.query_stride != 0 || (has_window && may_hide_faint_cells(args));
  const bool has_mask = args->mask.data != NULL;
  kernel->mask_batch = has_mask && args->mask.batch_stride ? (int)args->batch : 1;
  kernel->mask_heads = has_mask && args->mask.head_stride ? (int)args->query_heads : 1;
  kernel->bands = has_mask && has_bands ? (int)far_divide_up(args->query_length, FAR_BAND) : 1;
  kernel->columns = (int)far_divide_up(args->key_length, FAR_MASK_BLOCK);
}

/* At most, for any loop: no tile has less than a block of rows, nor any step. */
static double most_words(const far_forward_args *args) {
  const double rows = (double)(args->query_length * far_group(args)), keys = (double)args->key_length;
  return (double)slices(args) * (rows / FAR_BLOCK + 1) * (keys / FAR_BLOCK + 1) / FAR_WORD_STEPS +
         (double)slices(args) * (rows + keys) / FAR_BLOCK;
}

/* The survey may take no more memory than q does, nor read more than there are scores, as it would in a narrow window.
 */
static bool pays(const far_gpu_facts *gpu, const far_forward_args *args, const far_survey_kernel_args *kernel) {
  const int64_t rows = far_rows(far_query_extents(args)), masks = (int64_t)kernel->mask_batch * kernel->mask_heads;
  const int64_t seen = far_smaller(args->key_length, args->window_left + args->window_right + 1), scores = rows * seen;
  const int64_t fewest = far_needs(args) & FAR_NEEDS_KEY_MASK ? FEWEST_KEY_MASKED_SCORES : FEWEST_SCORES;
  const double bytes = (double)(masks * kernel->bands * kernel->columns) + most_words(args);
  return args->query_length >= FEWEST_TOKENS && seen >= FEWEST_TOKENS && scores >= fewest * gpu->multiprocessors &&
         masks * args->query_length * args->key_length <= scores &&
         bytes <= (double)(rows * args->head_size * far_dtype_bytes(args->dtype));
}

/* A workgroup takes about so many operations. */
static void add_stage(const far_survey *survey, far_plan *plan, far_entry entry, int64_t blocks, int64_t operations) {
  const far_grid grid = far_plan_work(survey->gpu, blocks, operations, &survey->variant.entries[entry]);
  FAR_ADD_STAGE(plan, &survey->variant, entry, grid, survey->kernel);
  plan->preparing = plan->count;
}

void far_begin_survey(far_survey *survey, far_plan *plan, const far_gpu_facts *gpu, const far_call *call,
                      const far_forward_args *args, size_t taken) {
  survey->gpu = gpu;
  survey->variant.object = NULL;
  survey->workspace = (far_workspace){args->workspace, args->workspace_bytes, taken};
  if ((!args->mask.data && !args->block_mask.data) || args->query_length == 0 || args->key_length == 0) return;

  far_survey_kernel_args *kernel = &survey->kernel;
  *kernel = (far_survey_kernel_args){.slices = (int)slices(args)};
  shape_cells(kernel, args);
  const int64_t bands = (int64_t)kernel->mask_batch * kernel->mask_heads * kernel->bands;
  const bool is_possible = !call->is_frugal && most_words(args) <= MOST_WORDS;
  if (!args->block_mask.data && !(is_possible && (args->always_prepares || pays(gpu, args, kernel)))) return;

  const far_geometry geometry = {.threads = FAR_ROW_KERNEL_THREADS};
  survey->variant = (far_variant){
      far_find_object(gpu->family, FAR_SOURCE_SURVEY, 0, args->dtype, FAR_MAX_HEAD_SIZE), (far_dtype)args->dtype,
      .entries = {[FAR_CELLS] = geometry, [FAR_REACHES] = geometry, [FAR_VISITS] = geometry}};
  kernel->problem = far_describe_problem(args, false);
  if (!args->mask.data) return;
  kernel->cells = far_carve(&survey->workspace, bands * kernel->columns);
  if (may_hide_faint_cells(args)) {
    kernel->depths = far_carve(&survey->workspace, bands * (int64_t)sizeof(float));
    kernel->reaches = far_carve(&survey->workspace, (int64_t)sizeof(unsigned) * 2 * FAR_REACH_PARTS);
  }
  add_stage(survey, plan, FAR_CELLS, bands, INT64_C(16) * FAR_BAND * args->key_length);
  if (may_hide_faint_cells(args)) add_stage(survey, plan, FAR_REACHES, INT64_C(2) * FAR_REACH_PARTS, 1);
}

/* Tiles now differ in length. A section of several rounds keeps the longest from starting last, and the tiles that
 * run together still share their keys. Sections are about equal. */
static int section_for_skipping(const far_gpu_facts *gpu, const far_geometry *geometry,
                                const far_forward_kernel_args *loop) {
  enum { ROUNDS = 6 };
  const int64_t heads = (int64_t)loop->batch * loop->key_heads;
  const int64_t wanted = (int64_t)ROUNDS * gpu->multiprocessors * geometry->occupancy / loop->row_tiles;
  return (int)far_divide_up(heads, far_divide_up(heads, far_clamp(wanted, loop->heads_per_section, heads)));
}

void far_add_visits(far_survey *survey, far_plan *plan, const far_geometry *geometry, bool is_dkdv,
                    far_forward_kernel_args *loop) {
  if (!survey->variant.object) return;
  far_survey_kernel_args *kernel = &survey->kernel;
  const far_kernel_mask *mask = &kernel->problem.mask, *blocks = &kernel->problem.block_mask;
  const int tiles = loop->row_tiles, heads = mask->head_stride || blocks->head_stride ? loop->key_heads : 1;
  const int64_t tile_words = far_divide_up(far_divide_up(loop->key_length, geometry->keys), FAR_WORD_STEPS);
  const int64_t words = tile_words * tiles * kernel->slices;
  loop->visits = (far_kernel_visits){
      .words = far_carve(&survey->workspace, words * (int64_t)sizeof(far_visit_word)),
      .batch_stride = kernel->slices > heads ? heads * tiles : 0,
      .head_stride = heads > 1 ? tiles : 0,
      .tile_words = (int)tile_words,
  };
  if (kernel->bands > 1) loop->heads_per_section = section_for_skipping(survey->gpu, geometry, loop);
  kernel->problem.visits = loop->visits;
  kernel->problem.row_tiles = tiles;
  kernel->tile_rows = geometry->rows;
  kernel->step_keys = geometry->keys;
  kernel->is_dkdv = is_dkdv;
  add_stage(survey, plan, FAR_VISITS, far_divide_up(words, FAR_ROW_KERNEL_THREADS / FAR_WORD_STEPS),
            INT64_C(1000) * FAR_ROW_KERNEL_THREADS);
}
