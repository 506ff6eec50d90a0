// Writes new keys and values into a KV cache, and rotates them and the queries. Head sizes are run-time counts.
#include "common/entry.h"

#include "common/elements.h"
#include "common/work.h"

namespace far {

// Copies one row, with its first `rotary_size` channels rotated to `position`. Beyond the tables they become NaN.
FAR_DEVICE void copy_row(const far_append_kernel_args &args, char *to, const char *from, int channels, int rotary_size,
                         int position) {
  const int pairs = rotary_size / 2;
  const bool has_angles = position < args.rotary_positions;
  const i64 angles = has_angles ? static_cast<i64>(position) * pairs : 0;
  for (int channel = static_cast<int>(thread_index() % FAR_APPEND_LANES); channel < channels;
       channel += FAR_APPEND_LANES) {
    float value = load_element<kBuiltDtype>(from, channel);
    if (channel < rotary_size) {
      const bool second = args.rotary_interleaved ? channel % 2 != 0 : channel >= pairs;
      const int distance = args.rotary_interleaved ? 1 : pairs;
      const int pair = args.rotary_interleaved ? channel / 2 : second ? channel - pairs : channel;
      const float other = load_element<kBuiltDtype>(from, second ? channel - distance : channel + distance);
      value = value * load_element<kBuiltDtype>(args.rotary_cos, angles + pair) +
              (second ? other : -other) * load_element<kBuiltDtype>(args.rotary_sin, angles + pair);
      if (!has_angles) value = kNan;
    }
    store_element<kBuiltDtype>(to, channel, value);
  }
}

// A key with no slot is dropped, where it would land on some other sequence's. The forward pass then gives NaN.
FAR_DEVICE void append_key(const far_append_kernel_args &args, Row row) {
  const far_forward_kernel_args &problem = args.problem;
  const Sequence sequence = batched_sequence(problem, row.batch);
  if (!sequence.is_sound) return;
  const int key = cached_keys(problem, row.batch) + row.token;
  if (problem.sequences.block_table && !Pages(problem.sequences, row.batch).is_valid(key / FAR_BLOCK)) return;

  const auto slot = [&](const far_kernel_tensor &cache) {
    if (!problem.sequences.block_table) return Row{sequence.key_batch, key, row.head}.in(cache);
    const Pages pages(problem.sequences, row.batch);
    return Row{0, key % FAR_BLOCK, row.head}.in(cache) +
           pages.block_offset(key / FAR_BLOCK, cache.batch_stride, cache.token_stride);
  };
  copy_row(args, slot(problem.k), row.in(args.new_k), problem.head_size, args.rotary_size, key);
  copy_row(args, slot(problem.v), row.in(args.new_v), problem.value_head_size, 0, key);
}

// The rows of new_k come first, then those of q if it is rotated.
FAR_ENTRY(append, general, FAR_ROW_KERNEL_THREADS, far_append_kernel_args) {
  const far_forward_kernel_args &problem = args.problem;
  const u32 block = problem.first_block + block_index();
  const u32 index = block * (FAR_ROW_KERNEL_THREADS / FAR_APPEND_LANES) + thread_index() / FAR_APPEND_LANES;
  const u32 heads = problem.key_heads, tokens = problem.sequences.appended_keys;
  const u32 key_rows = problem.batch * tokens * heads;

  if (index < key_rows) {
    const u32 token = index / heads;
    append_key(args,
               {static_cast<int>(token / tokens), static_cast<int>(token % tokens), static_cast<int>(index % heads)});
  } else if (args.rotary_size > 0 && index - key_rows < problem.batch * heads * problem.group * problem.query_length) {
    const Row row = Row::of_output(problem, index - key_rows);
    const int position =
        clamped(cached_keys(problem, row.batch), 0, problem.key_length) + (args.queries_advance ? row.token : 0);
    copy_row(args, row.in(problem.out), row.in(problem.q), problem.head_size, args.rotary_size, position);
  }
}

}  // namespace far
