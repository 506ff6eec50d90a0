// Hopper's own forward pass, for head sizes up to 256, with causal, window and key masks.
#include "common/entry.h"

#include "common/merge_splits.h"
#include "hopper/forward_loop.h"

namespace far {

constexpr far_hopper_tile_set kTiles = built_entry(far_hopper_own_tiles);

template <int kConsumers>
using Shape = HopperForwardShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.by_consumers[kConsumers - 1]>;

#define FAR_CONSUMERS_ENTRY(entry, consumers)                   \
  FAR_HOPPER_ENTRY(hopper, entry, Shape<consumers>::kThreads) { \
    release_next_kernel();                                      \
    feed_and_consume<HopperLoop, Shape<consumers>>(args);       \
  }

FAR_CONSUMERS_ENTRY(rows64, 1)
FAR_CONSUMERS_ENTRY(rows128, 2)
#ifdef FAR_WITH_ROWS192
FAR_CONSUMERS_ENTRY(rows192, 3)
#endif

FAR_HOPPER_ENTRY(hopper, reset, FAR_WARPGROUP_THREADS) {
  release_next_kernel();
  *args.schedule.claimed = 0;
}

// Finishes the stream-K tiles. A thread has FAR_MERGE_CHANNELS channels of one row.
FAR_HOPPER_ENTRY(hopper, merge, FAR_MERGE_THREADS) {
  constexpr u32 kRowItems = FAR_HEAD_SIZE / FAR_MERGE_CHANNELS;
  const far_forward_kernel_args &problem = args.problem;
  const far_schedule &schedule = args.schedule;
  const u32 item = block_index() * FAR_MERGE_THREADS + thread_index(), channel = item % kRowItems * FAR_MERGE_CHANNELS;
  const u32 tile = item / kRowItems / args.merged_rows, index = item / kRowItems % args.merged_rows;
  const u32 first = tile * schedule.tile_steps / schedule.share;
  const u32 last = ((tile + 1) * schedule.tile_steps - 1) / schedule.share;
  await_previous_kernel();
  if (tile >= schedule.stream_k_tiles) return;

  const far_piece piece = schedule.pieces[tile];
  const Partial merged = merge_parts<8>(last - first + 1, problem.logit_scale, [&](int i) {
    return load_partial(problem, (tile + first + i) * args.tile_rows + index, FAR_HEAD_SIZE, channel);
  });
  const Row row = row_of(args, piece, index);
  if (row.token >= piece.token_end || channel >= problem.value_head_size) return;
  store_merged<kBuiltDtype>(problem, row.in(problem.out), row.head, row.output_index(problem), channel, merged);
}

}  // namespace far
