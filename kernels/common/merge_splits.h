// Finishes the rows whose keys were split across workgroups (split-K).
#pragma once

#include "common/finish_row.h"
#include "common/work.h"

namespace far {

// Writes four channels of an output row.
template <Dtype kDtype>
FAR_DEVICE void store_channels(char *row, u32 channel, const Vector<float, 4> &out) {
  if constexpr (kDtype == Dtype::fp32) {
    store_as(row + channel * sizeof(float), out);
  } else {
    store_as(row + channel * kHalfBytes, Vector<u32, 2>{pack<kDtype>(out[0], out[1]), pack<kDtype>(out[2], out[3])});
  }
}

// A few channels of one row, over some of its keys.
struct Partial {
  Vector<float, FAR_MERGE_CHANNELS> out;
  far_softmax_state state;
};

// Absorbs part(i) for i below `count`, which is at least 1. This kernel's time is all latency, so kAtOnce parts are
// read together, and weighed against one maximum.
template <int kAtOnce, class Part>
FAR_DEVICE Partial merge_parts(int count, float logit_scale, Part part) {
  Partial merged = {{}, no_keys_yet()};
  FAR_KEEP_LOOP for (int first = 0; first < count; first += kAtOnce) {
    Partial parts[kAtOnce];
    FAR_UNROLL for (int i = 0; i < kAtOnce; i++) parts[i] = part(smaller(first + i, count - 1));
    float max = merged.state.max;
    FAR_UNROLL for (int i = 0; i < kAtOnce; i++) max = fast_max(max, parts[i].state.max);

    const float shrink = weight(merged.state.max, max, logit_scale);
    merged.state = shrunk(merged.state, max, shrink);
    FAR_UNROLL for (int c = 0; c < FAR_MERGE_CHANNELS; c++) merged.out[c] *= shrink;
    FAR_UNROLL for (int i = 0; i < kAtOnce; i++) {
      if (first + i >= count) continue;
      const float factor = weight(parts[i].state.max, max, logit_scale);
      merged.state.sum += parts[i].state.sum * factor;
      merged.state.rounded_sum += parts[i].state.rounded_sum * factor;
      FAR_UNROLL for (int c = 0; c < FAR_MERGE_CHANNELS; c++) merged.out[c] += parts[i].out[c] * factor;
    }
  }
  return merged;
}

// Partial results number `index`, whose rows have `channels`.
FAR_DEVICE Partial load_partial(const far_forward_kernel_args &args, u32 index, u32 channels, u32 channel) {
  return {load_as<decltype(Partial::out)>(args.partial_out + (index * channels + channel)), args.partial_states[index]};
}

template <Dtype kDtype>
FAR_DEVICE void store_merged(const far_forward_kernel_args &args, char *row, int head, i64 output, u32 channel,
                             const Partial &merged) {
  const auto finished = finish_row<kDtype>(args, head, merged.state);
  const float factor = finished.output_scale(args);
  Vector<float, FAR_MERGE_CHANNELS> out;
  FAR_UNROLL for (int c = 0; c < FAR_MERGE_CHANNELS; c++) out[c] = fresh(merged.out[c] * factor);
  store_channels<kDtype>(row, channel, out);
  if (channel == 0) finished.store_lse(args, output);
  if constexpr (kDtype != Dtype::fp32) {
    if (!args.out_remainder) return;
    const auto pack_pair = finished.remainder_packer();
    store_as(remainder_row(args, output) + channel * kHalfBytes,
             Vector<u32, 2>{pack_pair(out[0], out[1]), pack_pair(out[2], out[3])});
  }
}

// An item is FAR_MERGE_CHANNELS channels of one row. Its splits are dealt out to merge_slices threads, whose results
// meet in LDS. The order is fixed, so the result is repeatable.
template <Dtype kDtype>
FAR_DEVICE void merge_splits(const far_forward_kernel_args &args) {
  FAR_LDS Partial slices[FAR_MERGE_THREADS];

  const u32 outputs = args.batch * args.key_heads * args.group * args.query_length;
  const u32 row_items = args.value_head_size / FAR_MERGE_CHANNELS;
  const u32 block_items = FAR_MERGE_THREADS / args.merge_slices;
  const u32 item = (args.first_block + block_index()) * block_items + thread_index() % block_items;
  const u32 slice = thread_index() / block_items;
  const u32 output = smaller(item / row_items, outputs - 1);
  const u32 channel = item % row_items * FAR_MERGE_CHANNELS;
  const int own_splits = divide_up(args.splits - slice, args.merge_slices);
  const Row row = Row::of_output(args, output);
  char *const destination = row.in(args.out);
  prefetch(destination + channel * kElementBytes<kDtype>);
  prefetch(args.partial_out + output * args.splits * args.value_head_size + channel);
  await_previous_kernel();

  Partial merged = merge_parts<FAR_SLICE_SPLITS>(own_splits, args.logit_scale, [&](int i) {
    return load_partial(args, output * args.splits + slice + i * args.merge_slices, args.value_head_size, channel);
  });
  if (args.merge_slices > 1) {
    slices[thread_index()] = merged;
    workgroup_barrier();
    if (slice != 0) return;
    merged = merge_parts<4>(args.merge_slices, args.logit_scale,
                            [&](int i) { return slices[thread_index() + i * block_items]; });
  }
  if (item / row_items < outputs) store_merged<kDtype>(args, destination, row.head, output, channel, merged);
}

}  // namespace far
