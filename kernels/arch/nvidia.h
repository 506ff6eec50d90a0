// NVIDIA, sm_80 and later.
#pragma once

#include "arch/nvidia_matrix.h"
#include "tiles/nvidia.h"

namespace far {

constexpr const far_tile_set *kFamilyTiles = far_nvidia_tiles;
constexpr const far_sparse_tile_set *kFamilySparseTiles = far_nvidia_sparse_tiles;
constexpr const far_alternatives *kFamilyAlternatives = &far_nvidia_alternatives;
constexpr const far_backward_tile_set *kFamilyBackwardTiles = far_nvidia_backward_tiles;
constexpr const far_wide_tile *kFamilyWideTiles = far_nvidia_wide_tiles;

}  // namespace far
