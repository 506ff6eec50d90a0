// How a pair of specialised waves exchanges blocks of scores through LDS. The waves are in different halves of the
// workgroup, and their lanes hold the same elements. A barrier must pass between a store and the other's load.
#pragma once

#include "matrix/backward_shape.h"

namespace far {

template <BackwardLoopShape S>
struct WaveExchange {
  using Scores = WaveScores<S>::Scores;
  using Quad = Vector<float, 4>;

  static constexpr int kSenderBytes = S::kRows * S::kColumns * sizeof(float);
  static constexpr int kBytes = (S::kRowWaves - 1) * (S::kIsDkDv ? 1 : 2) * kSenderBytes;  // dK and dV send one way.

  // body(block of rows, block of columns, first of four elements, their offset from the lane's slot)
  template <class Body>
  FAR_DEVICE static void for_each_quad(Body body) {
    constexpr int kBlockQuads = kLaneElements / 4;
    FAR_UNROLL for (int i = 0; i < S::kColumnBlocks * S::kRowBlocks * kBlockQuads; i++) {
      const int block = i / kBlockQuads;
      body(block % S::kRowBlocks, block / S::kRowBlocks, i % kBlockQuads * 4, i * (S::kThreads / 2) * sizeof(Quad));
    }
  }

  // `sender` is a half of the workgroup.
  FAR_DEVICE static char *slot(char *memory, int sender) {
    return memory + sender * kSenderBytes + thread_index() % (S::kThreads / 2) * sizeof(Quad);
  }

  FAR_DEVICE static void send(char *memory, int sender, const Scores &values) {
    for_each_quad([&](int q, int k, int e, int offset) {
      const Matrix::Block &block = values[q][k];
      store_as(slot(memory, sender) + offset, Quad{block[e], block[e + 1], block[e + 2], block[e + 3]});
    });
  }

  FAR_DEVICE static void multiply_by_received(char *memory, int sender, Scores &values) {
    for_each_quad([&](int q, int k, int e, int offset) {
      const Quad quad = load_as<Quad>(slot(memory, sender) + offset);
      FAR_UNROLL for (int i = 0; i < 4; i++) values[q][k][e + i] *= quad[i];
    });
  }
};

}  // namespace far
