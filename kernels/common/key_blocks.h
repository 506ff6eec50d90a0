// Which keys a forward loop visits: one block of S::kKeys in each step.
#pragma once

#include "common/work.h"

namespace far {

struct KeyBlock {
  int key;         // Its first.
  bool is_masked;  // The masks may change some of its scores.
};

// Keys ascend from work.key_begin in multiples of S::kKeys, and has() turns false once one reaches work.key_end. Every
// thread of a workgroup gets the same blocks.
template <class T, class S>
concept KeyBlockIterator = requires(const far_forward_kernel_args &args, const Work<S> &work, const T blocks) {
  T(args, work);
  { blocks.first() } -> Like<KeyBlock>;
  { blocks.has(blocks.first()) } -> Like<bool>;
  { blocks.after(blocks.first()) } -> Like<KeyBlock>;
  { T::kConsecutive } -> Like<bool>;  // No block is skipped, so addresses may advance by a constant.
};

// All of them, as in dense attention.
template <class S>
class KeyBlocks {
 public:
  static constexpr bool kConsecutive = true;

  FAR_DEVICE KeyBlocks(const far_forward_kernel_args &, const Work<S> &work) : work_(work) {}

  FAR_DEVICE KeyBlock first() const { return {work_.key_begin, true}; }
  FAR_DEVICE bool has(KeyBlock block) const { return block.key < work_.key_end; }
  FAR_DEVICE static KeyBlock after(KeyBlock block) { return {block.key + S::kKeys, true}; }

 private:
  const Work<S> &work_;
};

// Those of the tile's far_kernel_visits. Each step costs one scalar load.
template <class S>
class VisitedBlocks {
 public:
  static constexpr bool kConsecutive = false;

  FAR_DEVICE VisitedBlocks(const far_forward_kernel_args &, const Work<S> &work)
      : words_(work.visits()), begin_(work.key_begin), end_(work.key_end) {}

  FAR_DEVICE KeyBlock first() const { return from(begin_); }
  FAR_DEVICE bool has(KeyBlock block) const { return block.key < end_; }
  FAR_DEVICE KeyBlock after(KeyBlock block) const { return from(block.key + S::kKeys); }

 private:
  FAR_DEVICE KeyBlock from(int key) const {
    if (S::kMode != Mode::blocks && S::kMode != Mode::sparse && !words_) return {key, true};
    FAR_KEEP_LOOP while (key < end_) {
      const u32 step = static_cast<u32>(key) / S::kKeys, bit = step % FAR_WORD_STEPS;
      const far_visit_word *word = words_ + step / FAR_WORD_STEPS;
      const u32 ahead = load_constant(&word->visited) >> bit, masked = load_constant(&word->masked) >> bit;
      if (ahead != 0) return {key + lowest_bit(ahead) * S::kKeys, (masked >> lowest_bit(ahead) & 1) != 0};
      key += static_cast<int>(FAR_WORD_STEPS - bit) * S::kKeys;
    }
    return {key, false};
  }

  const far_visit_word *words_;
  int begin_, end_;
};

// A forward loop over the visited blocks.
template <template <class, class> class Forward>
struct Skipping {
  template <class S>
  using Loop = Forward<S, VisitedBlocks<S>>;
};

}  // namespace far
