// What the matrix loops ask of a family. Its header defines one such type, `Matrix`.
#pragma once

#include "common/basics.h"

namespace far {

template <class T>
using BlockOf = T::Block;
template <class T>
using OperandOf = T::Operand;

// Products of 16 x 16 blocks. A lane holds kLaneElements of a block of results: element e is in row
// query(lane_row(e)) and column first_column() + column(e). Elements 2i and 2i + 1 are neighbouring columns.
template <class M>
concept MatrixProducts = requires(BlockOf<M> block, OperandOf<M> operand, int index, float value, char *row,
                                  u32 (*pack_pair)(float, float)) {
  { M::kLaneRows } -> Like<int>;    // How many rows a lane has elements of.
  { M::kIssueWidth } -> Like<int>;  // How many simple fp32 instructions issue together.
  { M::lane_row(index) } -> Like<int>;
  { M::query(index) } -> Like<int>;
  { M::first_column() } -> Like<int>;
  { M::column(index) } -> Like<int>;
  { M::row_max(value) } -> Like<float>;  // Over the lanes of a row.
  { M::row_sum(value) } -> Like<float>;
  { M::template multiply_add<Dtype::fp16>(operand, operand, block) } -> Like<BlockOf<M>>;
  { M::template weight_operand<Dtype::fp16>(block) } -> Like<OperandOf<M>>;  // P or dS, rounded.
  M::store_row(row, block, index, index, pack_pair);
  M::keep_order();  // No instruction is scheduled across this.
};

// How a block of dS goes through global memory, and comes back with its rows and columns exchanged. Word i of Packed
// holds elements 2i and 2i + 1.
template <class T>
using PackedOf = T::Packed;
template <class M>
concept MatrixPassing = requires(BlockOf<M> block, PackedOf<M> words, char *memory) {
  { M::template packed_weights<Dtype::fp16>(block) } -> Like<PackedOf<M>>;
  { M::join(words) } -> Like<OperandOf<M>>;
  M::pass(memory, words);  // Into FAR_PASSED_BLOCK_BYTES.
  { M::transposed(M::fetch_passed(memory)) } -> Like<PackedOf<M>>;
};

// Optional: sums of an operand's rows, as cheap as one product.
template <class M>
concept SumsRows = requires(OperandOf<M> rows, float sum) { M::template add_row_sums<Dtype::bf16>(rows, sum, sum); };

// Optional: such sums of weights, which err as the sums of P V do. weight_sum() turns a lane's into the row's.
template <class M>
concept SumsWeights = requires(OperandOf<M> (&weights)[1], float sum) {
  M::template add_weight_sums<Dtype::bf16>(weights, sum, sum);
  { M::template weight_sum<Dtype::bf16>(sum) } -> Like<float>;
};

// Optional, with one row to a lane: packed_weights() in bf16, which adds the even and the odd weights to two sums in
// the same instructions.
template <class M>
concept PacksWhileAdding = requires(BlockOf<M> weights, Vector<float, 2> sums) {
  { M::add_and_pack(weights, sums) } -> Like<PackedOf<M>>;
};

// Staging takes a tile from global memory to LDS. fetch(lds, rows) starts the loads, from a KeyRows or its like, and a
// commit completes the tile, which a barrier must then publish. forget() ends the life of the fetched registers.
template <class Tile>
concept StagedTile = requires(Tile tile) {
  { Tile::kOperandBytes } -> Like<int>;
  { Tile::kBytes } -> Like<int>;  // Of LDS.
  tile.forget();
};

// Read along its rows, as K is in S = Q K'. Operands are named by block of rows and block of channels.
template <class Tile, class M>
concept RowOperands = StagedTile<Tile> && requires(const char *lds, int block) {
  { Tile::key_operand(lds, block, block) } -> Like<OperandOf<M>>;
};

// Read along its columns, as V is in O = P V.
template <class Tile, class M>
concept ColumnOperands = StagedTile<Tile> && requires(const char *lds, int block) {
  { Tile::operand(lds, block, block) } -> Like<OperandOf<M>>;
  { Tile::channel_offset(block) } -> Like<u32>;
};

// A tile's arguments are the bytes of an element, its rows, its channels and the threads that stage it.
template <class M>
concept MatrixStaging = requires {
  requires RowOperands<typename M::template RowTile<kHalfBytes, 32, 32, 64>, M>;
  requires ColumnOperands<typename M::template ValueTile<kHalfBytes, 32, 32, 64>, M>;
  requires RowOperands<typename M::template TwoWayTile<kHalfBytes, 32, 32, 64>, M>;
  requires ColumnOperands<typename M::template TwoWayTile<kHalfBytes, 32, 32, 64>, M>;
  typename M::ChunkCopy;                       // Stages one chunk.
  { M::kFetchesIntoRegisters } -> Like<bool>;  // Or else by asynchronous copies, straight into LDS.
};

template <class M>
concept MatrixUnit = MatrixProducts<M> && MatrixPassing<M> && MatrixStaging<M>;

// What Matrix::WaveQueries, which holds a wave's rows of the stationary operand, asks of a shape.
template <class S>
concept StationaryShape = requires {
  { S::kHeadSize } -> Like<int>;
  { S::kResidentQueries } -> Like<bool>;  // See far_tile.
};

}  // namespace far
