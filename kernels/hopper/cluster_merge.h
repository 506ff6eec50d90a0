// How the waves of a cluster add up their results without leaving the chip.
#pragma once

#include "common/merge_splits.h"
#include "hopper/cluster_memory.h"
#include "matrix/rounded_sums.h"

namespace far {

// The rows that one cluster has. With splits > 1, as many clusters in a row have the same, and the merge kernel
// finishes.
struct KeyHead {
  int batch, key_head, split;
  u32 group, rows;

  FAR_DEVICE KeyHead(const far_forward_kernel_args &args, u32 index)
      : batch(index / args.splits / args.key_heads),
        key_head(index / args.splits % args.key_heads),
        split(index % args.splits),
        group(args.group),
        rows(args.group * args.query_length) {}

  FAR_DEVICE Row row(u32 index) const {
    return {batch, static_cast<int>(index / group), static_cast<int>(key_head * group + index % group)};
  }
};

// An item is FAR_MERGE_CHANNELS channels of one row. Each workgroup merges its waves' parts of every item, and sends
// that to the item's owner; each owns an equal run of items. The order is fixed, so the result is repeatable.
template <class S, int kScratchBytes>
class ClusterMerge {
  static constexpr u32 kRowItems = S::kHeadSize / FAR_MERGE_CHANNELS;

  struct Inbox {
    Partial parts[FAR_BLOCK * kRowItems + FAR_LARGEST_CLUSTER];  // [sender, own items]
    Barrier arrived;
  };
  struct WaveResult {
    Vector<float, FAR_MERGE_CHANNELS> out[FAR_BLOCK][kRowItems + 2];  // Padded against bank conflicts.
    far_softmax_state states[FAR_BLOCK];
  };
  static_assert(sizeof(WaveResult) <= kScratchBytes && sizeof(Partial) == 2 * sizeof(Partial::out));

 public:
  static constexpr int kBytes = sizeof(Inbox);

  // Each wave has kScratchBytes of its own from `scratch`, once it calls `finish`.
  FAR_DEVICE ClusterMerge(const far_forward_kernel_args &args, const KeyHead &head, char *memory, char *scratch)
      : args_(args),
        head_(head),
        inbox_(*reinterpret_cast<Inbox *>(memory)),
        scratch_(scratch),
        items_(head.rows * kRowItems),
        run_(divide_up(items_, cluster_size())),
        first_item_(rank_in_cluster() * run_),
        own_items_(smaller(first_item_ + run_, items_) - smaller(first_item_, items_)) {}

  FAR_DEVICE void open() {
    if (thread_index() == 0) inbox_.arrived.start(1);
    if (thread_index() < head_.rows) prefetch(head_.row(thread_index()).in(args_.out));  // For its address translation.
    __syncwarp();
    announce_to_cluster();
  }

  FAR_DEVICE void finish(const Matrix::Block (&out)[S::kChannelBlocks],
                         const far_softmax_state (&states)[Matrix::kLaneRows]) {
    publish(out, states);
    workgroup_barrier();
    // Not in `open`: the whole wave executes `start`, so a barrier must follow it. Bytes that come sooner still count.
    if (thread_index() == 0) {
      inbox_.arrived.arrive_and_expect(own_items_ * cluster_size() * sizeof(Partial));
    }
    await_cluster();
    FAR_KEEP_LOOP for (u32 item = thread_index(); item < items_; item += S::kThreads) send(item);
    FAR_KEEP_LOOP for (u32 own = thread_index(); own < own_items_; own += S::kThreads) store(own);
  }

 private:
  FAR_DEVICE WaveResult &result_of(int wave) const {
    return *reinterpret_cast<WaveResult *>(scratch_ + wave * kScratchBytes);
  }

  FAR_DEVICE void publish(const Matrix::Block (&out)[S::kChannelBlocks],
                          const far_softmax_state (&states)[Matrix::kLaneRows]) {
    WaveResult &result = result_of(wave_index());
    FAR_UNROLL for (int r = 0; r < Matrix::kLaneRows; r++) {
      const far_softmax_state state = whole_row<S::kDtype>(states[r]);
      const u32 row = Matrix::query(r);
      if (row >= head_.rows) continue;
      if (Matrix::first_column() == 0) result.states[row] = state;
      float *const channels = &result.out[row][0][0] + Matrix::first_column();
      FAR_UNROLL for (int c = 0; c < S::kChannelBlocks; c++) {
        FAR_UNROLL for (int e = 2 * r; e < kLaneElements; e += 4) {
          store_as(channels + c * FAR_BLOCK + Matrix::column(e), Vector<float, 2>{out[c][e], out[c][e + 1]});
        }
      }
    }
  }

  FAR_DEVICE void send(u32 item) {
    const u32 row = item / kRowItems;
    const Partial merged = merge_parts<S::kWaves>(S::kWaves, args_.logit_scale, [&](int wave) {
      return Partial{result_of(wave).out[row][item % kRowItems], result_of(wave).states[row]};
    });
    const Sender sender(item / run_, inbox_.arrived);
    const Partial &place = inbox_.parts[rank_in_cluster() * run_ + item % run_];
    sender.send(&place.out, merged.out);
    sender.send(&place.state, {merged.state.max, merged.state.sum, merged.state.rounded_sum, 0.0f});  // And padding.
  }

  FAR_DEVICE void store(u32 own) {
    const u32 item = first_item_ + own, channel = item % kRowItems * FAR_MERGE_CHANNELS;
    const Row row = head_.row(item / kRowItems);
    char *const destination = row.in(args_.out);
    await_senders(inbox_.arrived);
    const Partial merged = merge_parts<4>(cluster_size(), args_.logit_scale,
                                          [&](int sender) { return inbox_.parts[sender * run_ + own]; });
    if (channel >= args_.value_head_size) return;
    if (args_.splits == 1) {
      store_merged<S::kDtype>(args_, destination, row.head, row.output_index(args_), channel, merged);
    } else {
      const u32 partial = row.output_index(args_) * args_.splits + head_.split;
      store_as(args_.partial_out + (partial * args_.value_head_size + channel), merged.out);
      if (channel == 0) args_.partial_states[partial] = merged.state;
    }
  }

  const far_forward_kernel_args &args_;
  const KeyHead &head_;
  Inbox &inbox_;
  char *const scratch_;
  const u32 items_, run_, first_item_, own_items_;
};

}  // namespace far
