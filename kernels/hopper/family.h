// Hopper, which runs the shared loops like any NVIDIA GPU, in larger tiles.
#pragma once

#include "arch/nvidia_matrix.h"
#include "hopper/shared_tiles.h"

namespace far {

constexpr const far_tile_set *kFamilyTiles = far_nvidia_tiles;
constexpr const far_sparse_tile_set *kFamilySparseTiles = far_nvidia_sparse_tiles;
constexpr const far_alternatives *kFamilyAlternatives = &far_nvidia_alternatives;
constexpr const far_backward_tile_set *kFamilyBackwardTiles = far_hopper_backward_tiles;
constexpr const far_wide_tile *kFamilyWideTiles = far_hopper_wide_tiles;

}  // namespace far
