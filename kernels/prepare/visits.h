// From the cells of attn_mask and from the block mask to one loop's far_kernel_visits.
#pragma once

#include "common/mask.h"
#include "prepare/faint.h"

namespace far {

// Both ends belong to it.
struct Span {
  int first, last;
};

// What the masks do to one step of one tile.
struct StepSurvey {
  bool is_seen = false, is_masked = false, has_faint_cell = false;
  float depth = kInfinity;  // The least among the bands of those cells.

  FAR_DEVICE void add(const far_survey_kernel_args &args, Row row, int column) {
    const bool block_is_hidden =
        args.problem.block_mask.data && !block_is_seen(args.problem, row, column * FAR_MASK_BLOCK);
    const u32 slice =
        smaller(row.batch, args.mask_batch - 1) * args.mask_heads + smaller(row.head, args.mask_heads - 1);
    const u32 band = slice * args.bands + smaller(row.token / FAR_BAND, args.bands - 1);
    int cell = args.cells ? args.cells[static_cast<u64>(band) * args.columns + column] : int{FAR_KEPT_CELL};
    if (block_is_hidden) cell = FAR_HIDDEN_CELL;
    is_masked |= cell != FAR_KEPT_CELL;
    if (cell == FAR_FAINT_CELL && args.depths) {
      has_faint_cell = true;
      depth = smaller(depth, args.depths[band]);
    } else {
      is_seen |= cell != FAR_HIDDEN_CELL;
    }
  }
};

FAR_DEVICE StepSurvey survey_step(const far_survey_kernel_args &args, u32 slice, int tile, int step) {
  const far_forward_kernel_args &problem = args.problem;
  const int group = args.is_dkdv ? 1 : problem.group;
  const Span stationary = {tile * args.tile_rows / group, ((tile + 1) * args.tile_rows - 1) / group};
  const Span streamed = {step * args.step_keys, (step + 1) * args.step_keys - 1};
  const Span queries = args.is_dkdv ? streamed : stationary, keys = args.is_dkdv ? stationary : streamed;

  const u32 key_heads = problem.visits.head_stride != 0 ? problem.key_heads : 1;
  const int batch = static_cast<int>(slice / key_heads),
            first_head = static_cast<int>(slice % key_heads) * problem.group;
  const int heads = args.mask_heads > 1 || problem.block_mask.head_stride != 0 ? problem.group : 1;
  const int band = args.bands > 1 ? int{FAR_BAND} : int{FAR_MASK_BLOCK};
  const int last_query = smaller(queries.last, problem.query_length - 1),
            last_key = smaller(keys.last, problem.key_length - 1);

  StepSurvey found;
  if (queries.first > last_query || keys.first > last_key) return found;
  FAR_KEEP_LOOP for (int head = first_head; head < first_head + heads; head++) {
    FAR_KEEP_LOOP for (int token = queries.first / band * band; token <= last_query; token += band) {
      FAR_KEEP_LOOP for (int column = keys.first / FAR_MASK_BLOCK; column <= last_key / FAR_MASK_BLOCK; column++) {
        found.add(args, {batch, token, head}, column);
      }
    }
  }
  return found;
}

// A thread takes a step, so 32 make a word.
FAR_DEVICE void find_visits(const far_survey_kernel_args &args) {
  const far_kernel_visits &visits = args.problem.visits;
  const u32 tiles = args.problem.row_tiles, words = args.slices * tiles * visits.tile_words;
  const u32 block = args.problem.first_block + block_index();
  const u32 own = block * (FAR_ROW_KERNEL_THREADS / int{FAR_WORD_STEPS}) + thread_index() / FAR_WORD_STEPS;
  const u32 word = smaller(own, words - 1), tile = word / visits.tile_words;
  const u32 step = word % visits.tile_words * FAR_WORD_STEPS + thread_index() % FAR_WORD_STEPS;

  const StepSurvey found = survey_step(args, tile / tiles, static_cast<int>(tile % tiles), static_cast<int>(step));
  const bool is_hidden = hides_faint_cells(args, found.depth);
  const far_visit_word bits = {ballot_word(found.is_seen || (found.has_faint_cell && !is_hidden)),
                               ballot_word(found.is_masked)};
  if (own < words && thread_index() % FAR_WORD_STEPS == 0) visits.words[word] = bits;
}

}  // namespace far
