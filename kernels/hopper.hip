// Hopper's own forward pass, for plain problems with head sizes up to 256.
#include "entry.h"

#include "hopper_loop.h"
#include "merge_splits.h"

namespace far {

constexpr far_hopper_tile_set kTiles = built_entry(far_hopper_tiles);

template <int kConsumers>
using Shape = HopperShape<kBuiltDtype, FAR_HEAD_SIZE, kTiles.by_consumers[kConsumers - 1]>;

// The copy engine reads the tensor maps where they are.
#define FAR_HOPPER_ENTRY(entry, threads)                                                       \
  extern "C" __global__ __launch_bounds__(threads, 1) void FAR_NAME(hopper, , entry, FAR_DTYPE, \
                                                                    FAR_HEAD_SIZE)(const __grid_constant__ far_hopper_kernel_args args)

FAR_HOPPER_ENTRY(rows64, Shape<1>::kThreads) { HopperLoop<Shape<1>>::run(args); }
FAR_HOPPER_ENTRY(rows128, Shape<2>::kThreads) { HopperLoop<Shape<2>>::run(args); }
#if FAR_HEAD_SIZE <= FAR_HOPPER_LARGEST_WITH_THREE
FAR_HOPPER_ENTRY(rows192, Shape<3>::kThreads) { HopperLoop<Shape<3>>::run(args); }
#endif

FAR_HOPPER_ENTRY(reset, FAR_WAVE_SIZE) {
  release_next_kernel();
  *args.schedule.claimed = 0;
}

// Finishes the shared tiles. A thread has FAR_MERGE_CHANNELS channels of one row, and takes its pieces in order.
FAR_HOPPER_ENTRY(merge, FAR_MERGE_THREADS) {
  constexpr u32 kRowItems = FAR_HEAD_SIZE / FAR_MERGE_CHANNELS;
  const far_forward_kernel_args &problem = args.problem;
  const far_schedule &schedule = args.schedule;
  const u32 item = block_index() * FAR_MERGE_THREADS + thread_index(), channel = item % kRowItems * FAR_MERGE_CHANNELS;
  const u32 tile = item / kRowItems / args.tile_rows, index = item / kRowItems % args.tile_rows;
  const u32 first = tile * schedule.tile_steps / schedule.share;
  const u32 last = ((tile + 1) * schedule.tile_steps - 1) / schedule.share;
  await_previous_kernel();

  const far_piece piece = schedule.pieces[tile];
  Partial merged = {{}, no_keys_yet()};
  _Pragma("unroll 4") for (u32 workgroup = first; workgroup <= last; workgroup++) {
    const u32 partial = (tile + workgroup) * args.tile_rows + index;
    const auto out = load_as<decltype(merged.out)>(problem.partial_out + partial * FAR_HEAD_SIZE + channel);
    merged.absorb({out, problem.partial_states[partial]}, problem.logit_scale);
  }
  const Row row = row_of(args, piece, index);
  if (row.token >= piece.token_end || channel >= problem.value_head_size) return;
  store_channels<kBuiltDtype>(row.in(problem.out), channel, merged.out, normaliser(problem, merged.state));
  if (channel == 0) store_lse<kBuiltDtype>(problem, row.output_index(problem), merged.state);
}

}  // namespace far
