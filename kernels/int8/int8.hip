// 8-bit attention. In order, a call runs centres, quantise and one of the loops.
#include "common/entry.h"

#include "common/elements.h"
#include FAR_QUOTED(FAR_INT8_HEADER)

#include "int8/centres.h"
#include "int8/loop.h"
#include "int8/quantise.h"

namespace far {

FAR_DEVICE const far_forward_kernel_args *problem_of(const far_int8_kernel_args *args) { return &args->problem; }
FAR_DEVICE void begin_stage(const far_int8_kernel_args *) {}
FAR_DEVICE void end_stage(const far_int8_kernel_args *) {}

using Unit = Int8Unit<FAR_HEAD_SIZE>;
using Plain = Int8Shape<kBuiltDtype, FAR_HEAD_SIZE, Unit, Mode::key_mask>;
using Masked = Int8Shape<kBuiltDtype, FAR_HEAD_SIZE, Unit, Mode::masked>;
using Sparse = Int8Shape<kBuiltDtype, FAR_HEAD_SIZE, Unit, Mode::sparse>;

FAR_ENTRY(int8, centres, FAR_CENTRE_THREADS(FAR_HEAD_SIZE), far_int8_kernel_args) {
  Centres<kBuiltDtype, FAR_HEAD_SIZE>(FAR_IN_PLACE(args)).run();
}
FAR_ENTRY(int8, quantise, FAR_QUANTISING_THREADS, far_int8_kernel_args) {
  Quantise<kBuiltDtype, FAR_HEAD_SIZE, Unit>(FAR_IN_PLACE(args)).run();
}
FAR_LOOP_ENTRY(int8, plain, Int8Loop, Plain)
FAR_LOOP_ENTRY(int8, masked, Int8Loop, Masked)
FAR_LOOP_ENTRY(int8, attend, Int8Loop, Sparse)

}  // namespace far
