// What Hopper (sm_90a) has beyond nvidia.h: copies of whole tiles (TMA), barriers that count their bytes, and products
// that a warpgroup of four waves starts and waits for later.
#pragma once

#include "arch/nvidia_matrix.h"
#include "hopper/args.h"

// FAR_ENTRY, for a kernel whose tensor maps TMA reads where they are.
#define FAR_HOPPER_ENTRY(source, entry, threads)                     \
  extern "C" __global__ __launch_bounds__(threads, 1) void FAR_NAME( \
      source, , entry, FAR_DTYPE, FAR_HEAD_SIZE)(const __grid_constant__ far_hopper_kernel_args args)

namespace far {

constexpr int kGroupWaves = FAR_WARPGROUP_THREADS / FAR_WAVE_SIZE;

// True in one lane; the compiler then knows that a copy is started once.
FAR_DEVICE bool elects_this_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Each warpgroup starts with an equal share of the registers.
template <int kCount>
FAR_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
FAR_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Counts up a number that the previous kernel has zeroed, and returns what it was.
FAR_DEVICE u32 claim(u32 *counter) {
  await_previous_kernel();
  return atomicAdd(counter, 1);
}

// ---- Barriers ----

// In shared memory. A phase ends when all its arrivals, and all the bytes that they announced, have come.
class Barrier {
 public:
  FAR_DEVICE void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FAR_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  FAR_DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Only the phase's lowest bit counts, and phase -1 has ended from the start.
  FAR_DEVICE void wait(u32 phase) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(
            address()),
        "r"(phase % 2)
        : "memory");
  }

  FAR_DEVICE u32 address() const { return shared_address(reinterpret_cast<const char *>(&state_)); }

 private:
  u64 state_;
};

// Between two warpgroups, of which one waits and the other goes on. Barrier 0 is the workgroup's.
FAR_DEVICE void await_signal(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(2 * FAR_WARPGROUP_THREADS) : "memory");
}
FAR_DEVICE void send_signal(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(2 * FAR_WARPGROUP_THREADS) : "memory");
}

// Comes between a thread's ordinary writes to shared memory and their use by a copy or a product.
FAR_DEVICE void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Copies ----

// Where a copy starts in tensor `which` of a pass. Tokens from `end` on are read as zeros, and are not written.
struct Corner {
  const far_tensor_map *map;
  int head, distance;
  u32 offset;

  FAR_DEVICE Corner(const far_hopper_kernel_args &args, int which, int batch, int head, int token, int end)
      : map(&args.maps[which]),
        head(head),
        distance(FAR_MAP_TOKENS - end + token),
        offset(batch * args.offsets[which].batch + end * args.offsets[which].token) {}
};

// Operands 0 to 5 of a copy of panel i.
#define FAR_CORNER(corner, i)                                                                               \
  "l"(corner.map), "r"(i * FAR_PANEL_CHANNELS), "r"(corner.head), "r"(corner.distance), "r"(corner.offset), \
      "r"(int{FAR_MAP_TOKENS})

FAR_DEVICE void prefetch_map(const far_tensor_map &map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Rows of 16-bit elements, as panels (swizzle atoms) of FAR_PANEL_CHANNELS. Within a row of a panel, chunk c lies at
// c ^ row % 8.
template <int kRows, int kChannels>
struct Panels {
  static constexpr int kRowBytes = FAR_PANEL_CHANNELS * kHalfBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = FAR_PANELS_BYTES(kRows, kChannels);
  static constexpr int kCount = kBytes / kPanelBytes;

  FAR_DEVICE static void load(char *memory, Corner from, const Barrier &done) {
    FAR_UNROLL for (int i = 0; i < kCount; i++) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::FAR_CORNER(from, i),
          "r"(shared_address(memory + i * kPanelBytes)), "r"(done.address())
          : "memory");
    }
  }

  // Of as many rows as the map says, from the one at `rows`.
  FAR_DEVICE static void store(const char *rows, Corner to) {
    FAR_UNROLL for (int i = 0; i < kCount; i++) {
      asm volatile(
          "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::FAR_CORNER(to, i),
          "r"(shared_address(rows + i * kPanelBytes))
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;");
  }

  // Into L2.
  FAR_DEVICE static void prefetch(Corner from) {
    FAR_UNROLL for (int i = 0; i < kCount; i++) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::FAR_CORNER(from, i));
    }
  }

  // A wave's block c of the 16 rows at `rows`.
  FAR_DEVICE static void write_block(char *rows, int c, const Matrix::Operand &block) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(rows + lane_offset(c))),
        "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
        : "memory");
  }

  // How a product names the rows at `rows`: their address, the bytes between panels and between groups of eight rows,
  // all in chunks, and the swizzle.
  FAR_DEVICE static u64 describe(const char *rows) {
    const u32 low = shared_address(rows) / kChunkBytes | kPanelBytes / kChunkBytes << 16;
    return low | static_cast<u64>(8 * kRowBytes / kChunkBytes | 1 << 30) << 32;
  }
  FAR_DEVICE static u64 at_channel_block(u64 rows, int c) {
    return moved(rows, c / kPanelBlocks * kPanelBytes + c % kPanelBlocks * FAR_BLOCK * kHalfBytes);
  }
  FAR_DEVICE static u64 at_row_block(u64 rows, int k) { return moved(rows, k * FAR_BLOCK * kRowBytes); }

 private:
  static constexpr int kPanelBlocks = FAR_PANEL_CHANNELS / FAR_BLOCK;

  FAR_DEVICE static u64 moved(u64 rows, u32 bytes) {
    return rows >> 32 << 32 | (static_cast<u32>(rows) + bytes / kChunkBytes);
  }

  FAR_DEVICE static u32 lane_offset(int c) {
    const u32 row = lane_index() % FAR_BLOCK, chunk = c % kPanelBlocks * 2 + lane_index() / FAR_BLOCK;
    return c / kPanelBlocks * kPanelBytes + row * kRowBytes + (chunk ^ row % 8) * kChunkBytes;
  }
};

// Until this thread's stores have read their shared memory.
FAR_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// ---- Products: 64 rows by 16 channels or keys, times those by some blocks of columns. Each wave has 16 rows, in
// Matrix's layout ----

FAR_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FAR_DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers across the products that use them.
template <int kBlocks>
FAR_DEVICE void pin(Matrix::Block (&blocks)[kBlocks]) {
  FAR_UNROLL for (int i = 0; i < kBlocks * kLaneElements; i++) {
    asm volatile("" : "+f"(blocks[i / kLaneElements][i % kLaneElements])::"memory");
  }
}

// Waits for all but the last kLater runs of products, and so for `results`.
template <int kLater, int kBlocks>
FAR_DEVICE void await_products(Matrix::Block (&results)[kBlocks]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(results);
}

// An instruction names each register, so each width has its own text.
// clang-format off
#define FAR_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3]), \
                    "+f"(sums[i][4]), "+f"(sums[i][5]), "+f"(sums[i][6]), "+f"(sums[i][7])
#define FAR_SUMS_32 FAR_SUMS(0), FAR_SUMS(1)
#define FAR_SUMS_48 FAR_SUMS_32, FAR_SUMS(2)
#define FAR_SUMS_64 FAR_SUMS_48, FAR_SUMS(3)
#define FAR_SUMS_80 FAR_SUMS_64, FAR_SUMS(4)
#define FAR_SUMS_96 FAR_SUMS_80, FAR_SUMS(5)
#define FAR_SUMS_128 FAR_SUMS_96, FAR_SUMS(6), FAR_SUMS(7)
#define FAR_SUMS_160 FAR_SUMS_128, FAR_SUMS(8), FAR_SUMS(9)
#define FAR_SUMS_192 FAR_SUMS_160, FAR_SUMS(10), FAR_SUMS(11)
#define FAR_SUMS_256 FAR_SUMS_192, FAR_SUMS(12), FAR_SUMS(13), FAR_SUMS(14), FAR_SUMS(15)
#define FAR_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FAR_NAMES_48 FAR_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FAR_NAMES_64 FAR_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FAR_NAMES_80 FAR_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FAR_NAMES_96 FAR_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FAR_NAMES_128 FAR_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FAR_NAMES_160 FAR_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define FAR_NAMES_192 FAR_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FAR_NAMES_256 FAR_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                                    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// a to d number the held operand's registers; r, s and t number `rows`, `columns` and `adds`.
#define FAR_PRODUCT(width, type, t, operands)                                                                     \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, %" #t ", 0; wgmma.mma_async.sync.aligned.m64n" #width         \
               "k16.f32." type "." type " {" FAR_NAMES_##width "}, " operands ";}"                                \
               : FAR_SUMS_##width                                                                                 \
               : "r"(held[0]), "r"(held[1]), "r"(held[2]), "r"(held[3]), "l"(rows), "l"(columns), "r"(adds))
#define FAR_PRODUCT_OF_TYPE(width, type, a, b, c, d, r, s, t)                                                     \
  if constexpr (kHeld) {                                                                                          \
    FAR_PRODUCT(width, type, t, "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #s ", adds, 1, 1, 1");                  \
  } else {                                                                                                        \
    FAR_PRODUCT(width, type, t, "%" #r ", %" #s ", adds, 1, 1, 0, 0");                                            \
  }
#define FAR_PRODUCT_OF_WIDTH(width, ...)                                                                          \
  if constexpr (kBlocks * FAR_BLOCK == width && kDtype == Dtype::fp16) {                                          \
    FAR_PRODUCT_OF_TYPE(width, "f16", __VA_ARGS__)                                                                \
  } else if constexpr (kBlocks * FAR_BLOCK == width) {                                                            \
    FAR_PRODUCT_OF_TYPE(width, "bf16", __VA_ARGS__)                                                               \
  } else
// clang-format on

template <Dtype kDtype, bool kHeld, int kBlocks>
FAR_DEVICE void start_product(Matrix::Block (&sums)[kBlocks], u64 rows, Matrix::Operand held, u64 columns, u32 adds) {
  // clang-format off
  FAR_PRODUCT_OF_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
  FAR_PRODUCT_OF_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
  FAR_PRODUCT_OF_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
  FAR_PRODUCT_OF_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
  FAR_PRODUCT_OF_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
  FAR_PRODUCT_OF_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
  FAR_PRODUCT_OF_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
  FAR_PRODUCT_OF_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
  FAR_PRODUCT_OF_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
  static_assert(kBlocks == 0, "no text for this width");
  // clang-format on
}

// Rows in shared memory times others, as Q K'. Unless `adds`, the results start from zero.
template <Dtype kDtype, int kBlocks>
FAR_DEVICE void start_scores(Matrix::Block (&scores)[kBlocks], u64 rows, u64 other_rows, bool adds) {
  start_product<kDtype, false>(scores, rows, {}, other_rows, adds);
}

// Weights in registers times rows in shared memory, as P V.
template <Dtype kDtype, int kBlocks>
FAR_DEVICE void start_sums(Matrix::Block (&sums)[kBlocks], const Matrix::Operand &weights, u64 rows, bool adds) {
  start_product<kDtype, true>(sums, 0, weights, rows, adds);
}

}  // namespace far
