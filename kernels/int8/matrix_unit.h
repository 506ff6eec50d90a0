// 8-bit products on a matrix unit. Its results are laid out like Matrix's.
//
// An Instruction's operand is one of kSlices slices of 16 rows by 64 bytes. The lanes that share a row of results hold
// equal parts of that row of Q or of the weights, in their order.
#pragma once

#include "int8/unit.h"

namespace far {

template <class Instruction, int kHeadSize, int kWaves, bool kResidentQueries>
class MatrixInt8Unit {
  using Operand = Instruction::Operand;
  using Sums = Vector<int, kLaneElements>;
  static constexpr int kQueryBlocks = FAR_INT8_ROWS / kWaves / FAR_BLOCK, kSlices = Instruction::kSlices;
  static constexpr int kSquares = kHeadSize / kSquareSide, kBlocks = kSquareSide / FAR_BLOCK;
  static constexpr int kRun = kLaneElements / Matrix::kLaneRows;  // A lane's columns in one block.
  using Rows = Operand[kQueryBlocks][kSlices];

 public:
  static constexpr int kThreads = kWaves * FAR_WAVE_SIZE, kIssueWidth = Matrix::kIssueWidth;
  static constexpr int kBytes = kResidentQueries ? 0 : kThreads * kSquares * sizeof(Rows);
  static constexpr int kLaneRows = kQueryBlocks * Matrix::kLaneRows, kLaneColumns = kBlocks * kRun;
  static constexpr bool kFetchesIntoRegisters = Matrix::kFetchesIntoRegisters;
  using ChunkCopy = Matrix::ChunkCopy;

  FAR_DEVICE static int row_index(int r) {
    return (wave_index() * kQueryBlocks + r / Matrix::kLaneRows) * FAR_BLOCK + Matrix::query(r % Matrix::kLaneRows);
  }
  FAR_DEVICE static int first_column() { return Instruction::part() * kLaneColumns; }
  FAR_DEVICE static constexpr u32 slot(u32 row, u32 chunk) {
    const u32 in_block = Instruction::slot(row / kLaneColumns, row % kRun, chunk);
    return row % kLaneColumns / kRun * FAR_BLOCK * kSquareChunks + in_block;
  }

  FAR_DEVICE static float row_max(float value) { return Matrix::row_max(value); }
  FAR_DEVICE static float row_sum(float value) { return Matrix::row_sum(value); }

  template <class QueryRow>
  FAR_DEVICE void load_queries(char *memory, QueryRow query_row) {
    FAR_UNROLL for (int square = 0; square < kSquares; square++) {
      u32 own[kLaneRows][kLaneWords];
      FAR_UNROLL for (int r = 0; r < kLaneRows; r++) {
        const char *bytes = query_row(row_index(r)) + square * kSquareSide + first_column();
        FAR_UNROLL for (int word = 0; word < kLaneWords; word += 4) {
          const Chunk chunk = fresh(load_as<Chunk>(bytes + word * kWordBytes));  // Or the loop waits for it.
          FAR_UNROLL for (int i = 0; i < 4; i++) own[r][word + i] = chunk[i];
        }
      }
      join(queries_[square], own);
      if constexpr (!kResidentQueries) {
        for_each_chunk(memory, square, queries_[square], [](char *stored, Chunk &chunk) { store_as(stored, chunk); });
      }
    }
  }

  FAR_DEVICE void score(char *memory, const char *keys, u32 (&scores)[kLaneRows][kLaneColumns]) {
    Sums sums[kQueryBlocks][kBlocks];
    for_each_operand(keys, [&](int square, int slice, int k, const Operand &operand) {
      if (!kResidentQueries && slice + k == 0) {
        for_each_chunk(memory, square, queries_[square],
                       [](char *stored, Chunk &chunk) { chunk = load_as<Chunk>(stored); });
      }
      FAR_UNROLL for (int q = 0; q < kQueryBlocks; q++) {
        if (square + slice == 0) sums[q][k] = filled(bits_as<u32>(+kScoreOrigin));
        sums[q][k] = Instruction::template multiply_add<true>(queries_[square][q][slice], operand, sums[q][k]);
        for_each_result(sums[q][k], q, k, [&](int r, int column, u32 sum) { scores[r][column] = sum; });
      }
    });
  }

  template <class Add>
  FAR_DEVICE static void weigh(char *, const char *values, const u32 (&weights)[kLaneRows][kLaneColumns / kWordBytes],
                               Add add) {
    Rows rows;
    Sums sums[kQueryBlocks][kBlocks];
    join(rows, weights);
    for_each_operand(values, [&](int square, int slice, int k, const Operand &operand) {
      FAR_UNROLL for (int q = 0; q < kQueryBlocks; q++) {
        sums[q][k] = Instruction::template multiply_add<false>(rows[q][slice], operand, slice ? sums[q][k] : filled(0));
        if (slice < kSlices - 1) continue;
        const auto finish = [&](int block) {
          for_each_result(sums[q][block], q, block, [&](int r, int column, u32 sum) { add(r, square, column, sum); });
        };
        if (k > 0) finish(k - 1);  // A block behind, whose product has ended.
        if (k == kBlocks - 1) finish(k);
      }
    });
  }

 private:
  static constexpr int kLaneWords = kLaneColumns / kWordBytes;

  FAR_DEVICE static void join(Rows &rows, const u32 (&own)[kLaneRows][kLaneWords]) {
    FAR_UNROLL for (int q = 0; q < kQueryBlocks; q++) Instruction::join(rows[q], own + q * Matrix::kLaneRows);
  }

  // body(where in LDS a chunk of this thread's operands waits, that chunk)
  template <class Body>
  FAR_DEVICE static void for_each_chunk(char *memory, int square, Rows &rows, Body body) {
    constexpr int kChunks = sizeof(Rows) / kChunkBytes;
    FAR_UNROLL for (int i = 0; i < kChunks; i++) {
      body(memory + ((square * kChunks + i) * kThreads + thread_index()) * kChunkBytes,
           reinterpret_cast<Chunk *>(rows)[i]);
    }
  }

  FAR_DEVICE static Sums filled(u32 bits) {
    Sums sums;
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) sums[e] = static_cast<int>(bits);
    return sums;
  }

  // use(square, slice, block, operand). Blocks change fastest, so that a product need not wait for the one before it.
  template <class Use>
  FAR_DEVICE static void for_each_operand(const char *squares, Use use) {
    constexpr int kBlockBytes = FAR_BLOCK * kSquareSide, kReadAhead = 3;
    const char *own = squares + Instruction::own_chunk() * kChunkBytes;
    constexpr int kCount = kSquares * kSlices * kBlocks;
    Operand operands[kCount];
    FAR_UNROLL for (int next = 0; next < kCount + kReadAhead; next++) {
      const int square = next / (kSlices * kBlocks), slice = next / kBlocks % kSlices, used = next - kReadAhead;
      const int offset = square * kSquareBytes + next % kBlocks * kBlockBytes + slice * kBlockBytes / kSlices;
      if (next < kCount) operands[next] = Instruction::read(own + offset);
      Matrix::keep_order();
      if (used >= 0) use(used / (kSlices * kBlocks), used / kBlocks % kSlices, used % kBlocks, operands[used]);
      Matrix::keep_order();
    }
  }

  // take(lane row, lane column, sum)
  template <class Take>
  FAR_DEVICE static void for_each_result(const Sums &sums, int q, int k, Take take) {
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      const int run_place = e / (2 * Matrix::kLaneRows) * 2 + e % 2;
      take(q * Matrix::kLaneRows + Matrix::lane_row(e), k * kRun + run_place, static_cast<u32>(sums[e]));
    }
  }

  Rows queries_[kSquares];
};

}  // namespace far
