// The arithmetic between the products of the backward pass, for every loop, in the dQ and the dK/dV problem.
//
// With P the probabilities, recomputed from the LSE, and dP = dO V', the scores' gradient is
// dS = P (dP - delta), times the softcap's slope. Then dQ = dS K, dK = dS' Q and dV = P' dO.
#pragma once

#include "gradients/probabilities.h"
#include "gradients/steps.h"

namespace far {

// Layout says which scores a thread holds: kRows by kColumns, of which get(scores, r, c) is in the workgroup's row
// row_index(r) and the step's column first_column() + column(c). Columns come in neighbouring pairs. row_sum()
// adds up over the threads of a row. kLosesNans says that rounding P and dS may lose a NaN that has a payload.
template <class S, class Layout>
class Derivatives {
  // Each query's row statistics wait in LDS: for the workgroup's rows, or in the dK/dV problem for two steps' columns.
  enum Stat { kPivot, kRowExponent, kDelta, kSeedStart, kSeedSalt, kUnit };
  static constexpr bool kHasUnits = kCountsInUnits<S::kDtype>;
  static constexpr int kStats = kUnit + kHasUnits;
  static constexpr int kQueries = S::kIsDkDv ? S::kKeys : S::kRows;
  static constexpr int kStepBytes = kStats * kQueries * sizeof(float);
  static_assert(kQueries <= S::kThreads);

  static constexpr int kExponent = kProbabilityExponent<S::kDtype, S::kIsDkDv>;
  static constexpr float kInverse = 1.0f / (1 << kExponent);

 public:
  static constexpr int kBytes = (S::kIsDkDv ? 2 : 1) * kStepBytes;

  // A barrier must pass before the first use, as after each commit.
  FAR_DEVICE Derivatives(const far_backward_kernel_args &args, const Work<S> &work, char *memory)
      : args_(args),
        work_(work),
        memory_(memory),
        logit_scale_(args.problem.logit_scale),
        all_lse_(args.problem.lse),
        all_deltas_(args.deltas),
        all_remainders_(args.problem.lse_remainder),
        key_heads_(args.problem.key_heads),
        streamed_heads_(args.streamed_heads),
        key_length_(args.problem.key_length) {
    if constexpr (!S::kIsDkDv) {
      if (thread_index() < kQueries) {
        load_stats(work.row(thread_index()).output_index(problem()));
        store_stats();
      }
    }
  }

  FAR_DEVICE void fetch(Step step) {
    if constexpr (S::kIsDkDv) {
      const int token =
          work_.sequence.first_key + smaller<int>(step.column + thread_index() % kQueries, work_.key_end - 1);
      load_stats((work_.batch * key_heads_ * streamed_heads_ + step.head) * key_length_ + token);
    }
  }

  FAR_DEVICE void commit() {
    if constexpr (S::kIsDkDv) {
      offset_ = kStepBytes - offset_;
      FAR_OPAQUE("v", lse_);  // As in ChunkCopy::wait.
      FAR_OPAQUE("v", remainder_);
      FAR_OPAQUE("v", delta_);
      if (thread_index() < kQueries) store_stats();
    }
  }

  // Whether some row in this step needs its scores pivoted, or its sole key found. The same in a whole wave.
  FAR_DEVICE bool needs_care(Step step) const {
    const bool has_one_key = S::kIsDkDv && work_.sequence.queries == 1;  // The rows are keys, and their end is no edge.
    const bool may_see_one_key =
        has_one_key || work_.is_edge(step.column) || problem().mask.kind != FAR_NO_MASK || problem().block_mask.data;
    return any_pivot(is_pivot, has_options(S::kMode) && problem().dropout_seed && may_see_one_key);
  }

  // dP becomes dP - delta.
  template <class Scores>
  FAR_DEVICE void subtract_deltas(Scores &dp, Step step) const {
    drop(dp, step);
    const float scale = has_options(S::kMode) ? problem().kept_scale * kInverse : kInverse;
    for_each([&](int r, int c) {
      Layout::set(dp, r, c, Layout::get(dp, r, c) * (scale * unit(r, c)) - stat(kDelta, r, c));
    });
  }

  // Comes before apply_p(). A plain kernel does all that is rare here, on raw scores, so no branch need part its
  // exponentials from the products around them. It calls settle(r, c) for each sole key.
  template <class Options, class Settle>
  FAR_DEVICE void prepare_if_plain(Options &options, Step step, bool with_care, Settle settle) const {
    if constexpr (!has_options(S::kMode)) {
      if (!work_.is_edge(step.column) && !with_care) return;
      options.mask_edge(step.column);
      if (!with_care) return;
      FAR_OPTIONAL_BRANCH();
      const float scale = logit_scale_, inverse = fast_reciprocal(scale);
      for_each([&](int r, int c) {
        const LseParts parts = {stat(kPivot, r, c), stat(kRowExponent, r, c)};
        const float score = pivoted<kExponent>(Layout::get(options.scores, r, c), parts, scale, inverse);
        Layout::set(options.scores, r, c, score);
        if (is_sole_key<kExponent>(probability(score, r, c)) && !args_.lse_gradient) settle(r, c);
      });
    }
  }

  // S becomes P, and `factors` is multiplied by P, so that dP - delta becomes dS. Under a softcap,
  // take_slope(r, c, slope) comes first.
  template <class Options, class Scores, class TakeSlope>
  FAR_DEVICE void apply_p(Options &options, Scores &factors, Step step, bool with_care, TakeSlope take_slope) const {
    Scores &scores = options.scores;
    if constexpr (has_options(S::kMode)) {
      options.scale_and_cap();
      if (is_capped()) find_slopes(scores, take_slope);
      options.add_biases(step.block(), step.head);
      options.hide_blocks(step.block(), step.head);
      if (work_.is_edge(step.column)) options.mask_edge(step.column);
    }

    for_each([&](int r, int c) {
      const float found = probability(Layout::get(scores, r, c), r, c);
      Layout::set(scores, r, c, found);
      Layout::set(factors, r, c, Layout::get(factors, r, c) * found);
    });
    if (has_options(S::kMode) && with_care) settle_sole_keys(scores, factors);
    if constexpr (has_options(S::kMode) && Layout::kLosesNans) clear_payloads(scores, factors);
  }

  // With the softcap's slope in `factors`.
  template <class Options, class Scores>
  FAR_DEVICE void apply_p(Options &options, Scores &factors, Step step, bool with_care) const {
    apply_p(options, factors, step, with_care,
            [&](int r, int c, float slope) { Layout::set(factors, r, c, Layout::get(factors, r, c) * slope); });
  }

  // A key mask's bias is rounded with the score in the forward pass and after it here, so P may also exceed 1.
  template <class Scores>
  FAR_DEVICE void settle_sole_keys(Scores &p, Scores &factors) const {
    FAR_OPTIONAL_BRANCH();
    for_each([&](int r, int c) {
      const float probability = Layout::get(p, r, c);
      const bool is_sole = is_sole_key<kExponent>(probability);
      Layout::set(p, r, c, is_sole ? 1 << kExponent : probability);
      Layout::set(factors, r, c, is_sole && !args_.lse_gradient ? 0.0f : Layout::get(factors, r, c));
    });
  }

  FAR_DEVICE bool is_capped() const { return has_options(S::kMode) && problem().softcap != 0.0f; }

  // P becomes what multiplies dO in dV.
  template <class Scores>
  FAR_DEVICE void prepare_p_for_dv(Scores &p, Step step) const {
    drop(p, step);
    if constexpr (kHasUnits) {
      for_each([&](int r, int c) { Layout::set(p, r, c, Layout::get(p, r, c) * unit(r, c)); });
    }
  }

  // What turns sums into gradient `which`.
  FAR_DEVICE float gradient_scale(int which) const {
    return !work_.sequence.is_sound ? kNan : which == 0 ? args_.softmax_scale : problem().kept_scale * kInverse;
  }

 private:
  // Zeroes what dropout dropped.
  template <class Scores>
  FAR_DEVICE void drop(Scores &values, Step step) const {
    if (!has_options(S::kMode) || !problem().dropout_seed) return;
    FAR_OPTIONAL_BRANCH();
    const int first =
        S::kIsDkDv ? work_.row(0).token - work_.sequence.first_query : step.column + Layout::first_column();
    const int first_key = fresh(first);
    for_each([&](int r, int c) {
      const far_row_seed seed = {bits_as<u32>(stat(kSeedStart, r, c)), bits_as<u32>(stat(kSeedSalt, r, c))};
      const int key = first_key + (S::kIsDkDv ? Layout::row_index(r) : Layout::column(c));
      Layout::set(values, r, c,
                  far_dropout_draw(seed, key) < problem().dropout_threshold ? 0.0f : Layout::get(values, r, c));
    });
  }

  template <class Test>
  FAR_DEVICE bool any_pivot(Test test, bool found = false) const {
    if constexpr (S::kIsDkDv) {
      FAR_UNROLL for (u32 first = 0; first < kQueries; first += FAR_WAVE_SIZE) {
        found |= test(load_as<float>(stats(kPivot) + (first + lane_index()) % kQueries * sizeof(float)));
      }
    } else {
      FAR_UNROLL for (int r = 0; r < Layout::kRows; r++) found |= test(stat(kPivot, r, 0));
    }
    return any_lane(found);
  }

  // A NaN in a mask or a slope makes the row's LSE one too.
  template <class Scores>
  FAR_DEVICE void clear_payloads(Scores &p, Scores &factors) const {
    if (!any_pivot([](float pivot) { return __builtin_isnan(pivot); })) return;
    FAR_OPTIONAL_BRANCH();
    for_each([&](int r, int c) {
      Layout::set(p, r, c, without_payload(Layout::get(p, r, c)));
      Layout::set(factors, r, c, without_payload(Layout::get(factors, r, c)));
    });
  }

  FAR_DEVICE const far_forward_kernel_args &problem() const { return args_.problem; }

  template <class Body>
  FAR_DEVICE static void for_each(Body body) {
    FAR_UNROLL for (int c = 0; c < Layout::kColumns; c++) {
      FAR_UNROLL for (int r = 0; r < Layout::kRows; r++) body(r, c);
    }
  }

  FAR_DEVICE float probability(float score, int r, int c) const {
    const float logit = has_options(S::kMode) ? score - stat(kPivot, r, c) : score;
    return fast_exp2(logit * (has_options(S::kMode) ? kLog2e : logit_scale_ * kLog2e) + stat(kRowExponent, r, c));
  }

  FAR_DEVICE static bool is_pivot(float pivot) { return has_options(S::kMode) ? is_huge(pivot) : pivot != 0.0f; }
  FAR_DEVICE float unit(int r, int c) const { return kHasUnits ? stat(kUnit, r, c) : 1.0f; }

  template <class Scores, class TakeSlope>
  FAR_DEVICE void find_slopes(Scores &capped, TakeSlope take_slope) const {
    FAR_OPTIONAL_BRANCH();
    const float inverse = fast_reciprocal(problem().softcap);
    for_each([&](int r, int c) {
      const float tangent = Layout::get(capped, r, c) * inverse;
      take_slope(r, c, 1.0f - tangent * tangent);
    });
  }

  FAR_DEVICE void load_stats(u32 output_index) {
    output_index_ = output_index;
    lse_ = all_lse_[output_index];
    remainder_ = (all_remainders_ ? all_remainders_ : all_lse_)[output_index];
    delta_ = all_deltas_[output_index];
    if constexpr (kHasUnits) unit_ = args_.gradient_units[output_index];
  }

  // In the forms that apply_p() wants.
  FAR_DEVICE void store_stats() {
    const auto store = [&](Stat which, auto value) { store_as(stats(which) + thread_index() * sizeof(float), value); };
    const float remainder = all_remainders_ ? remainder_ : 0.0f;
    const LseParts parts =
        has_options(S::kMode) ? pivot_at_lse<kExponent>(lse_, remainder) : pivot_if_huge<kExponent>(lse_, remainder);
    store(kPivot, parts.pivot);
    store(kRowExponent, Layout::kLosesNans ? without_payload(parts.exponent) : parts.exponent);
    store(kDelta, delta_ * kInverse);
    if constexpr (kHasUnits) store(kUnit, unit_);
    if constexpr (has_options(S::kMode)) {
      if (problem().dropout_seed) {
        const far_row_seed seed = work_.dropout_seed(output_index_);
        store(kSeedStart, bits_as<float>(seed.start));
        store(kSeedSalt, bits_as<float>(seed.salt));
      }
    }
  }

  FAR_DEVICE char *stats(Stat which) const { return memory_ + offset_ + which * kQueries * sizeof(float); }

  FAR_DEVICE float stat(Stat which, int r, int c) const {
    if constexpr (S::kIsDkDv) {
      const char *own = stats(which) + Layout::first_column() * sizeof(float);
      return load_as<Vector<float, 2>>(own + Layout::column(c - c % 2) * sizeof(float))[c % 2];
    } else {
      return load_as<float>(stats(which) + Layout::row_index(r) * sizeof(float));
    }
  }

  const far_backward_kernel_args &args_;
  const Work<S> work_;
  char *const memory_;
  Held<float> logit_scale_;
  Held<float *> all_lse_, all_deltas_, all_remainders_;
  Held<int> key_heads_, streamed_heads_, key_length_;
  int offset_ = 0;
  u32 output_index_ = 0;
  float lse_ = 0.0f, delta_ = 0.0f, remainder_ = 0.0f, unit_ = 1.0f;
};

}  // namespace far
