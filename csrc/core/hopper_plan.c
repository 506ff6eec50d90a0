#include "core/hopper_plan.h"

#include "core/kernel_args.h"

enum {
  MOST_PACKED_HEADS = FAR_BLOCK, /* A wave stores whole tokens. */
  /* One thread merges all of a tile's shares, so there are more than so many only if each has so many steps. */
  FEW_SHARES = 16,
  LONG_SHARE = 8,
  LONG_SEQUENCE = 2048, /* Keys. */
  MOST_WORKGROUPS = 1 << 20,
  /* Measured: what a piece costs beyond its steps, and what the merge kernel does. */
  PIECE_NS = 600,
  MERGE_NS = 3000,
  MERGED_BYTES_PER_NS = 2500,
};
#define LARGEST_MAP ((int64_t)FAR_MAP_OFFSET_BYTES * INT32_MAX / 2) /* In elements. */

static int packed_heads(const far_forward_args *args) {
  const int64_t group = far_group(args) | MOST_PACKED_HEADS;
  return (int)(group & -group);
}

/* Its group is the packed heads; see far_hopper_kernel_args. */
static far_forward_args with_packed_heads(const far_forward_args *args) {
  far_forward_args packed = *args;
  packed.key_heads = args->query_heads / packed_heads(args);
  return packed;
}

/* Valid tensors span under 2^63 bytes, so nothing overflows. */
static bool can_map(const far_tensor *tensor, far_extents extents) {
  return (tensor->token_stride | tensor->head_stride) < LARGEST_MAP &&
         (extents.batch - 1) * tensor->batch_stride + extents.tokens * tensor->token_stride < LARGEST_MAP;
}

/* Four tensors that are shaped like q, k, v and out. */
static bool can_map_all(const far_forward_args *args, const far_tensor *q, const far_tensor *k, const far_tensor *v,
                        const far_tensor *out) {
  const far_extents queries = far_query_extents(args), keys = far_key_extents(args);
  return can_map(q, queries) && can_map(k, keys) && can_map(v, keys) && can_map(out, queries);
}

static bool has_kernel(const far_family *family, const far_forward_args *args, int64_t largest_head_size) {
  return far_has_own_kernel(family, args, largest_head_size) && !args->block_table &&
         far_query_extents(args).tokens > 0 && far_key_extents(args).tokens > 0;
}

static bool has_many_rows(const far_forward_args *args) {
  return args->query_length * packed_heads(args) > FAR_DECODE_ROWS;
}

/* A few rows suit it if each key head is one tile, and those about fill the GPU: then no merge need follow. */
static bool decodes_well(const far_forward_args *args, int64_t multiprocessors) {
  return !args->query_offsets && packed_heads(args) == far_group(args) &&
         args->batch * args->key_heads * 4 >= multiprocessors * 3;
}

/* Only the shared loop can split the keys of a packed batch, or split them as often as the caller says. */
static bool needs_splits(const far_forward_args *args, int64_t multiprocessors) {
  const bool leaves_idle = far_rows(far_query_extents(args)) * 3 < multiprocessors * FAR_CONSUMER_ROWS;
  return args->splits > 1 || (args->query_offsets && leaves_idle && args->key_length >= LONG_SEQUENCE);
}

bool far_may_suit_hopper(const far_family *family, int multiprocessors, const far_forward_args *args) {
  return has_kernel(family, args, FAR_MAX_HOPPER_HEAD_SIZE) && !needs_splits(args, multiprocessors) &&
         (has_many_rows(args) || decodes_well(args, multiprocessors));
}

bool far_suits_hopper(const far_family *family, int multiprocessors, const far_forward_args *args) {
  return far_may_suit_hopper(family, multiprocessors, args) && (far_has_plain_scores(args) || far_has_key_mask(args)) &&
         can_map_all(args, &args->q, &args->k, &args->v, &args->out);
}

bool far_suits_hopper_backward(const far_family *family, const far_backward_args *args) {
  const far_forward_args *forward = args->forward;
  if (args->splits > 1) return false;
  return has_kernel(family, forward, FAR_MAX_HOPPER_BACKWARD_HEAD_SIZE) && has_many_rows(forward) &&
         far_has_plain_scores(forward) && can_map_all(forward, &forward->q, &forward->k, &forward->v, &forward->out) &&
         can_map_all(forward, &args->q_gradient, &args->k_gradient, &args->v_gradient, &args->out_gradient);
}

/* ---- The schedule ---- */

typedef struct candidate {
  far_schedule schedule;
  bool claims;
  double nanoseconds;
} candidate;

static int64_t fullest_tile(const far_forward_args *args, const far_geometry *geometry) {
  return far_smaller(args->query_length * far_group(args), geometry->rows);
}

static size_t partial_bytes(int64_t rows, int head_size) {
  return (size_t)rows * ((size_t)head_size * sizeof(float) + sizeof(far_softmax_state));
}

/* Shares out the steps of the last round's tiles, if that is worth a merge. */
static void share_last_round(candidate *best, const far_geometry *geometry, int head_size, int multiprocessors,
                             int64_t rows, int64_t steps) {
  const int64_t whole = best->schedule.whole_tiles, shared = whole % multiprocessors;
  const int64_t least_share = far_smaller(far_divide_up(steps, FEW_SHARES), LONG_SHARE);
  const int64_t share = FAR_LARGER(far_divide_up(shared * steps, multiprocessors), least_share);
  const int64_t workgroups = far_divide_up(shared * steps, share);
  const int64_t merged_bytes = (shared + workgroups) * (int64_t)partial_bytes(rows, head_size);
  const int64_t gain = (steps - share) * geometry->step_ns - PIECE_NS - MERGE_NS - merged_bytes / MERGED_BYTES_PER_NS;
  if (shared == 0 || gain <= 0 || shared * steps > FAR_MAX_EXTENT) return; /* The kernel counts them in 32 bits. */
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
  const int64_t first_tile_keys =
      args->key_length - args->query_length + args->window_right + geometry->rows / far_group(args);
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
    if (!args->query_offsets && args->splits == 0) {
      share_last_round(&result, geometry, head_size, multiprocessors, fullest_tile(args, geometry), steps);
    }
  }
  return result;
}

static candidate choose_entry(const far_forward_args *args, int multiprocessors, far_hopper_plan *plan) {
  candidate best = {0};
  for (far_entry entry = FAR_ROWS_64; entry <= FAR_ROWS_192 && plan->variant.entries[entry].threads > 0; entry++) {
    const candidate next = schedule_for(args, &plan->variant.entries[entry], plan->variant.head_size, multiprocessors);
    if (entry == FAR_ROWS_64 || next.nanoseconds < best.nanoseconds) {
      best = next;
      plan->loop.entry = entry;
    }
  }
  return best;
}

/* ---- The plan ---- */

/* Either the counter; or the partial outputs, their states and the shared tiles' pieces. */
static void lay_out_workspace(far_hopper_plan *plan, const far_forward_args *args, bool claims) {
  far_hopper_kernel_args *kernel = &plan->loop.kernel_args;
  far_schedule *schedule = &kernel->schedule;
  const size_t partials = schedule->shared_tiles ? schedule->shared_tiles + schedule->workgroups : 0;
  const size_t rows = partials * (size_t)kernel->tile_rows, floats = rows * (size_t)plan->variant.head_size;
  plan->workspace_bytes =
      claims ? sizeof *schedule->claimed
             : floats * sizeof(float) + rows * sizeof(far_softmax_state) + schedule->shared_tiles * sizeof(far_piece);
  if (!args->workspace || args->workspace_bytes < plan->workspace_bytes) return;
  if (claims) schedule->claimed = args->workspace;
  kernel->problem.partial_out = args->workspace;
  kernel->problem.partial_states = (far_softmax_state *)(kernel->problem.partial_out + floats);
  schedule->pieces = (far_piece *)(kernel->problem.partial_states + rows);
}

/* See far_tensor_map. A copy moves one panel of `rows`, which take `packed` heads of each token. */
static void add_map(far_hopper_pass *pass, const far_tensor *tensor, int64_t heads, int64_t channels, int rows,
                    int packed) {
  const far_kernel_tensor bytes = far_describe_tensor(tensor, FAR_FLOAT16);
  const uint64_t token_stride = (uint64_t)bytes.token_stride, wrap = UINT64_MAX / FAR_MAP_TOKENS + 1;
  pass->kernel_args.offsets[pass->box_count].batch = (unsigned)(bytes.batch_stride / FAR_MAP_OFFSET_BYTES);
  pass->kernel_args.offsets[pass->box_count].token = (unsigned)(bytes.token_stride / FAR_MAP_OFFSET_BYTES);
  pass->boxes[pass->box_count++] = (far_tensor_box){
      .data = bytes.data,
      .lengths = {(uint64_t)channels, (uint64_t)heads, FAR_MAP_TOKENS, INT32_MAX, FAR_MAP_TOKENS + 1},
      .strides = {(uint64_t)bytes.head_stride, token_stride, FAR_MAP_OFFSET_BYTES, 2 * wrap - token_stride},
      .box = {FAR_PANEL_CHANNELS, (uint32_t)packed, (uint32_t)(rows / packed), 1, 1},
  };
}

/* All of a pass but its schedule. `tensors` has one for each map, or NULL from some map on. */
static void describe_pass(far_hopper_pass *pass, const far_family *family, const far_geometry *geometry,
                          const far_forward_args *args, int64_t passing_heads,
                          const far_tensor *const tensors[FAR_MAP_COUNT]) {
  const far_forward_args packed = with_packed_heads(args);
  const int group = packed_heads(args);
  far_hopper_kernel_args *kernel = &pass->kernel_args;
  kernel->problem = far_describe_problem(&packed, !args->mask.data);
  kernel->problem.row_tiles = (int)far_row_tiles(&packed, geometry);
  kernel->problem.splits = 1;
  kernel->problem.heads_per_section = (int)far_choose_section(family, &packed, kernel->problem.row_tiles);
  while (1 << kernel->group_shift < group) kernel->group_shift++;
  kernel->key_head_uses = (int)(far_group(args) / group);
  kernel->tile_rows = geometry->rows;
  kernel->merged_rows = (int)fullest_tile(&packed, geometry);
  kernel->passing_heads = (int)passing_heads;

  for (int map = 0; map < FAR_MAP_COUNT && tensors[map]; map++) {
    const bool like_q = map == FAR_MAP_Q || map == FAR_MAP_K || (map == FAR_MAP_RESULT && tensors[FAR_MAP_PARTNER]);
    const int64_t channels = like_q ? args->head_size : args->value_head_size;
    if (map == FAR_MAP_K || map == FAR_MAP_V) {
      add_map(pass, tensors[map], args->key_heads * passing_heads, channels, geometry->keys, 1);
    } else { /* Each wave stores its own rows. */
      const int rows = map == FAR_MAP_Q || map == FAR_MAP_PARTNER ? geometry->rows : FAR_BLOCK;
      add_map(pass, tensors[map], args->query_heads, channels, rows, group);
    }
  }
}

void far_plan_hopper(const far_family *family, int multiprocessors, const far_forward_args *args,
                     far_hopper_plan *plan) {
  *plan = (far_hopper_plan){.variant = far_choose_hopper_variant(args)};
  const far_forward_args packed = with_packed_heads(args);
  const candidate chosen = choose_entry(&packed, multiprocessors, plan);
  const far_geometry *entries = plan->variant.entries, *geometry = &entries[plan->loop.entry];
  describe_pass(&plan->loop, family, geometry, args, 1,
                (const far_tensor *[FAR_MAP_COUNT]){&args->q, &args->k, &args->v, &args->out});
  plan->loop.kernel_args.schedule = chosen.schedule;
  lay_out_workspace(plan, args, chosen.claims);

  const int64_t merged_rows = (int64_t)chosen.schedule.shared_tiles * plan->loop.kernel_args.merged_rows;
  plan->reset_grid = far_plan_items(chosen.claims, 1, &entries[FAR_RESET]);
  plan->loop.grid = far_plan_items(chosen.schedule.workgroups, 1, geometry);
  plan->merge_grid = far_plan_items(merged_rows * plan->variant.head_size / FAR_MERGE_CHANNELS, FAR_MERGE_THREADS,
                                    &entries[FAR_MERGE]);
}

/* The workspace has no room for a counter, so uneven tiles each get a workgroup, and the GPU deals them out. */
static void plan_gradients(far_hopper_pass *pass, const far_family *family, int multiprocessors,
                           const far_variant *variant, far_entry entry, const far_forward_args *args,
                           int64_t passing_heads, const far_tensor *const tensors[FAR_MAP_COUNT]) {
  const far_geometry *geometry = &variant->entries[entry];
  describe_pass(pass, family, geometry, args, passing_heads, tensors);
  const far_forward_kernel_args *problem = &pass->kernel_args.problem;
  const int64_t tiles = (int64_t)problem->batch * problem->key_heads * problem->row_tiles;
  const bool uneven =
      args->query_offsets || args->window_left != FAR_UNLIMITED_WINDOW || args->window_right != FAR_UNLIMITED_WINDOW;
  const int64_t workgroups = far_smaller(tiles, uneven ? MOST_WORKGROUPS : multiprocessors);
  pass->kernel_args.schedule = (far_schedule){.workgroups = (unsigned)workgroups, .whole_tiles = (unsigned)tiles};
  pass->entry = entry;
  pass->grid = far_plan_items(workgroups, 1, geometry);
}

void far_plan_hopper_backward(const far_family *family, int multiprocessors, const far_backward_args *args,
                              const far_backward_kernel_args *deltas, far_hopper_backward_plan *plan) {
  const far_forward_args *queries = args->forward, keys = far_transposed(args);
  *plan = (far_hopper_backward_plan){.variant = far_choose_hopper_backward_variant(queries)};
  plan_gradients(&plan->queries, family, multiprocessors, &plan->variant, FAR_QUERIES_PLAIN, queries, 1,
                 (const far_tensor *[FAR_MAP_COUNT]){&queries->q, &queries->k, &queries->v, &args->q_gradient,
                                                     &args->out_gradient});
  plan_gradients(&plan->keys, family, multiprocessors, &plan->variant, FAR_KEYS_PLAIN, &keys, far_group(queries),
                 (const far_tensor *[FAR_MAP_COUNT]){&keys.q, &keys.k, &keys.v, &args->k_gradient, &queries->v,
                                                     &args->v_gradient});
  far_hopper_kernel_args *dq = &plan->queries.kernel_args, *dk = &plan->keys.kernel_args;
  dq->lse_gradient = dk->lse_gradient = deltas->lse_gradient;
  dq->deltas = dk->deltas = deltas->deltas;
  dq->key_centres = deltas->key_centres;
  dq->follows = far_keys_go_first(dq->schedule.whole_tiles, dk->schedule.whole_tiles);
  dk->follows = !dq->follows;
}
