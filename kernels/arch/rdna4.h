// RDNA4. Half-wave h holds elements 8h to 8h + 7 of an operand's row, and rows 8h to 8h + 7 of a result, so a block
// of scores is already laid out as the next operand. The hardware numbers an operand's elements differently, which
// cannot change a product whose two operands agree.
#pragma once

#include "arch/wmma.h"
#include "tiles/rdna4.h"

namespace far {

constexpr const far_tile_set *kFamilyTiles = far_rdna4_tiles;
constexpr const far_sparse_tile_set *kFamilySparseTiles = far_rdna4_sparse_tiles;
constexpr const far_alternatives *kFamilyAlternatives = &far_rdna4_alternatives;
constexpr const far_backward_tile_set *kFamilyBackwardTiles = far_rdna4_backward_tiles;
constexpr const far_wide_tile *kFamilyWideTiles = far_rdna4_wide_tiles;

struct Instruction : Wmma {
  using Operand = Chunk;

  FAR_DEVICE static u32 operand_row() { return lane_index() % FAR_BLOCK; }
  FAR_DEVICE static u32 operand_column() { return lane_index() / FAR_BLOCK * kLaneElements; }

  FAR_DEVICE static Operand read(const char *row) { return load_as<Operand>(row); }
  FAR_DEVICE static Operand join(Operand own) { return own; }

  template <Dtype kDtype>
  FAR_DEVICE static Vector<float, 8> multiply_add(const Operand &a, const Operand &b, Vector<float, 8> sum) {
    if constexpr (kDtype == Dtype::fp16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bits_as<Vector<Half, 8>>(a), bits_as<Vector<Half, 8>>(b),
                                                              sum);
    } else {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bits_as<Vector<short, 8>>(a),
                                                               bits_as<Vector<short, 8>>(b), sum);
    }
  }
};

using Matrix = AmdMatrix<Instruction>;
static_assert(MatrixUnit<Matrix>);

}  // namespace far
