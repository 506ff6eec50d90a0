// A mask that all of a workgroup's rows share. It travels through LDS with K, one thread to a key.
#pragma once

#include "matrix/wave_scores.h"

namespace far {

// Does nothing unless S is a key-mask kernel.
template <class S>
class KeyMask {
  static constexpr bool kEnabled = S::kMode == Mode::key_mask;
  static_assert(!kEnabled || S::kThreads >= S::kKeys);

 public:
  static constexpr int kBytes = S::kKeys * sizeof(float);

  FAR_DEVICE KeyMask(const far_forward_kernel_args &args, const Work<S> &work)
      : work_(work), mask_(args.mask), group_(args.group), keys_(args.key_length), score_scale_(args.score_scale) {}

  FAR_DEVICE void fetch(int first_key) {
    bits_ = 0;
    if (!has_key()) return;
    const char *row = Row{work_.batch, 0, work_.key_head * group_}.in(mask_);
    with_mask_element(mask_.kind, [&](auto element) {
      bits_ = read_mask<decltype(element)>(row, mask_.key_stride, keys_, first_key + static_cast<int>(thread_index()));
    });
  }

  FAR_DEVICE void commit(char *memory) const {
    if (!has_key()) return;
    with_mask_element(mask_.kind, [&](auto element) {
      store_as(memory + thread_index() * sizeof(float), mask_bias<S::kDtype, decltype(element)>(bits_));
    });
  }

  // Scales raw scores, and adds the mask.
  FAR_DEVICE void apply(const char *memory, WaveScores<S> &wave) const {
    if constexpr (kEnabled) {
      const char *biases = memory + Matrix::first_column() * sizeof(float);
      wave.for_each_score([&](float score, int, int, int column) {
        return score * score_scale_ + load_as<Vector<float, 2>>(biases + column / 2 * 2 * sizeof(float))[column % 2];
      });
      finish_product(wave.scores);  // Or the biases stay in registers across the barrier.
    }
  }

 private:
  FAR_DEVICE static bool has_key() { return kEnabled && thread_index() < S::kKeys; }

  const Work<S> work_;
  Held<far_kernel_mask> mask_;
  Held<int> group_, keys_;
  Held<float> score_scale_;
  u32 bits_;
};

}  // namespace far
