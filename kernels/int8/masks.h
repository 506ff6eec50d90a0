// What hides a lane's logits in the 8-bit loop. A key mask and the end of the keys are among the step's biases already.
#pragma once

#include "common/summaries.h"
#include "int8/rows.h"

namespace far {

template <class S>
class Int8Masks {
  using Unit = S::Unit;
  using Rows = Int8Rows<S>;

 public:
  FAR_DEVICE Int8Masks(const far_forward_kernel_args &problem, const Work<S> &work)
      : problem_(problem), work_(work), summary_keys_(problem.order.summary_keys) {}

  FAR_DEVICE void apply(Rows &rows, KeyBlock block) const {
    if constexpr (S::kMode == Mode::sparse) {
      if (block.key < summary_keys_) hide_summaries(rows, block);
    } else {
      if (S::kMode == Mode::masked && block.is_masked()) add_mask(rows, block.key);
      if (work_.is_edge(block.key)) hide_future(rows, block.key);
    }
  }

 private:
  FAR_DEVICE void hide_summaries(Rows &rows, KeyBlock block) const {
    FAR_OPTIONAL_BRANCH();
    const SummaryBiases biases(work_, block, fresh(Unit::first_column()), 0.0f);
    rows.for_each_logit([&](float logit, int, int column) { return logit + biases.at(column); });
  }

  FAR_DEVICE void hide_future(Rows &rows, int key) const {
    FAR_OPTIONAL_BRANCH();
    int last[Unit::kLaneRows];
    Rows::for_each_row([&](int r) {
      last[r] = work_.last_visible(work_.position(work_.row(fresh(Unit::row_index(r))))) - key - Unit::first_column();
    });
    rows.for_each_logit([&](float logit, int r, int column) { return column > last[r] ? -kInfinity : logit; });
  }

  FAR_DEVICE void add_mask(Rows &rows, int key) const {
    FAR_OPTIONAL_BRANCH();
    add_mask_of<BoolMask>(FAR_BOOL_MASK, rows, key);
    if constexpr (S::kDtype != Dtype::fp32) add_mask_of<HalfMask>(FAR_HALF_MASK, rows, key);
    add_mask_of<FloatMask>(FAR_FLOAT_MASK, rows, key);
  }

  // Each way is a branch of its own, with no `else`: in a chain of them LLVM keeps a second copy of the logits.
  template <class Element>
  FAR_DEVICE void add_mask_of(int kind, Rows &rows, int key) const {
    constexpr int kWidth = sizeof(Element), kPerWord = kWordBytes / kWidth;
    constexpr int kAtOnce = smaller(Unit::kLaneColumns, kChunkElements<kWidth>);
    const far_kernel_mask &mask = problem_.mask;
    const bool is_dense = mask.key_stride == kWidth && mask.has_aligned_rows && key + S::kKeys <= problem_.key_length;
    int way = mask.kind != kind ? 0 : is_dense ? 1 : 2;
    FAR_OPAQUE("s", way);
    if (way == 1) {
      add_elements<Element, kAtOnce>(rows, key, [](const char *row, int first, u32(&elements)[kAtOnce]) {
        const auto words = load_as<Vector<u32, kAtOnce / kPerWord>>(row + i64{first} * kWidth);
        FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
          elements[i] = static_cast<Element>(words[i / kPerWord] >> i % kPerWord * kWidth * 8);
        }
      });
    }
    FAR_OPAQUE("s", way);
    if (way == 2) {
      add_elements<Element, 4>(rows, key, [&](const char *row, int first, u32(&elements)[4]) {
        FAR_UNROLL for (int i = 0; i < 4; i++) elements[i] = read_mask<Element>(problem_, row, fresh(first) + i);
      });
    }
  }

  // read(a row of the mask, a key, the kAtOnce elements from there)
  template <class Element, int kAtOnce, class Read>
  FAR_DEVICE void add_elements(Rows &rows, int key, Read read) const {
    Rows::for_each_row([&](int r) {
      const char *row = work_.row(fresh(Unit::row_index(r))).in(problem_.mask);
      FAR_UNROLL for (int first = 0; first < Unit::kLaneColumns; first += kAtOnce) {
        u32 elements[kAtOnce];
        read(row, key + Unit::first_column() + first, elements);
        FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
          const float logit = rows.logit(r, first + i);
          const float bias = mask_bias<S::kDtype, Element>(elements[i]);
          rows.set_logit(r, first + i, kIsSame<Element, BoolMask> ? logit + bias : add_bias(logit, bias));
        }
      }
    });
  }

  const far_forward_kernel_args &problem_;
  const Work<S> work_;
  Held<int> summary_keys_;
};

}  // namespace far
