/* The process-wide count of calls per kernel name, behind far_kernel_calls. */
#ifndef FAR_BASE_COUNTERS_H
#define FAR_BASE_COUNTERS_H

typedef struct far_counter far_counter;

/* Finds or adds the counter, which lives for ever. NULL when out of memory. */
far_counter *far_counter_named(const char *name);

/* Accepts NULL. */
void far_count_call(far_counter *counter);

#endif
