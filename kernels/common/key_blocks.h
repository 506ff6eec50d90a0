// Which keys a forward loop visits: one block of S::kKeys in each step.
#pragma once

#include "common/work.h"

namespace far {

struct KeyBlock {
  int key;                    // Its first.
  u32 ahead = 0, masked = 1;  // What is left of a far_visit_word, from this step's bit on.

  // Whether the masks may change some of its scores.
  FAR_DEVICE bool is_masked() const { return (masked & 1) != 0; }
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

  FAR_DEVICE KeyBlock first() const { return {work_.key_begin}; }
  FAR_DEVICE bool has(KeyBlock block) const { return block.key < work_.key_end; }
  FAR_DEVICE static KeyBlock after(KeyBlock block) { return {block.key + S::kKeys}; }

 private:
  const Work<S> &work_;
};

// Those of the tile's far_kernel_visits.
template <class S>
class VisitedBlocks {
 public:
  static constexpr bool kConsecutive = false;

  FAR_DEVICE VisitedBlocks(const far_forward_kernel_args &, const Work<S> &work)
      : words_(work.visits()), begin_(work.key_begin), end_(work.key_end) {}

  FAR_DEVICE KeyBlock first() const { return from(begin_); }
  FAR_DEVICE bool has(KeyBlock block) const { return block.key < end_; }
  FAR_DEVICE KeyBlock after(KeyBlock block) const {
    block.ahead &= ~1u;
    return block.ahead != 0 ? next_in_word(block) : from(block.key + S::kKeys);
  }

 private:
  FAR_DEVICE static KeyBlock next_in_word(KeyBlock block) {
    const int steps = lowest_bit(block.ahead);
    return {block.key + steps * S::kKeys, block.ahead >> steps, block.masked >> steps};
  }

  FAR_DEVICE KeyBlock from(int key) const {
    FAR_OPTIONAL_BRANCH();
    if (S::kMode != Mode::blocks && S::kMode != Mode::sparse && !words_) return {key, ~0u, ~0u};
    FAR_KEEP_LOOP while (key < end_) {
      const u32 step = static_cast<u32>(key) / S::kKeys, bit = step % FAR_WORD_STEPS;
      const far_visit_word *word = words_ + step / FAR_WORD_STEPS;
      const KeyBlock found = {key, load_constant(&word->visited) >> bit, load_constant(&word->masked) >> bit};
      if (found.ahead != 0) return next_in_word(found);
      key += static_cast<int>(FAR_WORD_STEPS - bit) * S::kKeys;
    }
    return {key};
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
