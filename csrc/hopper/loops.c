/* Hopper's own loops for many rows: persistent kernels that are fed by TMA, with stream-K in the last round. */
#include "hopper/planners.h"
#include "plan/backward.h"
#include "plan/kernel_args.h"

enum {
  MOST_FOLDED_HEADS = FAR_BLOCK, /* A wave stores whole tokens. */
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

_Static_assert(sizeof(far_hopper_kernel_args) <= FAR_LARGEST_ARGUMENT && FAR_MOST_TENSOR_MAPS - FAR_MAP_COUNT >= 0,
               "a stage must hold the kernel's argument");

static int folded_heads(const far_forward_args *args) {
  const int64_t group = far_group(args) | MOST_FOLDED_HEADS;
  return (int)(group & -group);
}

/* Its group is the folded heads; see far_hopper_kernel_args. */
static far_forward_args with_folded_heads(const far_forward_args *args) {
  far_forward_args folded = *args;
  folded.key_heads = args->query_heads / folded_heads(args);
  return folded;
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

/* NULL unless `entry` declares those of the call's features that are in `considered`. */
static const far_object *find_object(const far_gpu_facts *gpu, far_source source, far_entry entry,
                                     const far_forward_args *args, far_features considered) {
  const far_object *object = far_find_hopper_object(gpu, source, args);
  const bool has_tokens = far_query_extents(args).tokens > 0 && far_key_extents(args).tokens > 0;
  return object && has_tokens && far_declares(object, entry, far_needs(args) & considered) ? object : NULL;
}

static far_geometry geometry_of(int head_size, far_hopper_tile tile, int stationary_operands) {
  return (far_geometry){
      .threads = (1 + tile.consumers) * FAR_WARPGROUP_THREADS,
      .rows = tile.consumers * FAR_CONSUMER_ROWS,
      .keys = tile.keys,
      .shared_bytes = FAR_HOPPER_LDS_BYTES(head_size, tile, stationary_operands),
  };
}

static bool has_many_rows(const far_forward_args *args) {
  return args->query_length * folded_heads(args) > FAR_DECODE_ROWS;
}

/* A few rows suit it if each key head is one tile, and those about fill the GPU: then no merge need follow. */
static bool decodes_well(const far_forward_args *args, int64_t multiprocessors) {
  return !args->query_offsets && folded_heads(args) == far_group(args) &&
         args->batch * args->key_heads * 4 >= multiprocessors * 3;
}

/* Only the shared loop can split the keys of a varlen batch, or split them as often as the caller says. */
static bool needs_splits(const far_forward_args *args, int64_t multiprocessors) {
  const bool leaves_idle = far_rows(far_query_extents(args)) * 3 < multiprocessors * FAR_CONSUMER_ROWS;
  return args->splits > 1 || (args->query_offsets && leaves_idle && args->key_length >= LONG_SEQUENCE);
}

static const far_object *forward_object(const far_gpu_facts *gpu, const far_forward_args *args,
                                        far_features considered) {
  const bool suits =
      !needs_splits(args, gpu->multiprocessors) && (has_many_rows(args) || decodes_well(args, gpu->multiprocessors));
  return suits ? find_object(gpu, FAR_SOURCE_HOPPER, FAR_ROWS64, args, considered) : NULL;
}

/* ---- The schedule ---- */

typedef struct candidate {
  far_entry entry;
  far_geometry geometry;
  int step_ns;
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

/* Stream-K: divides the steps of the last round's tiles among workgroups, if that is worth a merge. */
static void plan_stream_k(candidate *best, int head_size, int multiprocessors, int64_t rows, int64_t steps) {
  const int64_t whole = best->schedule.whole_tiles, divided = whole % multiprocessors;
  const int64_t least_share = far_smaller(far_divide_up(steps, FEW_SHARES), LONG_SHARE);
  const int64_t share = FAR_LARGER(far_divide_up(divided * steps, multiprocessors), least_share);
  const int64_t workgroups = far_divide_up(divided * steps, share);
  const int64_t merged_bytes = (divided + workgroups) * (int64_t)partial_bytes(rows, head_size);
  const int64_t gain = (steps - share) * best->step_ns - PIECE_NS - MERGE_NS - merged_bytes / MERGED_BYTES_PER_NS;
  if (divided == 0 || gain <= 0 || divided * steps > FAR_MAX_EXTENT) return; /* The kernel counts them in 32 bits. */
  best->nanoseconds -= (double)gain;
  best->schedule = (far_schedule){
      .workgroups = (unsigned)(whole > divided ? multiprocessors : workgroups),
      .whole_tiles = (unsigned)(whole - divided),
      .stream_k_tiles = (unsigned)divided,
      .tile_steps = (unsigned)steps,
      .share = (unsigned)share,
  };
}

/* `args` has the folded heads as its group. */
static candidate schedule_for(const far_forward_args *args, far_entry entry, far_hopper_tile tile, int head_size,
                              int multiprocessors) {
  const far_geometry shape = geometry_of(head_size, tile, 1), *geometry = &shape;
  const int64_t heads = far_query_extents(args).batch * args->key_heads;
  const int64_t tiles = heads * far_row_tiles(args, geometry);
  const int64_t most_keys = FAR_LARGER(far_visible_keys(args, geometry), 1);
  const int64_t first_tile_keys =
      args->key_length - args->query_length + args->window_right + geometry->rows / far_group(args);
  const int64_t steps = far_divide_up(most_keys, geometry->keys);
  const int64_t fewest_steps = far_divide_up(far_clamp(first_tile_keys, 1, most_keys), geometry->keys);
  const bool uneven = args->query_offsets || fewest_steps * 8 < steps * 7;

  candidate result = {
      entry,
      shape,
      tile.step_ns,
      .schedule = {.workgroups = (unsigned)far_smaller(tiles, multiprocessors), .whole_tiles = (unsigned)tiles},
      .claims = uneven && tiles > multiprocessors,
  };
  const double longest = (double)(steps * tile.step_ns + PIECE_NS);
  if (result.claims) {
    /* The lengths in a varlen batch are unknown; half of its spare tiles are about what its sequences' ends waste. */
    const int64_t busy_tiles = tiles - (args->query_offsets ? heads * (args->batch / 2 + 2) : 0);
    const double mean = (double)((steps + fewest_steps) * tile.step_ns) / 2 + PIECE_NS;
    result.nanoseconds = FAR_LARGER(longest, mean * (double)busy_tiles / multiprocessors);
  } else {
    result.nanoseconds = longest * (double)far_divide_up(tiles, multiprocessors);
    if (!args->query_offsets && args->splits == 0) {
      plan_stream_k(&result, head_size, multiprocessors, fullest_tile(args, geometry), steps);
    }
  }
  return result;
}

static candidate choose_schedule(const far_object *object, const far_forward_args *args, int multiprocessors) {
  static const far_entry entries[FAR_MOST_CONSUMERS] = {FAR_ROWS64, FAR_ROWS128, FAR_ROWS192};
  const far_hopper_tile_set *tiles = FAR_TILE_ROW(far_hopper_own_tiles, object->head_size);
  const far_forward_args folded = with_folded_heads(args);
  candidate best = {0};
  for (int i = 0; i < FAR_MOST_CONSUMERS && object->entries[entries[i]].name; i++) {
    const candidate next =
        schedule_for(&folded, entries[i], tiles->by_consumers[i], object->head_size, multiprocessors);
    if (i == 0 || next.nanoseconds < best.nanoseconds) best = next;
  }
  return best;
}

/* ---- The plan ---- */

/* A loop's argument, but for the tensor maps, which the driver makes from `boxes`. */
typedef struct far_hopper_pass {
  far_hopper_kernel_args kernel_args;
  far_tensor_box boxes[FAR_MAP_COUNT];
  int box_count;
} far_hopper_pass;

static int64_t partial_rows(const candidate *chosen) {
  const far_schedule *schedule = &chosen->schedule;
  return schedule->stream_k_tiles ? (int64_t)(schedule->stream_k_tiles + schedule->workgroups) * chosen->geometry.rows
                                  : 0;
}

/* Either the counter; or the partial outputs, their states and the stream-K tiles' pieces. */
static size_t workspace_bytes(const candidate *chosen, int head_size) {
  if (chosen->claims) return sizeof *chosen->schedule.claimed;
  return partial_bytes(partial_rows(chosen), head_size) + chosen->schedule.stream_k_tiles * sizeof(far_piece);
}

static void lay_out_workspace(far_hopper_kernel_args *kernel, const candidate *chosen, int head_size, void *workspace) {
  if (chosen->claims) kernel->schedule.claimed = workspace;
  kernel->problem.partial_out = workspace;
  kernel->problem.partial_states =
      (far_softmax_state *)(kernel->problem.partial_out + partial_rows(chosen) * head_size);
  kernel->schedule.pieces = (far_piece *)(kernel->problem.partial_states + partial_rows(chosen));
}

/* See far_tensor_map. A copy moves one panel of `rows`, which take `folded` heads of each token. */
static void add_map(far_hopper_pass *pass, const far_tensor *tensor, int64_t heads, int64_t channels, int rows,
                    int folded) {
  const far_kernel_tensor bytes = far_describe_tensor(tensor, FAR_FLOAT16);
  const uint64_t token_stride = (uint64_t)bytes.token_stride, wrap = UINT64_MAX / FAR_MAP_TOKENS + 1;
  pass->kernel_args.offsets[pass->box_count].batch = (unsigned)(bytes.batch_stride / FAR_MAP_OFFSET_BYTES);
  pass->kernel_args.offsets[pass->box_count].token = (unsigned)(bytes.token_stride / FAR_MAP_OFFSET_BYTES);
  pass->boxes[pass->box_count++] = (far_tensor_box){
      .data = bytes.data,
      .lengths = {(uint64_t)channels, (uint64_t)heads, FAR_MAP_TOKENS, INT32_MAX, FAR_MAP_TOKENS + 1},
      .strides = {(uint64_t)bytes.head_stride, token_stride, FAR_MAP_OFFSET_BYTES, 2 * wrap - token_stride},
      .box = {FAR_PANEL_CHANNELS, (uint32_t)folded, (uint32_t)(rows / folded), 1, 1},
  };
}

/* All of a pass but its schedule. `tensors` has one for each map, or NULL from some map on. */
static void describe_pass(far_hopper_pass *pass, const far_family *family, const far_geometry *geometry,
                          const far_forward_args *args, int64_t streamed_heads,
                          const far_tensor *const tensors[FAR_MAP_COUNT]) {
  const far_forward_args folded = with_folded_heads(args);
  const int group = folded_heads(args);
  far_hopper_kernel_args *kernel = &pass->kernel_args;
  kernel->problem = far_describe_problem(&folded, !args->mask.data);
  kernel->problem.row_tiles = (int)far_row_tiles(&folded, geometry);
  kernel->problem.splits = 1;
  kernel->problem.heads_per_section = (int)far_choose_section(family, &folded, kernel->problem.row_tiles);
  while (1 << kernel->group_shift < group) kernel->group_shift++;
  kernel->key_head_uses = (int)(far_group(args) / group);
  kernel->tile_rows = geometry->rows;
  kernel->merged_rows = (int)fullest_tile(&folded, geometry);
  kernel->streamed_heads = (int)streamed_heads;

  for (int map = 0; map < FAR_MAP_COUNT && tensors[map]; map++) {
    const bool like_q = map == FAR_MAP_Q || map == FAR_MAP_K || (map == FAR_MAP_RESULT && tensors[FAR_MAP_DP_OPERAND]);
    const int64_t channels = like_q ? args->head_size : args->value_head_size;
    if (map == FAR_MAP_K || map == FAR_MAP_V) {
      add_map(pass, tensors[map], args->key_heads * streamed_heads, channels, geometry->keys, 1);
    } else { /* Each wave stores its own rows. */
      const int rows = map == FAR_MAP_Q || map == FAR_MAP_DP_OPERAND ? geometry->rows : FAR_BLOCK;
      add_map(pass, tensors[map], args->query_heads, channels, rows, group);
    }
  }
}

static void add_loop(far_plan *plan, const far_variant *variant, far_entry entry, const far_hopper_pass *pass) {
  const far_grid grid = far_plan_items(pass->kernel_args.schedule.workgroups, 1, &variant->entries[entry]);
  far_stage *stage = FAR_ADD_STAGE(plan, variant, entry, grid, pass->kernel_args);
  stage->maps_offset = offsetof(far_hopper_kernel_args, maps);
  stage->box_count = pass->box_count;
  for (int i = 0; i < pass->box_count; i++) stage->boxes[i] = pass->boxes[i];
}

static bool plan_forward(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_forward_args *args = call->forward;
  const far_object *object = forward_object(gpu, args, ~(far_features)0);
  if (!object || !can_map_all(args, &args->q, &args->k, &args->v, &args->out)) return false;
  const candidate chosen = choose_schedule(object, args, gpu->multiprocessors);
  far_variant variant = {object, (far_dtype)args->dtype, .entries[FAR_RESET] = {.threads = FAR_WARPGROUP_THREADS},
                         .entries[FAR_MERGE] = {.threads = FAR_MERGE_THREADS}};
  variant.entries[chosen.entry] = chosen.geometry;

  far_hopper_pass loop = {.kernel_args.schedule = chosen.schedule};
  describe_pass(&loop, gpu->family, &chosen.geometry, args, 1,
                (const far_tensor *[FAR_MAP_COUNT]){&args->q, &args->k, &args->v, &args->out});
  plan->workspace_bytes = workspace_bytes(&chosen, object->head_size);
  if (args->workspace && args->workspace_bytes >= plan->workspace_bytes) {
    lay_out_workspace(&loop.kernel_args, &chosen, object->head_size, args->workspace);
  }

  const int64_t merged_rows = (int64_t)chosen.schedule.stream_k_tiles * loop.kernel_args.merged_rows;
  const far_grid reset = far_plan_items(chosen.claims, 1, &variant.entries[FAR_RESET]);
  const far_grid merge = far_plan_items(merged_rows * object->head_size / FAR_MERGE_CHANNELS, FAR_MERGE_THREADS,
                                        &variant.entries[FAR_MERGE]);
  FAR_ADD_STAGE(plan, &variant, FAR_RESET, reset, loop.kernel_args);
  add_loop(plan, &variant, chosen.entry, &loop);
  FAR_ADD_STAGE(plan, &variant, FAR_MERGE, merge, loop.kernel_args);
  return true;
}

static size_t most_workspace(const far_gpu_facts *gpu, const far_call *call) {
  const far_object *object = forward_object(gpu, call->forward, FAR_SIZING_FEATURES);
  if (!object) return 0;
  const candidate chosen = choose_schedule(object, call->forward, gpu->multiprocessors);
  return workspace_bytes(&chosen, object->head_size);
}

const far_planner far_hopper_forward_planner = {FAR_FORWARD_PASS, plan_forward, most_workspace};

/* The workspace has no room for a counter, so uneven tiles each get a workgroup, and the GPU deals them out. */
static void plan_gradients(far_hopper_pass *pass, const far_gpu_facts *gpu, const far_geometry *geometry,
                           const far_forward_args *args, int64_t streamed_heads,
                           const far_tensor *const tensors[FAR_MAP_COUNT]) {
  describe_pass(pass, gpu->family, geometry, args, streamed_heads, tensors);
  const far_forward_kernel_args *problem = &pass->kernel_args.problem;
  const int64_t tiles = (int64_t)problem->batch * problem->key_heads * problem->row_tiles;
  const bool uneven =
      args->query_offsets || args->window_left != FAR_UNLIMITED_WINDOW || args->window_right != FAR_UNLIMITED_WINDOW;
  const int64_t workgroups = far_smaller(tiles, uneven ? MOST_WORKGROUPS : gpu->multiprocessors);
  pass->kernel_args.schedule = (far_schedule){.workgroups = (unsigned)workgroups, .whole_tiles = (unsigned)tiles};
}

static bool plan_backward(const far_gpu_facts *gpu, const far_call *call, far_plan *plan) {
  const far_backward_args *args = call->backward;
  const far_forward_args *queries = call->forward;
  const far_object *object = find_object(gpu, FAR_SOURCE_HOPPER_BACKWARD, FAR_KEYS_PLAIN, queries, ~(far_features)0);
  if (!object || args->splits > 1 || !has_many_rows(queries) ||
      !can_map_all(queries, &queries->q, &queries->k, &queries->v, &queries->out) ||
      !can_map_all(queries, &args->q_gradient, &args->k_gradient, &args->v_gradient, &args->out_gradient)) {
    return false;
  }
  const far_hopper_backward_tile_set *tiles = FAR_TILE_ROW(far_hopper_own_backward_tiles, object->head_size);
  const far_variant variant = {
      object,
      (far_dtype)queries->dtype,
      .entries[FAR_DELTAS] = {.threads = FAR_ROW_KERNEL_THREADS},
      .entries[FAR_QUERIES_PLAIN] = geometry_of(object->head_size, tiles->queries, 2),
      .entries[FAR_KEYS_PLAIN] = geometry_of(object->head_size, tiles->keys, 2),
  };
  const far_forward_args keys = far_dkdv_problem(args);
  far_hopper_pass dq_pass = {0}, dk_pass = {0};
  plan_gradients(&dq_pass, gpu, &variant.entries[FAR_QUERIES_PLAIN], queries, 1,
                 (const far_tensor *[FAR_MAP_COUNT]){&queries->q, &queries->k, &queries->v, &args->q_gradient,
                                                     &args->out_gradient});
  plan_gradients(&dk_pass, gpu, &variant.entries[FAR_KEYS_PLAIN], &keys, far_group(queries),
                 (const far_tensor *[FAR_MAP_COUNT]){&keys.q, &keys.k, &keys.v, &args->k_gradient, &queries->v,
                                                     &args->v_gradient});

  const far_backward_kernel_args deltas = far_add_deltas(plan, gpu->family, &variant, args);
  far_hopper_kernel_args *dq = &dq_pass.kernel_args, *dk = &dk_pass.kernel_args;
  dq->lse_gradient = dk->lse_gradient = deltas.lse_gradient;
  dq->deltas = dk->deltas = deltas.deltas;
  dq->key_centres = deltas.key_centres;
  dq->follows = far_keys_go_first(dq->schedule.whole_tiles, dk->schedule.whole_tiles);
  dk->follows = !dq->follows;
  if (dq->follows) add_loop(plan, &variant, FAR_KEYS_PLAIN, &dk_pass);
  add_loop(plan, &variant, FAR_QUERIES_PLAIN, &dq_pass);
  if (dk->follows) add_loop(plan, &variant, FAR_KEYS_PLAIN, &dk_pass);
  return true;
}

/* It takes no more workspace than the shared planner's least. */
const far_planner far_hopper_backward_planner = {FAR_BACKWARD_PASS, plan_backward, NULL};
