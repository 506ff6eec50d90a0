// The backward pass on the vector unit. As in matrix/backward_loop.h, one loop gives dQ, or dK and dV.
#pragma once

#include "gradients/carry.h"
#include "gradients/derivatives.h"
#include "gradients/residues.h"
#include "vector/products.h"
#include "vector/scores.h"

namespace far {

// ThreadScores, as Derivatives wants them.
template <class S>
struct ThreadLayout {
  using Scores = ThreadScores<S>::Scores;
  static constexpr int kRows = S::kThreadRows, kColumns = S::kThreadKeys;
  static constexpr bool kLosesNans = false;  // In bf16, P and dS stay floats.

  FAR_DEVICE static int row_index(int r) { return S::row_index(r); }
  FAR_DEVICE static float row_sum(float value) {
    return sum_over_lanes<S::kLaneStride, S::kLaneStride * S::kRowLanes>(value);
  }
  FAR_DEVICE static int first_column() { return S::KeyColumns::first(S::row_lane()); }
  FAR_DEVICE static constexpr int column(int c) { return S::KeyColumns::further(c); }
  FAR_DEVICE static float get(const Scores &scores, int r, int c) { return scores[r][c]; }
  FAR_DEVICE static void set(Scores &scores, int r, int c, float value) { scores[r][c] = value; }
};

template <VectorLoopShape S>
class VectorBackwardLoop {
  using Products = VectorProducts<S>;
  using Arithmetic = Derivatives<S, ThreadLayout<S>>;
  static constexpr int kGradients = S::kIsDkDv ? 2 : 1;
  // A softcap's slopes fit in the registers only as fp16, like its dS. The other dtypes go without the residues then:
  // they never round their weights, so their delta is close.
  static constexpr bool kKeepsSlopes = !S::kIsDkDv && S::kDtype == Dtype::fp16;

 public:
  using Args = far_backward_kernel_args;

  FAR_DEVICE VectorBackwardLoop(const Args &args, const Work<S> &work)
      : args_(args),
        work_(work),
        thread_(args.problem, work, reinterpret_cast<RowOptions *>(memory() + Products::kBytes)),
        derivatives_(args, work, memory() + kStatsOffset),
        products_(work, memory()),
        stationary_{{work, args.problem.q}, {work, args.dp_operand}} {}

  FAR_DEVICE void run() {
    const Steps<S> steps(args_, work_);
    if (work_.resumes) resume();
    if (steps.has(steps.first())) fetch(steps.first());

    for (Step step = steps.first(); steps.has(step);) {
      typename Products::Scores ds;  // dP, then dP - delta, then dS.
      derivatives_.commit();
      products_.score(thread_.scores, stationary_[0], streamed(0, step),
                      [&] { products_.fetch_score_slab(stationary_[1], streamed(1, step)); });
      products_.score(ds, stationary_[1], streamed(1, step),
                      [&] { products_.fetch_value_slab(streamed(kGradients - 1, step)); });

      derivatives_.subtract_deltas(ds, step);
      if constexpr (kKeepsSlopes) {
        apply_p_keeping_slopes(ds, step);
      } else {
        derivatives_.apply_p(thread_, ds, step, derivatives_.needs_care(step));
      }

      if constexpr (S::kIsDkDv) {
        derivatives_.prepare_p_for_dv(thread_.scores, step);
        products_.accumulate(sums_[1], thread_.scores, streamed(1, step),
                             [&] { products_.fetch_value_slab(streamed(0, step)); });
      } else if constexpr (!kKeepsSlopes) {
        residues_.add(ds);
      }
      const Step next = steps.after(step), fetched = steps.has(next) ? next : step;  // After the last step, in vain.
      products_.accumulate(sums_[0], ds, streamed(0, step), [&] { fetch(fetched); });
      step = next;
    }
    if constexpr (!S::kIsDkDv) subtract_residues();
    FAR_UNROLL for (int which = 0; which < kGradients; which++) store(which);
  }

 private:
  FAR_DEVICE int channels(int operand) const {
    return operand == 0 ? args_.problem.head_size : args_.problem.value_head_size;
  }
  FAR_DEVICE StreamedRows streamed(int operand, Step step) const {
    return {operand == 0 ? args_.problem.k : args_.problem.v, channels(operand), step.head, step.column};
  }

  FAR_DEVICE void fetch(Step step) {
    derivatives_.fetch(step);
    products_.fetch_score_slab(stationary_[0], streamed(0, step));
  }

  // The residues are of dS before a softcap's slope.
  FAR_DEVICE void apply_p_keeping_slopes(Products::Scores &ds, Step step) {
    float evens[S::kThreadRows];
    u32 pairs[S::kThreadRows][S::kThreadKeys / 2] = {};  // Left unset, they would take nine more registers.
    derivatives_.apply_p(thread_, ds, step, derivatives_.needs_care(step), [&](int r, int c, float slope) {
      if (c % 2 == 0) evens[r] = slope;
      if (c % 2 == 1) pairs[r][c / 2] = pack<Dtype::fp16>(evens[r], slope);
    });
    residues_.add(ds);
    if (!derivatives_.is_capped()) return;
    FAR_OPTIONAL_BRANCH();
    thread_.for_each_row([&](int r) {
      float mean_slope = 0.0f;
      FAR_UNROLL for (int c = 0; c < S::kThreadKeys; c++) {
        const float slope = widen<Dtype::fp16>(static_cast<unsigned short>(pairs[r][c / 2] >> c % 2 * 16));
        mean_slope += thread_.scores[r][c] * slope;
        ds[r][c] *= slope;
        FAR_OPAQUE("v", ds[r][c]);
      }
      mean_slope_ += in_lane_of(r, ThreadLayout<S>::row_sum(mean_slope));
      FAR_OPAQUE("v", mean_slope_);
    });
  }

  FAR_DEVICE static float in_lane_of(int r, float value) {
    static_assert(S::kThreadRows <= S::kRowLanes);
    return static_cast<int>(fresh(S::row_lane())) == r ? value : 0.0f;
  }

  FAR_DEVICE void subtract_residues() {
    if (!args_.key_centres || (!kKeepsSlopes && derivatives_.is_capped())) return;
    float excess[S::kThreadRows];
    thread_.for_each_row([&](int r) {
      if constexpr (kKeepsSlopes) residues_.add_slope(r, 1.0f, in_lane_of(r, mean_slope_));
      excess[r] = residues_.excess(args_, work_, r);
    });
    for_each_channel_pair([&](int c, int channel) {
      const Vector<float, 2> pair = channel_pair(key_centre(args_, work_), channel, channels(0));
      thread_.for_each_row(
          [&](int r) { FAR_UNROLL for (int i = 0; i < 2; i++) sums_[0][r][c + i] -= excess[r] * pair[i]; });
    });
  }

  // body(c, the channel of a thread's sums c and c + 1)
  template <class Body>
  FAR_DEVICE static void for_each_channel_pair(Body body) {
    using Channels = S::ChannelColumns;
    static_assert(S::kChannelRun % 2 == 0);
    const int first = fresh(Channels::first(S::row_lane()));
    FAR_UNROLL for (int c = 0; c < S::kThreadChannels; c += 2) body(c, first + Channels::further(c));
  }

  FAR_DEVICE void resume() {
    FAR_UNROLL for (int which = 0; which < kGradients; which++) {
      thread_.for_each_row([&](int r) {
        const float *row = carried_sums(args_, work_, work_.row(fresh(S::row_index(r))), which);
        for_each_channel_pair([&](int c, int channel) {
          const Vector<float, 2> pair = channel_pair(row, channel, channels(which));
          FAR_UNROLL for (int i = 0; i < 2; i++) sums_[which][r][c + i] = fresh(pair[i]);  // Or the loop waits for it.
        });
      });
    }
  }

  FAR_DEVICE void store(int which) {
    thread_.for_each_row([&](int r) {
      const int index = fresh(S::row_index(r));
      if (!work_.has_row(index)) return;
      const Row row = work_.row(index);
      const float scale = work_.pauses ? 1.0f : derivatives_.gradient_scale(which);
      if (is_carried(args_, work_)) {
        store_thread_row<S, Dtype::fp32>(carried_sums(args_, work_, row, which), channels(which), sums_[which][r],
                                         scale);
      } else {
        store_thread_row<S, S::kDtype>(row.in(args_.gradients[which]), channels(which), sums_[which][r], scale);
      }
    });
  }

  static constexpr int kStatsOffset = Products::kBytes + S::kRows * sizeof(RowOptions);
  FAR_DEVICE static char *memory() {
    return lds_memory<kStatsOffset + Arithmetic::kBytes,
                      FAR_VECTOR_BACKWARD_LDS_BYTES(S::kValueHeadSize, S::kTile, S::kIsDkDv)>();
  }

  const Args &args_;
  const Work<S> work_;
  ThreadScores<S> thread_;
  Arithmetic derivatives_;
  Residues<S, ThreadLayout<S>> residues_;
  float mean_slope_ = 0.0f;  // A row's lane r keeps that of the thread's row r, for want of registers.
  Products products_;
  const Products::StationaryRows stationary_[2];
  Products::Sums sums_[kGradients] = {};
};

}  // namespace far
