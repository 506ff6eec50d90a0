// The backward pass for every matrix unit, up to head size 256.
//
// One loop gives dQ and, on the transposed problem, dK and dV. So no two workgroups add to one number, and results are
// repeatable, at the price of finding the scores twice. A workgroup owns some rows of two operands, problem.q and the
// partner, and the rows of two others pass through shared memory. Operand 0 makes the scores, and operand 1 makes dP.
//
// With one role, a wave does all of that for its rows. With two, a pair of waves shares them: each holds one operand
// and half of the sums, which is as many registers as the forward pass takes, and they trade results.
#pragma once

#include "gradients/derivatives.h"
#include "matrix/wave_sums.h"

namespace far {

template <Dtype dtype, int head_size, far_backward_tile tile, Mode mode, bool transposed>
struct BackwardShape {
  static constexpr Dtype kDtype = dtype;
  static constexpr int kOperandBytes = kElementBytes<dtype>;
  static constexpr Mode kMode = mode;
  static constexpr bool kTransposed = transposed;
  static constexpr far_backward_tile kTile = tile;
  static constexpr int kThreads = tile.waves * FAR_WAVE_SIZE;
  static constexpr int kRoles = tile.roles;
  static constexpr int kReadAhead = tile.read_ahead;
  static constexpr bool kResidentQueries = tile.resident != 0;

  static constexpr int kHeadSize = head_size;
  static constexpr int kKeys = tile.passing;
  static constexpr int kQueryBlocks = tile.blocks;
  static constexpr int kKeyBlocks = kKeys / FAR_BLOCK;
  static constexpr int kChannelBlocks = kHeadSize / FAR_BLOCK;
  static constexpr int kRows = FAR_BACKWARD_ROWS(tile);

  // One wave's sums: of how many gradients, and how many blocks of channels in each.
  static constexpr int kGradients = transposed ? 2 / kRoles : 1;
  static constexpr int kSumBlocks = transposed ? kChannelBlocks : kChannelBlocks / kRoles;
  static_assert(tile.waves % 2 == 0 && (transposed || kChannelBlocks % kRoles == 0));

  FAR_DEVICE static int wave_in_role() { return wave_index() % (tile.waves / kRoles); }
  FAR_DEVICE static int first_row() { return wave_in_role() * kQueryBlocks * FAR_BLOCK; }
};

// A lane's elements of WaveScores, as Derivatives wants them.
template <class S>
struct WaveLayout {
  static constexpr int kBlockColumns = kLaneElements / Matrix::kLaneRows;
  static constexpr int kRows = S::kQueryBlocks * Matrix::kLaneRows;
  static constexpr int kColumns = S::kKeyBlocks * kBlockColumns;

  FAR_DEVICE static constexpr int element(int r, int c) {
    return (c % kBlockColumns / 2 * Matrix::kLaneRows + r % Matrix::kLaneRows) * 2 + c % 2;
  }
  FAR_DEVICE static int row_index(int r) {
    return WaveScores<S>::row_index(r / Matrix::kLaneRows, r % Matrix::kLaneRows);
  }
  FAR_DEVICE static float row_sum(float value) { return Matrix::row_sum(value); }
  FAR_DEVICE static int first_column() { return Matrix::first_column(); }
  FAR_DEVICE static constexpr int column(int c) {
    return c / kBlockColumns * FAR_BLOCK + Matrix::column(element(0, c));
  }

  template <class Scores>
  FAR_DEVICE static float get(const Scores &scores, int r, int c) {
    return scores[r / Matrix::kLaneRows][c / kBlockColumns][element(r, c)];
  }
  template <class Scores>
  FAR_DEVICE static void set(Scores &scores, int r, int c, float value) {
    scores[r / Matrix::kLaneRows][c / kBlockColumns][element(r, c)] = value;
  }
};

template <class S>
class BackwardLoop {
  using Passing = Matrix::TwoWayTile<S::kOperandBytes, S::kKeys, S::kHeadSize,
                                     S::kThreads / 2>;  // Half of the waves stage each operand.
  using Own = Matrix::WaveQueries<S>;
  using Scores = WaveScores<S>::Scores;
  using Sums = WaveSums<S>;
  using Layout = WaveLayout<S>;
  using Arithmetic = Derivatives<S, Layout>;
  using Operand = Matrix::Operand;
  using Quad = Vector<float, 4>;

 public:
  using Args = far_backward_kernel_args;

  FAR_DEVICE BackwardLoop(const Args &args, const Work<S> &work)
      : args_(args),
        work_(work),
        head_size_(args.problem.head_size),
        value_head_size_(args.problem.value_head_size),
        steps_(args, work),
        half_(uniform_in_wave(thread_index() / (S::kThreads / 2))),
        staged_(either(half_, args.problem.k, args.problem.v)),
        wave_(args.problem, work),
        derivatives_(args, work, memory()) {}

  FAR_DEVICE void run() {
    fetch_own();
    if (steps_.has(steps_.first())) fetch(steps_.first());
    FAR_UNROLL for (int i = 0; i < kOwnOperands; i++) own_[i].finish(own_memory(own_operand(i)));

    for (Step step = steps_.first(); steps_.has(step); step = steps_.after(step)) {
      publish();
      fetch_if<Moment::start>(step);
      if constexpr (S::kRoles == 1) {
        work_alone(step);
      } else {
        work_in_pairs(step);
      }
    }
    if constexpr (!Matrix::kFetchesIntoRegisters) passing_.commit_rows(nullptr);  // The last step's empty fetch.
    if constexpr (!S::kTransposed) subtract_residues();
    FAR_UNROLL for (int i = 0; i < S::kGradients; i++) store(sums_[i], S::kRoles == 1 ? i : paired_gradient());
  }

 private:
  FAR_DEVICE void work_alone(Step step) {
    Scores differences;
    const bool with_care = derivatives_.needs_care(step);
    if constexpr (S::kTransposed && !has_options(S::kMode)) {  // A sole key's dP - delta must be at hand.
      multiply(differences, 1);
      fetch_if<Moment::after_first_product>(step);
      multiply(wave_.scores, 0);
      fetch_if<Moment::after_second_product>(step);
      derivatives_.subtract_deltas(differences, step);
      derivatives_.prepare_if_plain(wave_, step, with_care,
                                    [&](int r, int c) { Layout::set(differences, r, c, 0.0f); });
    } else {
      multiply(wave_.scores, 0);
      fetch_if<Moment::after_first_product>(step);
      prepare_for_queries(step, with_care);
      multiply(differences, 1);
      fetch_if<Moment::after_second_product>(step);
      derivatives_.subtract_deltas(differences, step);
    }
    if constexpr (S::kTransposed) {
      derivatives_.weigh(wave_, differences, step, with_care);
    } else {
      Scores slopes;
      weigh_without_slopes(differences, slopes, step, with_care);
      residues_.add(differences);
      apply_slopes(differences, slopes);
    }

    fetch_if<Moment::before_sums>(step);
    if constexpr (Passing::kBuffers == 1) workgroup_barrier();
    if constexpr (S::kTransposed) {
      derivatives_.make_value_weights(wave_.scores, step);
      accumulate(sums_[1], wave_.scores, 1);
    }
    accumulate(sums_[0], differences, 0);
  }

  // Role 0 finds P, and role 1 finds dP - delta. For dQ both need the product, and take half of the channels each.
  // In the transposed problem role 0 goes on to dV, and role 1 to dK.
  FAR_DEVICE void work_in_pairs(Step step) {
    Scores &values = wave_.scores;
    Scores slopes;  // Role 0's, for dQ.
    const bool with_care = derivatives_.needs_care(step);
    multiply(values, 0);
    if (half_ == 0) {
      Scores factors;
      for_each_quad(
          [&](int q, int k, int e, int) { FAR_UNROLL for (int i = 0; i < 4; i++) factors[q][k][e + i] = 1.0f; });
      if constexpr (S::kTransposed) {
        derivatives_.prepare_if_plain(wave_, step, with_care, [](int, int) {});
        derivatives_.weigh(wave_, factors, step, with_care);
        send(factors);
        if (!has_options(S::kMode) && with_care) {  // Once more, which keeps the branch behind the usual stores.
          derivatives_.settle_sole_keys(values, factors);
          send(factors);
        }
        derivatives_.make_value_weights(values, step);
      } else {
        prepare_for_queries(step, with_care);
        weigh_without_slopes(factors, slopes, step, with_care);
        for_each_quad([&](int q, int k, int, int) { values[q][k] = factors[q][k]; });
        apply_slopes(factors, slopes);
        send(factors);
      }
    } else {
      derivatives_.subtract_deltas(values, step);
      if constexpr (!S::kTransposed) send(values);
    }

    fetch_if<Moment::before_sums>(step);
    workgroup_barrier();
    if (!S::kTransposed || half_ == 1) multiply_by_received(values);
    if constexpr (!S::kTransposed) {
      residues_.add(values);
      if (has_options(S::kMode) && half_ == 0) apply_slopes(values, slopes);
    }
    accumulate(sums_[0], values, paired_gradient());
  }

  // dQ has no other use for P than dS, so there a sole key may as well be hidden.
  FAR_DEVICE void prepare_for_queries(Step step, bool with_care) {
    derivatives_.prepare_if_plain(wave_, step, with_care,
                                  [&](int r, int c) { Layout::set(wave_.scores, r, c, -kInfinity); });
  }

  // ---- The residues of dQ, which are sums of dS before a softcap's slope ----

  FAR_DEVICE void weigh_without_slopes(Scores &factors, Scores &slopes, Step step, bool with_care) {
    derivatives_.weigh(wave_, factors, step, with_care,
                       [&](int r, int c, float slope) { Layout::set(slopes, r, c, slope); });
    if (!derivatives_.is_capped()) return;
    FAR_OPTIONAL_BRANCH();
    residues_.add_slopes(wave_.scores, slopes);
  }

  FAR_DEVICE void apply_slopes(Scores &values, const Scores &slopes) const {
    if (!derivatives_.is_capped()) return;
    FAR_OPTIONAL_BRANCH();
    for_each_quad([&](int q, int k, int e, int) {
      FAR_UNROLL for (int i = 0; i < 4; i++) values[q][k][e + i] *= slopes[q][k][e + i];
    });
  }

  FAR_DEVICE void subtract_residues() {
    if (!args_.key_centres) return;
    Quad excess = {};
    static_assert(Layout::kRows <= 4);
    FAR_UNROLL for (int r = 0; r < Layout::kRows; r++) excess[r] = residues_.excess(args_, work_, r);
    if (S::kRoles == 2 && derivatives_.is_capped()) {  // Role 1 has seen dS only with the slope.
      workgroup_barrier();
      if (half_ == 0) store_as(slot(0), excess);
      workgroup_barrier();
      excess = load_as<Quad>(slot(0));
    }
    wave_.for_each_row([&](int q, int r) {
      sums_[0].subtract(q, r, excess[q * Matrix::kLaneRows + r], residues_.centre(args_, work_), first_channel(),
                        head_size_);
    });
  }

  static constexpr int kOwnOperands = 2 / S::kRoles;
  FAR_DEVICE int own_operand(int i) const { return S::kRoles == 1 ? i : half_; }
  FAR_DEVICE int paired_gradient() const { return S::kTransposed ? 1 - half_ : 0; }
  FAR_DEVICE int first_channel() const { return S::kRoles == 1 || S::kTransposed ? 0 : half_ * (S::kHeadSize / 2); }
  FAR_DEVICE int channels(int operand) const { return operand == 0 ? head_size_ : value_head_size_; }

  // A reference that is chosen at run time would send the kernel's arguments to scratch.
  FAR_DEVICE static far_kernel_tensor either(int which, far_kernel_tensor first, far_kernel_tensor second) {
    return {which == 0 ? first.data : second.data, which == 0 ? first.batch_stride : second.batch_stride,
            which == 0 ? first.token_stride : second.token_stride, which == 0 ? first.head_stride : second.head_stride};
  }

  // ---- Products ----

  // The wave's i-th own operand times the passing one.
  FAR_DEVICE void multiply(Scores &result, int i) {
    const char *own = own_memory(own_operand(i)), *passing = passing_memory(buffer_, own_operand(i));
    Operand rows[S::kQueryBlocks];
    pipeline<S::kChannelBlocks, S::kKeyBlocks, S::kReadAhead>(
        [&](int c, int k) { return Passing::key_operand(passing, k, c); },
        [&](int c, int k, const Operand &columns) {
          FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
            if (k == 0) rows[q] = own_[i].operand(own, q, c);
            result[q][k] = Matrix::multiply_add<S::kDtype>(rows[q], columns, c == 0 ? Matrix::Block{} : result[q][k]);
          }
        });
    finish_product(result);
  }

  // Gradient `which` takes passing operand `which`.
  FAR_DEVICE void accumulate(Sums &sums, Scores &weights, int which) {
    sums.admit(weights);
    const char *passing = passing_memory(buffer_, which) + Passing::channel_offset(first_channel());
    Operand rows[S::kQueryBlocks];
    pipeline<S::kKeyBlocks, S::kSumBlocks, S::kReadAhead>(
        [&](int k, int c) { return Passing::operand(passing, k, c); },
        [&](int k, int c, const Operand &columns) {
          FAR_UNROLL for (int q = 0; q < S::kQueryBlocks; q++) {
            if (c == 0) rows[q] = Matrix::weight_operand<S::kDtype>(weights[q][k]);
            sums.blocks[q][c] = Matrix::multiply_add<S::kDtype>(rows[q], columns, sums.blocks[q][c]);
          }
        });
    finish_product(sums.blocks);
  }

  FAR_DEVICE void store(const Sums &sums, int which) {
    const far_kernel_tensor gradient = either(which, args_.gradients[0], args_.gradients[1]);
    wave_.for_each_row([&](int q, int r) {
      const float scale = derivatives_.gradient_scale(which) * sums.unit(q, r);
      const int index = fresh(wave_.row_index(q, r));
      const int columns = work_.has_row(index) ? channels(which) - first_channel() : 0;
      if (S::kTransposed && args_.problem.splits > 1) {
        float *row = partial_gradient(args_.problem, work_.row(index).output_index(args_.problem), work_.split, which);
        // Each block as a row of its own, or LLVM holds the lane's channel in each through the loop.
        FAR_UNROLL for (int c = 0; c < S::kSumBlocks; c++) {
          store_floats(row + c * FAR_BLOCK, 0, sums.blocks[q][c], r, columns - c * FAR_BLOCK, scale);
        }
        return;
      }
      char *row = work_.row(index).in(gradient) + first_channel() * kHalfBytes;
      FAR_UNROLL for (int c = 0; c < S::kSumBlocks; c++) {
        Matrix::store_row(row + c * FAR_BLOCK * kHalfBytes, sums.blocks[q][c], r, columns - c * FAR_BLOCK,
                          [&](float a, float b) { return pack<S::kDtype>(a * scale, b * scale); });
      }
    });
  }

  // ---- Trading within a pair, whose lanes hold the same elements ----

  // body(q, k, first of four elements, their offset from the lane's slot)
  template <class Body>
  FAR_DEVICE static void for_each_quad(Body body) {
    constexpr int kBlockQuads = kLaneElements / 4;
    FAR_UNROLL for (int i = 0; i < S::kKeyBlocks * S::kQueryBlocks * kBlockQuads; i++) {
      const int block = i / kBlockQuads;
      body(block % S::kQueryBlocks, block / S::kQueryBlocks, i % kBlockQuads * 4, i * (S::kThreads / 2) * sizeof(Quad));
    }
  }

  FAR_DEVICE static char *slot(int sender) {
    return memory() + kTradeOffset + sender * kSenderBytes + thread_index() % (S::kThreads / 2) * sizeof(Quad);
  }

  FAR_DEVICE void send(const Scores &values) {
    for_each_quad([&](int q, int k, int e, int offset) {
      const Matrix::Block &block = values[q][k];
      store_as(slot(S::kTransposed ? 0 : half_) + offset, Quad{block[e], block[e + 1], block[e + 2], block[e + 3]});
    });
  }

  FAR_DEVICE void multiply_by_received(Scores &values) {
    for_each_quad([&](int q, int k, int e, int offset) {
      const Quad quad = load_as<Quad>(slot(S::kTransposed ? 0 : 1 - half_) + offset);
      FAR_UNROLL for (int i = 0; i < 4; i++) values[q][k][e + i] *= quad[i];
    });
  }

  // ---- Staging ----

  FAR_DEVICE void fetch_own() {
    FAR_UNROLL for (int i = 0; i < kOwnOperands; i++) {
      const int operand = own_operand(i);
      const far_kernel_tensor tensor = either(operand, args_.problem.q, args_.partner);
      wave_.for_each_row([&](int q, int r) {
        own_[i].fetch(own_memory(operand), q, r, work_.row(wave_.row_index(q, r)).in(tensor), channels(operand));
      });
    }
  }

  FAR_DEVICE void fetch(Step step) {
    derivatives_.fetch(step);
    passing_.fetch(passing_memory(next_buffer(), half_),
                   work_.key_rows(staged_, step.head, step.key, S::kKeys, 0, channels(half_) * S::kOperandBytes));
  }

  // When a step fetches the next. A fetch into registers comes first, unless a wait for a mask's loads would drain it.
  // Copies hide their addresses' arithmetic among the products, and cost role 1 nothing while it waits for role 0.
  enum class Moment { start, after_first_product, after_second_product, before_sums };
  static constexpr Moment kFetchMoment = Matrix::kFetchesIntoRegisters
                                             ? (has_options(S::kMode) ? Moment::before_sums : Moment::start)
                                         : S::kRoles == 2     ? Moment::before_sums
                                         : S::kHeadSize <= 80 ? Moment::after_second_product
                                                              : Moment::after_first_product;

  // Copies can fetch no rows, which spares the branch that would part them from the products.
  template <Moment kNow>
  FAR_DEVICE void fetch_if(Step step) {
    if constexpr (kNow == kFetchMoment) {
      passing_.forget();
      const Step next = steps_.after(step);
      if constexpr (!Matrix::kFetchesIntoRegisters) {
        fetch({next.head, smaller(next.key, work_.key_end)});
      } else if (steps_.has(next)) {
        fetch(next);
      }
    }
  }

  // This barrier also says that the columns are free. With one buffer, the step's second barrier publishes them.
  FAR_DEVICE void publish() {
    buffer_ = next_buffer();
    passing_.commit_rows(passing_memory(buffer_, half_));
    derivatives_.commit();
    workgroup_barrier();
    if (S::kTransposed || half_ == 0) passing_.commit_columns(passing_memory(buffer_, half_));
  }

  // The facts, the buffers, the trades and the own rows. Own rows that move to registers before the first barrier lie
  // over what is not written until then.
  static constexpr int kBufferBytes = Passing::kBytes + (S::kTransposed ? Passing::kBytes : Passing::kRowBytes);
  static constexpr int kSenderBytes = S::kRows * S::kKeys * sizeof(float);
  static constexpr int kTradeOffset = Arithmetic::kBytes + Passing::kBuffers * kBufferBytes;
  static constexpr int kTradeEnd = kTradeOffset + (S::kRoles - 1) * (S::kTransposed ? 1 : 2) * kSenderBytes;
  static constexpr int kOwnOffset = S::kResidentQueries ? Arithmetic::kBytes + kBufferBytes : kTradeEnd;

  FAR_DEVICE static char *memory() {
    return shared_memory<FAR_LARGER(kTradeEnd, kOwnOffset + 2 * Own::kBytes),
                         FAR_NVIDIA_BACKWARD_SHARED_BYTES(S::kHeadSize, S::kTile, S::kTransposed)>();
  }
  FAR_DEVICE static char *own_memory(int operand) { return memory() + kOwnOffset + operand * Own::kBytes; }
  FAR_DEVICE static char *passing_memory(int buffer, int operand) {
    return memory() + Arithmetic::kBytes + buffer * kBufferBytes + operand * Passing::kBytes;
  }
  FAR_DEVICE int next_buffer() const { return Passing::kBuffers == 1 ? 0 : 1 - buffer_; }

  const Args &args_;
  const Work<S> work_;
  Held<int> head_size_, value_head_size_;
  const Steps<S> steps_;
  const int half_;  // Of the workgroup: the operand that this wave stages, and with two roles its role.
  const far_kernel_tensor staged_;
  WaveScores<S> wave_;
  Arithmetic derivatives_;
  Residues<S, Layout> residues_;
  Own own_[kOwnOperands];
  Passing passing_;
  Sums sums_[S::kGradients];
  int buffer_ = Passing::kBuffers - 1;
};

}  // namespace far
