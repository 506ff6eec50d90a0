/* The instructions that cross lanes, and the arithmetic that the host lacks. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "machine.h"

typedef struct shuffle {
  unsigned value, source_lane, result;
} shuffle;

static void shuffle_wave(void *const lanes[]) {
  for (unsigned lane = 0; lane < sim_lanes(); lane++) {
    shuffle *own = lanes[lane];
    own->result = ((const shuffle *)lanes[own->source_lane])->value;
  }
}

unsigned sim_shuffle(unsigned value, unsigned source_lane) {
  shuffle operands = {value, source_lane, 0};
  sim_execute(shuffle_wave, &operands);
  return operands.result;
}

/* The kernels use it only to mark a value as uniform. */
int sim_first_lane(int value) {
  const int first = (int)sim_shuffle((unsigned)value, 0);
  if (value != first) sim_fault("readfirstlane of %d, where lane 0 has %d", value, first);
  return first;
}

static void ballot_wave(void *const lanes[]) {
  unsigned long long votes = 0;
  for (unsigned lane = 0; lane < sim_lanes(); lane++) votes |= *(const unsigned long long *)lanes[lane] << lane;
  for (unsigned lane = 0; lane < sim_lanes(); lane++) *(unsigned long long *)lanes[lane] = votes;
}

unsigned long long sim_ballot(int condition) {
  unsigned long long vote = condition != 0;
  sim_execute(ballot_wave, &vote);
  return vote;
}

static float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static float widen(uint16_t bits, bool bf16) {
  if (bf16) return from_bits((uint32_t)bits << 16);
  const uint32_t sign = (uint32_t)(bits >> 15) << 31, rest = (uint32_t)(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return from_bits(sign | 0x7f800000 | rest);
  return from_bits(sign | rest) * 0x1p112F; /* The difference of the exponent biases. */
}

float sim_widen_fp16(unsigned short bits) { return widen(bits, false); }

float sim_dot2(unsigned a, unsigned b, float sum) {
  return widen(a & 0xffff, false) * widen(b & 0xffff, false) + widen(a >> 16, false) * widen(b >> 16, false) + sum;
}

static int byte_input(unsigned bits, bool is_signed) { return is_signed ? (int8_t)bits : (uint8_t)bits; }

unsigned sim_dot4(int is_signed, unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (unsigned)(byte_input(a >> shift, is_signed) * byte_input(b >> shift, is_signed));
  }
  return sum;
}

unsigned short sim_round_to_fp16(float value) {
  const unsigned sign = signbit(value) ? 0x8000 : 0;
  const float size = fabsf(value);
  if (!(size < 65520.0F)) return sign | (isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = size < 0x1p-14F ? -14 : ilogbf(size);
  /* The leading bit, and a carry out of the rounding, add to the exponent field. */
  return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent)));
}

int sim_dead_lane = -1; /* Tests set it to make a faulty GPU. */

typedef enum input_type { FP16, BF16, UNSIGNED_BYTES, SIGNED_BYTES } input_type;

typedef struct matrices {
  sim_family family;
  input_type type;
  const void *a, *b;
  void *sum; /* Of bytes it is integers, and otherwise floats. */
} matrices;

/* A product of bytes is exact in fp32 too. */
static float matrix_input(const void *operand, int slot, input_type type, bool flushes) {
  if (type >= UNSIGNED_BYTES) return (float)byte_input(((const uint8_t *)operand)[slot], type == SIGNED_BYTES);
  const uint16_t bits = ((const uint16_t *)operand)[slot];
  const bool subnormal = (bits & (type == BF16 ? 0x7f80 : 0x7c00)) == 0;
  return widen(subnormal && flushes ? bits & 0x8000 : bits, type == BF16);
}

static void multiply_wave(void *const lanes[]) {
  const matrices *first = lanes[0];
  const sim_family family = first->family;
  const bool flushes = sim_matrix_unit_flushes(), is_bytes = first->type >= UNSIGNED_BYTES;
  float a[SIM_SIDE][SIM_SIDE], b[SIM_SIDE][SIM_SIDE], product[SIM_SIDE][SIM_SIDE] = {{0}};
  for (int n = 0; n < SIM_SIDE; n++) {
    const matrices *low = lanes[n], *high = lanes[n + SIM_SIDE];
    const size_t row_bytes = SIM_SIDE * (is_bytes ? sizeof(uint8_t) : sizeof(uint16_t));
    if (family == SIM_RDNA3 && (memcmp(low->a, high->a, row_bytes) != 0 || memcmp(low->b, high->b, row_bytes) != 0)) {
      sim_fault("lanes %d and %d give a WMMA different operands", n, n + SIM_SIDE);
    }
    for (int k = 0; k < SIM_SIDE; k++) {
      const matrices *holder = lanes[is_bytes ? sim_byte_lane(family, n, k) : sim_operand_lane(family, n, k)];
      const int slot = is_bytes ? sim_byte_slot(family, k) : sim_operand_slot(family, k);
      a[n][k] = matrix_input(holder->a, slot, first->type, flushes);
      b[k][n] = matrix_input(holder->b, slot, first->type, flushes);
    }
  }
  for (int i = 0; i < SIM_SIDE; i++) {
    for (int k = 0; k < SIM_SIDE; k++) {
      for (int j = 0; j < SIM_SIDE; j++) product[i][j] += a[i][k] * b[k][j];
    }
  }
  const int lane_count = (int)sim_lanes();
  for (int lane = 0; lane < lane_count; lane++) {
    if (lane == sim_dead_lane) continue;
    void *sum = ((const matrices *)lanes[lane])->sum;
    for (int slot = 0; slot < SIM_SIDE * SIM_SIDE / lane_count; slot++) {
      const float term = product[sim_result_row(family, lane, slot)][sim_result_column(lane)];
      if (is_bytes) {
        ((int *)sum)[slot] += (int)term;
      } else {
        ((float *)sum)[slot] += term;
      }
    }
  }
}

void sim_multiply_add(sim_family family, int bf16, const void *a, const void *b, float *sum) {
  sim_execute(multiply_wave, &(matrices){family, bf16 ? BF16 : FP16, a, b, sum});
}

void sim_multiply_add_bytes(sim_family family, int is_signed, const void *a, const void *b, int *sum) {
  sim_execute(multiply_wave, &(matrices){family, is_signed ? SIGNED_BYTES : UNSIGNED_BYTES, a, b, sum});
}

static float flush(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

float sim_exp2(float x) { return flush(exp2f(x)); }
float sim_log2(float x) { return log2f(flush(x)); }
float sim_reciprocal(float x) { return flush(1 / flush(x)); }
