// CDNA2 and later, through the 16 x 16 x 16 MFMA. Quarter-wave g holds elements 4g to 4g + 3 of an operand's row, and
// rows 4g to 4g + 3 of a result, so a block of scores is already laid out as the next operand.
#pragma once

#define FAR_WAVE_SIZE 64
#include "arch/amd_matrix.h"
#include "tiles/cdna.h"

namespace far {

constexpr const far_tile_set *kFamilyTiles = far_cdna_tiles;
constexpr const far_sparse_tile_set *kFamilySparseTiles = far_cdna_sparse_tiles;
constexpr const far_alternatives *kFamilyAlternatives = &far_cdna_alternatives;
constexpr const far_backward_tile_set *kFamilyBackwardTiles = far_cdna_backward_tiles;
constexpr const far_wide_tile *kFamilyWideTiles = far_cdna_wide_tiles;

struct Instruction {
  using Operand = Vector<u32, 2>;

  static constexpr int kOperandBytes = kHalfBytes;
  static constexpr int kIssueWidth = 1;

  // For 8-byte reads.
  static constexpr u32 kRowPadding = 8;
  static constexpr u32 kOctetPadding = 0;
  static constexpr u32 kBlockPadding = 8;

  FAR_DEVICE static u32 operand_row() { return lane_index() % FAR_BLOCK; }
  FAR_DEVICE static u32 operand_column() { return lane_index() / FAR_BLOCK * kLaneElements; }

  FAR_DEVICE static Operand read(const char *row) { return load_as<Operand>(row); }
  FAR_DEVICE static Operand join(Operand own) { return own; }

  template <class Combine>
  FAR_DEVICE static float across_query(float value, Combine combine) {
    value = combine(value, from_lane_xor(value, 16));
    return combine(value, from_lane_xor(value, 32));
  }

  template <Dtype kDtype>
  FAR_DEVICE static Vector<float, 4> multiply_add(const Operand &a, const Operand &b, Vector<float, 4> sum) {
    if constexpr (kDtype == Dtype::fp16) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<Vector<Half, 4>>(a), bits_as<Vector<Half, 4>>(b), sum, 0, 0,
                                                   0);
    } else {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Vector<short, 4>>(a), bits_as<Vector<short, 4>>(b), sum,
                                                       0, 0, 0);
    }
  }
};

using Matrix = AmdMatrix<Instruction>;
static_assert(MatrixUnit<Matrix>);

}  // namespace far
