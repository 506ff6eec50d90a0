// Which keys a forward loop visits: one block of S::kKeys in each step.
#pragma once

#include "common/work.h"

namespace far {

// A cursor is any value with a `key`, its block's first. Keys ascend from work.key_begin in multiples of S::kKeys, and
// has() turns false before one reaches work.key_end. Every thread of a workgroup must get the same blocks. after() is
// called more than once in a step, and only on a cursor that has() accepts.
template <class T, class S>
concept KeyBlockIterator = requires(const far_forward_kernel_args &args, const Work<S> &work, const T blocks) {
  T(args, work);
  { blocks.first().key } -> Like<int>;
  { blocks.has(blocks.first()) } -> Like<bool>;
  { blocks.after(blocks.first()) } -> Like<decltype(blocks.first())>;
  { T::kConsecutive } -> Like<bool>;  // No block is skipped, so addresses may advance by a constant.
};

// All of them, as in dense attention.
template <class S>
class KeyBlocks {
 public:
  static constexpr bool kConsecutive = true;
  struct Cursor {
    int key;
  };

  FAR_DEVICE KeyBlocks(const far_forward_kernel_args &, const Work<S> &work) : work_(work) {}

  FAR_DEVICE Cursor first() const { return {work_.key_begin}; }
  FAR_DEVICE bool has(Cursor block) const { return block.key < work_.key_end; }
  FAR_DEVICE static Cursor after(Cursor block) { return {block.key + S::kKeys}; }

 private:
  const Work<S> &work_;
};

}  // namespace far
