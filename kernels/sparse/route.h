// Chooses the blocks of keys to which a tile of rows attends exactly. A workgroup takes one tile.
//
// Each of the tile's clusters ranks the blocks, and measures how far each lies below its best one. The tile keeps those
// whose least distance is smallest. LDS holds the logits, so more than kWindow blocks are dealt into
// windows, like cards, each of which keeps its share.
#pragma once

#include "sparse/side.h"

namespace far {

template <Dtype kDtype, int kHeadSize>
class Route {
  static constexpr int kThreads = FAR_ROUTE_THREADS, kWaves = kThreads / FAR_WAVE_SIZE;
  static constexpr int kSlots = 8, kAtOnce = 2, kPlaceBits = 10, kWindow = kThreads * kSlots;
  static constexpr int kClusters = FAR_SPARSE_ROWS / FAR_CLUSTER;
  static constexpr int kElements = kChunkElements<kElementBytes<kDtype>>, kChunks = kHeadSize / kElements;
  static_assert(kWindow == 1 << kPlaceBits);

  struct Memory {
    Vector<float, kClusters> row_means[kHeadSize];
    Vector<float, kClusters> logits[kWindow];  // Each for the thread that found it.
    float best[kWaves][kClusters];
    int counts[2][kWaves];
    u32 skipped[FAR_MOST_SPARSE_TOKENS / FAR_SPARSE_KEYS / FAR_WORD_STEPS];  // A bit for each block.
  };

 public:
  FAR_DEVICE explicit Route(const far_sparse_kernel_args &args)
      : args_(args),
        rows_(args),
        keys_(rows_.other().extent()),
        tile_(static_cast<i64>(rows_.head) * args.problem.row_tiles + rows_.block) {}

  FAR_DEVICE void run() const {
    FAR_LDS Memory memory;
    const int summary_steps = args_.problem.order.summary_keys / FAR_SPARSE_KEYS;  // One for each word of blocks.
    for (int word = static_cast<int>(thread_index()); word < summary_steps; word += kThreads) memory.skipped[word] = 0;
    for (u32 channel = thread_index(); channel < kHeadSize; channel += kThreads) {
      Vector<float, kClusters> means;  // Whole: a store to one element may rewrite the others.
      FAR_UNROLL for (int c = 0; c < kClusters; c++) {
        means[c] = args_.row_means[(tile_ * kClusters + c) * kHeadSize + channel];
      }
      memory.row_means[channel] = means;
    }
    workgroup_barrier();
    if (rows_.block * FAR_SPARSE_ROWS >= rows_.extent().protected_count) choose(memory);
    workgroup_barrier();
    store_visits(memory, summary_steps);
  }

 private:
  // Only whole blocks of free keys can be skipped. A ragged one counts towards the share.
  FAR_DEVICE void choose(Memory &memory) const {
    const int first = divide_up(keys_.protected_count, FAR_SPARSE_KEYS);
    const int candidates = keys_.count / FAR_SPARSE_KEYS - first, ragged = keys_.count % FAR_SPARSE_KEYS != 0;
    if (candidates <= 0) return;
    // Rounded up, but for what fp32 added to `keep`.
    const int share = static_cast<int>(args_.keep * static_cast<float>(candidates + ragged) + 0.99f);
    const int wanted = larger<int>(share, FAR_FEWEST_KEPT) - ragged, windows = divide_up(candidates, kWindow);
    FAR_KEEP_LOOP for (int window = 0; window < windows; window++) {
      const Hand hand = {first + window, windows, divide_up(candidates - window, windows)};
      u32 ranks[kSlots];
      rank(memory, hand, ranks);
      const u32 limit = limit_for(memory, hand, ranks, (wanted + windows - 1 - window) / windows);
      hand.for_each_slot([&](int slot) {
        const u32 block = hand.block(slot);
        if (hand.has(slot) && ranks[slot] >= limit) {
          add_in_lds(&memory.skipped[block / FAR_WORD_STEPS], 1u << block % FAR_WORD_STEPS);
        }
      });
    }
  }

  // A window's blocks. A place past the last repeats it.
  struct Hand {
    int first, step, count;

    FAR_DEVICE static int place(int slot) { return slot * kThreads + static_cast<int>(thread_index()); }
    FAR_DEVICE bool has(int slot) const { return place(slot) < count; }
    FAR_DEVICE int block(int slot) const { return first + smaller(place(slot), count - 1) * step; }

    template <class Body>
    FAR_DEVICE void for_each_slot(Body body) const {
      FAR_UNROLL for (int slot = 0; slot < kSlots; slot++) {
        if (slot * kThreads < count) body(slot);
      }
    }
  };

  // A rank is a distance, in the top 16 bits of a float, and then a place: so all differ, and the lowest is best.
  FAR_DEVICE void rank(Memory &memory, Hand hand, u32 (&ranks)[kSlots]) const {
    const i64 head = static_cast<i64>(rows_.head) * args_.key_blocks;
    float best[kClusters];
    FAR_UNROLL for (int c = 0; c < kClusters; c++) best[c] = kLowest;
    FAR_KEEP_LOOP for (int slot = 0; slot * kThreads < hand.count; slot += kAtOnce) {
      Vector<float, kClusters> logits[kAtOnce] = {};
      multiply(memory, hand, slot, logits);
      FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
        const float bonus = args_.block_bonuses[head + hand.block(slot + i)];
        FAR_UNROLL for (int c = 0; c < kClusters; c++) {
          logits[i][c] = logits[i][c] * args_.problem.score_scale + bonus;
          best[c] = fast_max(best[c], logits[i][c]);
        }
        memory.logits[hand.place(slot + i)] = logits[i];
      }
    }
    max_over_workgroup(memory, best);
    hand.for_each_slot([&](int slot) {
      const Vector<float, kClusters> logits = memory.logits[hand.place(slot)];
      u32 distance = bits_as<u32>(+kInfinity);
      FAR_UNROLL for (int c = 0; c < kClusters; c++) distance = smaller(distance, bits_as<u32>(best[c] - logits[c]));
      ranks[slot] = hand.has(slot) ? distance >> 16 << kPlaceBits | hand.place(slot) : ~0u;
    });
  }

  // The clusters' means, times those of the blocks in kAtOnce slots.
  FAR_DEVICE void multiply(const Memory &memory, Hand hand, int slot, Vector<float, kClusters> (&sums)[kAtOnce]) const {
    const char *means = args_.block_means + static_cast<i64>(rows_.head) * kChunks * args_.key_blocks * kChunkBytes;
    constexpr int kInFlight = 4;
    FAR_KEEP_LOOP for (int first = 0; first < kChunks; first += kInFlight) {
      Chunk keys[kInFlight][kAtOnce];
      FAR_UNROLL for (int n = 0; n < kInFlight * kAtOnce; n++) {
        const int index = (first + n / kAtOnce) * args_.key_blocks + hand.block(slot + n % kAtOnce);
        keys[n / kAtOnce][n % kAtOnce] = load_as<Chunk>(means + index * kChunkBytes);
      }
      FAR_UNROLL for (int chunk = 0; chunk < kInFlight; chunk++) {
        const int channel = fresh((first + chunk) * kElements);  // Or LLVM reads all of the rows' means first.
        FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
          FAR_UNROLL for (int n = 0; n < kElements * kClusters; n++) {
            sums[i][n % kClusters] += memory.row_means[channel + n / kClusters][n % kClusters] *
                                      chunk_element<kDtype>(keys[chunk][i], n / kClusters);
          }
          FAR_OPAQUE("v", sums[i]);
        }
      }
    }
  }

  FAR_DEVICE static void max_over_workgroup(Memory &memory, float (&values)[kClusters]) {
    FAR_UNROLL for (int c = 0; c < kClusters; c++) {
      FAR_UNROLL for (u32 lanes = 1; lanes < FAR_WAVE_SIZE; lanes *= 2) {
        values[c] = fast_max(values[c], from_lane_xor(values[c], lanes));
      }
      if (lane_index() == 0) memory.best[wave_index()][c] = values[c];
    }
    workgroup_barrier();
    FAR_UNROLL for (int i = 0; i < kWaves * kClusters; i++) {
      values[i % kClusters] = fast_max(values[i % kClusters], memory.best[i / kClusters][i % kClusters]);
    }
  }

  // The largest number below which at most `wanted` ranks lie, found a bit at a time.
  FAR_DEVICE static u32 limit_for(Memory &memory, Hand hand, const u32 (&ranks)[kSlots], int wanted) {
    u32 limit = 0;
    FAR_KEEP_LOOP for (int bit = 15 + kPlaceBits - 1; bit >= 0; bit--) {
      const u32 tried = limit | 1u << bit;
      int below = 0;
      hand.for_each_slot([&](int slot) { below += count_bits(ballot(ranks[slot] < tried)); });
      if (lane_index() == 0) memory.counts[bit % 2][wave_index()] = below;
      workgroup_barrier();
      below = 0;
      FAR_UNROLL for (int wave = 0; wave < kWaves; wave++) below += memory.counts[bit % 2][wave];
      if (below <= wanted) limit = tried;
      if (below == wanted) break;
    }
    return limit;
  }

  FAR_DEVICE void store_visits(const Memory &memory, int summary_steps) const {
    const far_kernel_visits &visits = args_.problem.visits;
    const int blocks = divide_up(keys_.count, FAR_SPARSE_KEYS);
    for (int first = 0; first < visits.tile_words * FAR_WORD_STEPS; first += kThreads) {
      const int step = first + static_cast<int>(thread_index()), block = step - summary_steps,
                word = step / FAR_WORD_STEPS;
      const bool is_visited =
          block < 0 ? memory.skipped[step] != 0
                    : block < blocks && (memory.skipped[block / FAR_WORD_STEPS] >> block % FAR_WORD_STEPS & 1) == 0;
      const far_visit_word bits = {ballot_word(is_visited), word < summary_steps ? memory.skipped[word] : 0};
      if (step % FAR_WORD_STEPS == 0 && word < visits.tile_words) visits.words[tile_ * visits.tile_words + word] = bits;
    }
  }

  const far_sparse_kernel_args &args_;
  const Side rows_;
  const far_order_extent keys_;
  const i64 tile_;
};

}  // namespace far
