// One wave's sums for a gradient.
#pragma once

#include "gradients/residues.h"
#include "matrix/wave_scores.h"

namespace far {

template <int kCount>
FAR_DEVICE void subtract_centre(Matrix::Block (&blocks)[kCount], int r, float times, const float *centre,
                                int first_channel, int head_size) {
  const int lane_channel = fresh(first_channel + Matrix::first_column());
  FAR_UNROLL for (int c = 0; c < kCount; c++) {
    FAR_UNROLL for (int e = 0; e < kLaneElements; e += 2) {
      if (Matrix::lane_row(e) != r) continue;
      const Vector<float, 2> pair = centre_pair(centre, lane_channel + c * FAR_BLOCK + Matrix::column(e), head_size);
      FAR_UNROLL for (int i = 0; i < 2; i++) blocks[c][e + i] -= times * pair[i];
    }
  }
}

// In fp16, dS is often subnormal. Where the matrix unit would take it as zero, each row counts in a unit of its own: a
// power of two that keeps its largest element so far near the top of fp16's range.
template <class S>
class WaveSums {
  static constexpr bool kHasUnits = kCountsInUnits<S::kDtype>;

 public:
  Matrix::Block blocks[S::kQueryBlocks][S::kSumBlocks] = {};

  FAR_DEVICE WaveSums() {
    WaveScores<S>::for_each_row([&](int q, int r) { units_[q][r] = 0x1p-64f; });
  }

  FAR_DEVICE float unit(int q, int r) const { return kHasUnits ? units_[q][r] : 1.0f; }

  // Converts dS, or P, which is about to be added, to its rows' units.
  FAR_DEVICE void admit(WaveScores<S>::Scores &ds) {
    if constexpr (kHasUnits) {
      WaveScores<S>::for_each_row([&](int q, int r) {
        float largest = 0.0f;
        update_row(ds[q], r, [&](float value) {
          largest = fast_max(largest, __builtin_fabsf(value));
          return value;
        });
        const float unit = fast_max(units_[q][r], fp16_unit(Matrix::row_max(largest)));
        const float inverse = inverse_of_unit(unit);
        update_row(blocks[q], r, [shrink = units_[q][r] * inverse](float sum) { return sum * shrink; });
        update_row(ds[q], r, [&](float value) { return value * inverse; });
        units_[q][r] = unit;
      });
    }
  }

  // Takes `times` a centre from a row whose first block starts at `first_channel`.
  FAR_DEVICE void subtract(int q, int r, float times, const float *centre, int first_channel, int head_size) {
    subtract_centre(blocks[q], r, kHasUnits ? times * inverse_of_unit(units_[q][r]) : times, centre, first_channel,
                    head_size);
  }

 private:
  template <int kCount, class Body>
  FAR_DEVICE static void update_row(Matrix::Block (&row_blocks)[kCount], int r, Body body) {
    FAR_UNROLL for (int i = 0; i < kCount; i++) {
      FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
        if (Matrix::lane_row(e) == r) row_blocks[i][e] = body(row_blocks[i][e]);
      }
    }
  }

  float units_[S::kQueryBlocks][Matrix::kLaneRows];
};

}  // namespace far
