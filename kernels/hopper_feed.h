// How Hopper's loop gets its operands. The first warpgroup only starts copies, each as soon as its buffer is free: one
// wave chooses the pieces and fetches Q, one fetches K and one V. The other warpgroups, the consumers, compute.
#pragma once

#include "arch/hopper.h"
#include "hopper_schedule.h"

namespace far {

// A place in a ring of buffers, and how often the ring has been gone round.
template <int kCount>
struct Turn {
  u32 slot = 0, lap = 0;

  FAR_DEVICE void advance() {
    if (++slot == kCount) slot = 0, lap++;
  }
};

template <int kCount>
class Ring {
 public:
  FAR_DEVICE void start(int consumer_waves) {
    FAR_UNROLL for (int i = 0; i < kCount; i++) {
      filled_[i].start(1);
      freed_[i].start(consumer_waves);
    }
  }

  // For the thread that fills a buffer: the barrier that its copies report to.
  FAR_DEVICE Barrier &reserve(Turn<kCount> turn, int bytes) {
    freed_[turn.slot].wait(turn.lap - 1);
    filled_[turn.slot].arrive_and_expect(bytes);
    return filled_[turn.slot];
  }

  // For all consumers.
  FAR_DEVICE void await(Turn<kCount> turn) { filled_[turn.slot].wait(turn.lap); }
  FAR_DEVICE void release(Turn<kCount> turn) {
    if (lane_index() == 0) freed_[turn.slot].arrive();
  }

 private:
  Barrier filled_[kCount], freed_[kCount];
};

// The workgroup's shared memory.
template <class S>
class Feed {
  // A piece is chosen when the one before it has its buffer of Q, which leaves at most two older ones in use.
  static constexpr int kPieces = 4;
  // How many steps before the end of a piece's K the next is chosen: late, so that free workgroups claim first.
  static constexpr int kNotice = 3;

 public:
  using Queries = Panels<S::kRows, S::kHeadSize>;
  using Keys = Panels<S::kKeys, S::kHeadSize>;

  char queries[S::kQueryBuffers][Queries::kBytes], keys[S::kStages][Keys::kBytes], values[S::kStages][Keys::kBytes];
  Ring<S::kQueryBuffers> query_ring;
  Ring<S::kStages> key_ring, value_ring;

  // For all threads.
  FAR_DEVICE static Feed &start(const far_hopper_kernel_args &args) {
    static_assert(sizeof(Feed) <= FAR_HOPPER_SHARED_BYTES(S::kHeadSize, S::kTile));
    static_assert(FAR_HOPPER_SHARED_BYTES(S::kHeadSize, S::kTile) <= 227 * 1024);
    extern __shared__ __align__(1024) char panels[];  // The swizzle works on addresses.
    Feed &feed = *reinterpret_cast<Feed *>(panels);
    if (thread_index() < 4) prefetch_map((&args.q)[thread_index()]);
    if (thread_index() == FAR_WAVE_SIZE) {
      feed.query_ring.start(S::kConsumers * kGroupWaves);
      feed.key_ring.start(S::kConsumers * kGroupWaves);
      feed.value_ring.start(S::kConsumers * kGroupWaves);
      FAR_UNROLL for (int i = 0; i < kPieces; i++) feed.chosen_[i].start(1);
      feed.wanted_.start(1);
      fence_shared_writes();
    }
    workgroup_barrier();
    return feed;
  }

  FAR_DEVICE const far_piece &piece(u32 number) const { return pieces_[number % kPieces]; }
  FAR_DEVICE bool await_piece(u32 number) {
    chosen_[number % kPieces].wait(number / kPieces);
    return piece(number).partial != FAR_NO_PIECE;
  }

  // For the first warpgroup.
  FAR_DEVICE void produce(const far_hopper_kernel_args &args) {
    const int wave = agreed(wave_index());
    if (lane_index() != 0) return;
    if (wave == 0) {
      choose_pieces(args);
    } else if (wave < 3) {
      fetch_steps(args, wave == 1);
    }
  }

 private:
  FAR_DEVICE void choose_pieces(const far_hopper_kernel_args &args) {
    Schedule<S> schedule(args);
    Turn<S::kQueryBuffers> turn;
    for (u32 number = 0;; number++, turn.advance()) {
      const far_piece next = pieces_[number % kPieces] = schedule.next();
      chosen_[number % kPieces].arrive();
      if (next.partial == FAR_NO_PIECE) return;
      const Corner corner(next.batch, next.head, next.token, next.token_end, args.problem.query_length);
      Queries::load(queries[turn.slot], args.q, corner, query_ring.reserve(turn, Queries::kBytes));
      wanted_.wait(number);
    }
  }

  FAR_DEVICE void fetch_steps(const far_hopper_kernel_args &args, bool of_keys) {
    Ring<S::kStages> &ring = of_keys ? key_ring : value_ring;
    Turn<S::kStages> turn;
    for (u32 number = 0; await_piece(number); number++) {
      const far_piece &now = piece(number);
      Corner corner(now.key_batch, now.key_head, now.first_key + now.key_begin, now.first_key + now.key_end,
                    args.problem.key_length);
      const int steps = larger(divide_up(now.key_end - now.key_begin, S::kKeys), 1);
      FAR_KEEP_LOOP for (int left = steps; left > 0; left--, turn.advance(), corner.distance += S::kKeys) {
        Keys::load((of_keys ? keys : values)[turn.slot], of_keys ? args.k : args.v, corner,
                   ring.reserve(turn, Keys::kBytes));
        if (of_keys && left == smaller(steps, kNotice)) wanted_.arrive();
      }
    }
  }

  Barrier chosen_[kPieces], wanted_;
  far_piece pieces_[kPieces];
};

}  // namespace far
