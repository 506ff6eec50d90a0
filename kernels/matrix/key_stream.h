// A Tile of K or V that is fetched for each of a KeyBlockIterator's Blocks in turn, from the one given to start().
#pragma once

#include "common/work.h"

namespace far {

// Works out each step's addresses anew, which holds the fewest registers.
template <class S, class Tile, class Blocks, bool kHoldsOffsets>
class KeyStream : public Tile {
 public:
  FAR_DEVICE void start(const Work<S> &, const far_kernel_tensor &, int, int) {}

  FAR_DEVICE void fetch(char *memory, const Work<S> &work, const far_kernel_tensor &tensor, int channels, int key) {
    Tile::fetch(memory, work.key_rows(tensor, work.stored_head(), key, S::kKeys, 0, channels * Tile::kOperandBytes));
  }
};

// Holds a register for each load's offset and moves their scalar base, so a whole step costs no vector instruction.
template <class S, class Tile, class Blocks>
class KeyStream<S, Tile, Blocks, true> : public Tile {
 public:
  FAR_DEVICE void start(const Work<S> &work, const far_kernel_tensor &tensor, int channels, int key) {
    const auto rows = rows_at(work, tensor, channels, key);
    first_row_ = rows.first_row();
    step_bytes_ = static_cast<u32>(tensor.token_stride) * S::kKeys;
    FAR_UNROLL for (int i = 0; i < Tile::kLoads; i++) {
      const auto place = Tile::place_of(i);
      offsets_[i] = rows.clamped_offset(place.row, place.chunk, place.rows_further);
    }
  }

  FAR_DEVICE void fetch(char *, const Work<S> &work, const far_kernel_tensor &tensor, int channels, int key) {
    if constexpr (!Blocks::kConsecutive) first_row_ = rows_at(work, tensor, channels, key).first_row();
    if (key + S::kKeys > work.key_end) {  // The last step, so the offsets may stay cut.
      FAR_OPTIONAL_BRANCH();
      const u32 last = rows_at(work, tensor, channels, key).last_offset();
      FAR_UNROLL for (int i = 0; i < Tile::kLoads; i++) offsets_[i] = smaller(offsets_[i], last);
    }
    FAR_UNROLL for (int i = 0; i < Tile::kLoads; i++) {
      FAR_OPAQUE("v", offsets_[i]);  // Or LLVM widens it in another block, and then adds the base in 64 bits.
      Tile::load(i, first_row_ + offsets_[i]);
    }
    first_row_ += step_bytes_;
  }

 private:
  FAR_DEVICE static KeyRows<u32> rows_at(const Work<S> &work, const far_kernel_tensor &tensor, int channels, int key) {
    return work.key_rows(tensor, work.stored_head(), key, S::kKeys, 0, channels * Tile::kOperandBytes);
  }

  const char *first_row_;
  u32 step_bytes_;
  u32 offsets_[Tile::kLoads];
};

}  // namespace far
