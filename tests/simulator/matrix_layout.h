/* Where a wave keeps the matrices of D[i][j] = sum of A[i][k] B[k][j] + C[i][j]. Tested against matrix_layouts.txt. */
#pragma once

#ifdef __CUDACC__
#define SIM_LAYOUT __device__ constexpr
#else
#define SIM_LAYOUT static inline
#endif

typedef enum sim_family { SIM_RDNA3, SIM_RDNA4, SIM_CDNA } sim_family;

enum { SIM_SIDE = 16 };

/* Element k of row n of A, or of column n of B. RDNA3 wants a second copy 16 lanes further. */
SIM_LAYOUT int sim_operand_lane(sim_family family, int n, int k) {
  return 16 * (family == SIM_RDNA3 ? 0 : family == SIM_RDNA4 ? k / 4 % 2 : k / 4) + n;
}
SIM_LAYOUT int sim_operand_slot(sim_family family, int k) {
  return family == SIM_RDNA3 ? k : family == SIM_RDNA4 ? 4 * (k / 8) + k % 4 : k % 4;
}

/* The same for bytes, on RDNA. */
SIM_LAYOUT int sim_byte_lane(sim_family family, int n, int k) { return 16 * (family == SIM_RDNA3 ? 0 : k / 8) + n; }
SIM_LAYOUT int sim_byte_slot(sim_family family, int k) { return family == SIM_RDNA3 ? k : k % 8; }

/* The element of C and D in one register of one lane. */
SIM_LAYOUT int sim_result_row(sim_family family, int lane, int slot) {
  return family == SIM_RDNA3 ? 2 * slot + lane / 16 : (family == SIM_RDNA4 ? 8 : 4) * (lane / 16) + slot;
}
SIM_LAYOUT int sim_result_column(int lane) { return lane % 16; }
