// RDNA3 and RDNA3.5. An operand is a row of 16 elements, which lanes n and n + 16 must both hold.
// Row i of a result is element i / 2 of half-wave i % 2.
#pragma once

#include "arch/wmma.h"
#include "tiles/rdna3.h"

namespace far {

constexpr const far_tile_set *kFamilyTiles = far_rdna3_tiles;
constexpr const far_sparse_tile_set *kFamilySparseTiles = far_rdna3_sparse_tiles;
constexpr const far_alternatives *kFamilyAlternatives = &far_rdna3_alternatives;
constexpr const far_backward_tile_set *kFamilyBackwardTiles = far_rdna3_backward_tiles;
constexpr const far_wide_tile *kFamilyWideTiles = far_rdna3_wide_tiles;

struct Instruction : Wmma {
  struct Operand {
    Chunk low, high;
  };

  // The row that a lane supplies as A. Interleaving undoes the result's, leaving each lane eight rows in sequence.
  FAR_DEVICE static u32 operand_row() { return lane_index() % 2 * kLaneElements + lane_index() % FAR_BLOCK / 2; }
  FAR_DEVICE static u32 operand_column() { return 0; }

  FAR_DEVICE static Operand read(const char *row) { return {load_as<Chunk>(row), load_as<Chunk>(row + kChunkBytes)}; }

  // The operand of which half-wave h holds elements 8h to 8h + 7.
  FAR_DEVICE static Operand join(Chunk own) {
    const bool upper_half = lane_index() >= FAR_BLOCK;
    Operand whole;
    FAR_UNROLL for (int i = 0; i < 4; i++) {
      const u32 other = from_other_half(own[i]);
      whole.low[i] = upper_half ? other : own[i];
      whole.high[i] = upper_half ? own[i] : other;
    }
    return whole;
  }

  template <Dtype kDtype>
  FAR_DEVICE static Vector<float, 8> multiply_add(const Operand &a, const Operand &b, Vector<float, 8> sum) {
    if constexpr (kDtype == Dtype::fp16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bits_as<Vector<Half, 16>>(a), bits_as<Vector<Half, 16>>(b),
                                                        sum);
    } else {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bits_as<Vector<short, 16>>(a), bits_as<Vector<short, 16>>(b),
                                                         sum);
    }
  }
};

using Matrix = AmdMatrix<Instruction>;
static_assert(MatrixUnit<Matrix>);

}  // namespace far
