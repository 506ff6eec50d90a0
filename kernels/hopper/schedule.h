// The pieces of work that one workgroup of Hopper's loop takes, one after the other; see far_schedule.
#pragma once

#include "common/work.h"
#include "hopper/args.h"

namespace far {

template <WorkShape S>
class Schedule {
 public:
  FAR_DEVICE explicit Schedule(const far_hopper_kernel_args &args)
      : args_(args), tile_(block_index()), step_(block_index() * args.schedule.share) {}

  FAR_DEVICE far_piece next() {
    const far_schedule &all = args_.schedule;
    const u32 last_step = smaller((block_index() + 1) * all.share, all.stream_k_tiles * all.tile_steps);
    for (;;) {
      if (has_started_) tile_ = all.claimed ? all.workgroups + claim(all.claimed) : tile_ + all.workgroups;
      has_started_ = true;
      const bool whole = tile_ < all.whole_tiles;
      if (!whole && step_ >= last_step) return {.partial = FAR_NO_PIECE};

      const u32 divided = whole ? 0 : step_ / all.tile_steps;
      const Work<S> work(args_.problem, whole ? tile_ : all.whole_tiles + divided);
      if (!work.has_row(0)) continue;  // Only in a varlen problem, whose tiles are all whole.
      if (whole) return describe(work, work.key_begin, work.key_end, FAR_WHOLE_TILE);

      const u32 first = step_ - divided * all.tile_steps;
      const u32 end = smaller(last_step - divided * all.tile_steps, all.tile_steps);
      step_ += end - first;
      const far_piece piece = describe(work, key_at(work, first), key_at(work, end), divided + block_index());
      if (first == 0) all.pieces[divided] = piece;
      return piece;
    }
  }

 private:
  // A tile may see far fewer keys than the planner could know, as in a half-empty cache. Its shares shrink alike.
  FAR_DEVICE int key_at(const Work<S> &work, u32 planned_step) const {
    const u64 steps = divide_up(work.key_end - work.key_begin, S::kKeys);
    const int step = static_cast<int>(planned_step * steps / args_.schedule.tile_steps);
    return smaller(work.key_begin + step * S::kKeys, work.key_end);
  }

  FAR_DEVICE far_piece describe(const Work<S> &work, int key_begin, int key_end, int partial) const {
    const far_forward_kernel_args &problem = args_.problem;
    if (key_begin >= key_end) key_begin = key_end = 0;
    const Row first = work.row(0);
    const int position = work.position(first);
    return {
        .batch = first.batch,
        .head = first.head,
        .token = first.token,
        .token_end = work.sequence.first_query + work.sequence.queries,
        .position = position,
        .entry = work.sequence.entry,
        .is_sound = work.sequence.is_sound,
        .key_batch = work.sequence.key_batch,
        .key_head = static_cast<int>(static_cast<u32>(work.key_head) / args_.key_head_uses),
        .first_key = work.sequence.first_key,
        .key_begin = key_begin,
        .key_end = key_end,
        .unmasked_begin = position + ((S::kRows - 1) >> args_.group_shift) - problem.window_left,
        .unmasked_end = smaller(position + problem.window_right + 1, key_end),
        .partial = partial,
    };
  }

  const far_hopper_kernel_args &args_;
  u32 tile_, step_;
  bool has_started_ = false;
};

// Row `index` of a piece. It exists if its token is below token_end.
FAR_DEVICE Row row_of(const far_hopper_kernel_args &args, const far_piece &piece, int index) {
  return {piece.batch, piece.token + (index >> args.group_shift), piece.head + (index & (args.problem.group - 1))};
}

}  // namespace far
