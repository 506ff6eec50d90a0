// What the 8-bit loop asks of a family. The header FAR_INT8_HEADER defines one such type for each head size,
// `Int8Unit`, and beside it pick_bytes() and add_bytes().
//
// K and V' come in squares of 64 rows by 64 bytes. A row is a key of K, or a channel of V, and a product runs along it.
// The quantiser puts each chunk where the unit's lanes read it side by side, so staging is a plain copy.
#pragma once

#include "abi/int8.h"
#include "common/basics.h"

namespace far {

constexpr int kSquareSide = FAR_INT8_KEYS, kSquareChunks = kSquareSide / kChunkBytes;  // Of a row.
constexpr int kSquareBytes = kSquareSide * kSquareSide;
constexpr int kWordBytes = sizeof(u32);

// A sum of Q and K starts at the bits of this float, so it ends as the bits of this plus the sum, and needs no
// conversion.
constexpr float kScoreOrigin = 0x1.8p23f;

// A lane has results for kLaneRows of the workgroup's rows, and for kLaneColumns neighbouring rows of each square.
template <class U>
concept Int8Products = requires(U unit, int index, float value, char *lds, const char *(*query_row)(int),
                                u32 (&scores)[U::kLaneRows][U::kLaneColumns],
                                const u32 (&weights)[U::kLaneRows][U::kLaneColumns / kWordBytes],
                                void (*add)(int row, int square, int column, u32 sum)) {
  { U::kThreads } -> Like<int>;
  { U::kBytes } -> Like<int>;  // Of LDS, for itself.
  { U::row_index(index) } -> Like<int>;
  { U::first_column() } -> Like<int>;
  { U::slot(index, index) } -> Like<u32>;  // Which of a square's chunks holds a row's chunk.
  { U::row_max(value) } -> Like<float>;    // Over the lanes of a row.
  { U::row_sum(value) } -> Like<float>;
  { U::kIssueWidth } -> Like<int>;  // These three are as in a MatrixUnit.
  { U::kFetchesIntoRegisters } -> Like<bool>;
  typename U::ChunkCopy;

  unit.load_queries(lds, query_row);   // A barrier must follow.
  unit.score(lds, lds, scores);        // With K's squares: signed bytes, from kScoreOrigin.
  unit.weigh(lds, lds, weights, add);  // With V's: unsigned bytes, from 0.
};

// Where a key's terms lie among its step's. A row's lanes then read neighbouring chunks, which meet no LDS bank twice.
template <Int8Products Unit>
FAR_DEVICE constexpr int term_index(int part, int column) {
  return (column / 4 * (kSquareSide / Unit::kLaneColumns) + part) * 4 + column % 4;
}

}  // namespace far
