#include "core/hopper_plan.h"

#include "core/kernel_args.h"

enum {
  MOST_PACKED_HEADS = FAR_BLOCK, /* A wave stores whole tokens. */
  MOST_TILE_PIECES = 16,         /* One thread merges them, one after the other. */
  /* Measured: what a piece costs beyond its steps, and what the merge kernel does. */
  PIECE_NS = 600,
  MERGE_NS = 3000,
  MERGED_BYTES_PER_NS = 2500,
};
#define LARGEST_STRIDE (INT64_C(1) << 38) /* In elements; a tensor map takes under 2^40 bytes. */

static int packed_heads(const far_forward_args *args) {
  const int64_t group = far_group(args) | MOST_PACKED_HEADS;
  return (int)(group & -group);
}

bool far_may_suit_hopper_loop(const far_family *family, const far_forward_args *args) {
  return family->hopper_tiles && args->tiling == 0 && args->splits <= 1 && args->dtype != FAR_FLOAT32 &&
         FAR_LARGER(args->head_size, args->value_head_size) <= FAR_MAX_HOPPER_HEAD_SIZE && !args->block_table &&
         args->query_length * packed_heads(args) > FAR_DECODE_ROWS && far_key_extents(args).tokens > 0;
}

bool far_suits_hopper_loop(const far_family *family, const far_forward_args *args) {
  const far_tensor *tensors[] = {&args->q, &args->k, &args->v, &args->out};
  int64_t strides = 0;
  for (int i = 0; i < 4; i++) strides |= tensors[i]->batch_stride | tensors[i]->token_stride | tensors[i]->head_stride;
  return far_may_suit_hopper_loop(family, args) && far_has_plain_scores(args) && strides < LARGEST_STRIDE;
}

/* ---- The schedule ---- */

typedef struct candidate {
  far_schedule schedule;
  bool claims;
  double nanoseconds;
} candidate;

static size_t partial_bytes(const far_geometry *geometry, int head_size) {
  return (size_t)geometry->rows * ((size_t)head_size * sizeof(float) + sizeof(far_softmax_state));
}

/* Shares out the steps of the last round's tiles, if that is worth a merge. */
static void share_last_round(candidate *best, const far_geometry *geometry, int head_size, int multiprocessors,
                             int64_t steps) {
  const int64_t whole = best->schedule.whole_tiles, shared = whole % multiprocessors;
  const int64_t share = FAR_LARGER(far_divide_up(shared * steps, multiprocessors), far_divide_up(steps, MOST_TILE_PIECES));
  const int64_t workgroups = far_divide_up(shared * steps, share);
  const int64_t merged_bytes = (shared + workgroups) * (int64_t)partial_bytes(geometry, head_size);
  const int64_t gain = (steps - share) * geometry->step_ns - PIECE_NS - MERGE_NS - merged_bytes / MERGED_BYTES_PER_NS;
#ifdef FAR_LAB
  if (shared == 0 || lab("SHARE") == 1 || (gain <= 0 && lab("SHARE") != 2)) return;
#else
  if (shared == 0 || gain <= 0) return;
#endif
  best->nanoseconds -= (double)gain;
  best->schedule = (far_schedule){
      .workgroups = (unsigned)(whole > shared ? multiprocessors : workgroups),
      .whole_tiles = (unsigned)(whole - shared),
      .shared_tiles = (unsigned)shared,
      .tile_steps = (unsigned)steps,
      .share = (unsigned)share,
  };
}

/* `args` has the packed heads as its group. */
static candidate schedule_for(const far_forward_args *args, const far_geometry *geometry, int head_size,
                              int multiprocessors) {
  const int64_t heads = far_query_extents(args).batch * args->key_heads;
  const int64_t tiles = heads * far_row_tiles(args, geometry);
  const int64_t most_keys = FAR_LARGER(far_visible_keys(args, geometry), 1);
  const int64_t first_tile_keys = args->key_length - args->query_length + args->window_right + geometry->rows / far_group(args);
  const int64_t steps = far_divide_up(most_keys, geometry->keys);
  const int64_t fewest_steps = far_divide_up(far_clamp(first_tile_keys, 1, most_keys), geometry->keys);
  const bool uneven = args->query_offsets || fewest_steps * 8 < steps * 7;

  candidate result = {
      .schedule = {.workgroups = (unsigned)far_smaller(tiles, multiprocessors), .whole_tiles = (unsigned)tiles},
      .claims = uneven && tiles > multiprocessors,
  };
  const double longest = (double)(steps * geometry->step_ns + PIECE_NS);
  if (result.claims) {
    /* The lengths in a packed batch are unknown; half of its spare tiles are about what its sequences' ends waste. */
    const int64_t busy_tiles = tiles - (args->query_offsets ? heads * (args->batch / 2 + 2) : 0);
    const double mean = (double)((steps + fewest_steps) * geometry->step_ns) / 2 + PIECE_NS;
    result.nanoseconds = FAR_LARGER(longest, mean * (double)busy_tiles / multiprocessors);
  } else {
    result.nanoseconds = longest * (double)far_divide_up(tiles, multiprocessors);
    if (!args->query_offsets && args->splits == 0) share_last_round(&result, geometry, head_size, multiprocessors, steps);
  }
  return result;
}

static candidate choose_entry(const far_forward_args *args, int multiprocessors, far_hopper_plan *plan) {
  candidate best = {0};
#ifdef FAR_LAB
  plan->entry = FAR_ROWS_192; if (lab("CONSUMERS") == 3 && !plan->variant.entries[FAR_ROWS_192].threads) {plan->entry = FAR_PLAIN; plan->variant.entries[FAR_PLAIN] = plan->variant.entries[FAR_ROWS_64]; return schedule_for(args, &plan->variant.entries[FAR_PLAIN], 64, 132);}
#endif
  for (far_entry entry = FAR_ROWS_64; entry <= FAR_ROWS_192 && plan->variant.entries[entry].threads > 0; entry++) {
    const candidate next = schedule_for(args, &plan->variant.entries[entry], plan->variant.head_size, multiprocessors);
#ifdef FAR_LAB
    if (lab("CONSUMERS") && lab("CONSUMERS") != (int)(entry - FAR_ROWS_64) + 1) continue;
    if (lab("CONSUMERS")) best.nanoseconds = 1e30;
#endif
    if (entry == FAR_ROWS_64 || next.nanoseconds < best.nanoseconds) {
      best = next;
      plan->entry = entry;
    }
  }
  return best;
}

/* ---- The plan ---- */

/* Either the counter; or the partial outputs, their states and the shared tiles' pieces. */
static void lay_out_workspace(far_hopper_plan *plan, const far_forward_args *args, bool claims) {
  far_hopper_kernel_args *kernel = &plan->kernel_args;
  far_schedule *schedule = &kernel->schedule;
  const size_t partials = schedule->shared_tiles ? schedule->shared_tiles + schedule->workgroups : 0;
  const size_t rows = partials * (size_t)kernel->tile_rows, floats = rows * (size_t)plan->variant.head_size;
  plan->workspace_bytes = claims ? sizeof *schedule->claimed
                                 : floats * sizeof(float) + rows * sizeof(far_softmax_state) + schedule->shared_tiles * sizeof(far_piece);
  if (!args->workspace || args->workspace_bytes < plan->workspace_bytes) return;
  if (claims) schedule->claimed = args->workspace;
  kernel->problem.partial_out = args->workspace;
  kernel->problem.partial_states = (far_softmax_state *)(kernel->problem.partial_out + floats);
  schedule->pieces = (far_piece *)(kernel->problem.partial_states + rows);
}

/* See far_tensor_map. A copy moves one panel of `rows`, which take `heads` heads of each token. */
static far_tensor_box box_of(far_kernel_tensor tensor, far_extents extents, int64_t channels, int rows, int heads) {
  const uint64_t tokens = (uint64_t)extents.tokens, token_stride = (uint64_t)tensor.token_stride;
  return (far_tensor_box){
      .address = (uintptr_t)tensor.data - tokens * token_stride,
      .lengths = {(uint64_t)channels, (uint64_t)extents.heads, tokens, tokens + 1, (uint64_t)extents.batch},
      .strides = {(uint64_t)tensor.head_stride, token_stride, token_stride, (uint64_t)tensor.batch_stride},
      .box = {FAR_PANEL_CHANNELS, (uint32_t)heads, (uint32_t)(rows / heads), 1, 1},
  };
}

void far_plan_hopper(const far_family *family, int multiprocessors, const far_forward_args *args, far_hopper_plan *plan) {
  const int group = packed_heads(args);
  far_forward_args tiled = *args;
  tiled.key_heads = args->query_heads / group;
  *plan = (far_hopper_plan){.variant = far_choose_hopper_variant(family, args)};
  const candidate chosen = choose_entry(&tiled, multiprocessors, plan);
  const far_geometry *geometry = &plan->variant.entries[plan->entry];

  far_hopper_kernel_args *kernel = &plan->kernel_args;
  far_forward_kernel_args *problem = &kernel->problem;
  *problem = far_describe_problem(&tiled, true);
  problem->row_tiles = (int)far_row_tiles(&tiled, geometry);
  problem->splits = 1;
  problem->heads_per_section = (int)far_choose_section(family, &tiled, problem->row_tiles);
  kernel->schedule = chosen.schedule;
  while (1 << kernel->group_shift < group) kernel->group_shift++;
  kernel->key_head_uses = (int)(far_group(args) / group);
  kernel->tile_rows = geometry->rows;
  lay_out_workspace(plan, args, chosen.claims);

  plan->boxes[0] = box_of(problem->q, far_query_extents(args), args->head_size, geometry->rows, group);
  plan->boxes[1] = box_of(problem->k, far_key_extents(args), args->head_size, geometry->keys, 1);
  plan->boxes[2] = box_of(problem->v, far_key_extents(args), args->value_head_size, geometry->keys, 1);
  plan->boxes[3] = box_of(problem->out, far_query_extents(args), args->value_head_size, FAR_BLOCK, group);

  const int64_t shared_rows = (int64_t)chosen.schedule.shared_tiles * geometry->rows;
  plan->reset_grid = far_plan_items(chosen.claims, 1, &plan->variant.entries[FAR_RESET]);
  plan->grid = far_plan_items(chosen.schedule.workgroups, 1, geometry);
  plan->merge_grid = far_plan_items(shared_rows * plan->variant.head_size / FAR_MERGE_CHANNELS, FAR_MERGE_THREADS,
                                    &plan->variant.entries[FAR_MERGE]);
}
