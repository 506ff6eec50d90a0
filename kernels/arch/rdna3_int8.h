// RDNA3's 8-bit WMMA. Lanes n and n + 16 both hold row n of an operand, which is one chunk.
#pragma once

#include "arch/wmma_int8.h"

namespace far {

struct Int8Instruction : WmmaInt8 {
  static constexpr int kSlices = kSquareChunks;

  FAR_DEVICE static u32 own_chunk() { return lane_index() % FAR_BLOCK; }
  FAR_DEVICE static constexpr u32 slot(u32 half, u32 element, u32 chunk) {
    return chunk * FAR_BLOCK + 2 * element + half;
  }
  FAR_DEVICE static void join(Operand *slices, const u32 (*own)[8]) {
    FAR_UNROLL for (int i = 0; i < 2; i++) {
      const u32 *words = *own + 4 * i;
      const auto both = Instruction::join(Chunk{words[0], words[1], words[2], words[3]});
      slices[i] = both.low;
      slices[i + 2] = both.high;
    }
  }

  template <bool kSigned>
  FAR_DEVICE static Sums multiply_add(const Operand &rows, const Operand &columns, Sums sums) {
    using Bytes = Vector<int, 4>;
    return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, bits_as<Bytes>(columns), kSigned, bits_as<Bytes>(rows),
                                                      sums, false);
  }
};

template <int kHeadSize>
using Int8Unit = MatrixInt8Unit<Int8Instruction, kHeadSize, FAR_RDNA_INT8_WAVES, true>;

}  // namespace far
