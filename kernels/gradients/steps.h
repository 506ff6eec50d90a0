// Which streamed rows a backward loop visits: S::kKeys of them in each step.
#pragma once

#include "common/key_blocks.h"

namespace far {

// A step's first column of S. The dK/dV problem streams all query heads of the group, one after the other.
struct Step {
  int head, column;
  u32 ahead = 0, masked = 1;

  FAR_DEVICE KeyBlock block() const { return {column, ahead, masked}; }
};

template <WorkShape S>
class Steps {
  static constexpr bool kSkips = S::kMode == Mode::general;

 public:
  FAR_DEVICE Steps(const far_backward_kernel_args &args, const Work<S> &work)
      : blocks_(args.problem, work),
        heads_(S::kIsDkDv ? args.streamed_heads : 1),
        first_(at(work.key_head * heads_, kSkips ? blocks_.first() : KeyBlock{work.key_begin})) {}

  FAR_DEVICE Step first() const { return first_; }
  FAR_DEVICE bool has(Step step) const { return blocks_.has(step.block()); }
  FAR_DEVICE Step after(Step step) const {
    const KeyBlock next = kSkips ? blocks_.after(step.block()) : KeyBlocks<S>::after(step.block());
    const bool next_head = S::kIsDkDv && !blocks_.has(next) && step.head + 1 < first_.head + heads_;
    return next_head ? at(step.head + 1, first_.block()) : at(step.head, next);
  }

 private:
  FAR_DEVICE static Step at(int head, KeyBlock block) { return {head, block.key, block.ahead, block.masked}; }

  VisitedBlocks<S> blocks_;
  int heads_;
  Step first_;
};

}  // namespace far
