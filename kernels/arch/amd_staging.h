// How tiles reach LDS on AMD's matrix units: `fetch` loads into registers, and `commit` writes them to LDS.
// Instruction is a MatrixInstruction; see amd_matrix.h. kWidth is the bytes of an element.
#pragma once

#include "arch/amdgcn.h"

namespace far::amd {

// A matrix in LDS, padded per row and per eight rows so that neither operand reads nor the
// transposing writes of V meet bank conflicts. Rows that are written four to a thread need kBlockPadding too.
template <class Instruction, int kWidth, int kRows, int kColumns, u32 kBlockPadding = 0>
struct LdsLayout {
  static constexpr u32 kRowBytes = kColumns * kWidth + Instruction::kRowPadding;
  static constexpr u32 kOctetBytes = 8 * kRowBytes + Instruction::kOctetPadding;
  static constexpr int kBytes = kRows / 8 * kOctetBytes + kRows / FAR_BLOCK * kBlockPadding;

  // Additive in whole blocks of rows, or octets without kBlockPadding, so offsets fold into the instructions.
  FAR_DEVICE static constexpr u32 offset(u32 row, u32 column) {
    return row / FAR_BLOCK * kBlockPadding + row / 8 * kOctetBytes + row % 8 * kRowBytes + column * kWidth;
  }

  FAR_DEVICE static Instruction::Operand read_block(const char *memory, u32 lane_row, int row_block, int column_block) {
    static_assert(kWidth == Instruction::kOperandBytes);
    const char *own = memory + offset(lane_row, Instruction::operand_column());
    return Instruction::read(own + offset(row_block * FAR_BLOCK, column_block * FAR_BLOCK));
  }
};

// A row of an LdsLayout is only as aligned as its padding.
template <class Instruction>
FAR_DEVICE void store_in_row(char *destination, const Chunk &words) {
  if constexpr (Instruction::kRowPadding % kChunkBytes == 0) {
    store_as(destination, words);
  } else {
    store_as(destination, Vector<u32, 2>{words[0], words[1]});
    store_as(destination + kChunkBytes / 2, Vector<u32, 2>{words[2], words[3]});
  }
}

template <class Instruction>
class ChunkCopy {
 public:
  // `source` is readable even where the chunk is not `present` and becomes zeros.
  FAR_DEVICE void start(char *, const char *source, bool = true) { words_ = load_as<Chunk>(source); }

  FAR_DEVICE void finish(char *destination, bool present = true) const {
    store_in_row<Instruction>(destination, present ? words_ : Chunk{});
  }

  // For a copy that only some threads finish. LLVM repeats a wait that some waves skip, where it drains the next fetch.
  FAR_DEVICE void wait() { FAR_OPAQUE("v", words_); }
  FAR_DEVICE void forget() { FAR_FORGET(words_); }

 private:
  Chunk words_;
};

// In a tile's last pass some threads have nothing to load; they fetch something harmless and store nothing.
template <u32 kThreads, u32 kCount>
FAR_DEVICE bool takes_part(u32 pass) {
  return (pass + 1) * kThreads <= kCount || pass * kThreads + thread_index() % kThreads < kCount;
}

// Where one of a thread's loads lies in a tile.
struct Place {
  u32 row, chunk;
  u32 rows_further;  // A constant part of the row, which costs no address register.
};

// A Tile has kLoads for each thread, and gives their place_of().
template <class Tile, class Source>
FAR_DEVICE void fetch_tile(Tile &tile, const Source &source) {
  FAR_UNROLL for (int i = 0; i < Tile::kLoads; i++) {
    const Place place = Tile::place_of(i);
    tile.load(i, source.clamped_address(place.row, place.chunk, place.rows_further));
  }
}

// Rows of K, of Q or of the weights, as they are.
template <class Instruction, int kWidth, int kRows, int kColumns, int kThreads>
class RowTile : public LdsLayout<Instruction, kWidth, kRows, kColumns> {
  using Layout = LdsLayout<Instruction, kWidth, kRows, kColumns>;
  static constexpr int kChunk = kChunkElements<kWidth>;

 public:
  static constexpr int kOperandBytes = kWidth;
  static constexpr int kLoads = divide_up(kRows * kColumns / kChunk, kThreads);

  FAR_DEVICE static Place place_of(u32 pass) {
    constexpr u32 kPassRows = kThreads / kRowChunks;
    if constexpr (kThreads % kRowChunks == 0 && (kPassRows % 8 == 0 || 8 % kPassRows == 0)) {
      // Where chunks are stored in halves, sixteen lanes on one row would meet in the same banks.
      constexpr bool kTakesTwoRows =
          Instruction::kRowPadding % kChunkBytes != 0 && (kRowChunks == 16 || kRowChunks == 32);
      const u32 index = kTakesTwoRows ? swap_bits<3, kRowChunks == 16 ? 4 : 5>(thread_index()) : thread_index();
      return {index / kRowChunks, index % kRowChunks, pass * kPassRows};
    } else {
      const u32 index = pass * kThreads + thread_index();
      return {index / kRowChunks, index % kRowChunks, 0};
    }
  }

  FAR_DEVICE void load(int index, const char *source) { copies_[index].start(nullptr, source); }

  template <class Source>
  FAR_DEVICE void fetch(char *, const Source &source) {
    fetch_tile(*this, source);
  }

  FAR_DEVICE void commit(char *memory) {
    if constexpr (kChunks % kThreads != 0) copies_[kPasses - 1].wait();
    FAR_UNROLL for (int pass = 0; pass < kPasses; pass++) {
      if (!takes_part<kThreads, kChunks>(pass)) continue;
      const Place place = place_of(pass);
      copies_[pass].finish(memory + Layout::offset(place.row, place.chunk * kChunk) +
                           Layout::offset(place.rows_further, 0));
    }
  }

  FAR_DEVICE void forget() { FAR_UNROLL for (int pass = 0; pass < kPasses; pass++) copies_[pass].forget(); }

  FAR_DEVICE static Instruction::Operand key_operand(const char *memory, int k, int c) {
    return Layout::read_block(memory, Instruction::operand_row(), k, c);
  }
  FAR_DEVICE static Instruction::Operand query_operand(const char *memory, int q, int c) {
    return Layout::read_block(memory, lane_index() % FAR_BLOCK, q, c);
  }

 private:
  static constexpr u32 kRowChunks = kColumns / kChunk;
  static constexpr int kChunks = kRows * kRowChunks;
  static constexpr int kPasses = kLoads;

  ChunkCopy<Instruction> copies_[kPasses];
};

// Rows of V, transposed on their way: a thread takes a strip, one chunk of four keys, and writes each of its channels
// for those four.
template <class Instruction, int kWidth, int kKeys, int kChannels, int kThreads>
class ValueTile {
  using Layout = LdsLayout<Instruction, kWidth, kChannels, kKeys>;
  static constexpr int kChunk = kChunkElements<kWidth>;

 public:
  static constexpr int kOperandBytes = kWidth;
  static constexpr int kBytes = Layout::kBytes;
  FAR_DEVICE static constexpr u32 channel_offset(u32 channel) { return Layout::offset(channel, 0); }

  static constexpr int kStripKeys = 4;
  static constexpr int kLoads = kStripKeys * divide_up(kKeys / kStripKeys * (kChannels / kChunk), kThreads);

  FAR_DEVICE static Place place_of(u32 load) {
    const Strip strip = strip_of(load / kStripKeys);
    return {strip.key, strip.chunk, load % kStripKeys};
  }

  FAR_DEVICE void load(int index, const char *source) {
    fetched_[index / kStripKeys][index % kStripKeys] = load_as<Chunk>(source);
  }

  template <class Source>
  FAR_DEVICE void fetch(char *, const Source &source) {
    fetch_tile(*this, source);
  }

  FAR_DEVICE void commit(char *memory) {
    static_assert(kWidth == kHalfBytes, "only this shuffle depends on the width");
    for_each_strip([&](Strip strip, const Chunk(&keys)[kStripKeys]) {
      char *first = memory + Layout::offset(strip.chunk * kChunk, strip.key);
      FAR_UNROLL for (int word = 0; word < kChunk / 2; word++) {
        store_as(first + Layout::offset(2 * word, 0),
                 Vector<u32, 2>{low_halves(keys[0][word], keys[1][word]), low_halves(keys[2][word], keys[3][word])});
        store_as(first + Layout::offset(2 * word + 1, 0),
                 Vector<u32, 2>{high_halves(keys[0][word], keys[1][word]), high_halves(keys[2][word], keys[3][word])});
      }
    });
  }

  FAR_DEVICE void forget() {
    FAR_UNROLL for (int pass = 0; pass < kPasses; pass++) {
      FAR_UNROLL for (int i = 0; i < kStripKeys; i++) { FAR_FORGET(fetched_[pass][i]); }
    }
  }

  FAR_DEVICE static Instruction::Operand operand(const char *memory, int k, int c) {
    return Layout::read_block(memory, Instruction::operand_row(), c, k);
  }

 protected:
  struct Strip {
    u32 key, chunk;
  };

  // body(strip, its fetched chunks)
  template <class Body>
  FAR_DEVICE void for_each_strip(Body body) {
    FAR_UNROLL for (int pass = 0; pass < kPasses; pass++) {
      if ((pass + 1) * kThreads > kStrips) {  // As in ChunkCopy::wait.
        FAR_UNROLL for (int i = 0; i < kStripKeys; i++) { FAR_OPAQUE("v", fetched_[pass][i]); }
      }
      if (takes_part<kThreads, kStrips>(pass)) body(strip_of(pass), fetched_[pass]);
    }
  }

 private:
  static constexpr int kStrips = kKeys / kStripKeys * (kChannels / kChunk);
  static constexpr int kPasses = kLoads / kStripKeys;
  static constexpr u32 kPatchStrips = kKeys % (8 * kStripKeys) == 0 ? 8 : 4;  // Along the keys.

  // Sixteen lanes take two chunks of 32 keys: their 8-byte writes then cover the 32 banks exactly. So do eight lanes'
  // 16-byte writes of whole rows, since their keys come from both blocks.
  FAR_DEVICE static Strip strip_of(u32 pass) {
    constexpr u32 kRowPatches = kChannels / (2 * kChunk);
    const u32 index = pass * kThreads + thread_index() % kThreads;
    const u32 patch = index / (2 * kPatchStrips);
    const u32 own = kPatchStrips == 8 ? swap_bits<1, 2>(index / 2 % 8) : index / 2 % kPatchStrips;
    return {(patch / kRowPatches * kPatchStrips + own) * kStripKeys, patch % kRowPatches * 2 + index % 2};
  }

  Chunk fetched_[kPasses][kStripKeys];
};

// Rows that serve one product as K does, and another as V does. They are fetched once and written both ways round; each
// copy is refilled while the other is in use.
template <class Instruction, int kWidth, int kRows, int kChannels, int kThreads>
class TwoWayTile : public ValueTile<Instruction, kWidth, kRows, kChannels, kThreads> {
  using Rows = LdsLayout<Instruction, kWidth, kRows, kChannels, Instruction::kBlockPadding>;
  using Columns = ValueTile<Instruction, kWidth, kRows, kChannels, kThreads>;

 public:
  static constexpr int kBuffers = 1;
  static constexpr int kRowBytes = Rows::kBytes;
  static constexpr int kBytes = kRowBytes + Columns::kBytes;

  FAR_DEVICE void commit_rows(char *memory) {
    Columns::for_each_strip([&](auto strip, const Chunk *keys) {
      char *first = memory + Rows::offset(strip.key, strip.chunk * kChunkElements<kWidth>);
      FAR_UNROLL for (int i = 0; i < Columns::kStripKeys; i++)
          store_in_row<Instruction>(first + Rows::offset(i, 0), keys[i]);
    });
  }
  FAR_DEVICE void commit_columns(char *memory) { Columns::commit(memory + kRowBytes); }

  FAR_DEVICE static Instruction::Operand key_operand(const char *memory, int k, int c) {
    return Rows::read_block(memory, Instruction::operand_row(), k, c);
  }
  FAR_DEVICE static Instruction::Operand operand(const char *memory, int k, int c) {
    return Columns::operand(memory + kRowBytes, k, c);
  }
};

}  // namespace far::amd
