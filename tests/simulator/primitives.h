/* What the stand-in HIP library does for a simulated thread. Includes no library header, so kernels compile fast. */
#pragma once

#include "matrix_layout.h"

#ifdef __cplusplus
extern "C" {
#endif

unsigned sim_block(void);
unsigned sim_thread(void);
unsigned sim_lanes(void); /* Of a wave on this GPU, whatever the kernel believes. */

/* Every lane of the wave must make the same call, and for a barrier every thread of the workgroup. */
void sim_barrier(void);
unsigned sim_shuffle(unsigned value, unsigned source_lane);
int sim_first_lane(int value);
unsigned long long sim_ballot(int condition);
void sim_multiply_add(sim_family family, int bf16, const void *a, const void *b, float *sum);
void sim_multiply_add_bytes(sim_family family, int is_signed, const void *a, const void *b, int *sum);

/* Additions may meet each other, but no load or store. */
void sim_add_in_lds(unsigned *sum, unsigned term);

unsigned short sim_round_to_fp16(float value);
float sim_widen_fp16(unsigned short bits);
float sim_dot2(unsigned a, unsigned b, float sum);
unsigned sim_dot4(int is_signed, unsigned a, unsigned b, unsigned sum);

/* Like the instructions, these flush denormals to zero. */
float sim_exp2(float x);
float sim_log2(float x);
float sim_reciprocal(float x);

#ifdef __cplusplus
}
#endif
