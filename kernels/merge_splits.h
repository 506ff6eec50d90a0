// Finishes the rows whose keys were split across workgroups.
#pragma once

#include "softmax.h"
#include "work.h"

namespace far {

// Writes four channels of an output row, times `factor`.
template <Dtype kDtype>
FAR_DEVICE void store_channels(char *row, u32 channel, const Vector<float, 4> &out, float factor) {
  const Vector<float, 4> scaled = {out[0] * factor, out[1] * factor, out[2] * factor, out[3] * factor};
  if constexpr (kDtype == Dtype::fp32) {
    store_as(row + channel * sizeof(float), scaled);
  } else {
    store_as(row + channel * kHalfBytes,
             Vector<u32, 2>{pack<kDtype>(scaled[0], scaled[1]), pack<kDtype>(scaled[2], scaled[3])});
  }
}

// A few channels of one row, over some of its keys.
struct Partial {
  Vector<float, FAR_MERGE_CHANNELS> out;
  far_softmax_state state;

  FAR_DEVICE void absorb(const Partial &other, float logit_scale) {
    const float max = fast_max(state.max, other.state.max);
    const float ours = weight(state.max, max, logit_scale);
    const float theirs = weight(other.state.max, max, logit_scale);
    state = {max, state.sum * ours + other.state.sum * theirs};
    FAR_UNROLL for (int i = 0; i < FAR_MERGE_CHANNELS; i++) out[i] = out[i] * ours + other.out[i] * theirs;
  }
};

// An item is FAR_MERGE_CHANNELS channels of one row. Its splits are dealt out to merge_slices threads, whose results
// meet in shared memory. The order is fixed, so the result is repeatable.
template <Dtype kDtype>
FAR_DEVICE void merge_splits(const far_forward_kernel_args &args) {
  FAR_SHARED Partial slices[FAR_MERGE_THREADS];

  const u32 heads = args.key_heads * args.group;
  const u32 row_items = args.value_head_size / FAR_MERGE_CHANNELS;
  const u32 block_items = FAR_MERGE_THREADS / args.merge_slices;
  const u32 item = (args.first_block + block_index()) * block_items + thread_index() % block_items;
  const u32 slice = thread_index() / block_items;
  const u32 output = item / row_items;
  const u32 channel = item % row_items * FAR_MERGE_CHANNELS;
  const bool exists = output < args.batch * heads * args.query_length;

  await_previous_kernel();
  Partial merged = {{}, no_keys_yet()};
  if (exists) {
    _Pragma("unroll 4") for (int split = static_cast<int>(slice); split < args.splits; split += args.merge_slices) {
      const i64 index = static_cast<i64>(output) * args.splits + split;
      const auto out = load_as<decltype(merged.out)>(args.partial_out + index * args.value_head_size + channel);
      merged.absorb({out, args.partial_states[index]}, args.logit_scale);
    }
  }
  slices[thread_index()] = merged;
  workgroup_barrier();
  if (!exists || slice != 0) return;

  for (u32 other = thread_index() + block_items; other < FAR_MERGE_THREADS; other += block_items) {
    merged.absorb(slices[other], args.logit_scale);
  }

  store_channels<kDtype>(Row::of_output(args, output).in(args.out), channel, merged.out,
                         normaliser(args, merged.state));
  if (channel == 0) store_lse<kDtype>(args, output, merged.state);
}

}  // namespace far
