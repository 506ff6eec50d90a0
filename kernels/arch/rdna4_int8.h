// RDNA4's 8-bit WMMA. Half-wave h holds bytes 32h to 32h + 31 of a square's row, and gives each instruction eight.
#pragma once

#include "arch/wmma_int8.h"

namespace far {

struct Int8Instruction : WmmaInt8 {
  static constexpr int kSlices = 2;

  FAR_DEVICE static u32 own_chunk() { return lane_index(); }
  FAR_DEVICE static constexpr u32 slot(u32 half, u32 element, u32 chunk) {
    return chunk % 2 * FAR_WAVE_SIZE + chunk / 2 * FAR_BLOCK + half * kLaneElements + element;
  }
  FAR_DEVICE static void join(Operand *slices, const u32 (*own)[8]) {
    FAR_UNROLL for (int i = 0; i < 8; i++) slices[i / 4][i % 4] = (*own)[i];
  }

  template <bool kSigned>
  FAR_DEVICE static Sums multiply_add(const Operand &rows, const Operand &columns, Sums sums) {
    const auto pair = [](const Operand &words, int i) {
      return bits_as<Vector<int, 2>>(Vector<u32, 2>{words[i], words[i + 1]});
    };
    FAR_UNROLL for (int i = 0; i < 4; i += 2) {
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSigned, pair(columns, i), kSigned, pair(rows, i), sums,
                                                              false);
    }
    return sums;
  }
};

template <int kHeadSize>
using Int8Unit = MatrixInt8Unit<Int8Instruction, kHeadSize, FAR_RDNA_INT8_WAVES, true>;

}  // namespace far
