// How Hopper's loops get their operands. The first warpgroup, the producer, only fetches by TMA, each buffer as soon as
// it is free: one wave chooses the pieces and fetches their stationary rows, two fetch the streamed rows, K's and V's,
// and one fetches the scalars that go with those. The other warpgroups, the consumers, compute.
#pragma once

#include "hopper/wgmma.h"

#include "hopper/schedule.h"  // After the primitives, which a test on the host replaces.

namespace far {

// A place in a ring of buffers, and how often the ring has been gone round.
template <int kCount>
struct Turn {
  u32 slot = 0, lap = 0;

  FAR_DEVICE static Turn of_use(u32 number) { return {number % kCount, number / kCount}; }

  FAR_DEVICE void advance() {
    if (++slot == kCount) slot = 0, lap++;
  }
};

// Each thread that has touched a buffer arrives itself: compute-sanitizer does not follow an order through __syncwarp.
// Where only copies and products touch it, one lane speaks for its wave.
template <int kCount>
class Ring {
 public:
  // For a whole wave.
  FAR_DEVICE void start(int writers, int readers) {
    if (lane_index() >= kCount) return;
    filled_[lane_index()].start(writers);
    freed_[lane_index()].start(readers);
  }

  // For writers: the barrier that they report to.
  FAR_DEVICE Barrier &reserve(Turn<kCount> turn) {
    freed_[turn.slot].wait(turn.lap - 1);
    return filled_[turn.slot];
  }

  // For readers.
  FAR_DEVICE void await(Turn<kCount> turn) { filled_[turn.slot].wait(turn.lap); }
  FAR_DEVICE void release(Turn<kCount> turn) { freed_[turn.slot].arrive(); }
  FAR_DEVICE void release_for_wave(Turn<kCount> turn) {
    if (lane_index() == 0) release(turn);
  }

 private:
  Barrier filled_[kCount], freed_[kCount];
};

// The workgroup's shared memory. S::Scalars says which scalars go with each streamed row.
template <class S>
class Feed {
  static constexpr int kPieces = 4;  // That may be known at once.
  // How many steps before the end of a piece the next is chosen: late, so that free workgroups claim first.
  static constexpr int kNotice = 3;

  using Scalars = S::Scalars;

 public:
  using Stationary = Panels<S::kRows, S::kHeadSize>;
  using Streamed = Panels<S::kKeys, S::kHeadSize>;

  char stationary[S::kStationaryBuffers][S::kStationaryOperands][Stationary::kBytes];
  char streamed[2][S::kStages][Streamed::kBytes];
  float scalars[S::kStages][Scalars::kCount][S::kKeys];
  Ring<S::kStationaryBuffers> stationary_ring;
  Ring<S::kStages> streamed_rings[2], scalar_ring;

  // For all threads.
  FAR_DEVICE static Feed &start(const far_hopper_kernel_args &args) {
    constexpr int kRequested = FAR_HOPPER_LDS_BYTES(S::kHeadSize, S::kTile, S::kStationaryOperands);
    static_assert(sizeof(Feed) <= kRequested && kRequested <= 227 * 1024);
    extern __shared__ __align__(1024) char panels[];  // The swizzle works on addresses.
    Feed &feed = *reinterpret_cast<Feed *>(panels);

    constexpr int kConsumerThreads = S::kConsumers * FAR_WARPGROUP_THREADS;
    if (thread_index() < S::kMaps) prefetch_map(args.maps[thread_index()]);
    if (wave_index() == 1) {
      feed.stationary_ring.start(1, kConsumerThreads);
      FAR_UNROLL for (int i = 0; i < 2; i++) feed.streamed_rings[i].start(1, kConsumerThreads / FAR_WAVE_SIZE);
      feed.scalar_ring.start(FAR_WAVE_SIZE, kConsumerThreads);
      feed.piece_ring_.start(1, kConsumerThreads + 2 + (Scalars::exist(args) ? FAR_WAVE_SIZE : 0));
      if (lane_index() == 0) feed.wanted_.start(1);
      fence_shared_writes();
    }
    workgroup_barrier();
    return feed;
  }

  FAR_DEVICE const far_piece &piece(u32 number) const { return pieces_[number % kPieces]; }
  FAR_DEVICE bool await_piece(u32 number) {
    piece_ring_.await(Turn<kPieces>::of_use(number));
    return piece(number).partial != FAR_NO_PIECE;
  }
  FAR_DEVICE void release_piece(u32 number) { piece_ring_.release(Turn<kPieces>::of_use(number)); }

  // For the first warpgroup.
  FAR_DEVICE void produce(const far_hopper_kernel_args &args, int wave) {
    if (wave == 3) {
      if (Scalars::exist(args)) fetch_scalars(args);
    } else if (elects_this_lane()) {
      if (wave == 0) {
        choose_pieces(args);
      } else {
        fetch_streamed(args, wave - 1);
      }
    }
  }

 private:
  FAR_DEVICE void choose_pieces(const far_hopper_kernel_args &args) {
    Schedule<S> schedule(args);
    for (u32 number = 0;; number++) {
      const far_piece next = schedule.next();
      Barrier &chosen = piece_ring_.reserve(Turn<kPieces>::of_use(number));
      pieces_[number % kPieces] = next;
      chosen.arrive();
      if (next.partial == FAR_NO_PIECE) return;

      const auto corner = [&](int i) {
        return Corner(args, i == 0 ? FAR_MAP_Q : FAR_MAP_DP_OPERAND, next.batch, next.head, next.token, next.token_end);
      };
      if (number >= S::kStationaryBuffers) Stationary::prefetch(corner(0));  // While the buffer is busy.
      const auto turn = Turn<S::kStationaryBuffers>::of_use(number);
      Barrier &filled = stationary_ring.reserve(turn);
      filled.arrive_and_expect(S::kStationaryOperands * Stationary::kBytes);
      FAR_UNROLL for (int i = 0; i < S::kStationaryOperands; i++)
          Stationary::load(stationary[turn.slot][i], corner(i), filled);
      wanted_.wait(number);
    }
  }

  // body(piece, head, key, turn, whether the next piece is due)
  template <class Body>
  FAR_DEVICE void for_each_step(const far_hopper_kernel_args &args, Body body) {
    const int heads = S::kIsDkDv ? args.streamed_heads : 1;
    Turn<S::kStages> turn;
    for (u32 number = 0; await_piece(number); number++) {
      const far_piece now = piece(number);
      release_piece(number);
      const int steps = larger(divide_up(now.key_end - now.key_begin, S::kKeys), 1);
      FAR_KEEP_LOOP for (int head = 0; head < heads; head++) {
        FAR_KEEP_LOOP for (int step = 0; step < steps; step++, turn.advance()) {
          body(now, now.key_head * heads + head, now.key_begin + step * S::kKeys, turn,
               head == heads - 1 && step == larger(steps - kNotice, 0));
        }
      }
    }
  }

  FAR_DEVICE void fetch_streamed(const far_hopper_kernel_args &args, int operand) {
    for_each_step(args, [&](const far_piece &now, int head, int key, Turn<S::kStages> turn, bool is_due) {
      Barrier &filled = streamed_rings[operand].reserve(turn);
      filled.arrive_and_expect(Streamed::kBytes);
      const Corner corner(args, FAR_MAP_K + operand, now.key_batch, head, now.first_key + key,
                          now.first_key + now.key_end);
      Streamed::load(streamed[operand][turn.slot], corner, filled);
      if (is_due && operand == 0) wanted_.arrive();
    });
  }

  // A row past the end, which is masked anyway, gets the last one's.
  FAR_DEVICE void fetch_scalars(const far_hopper_kernel_args &args) {
    constexpr int kLaneRows = divide_up(S::kKeys, FAR_WAVE_SIZE);
    for_each_step(args, [&](const far_piece &now, int head, int key, Turn<S::kStages> turn, bool) {
      Vector<float, Scalars::kCount> found[kLaneRows] = {};
      const auto row = [](int i) { return smaller<int>(i * FAR_WAVE_SIZE + lane_index(), S::kKeys - 1); };
      if (now.key_end > 0)
        Scalars::find(args, now, head, found, [&](int i) { return smaller(key + row(i), now.key_end - 1); });
      Barrier &filled = scalar_ring.reserve(turn);
      FAR_UNROLL for (int i = 0; i < kLaneRows * Scalars::kCount; i++) {
        scalars[turn.slot][i % Scalars::kCount][row(i / Scalars::kCount)] =
            found[i / Scalars::kCount][i % Scalars::kCount];
      }
      filled.arrive();
    });
  }

  Ring<kPieces> piece_ring_;
  Barrier wanted_;
  far_piece pieces_[kPieces];
};

}  // namespace far
