// Finds out from the masks which steps a loop must take. Sizes are run-time counts.
#include "common/entry.h"

#include "prepare/cells.h"
#include "prepare/visits.h"

namespace far {

FAR_ENTRY(survey, cells, FAR_ROW_KERNEL_THREADS, far_survey_kernel_args) {
  follow_previous_stage();
  with_mask_element(args.problem.mask.kind, [&](auto element) {
    BandSurvey<kBuiltDtype, decltype(element)>(args, args.problem.first_block + block_index()).run();
  });
}
FAR_ENTRY(survey, reaches, FAR_ROW_KERNEL_THREADS, far_survey_kernel_args) {
  follow_previous_stage();
  find_reach<kBuiltDtype>(args);
}
FAR_ENTRY(survey, visits, FAR_ROW_KERNEL_THREADS, far_survey_kernel_args) {
  follow_previous_stage();
  find_visits(args);
}

}  // namespace far
