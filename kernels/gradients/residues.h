// Keeps dQ accurate where the keys share an offset.
//
// A row's dS, with its sink's, add up to the LSE's gradient, which is usually 0. What they add up to beyond that, the
// row's residue, is delta's error. In dQ = dS K it meets the keys' offset, which may be a thousand times larger than
// dQ. So each row of dQ loses its residue times the keys' centre; see gradients/key_centres.h.
#pragma once

#include "common/work.h"

namespace far {

// `sum` is that of the row's dS.
template <class Args>
FAR_DEVICE float residue_of(const Args &args, i64 output_index, float sum) {
  return args.lse_gradient && args.problem.lse[output_index] != kInfinity ? sum - args.lse_gradient[output_index] : sum;
}

// The same for a row of a tile, whose `sum` is that of a panel's keys. What is not a key's counts in the last.
template <class S>
FAR_DEVICE float residue_of(const far_backward_kernel_args &args, const Work<S> &work, int row_index, float sum) {
  if (work.pauses) return sum;
  const i64 output = work.row(fresh(row_index)).output_index(args.problem);
  return residue_of(args, output, sum + (args.sink_gradients ? args.sink_gradients[output] : 0.0f));
}

template <class S>
FAR_DEVICE const float *key_centre(const far_backward_kernel_args &args, const Work<S> &work) {
  const u32 head = work.sequence.entry * args.problem.key_heads + work.key_head;
  return args.key_centres + u64{head / args.problem.shared_heads} * args.problem.head_size;
}

// Two neighbouring channels of a row of floats. Those past the head size repeat the last, and are never stored.
FAR_DEVICE Vector<float, 2> channel_pair(const float *row, int channel, int head_size) {
  return load_as<Vector<float, 2>>(row + smaller(channel, head_size - 2));
}

// The sums of one thread's rows in a loop that makes dQ. Layout is as in Derivatives.
template <class S, class Layout>
class Residues {
 public:
  // `ds` is without the softcap's slope.
  template <class Scores>
  FAR_DEVICE void add(const Scores &ds) {
    FAR_UNROLL for (int r = 0; r < Layout::kRows; r++) {
      FAR_UNROLL for (int c = 0; c < Layout::kColumns; c += 2) {
        sums_[r] += Layout::get(ds, r, c) + Layout::get(ds, r, c + 1);
      }
      FAR_OPAQUE("v", sums_[r]);  // Or LLVM adds them up after the next product.
    }
  }

  // Under a softcap, delta's error reaches dQ through the row's mean slope. A loop that adds none corrects nothing
  // then.
  template <class Scores>
  FAR_DEVICE void add_slopes(const Scores &p, const Scores &slopes) {
    FAR_UNROLL for (int r = 0; r < Layout::kRows; r++) {
      FAR_UNROLL for (int c = 0; c < Layout::kColumns; c++)
          add_slope(r, Layout::get(p, r, c), Layout::get(slopes, r, c));
    }
  }
  FAR_DEVICE void add_slope(int r, float p, float slope) { mean_slopes_[r] += p * slope; }

  // How many times the centre row r must lose. For all threads.
  FAR_DEVICE float excess(const far_backward_kernel_args &args, const Work<S> &work, int r) const {
    const float residue = residue_of(args, work, Layout::row_index(r), Layout::row_sum(sums_[r]));
    return has_options(S::kMode) && args.problem.softcap != 0.0f ? residue * Layout::row_sum(mean_slopes_[r]) : residue;
  }

 private:
  float sums_[Layout::kRows] = {}, mean_slopes_[Layout::kRows] = {};
};

}  // namespace far
