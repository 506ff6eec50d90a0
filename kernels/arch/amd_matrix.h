// AMD's matrix units. They differ only in an Instruction, which each family's header describes.
//
// Both products are transposed, S' = K Q' and O' = V' P', so the lanes n, n + 16, ... own query n, each with
// kLaneElements columns in sequence. Softmax needs few exchanges between lanes, and the weights never leave registers.
#pragma once

#include "arch/amd_staging.h"
#include "arch/matrix_unit.h"

namespace far {

template <class I>
concept MatrixInstruction =
    requires(OperandOf<I> operand, Vector<float, kLaneElements> block, Vector<u32, kLaneElements / 2> columns,
             const char *lds, float (*combine)(float, float)) {
      { I::kOperandBytes } -> Like<int>;
      { I::kIssueWidth } -> Like<int>;
      { I::kRowPadding } -> Like<u32>;  // See LdsLayout.
      { I::kOctetPadding } -> Like<u32>;
      { I::kBlockPadding } -> Like<u32>;
      { I::operand_row() } -> Like<u32>;  // Where in a block this lane's part of an operand starts,
      { I::operand_column() } -> Like<u32>;
      { I::read(lds) } -> Like<OperandOf<I>>;             // and the read of it.
      { I::join(columns) } -> Like<OperandOf<I>>;         // From each lane's columns of a result.
      { I::across_query(0.0f, combine) } -> Like<float>;  // A reduction over the lanes of a row.
      { I::template multiply_add<Dtype::fp16>(operand, operand, block) } -> Like<decltype(block)>;
    };

template <MatrixInstruction Instruction>
struct AmdMatrix {
  using Block = Vector<float, kLaneElements>;
  using Operand = Instruction::Operand;
  using Packed = Vector<u32, kLaneElements / 2>;  // A lane's columns, in 16 bits each.

  static constexpr int kIssueWidth = Instruction::kIssueWidth;
  static constexpr int kLaneRows = 1;
  FAR_DEVICE static constexpr int lane_row(int) { return 0; }
  FAR_DEVICE static constexpr int column(int element) { return element; }
  FAR_DEVICE static int first_column() { return static_cast<int>(lane_index() / FAR_BLOCK * kLaneElements); }
  FAR_DEVICE static int query(int) { return static_cast<int>(lane_index() % FAR_BLOCK); }

  FAR_DEVICE static float row_max(float value) {
    return Instruction::across_query(value, [](float a, float b) { return fast_max(a, b); });
  }
  FAR_DEVICE static float row_sum(float value) {
    return Instruction::across_query(value, [](float a, float b) { return a + b; });
  }

  // Left alone, LLVM sinks each LDS read to its matrix instruction and waits for it there.
  FAR_DEVICE static void keep_order() { __builtin_amdgcn_sched_barrier(0); }

  // `rows` is a block of Q or of the weights; `columns` one of K or of V.
  template <Dtype kDtype>
  FAR_DEVICE static Block multiply_add(const Operand &rows, const Operand &columns, Block sum) {
    return Instruction::template multiply_add<kDtype>(columns, rows, sum);
  }

  template <Dtype kDtype>
  FAR_DEVICE static Packed packed_weights(const Block &weights) {
    return packed(weights, [](float a, float b) { return pack_weights<kDtype>(a, b); });
  }
  // Two integer additions cannot dual-issue, so each should go with a float addition. Left alone, LLVM pairs those with
  // each other. A pair needs destinations of different parity, hence one vector for both, and on gfx11 such sources
  // too, hence each weight is added while its neighbour is rounded.
  FAR_DEVICE static Packed add_and_pack(const Block &weights, Vector<float, 2> &sums)
    requires(kIssueWidth == 2)
  {
    u32 rounded[kLaneElements];
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      Vector<u32, 2> pair = {bits_as<u32>(sums[e % 2] + weights[e]), plus_half_of_bf16_ulp(weights[e ^ 1])};
      FAR_OPAQUE("v", pair);
      keep_order();
      sums[e % 2] = bits_as<float>(static_cast<u32>(pair[0]));
      rounded[e ^ 1] = pair[1];
    }
    Packed words;
    FAR_UNROLL for (int i = 0; i < kLaneElements / 2; i++) words[i] = high_halves(rounded[2 * i], rounded[2 * i + 1]);
    keep_order();
    return words;
  }
  FAR_DEVICE static Operand join(const Packed &words) { return Instruction::join(words); }
  template <Dtype kDtype>
  FAR_DEVICE static Operand weight_operand(const Block &weights) {
    return join(packed_weights<kDtype>(weights));
  }

  // The stores transpose, at no vector instruction: each takes one element of every lane, to consecutive addresses.
  FAR_DEVICE static void pass(char *block, const Packed &words) {
    char *const own = block + fresh(thread_index()) % FAR_WAVE_SIZE * kHalfBytes;
    FAR_UNROLL for (int e = 0; e < kLaneElements; e++) {
      store_as(own + e * FAR_WAVE_SIZE * kHalfBytes, static_cast<unsigned short>(words[e / 2] >> e % 2 * 16));
    }
  }
  FAR_DEVICE static Packed fetch_passed(const char *block) {
    const u32 row = lane_index() % FAR_BLOCK;
    const u32 first = row % kLaneElements * FAR_WAVE_SIZE + row / kLaneElements * FAR_BLOCK + first_column();
    return load_as<Packed>(block + first * kHalfBytes);
  }
  FAR_DEVICE static Packed transposed(const Packed &fetched) { return fetched; }

  // Stores the first `columns` of a row of a block, each pair as the word pack_pair(first, second).
  template <class PackPair>
  FAR_DEVICE static void store_row(char *destination, const Block &block, int, int columns, PackPair pack_pair) {
    if (first_column() < columns) store_as(destination + first_column() * kHalfBytes, packed(block, pack_pair));
  }

  static constexpr bool kFetchesIntoRegisters = true;
  using ChunkCopy = amd::ChunkCopy<Instruction>;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using RowTile = amd::RowTile<Instruction, kWidth, kRows, kChannels, kThreads>;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using ValueTile = amd::ValueTile<Instruction, kWidth, kRows, kChannels, kThreads>;
  template <int kWidth, int kRows, int kChannels, int kThreads>
  using TwoWayTile = amd::TwoWayTile<Instruction, kWidth, kRows, kChannels, kThreads>;

  // A wave's blocks of Q, read straight from global memory into registers.
  template <StationaryShape S>
  class WaveQueries {
    static_assert(S::kOperandBytes == Instruction::kOperandBytes);

   public:
    static constexpr int kBytes = 0;

    FAR_DEVICE void fetch(char *, int q, int, const char *row, int head_size) {
      FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
        const int channel = c * FAR_BLOCK + first_column();
        const auto own = load_as<Packed>(row + smaller(channel, head_size - kLaneElements) * S::kOperandBytes);
        own_columns_[q][c] = channel < head_size ? own : Packed{};
      }
    }

    FAR_DEVICE void finish(char *) {
      if constexpr (S::kResidentQueries) {
        FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
          FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) operands_[q][c] =
              Instruction::join(own_columns_[q][c]);
        }
      }
    }

    FAR_DEVICE Operand operand(const char *, int q, int c) const {
      return S::kResidentQueries ? operands_[q][c] : Instruction::join(own_columns_[q][c]);
    }

   private:
    Packed own_columns_[S::kQueryBlocks][S::kChannelBlocks];
    Operand operands_[S::kQueryBlocks][S::kChannelBlocks];
  };

 private:
  template <class PackPair>
  FAR_DEVICE static Packed packed(const Block &block, PackPair pack_pair) {
    Packed words;
    FAR_UNROLL for (int i = 0; i < kLaneElements / 2; i++) words[i] = pack_pair(block[2 * i], block[2 * i + 1]);
    return words;
  }
};

}  // namespace far
