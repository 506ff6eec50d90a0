// Which streamed rows a backward loop visits: S::kKeys of them in each step.
#pragma once

#include "common/work.h"

namespace far {

// A step's first column of S. The dK/dV problem streams all query heads of the group, one after the other.
struct Step {
  int head, column;
};

template <WorkShape S>
class Steps {
 public:
  FAR_DEVICE Steps(const far_backward_kernel_args &args, const Work<S> &work)
      : heads_(S::kIsDkDv ? args.streamed_heads : 1),
        first_{work.key_head * heads_, work.key_begin},
        column_end_(work.key_end) {}

  FAR_DEVICE Step first() const { return first_; }
  FAR_DEVICE bool has(Step step) const { return step.column < column_end_; }
  FAR_DEVICE Step after(Step step) const {
    const bool next_head = S::kIsDkDv && step.column + S::kKeys >= column_end_ && step.head + 1 < first_.head + heads_;
    return next_head ? Step{step.head + 1, first_.column} : Step{step.head, step.column + S::kKeys};
  }

 private:
  int heads_;
  Step first_;
  int column_end_;
};

}  // namespace far
