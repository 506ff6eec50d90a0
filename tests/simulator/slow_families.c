/* Replaces csrc/plan/family.c, and the CPU back end, in a second build of the core. Its GPUs are rated so slow that the
 * planner cuts even a call that can be simulated into launches. */
#define far_family_of real_family_of
#include "plan/family.c"
#undef far_family_of

const far_family *far_family_of(const char *target) {
  static far_family slow;
  slow = *real_family_of(target);
  slow.matrix_gflops = slow.vector_gflops = 0;
  return &slow;
}

far_status far_cpu_forward(void) { return FAR_UNSUPPORTED_DEVICE; }
bool far_cpu_int8_pays(void) { return false; }
far_status far_cpu_backward(void) { return FAR_UNSUPPORTED_DEVICE; }
far_status far_cpu_append(void) { return FAR_UNSUPPORTED_DEVICE; }
