#include "base/shared_counts.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { FREE, CLAIMED, NAMED };

/* Nobody waits for a claimed row, since its process may have died. So a name can have several, which add up. */
typedef struct row {
  _Atomic uint64_t count, state;
  char name[112];
} row;

static row *rows;
static _Atomic size_t row_count;

void far_share_counts(void *table, size_t bytes) {
  rows = table;
  atomic_store(&row_count, bytes / sizeof(row));
}

void far_add_shared_count(const char *name) {
  const size_t count = atomic_load(&row_count), most = sizeof rows->name - 1;
  for (size_t i = 0; i < count; i++) {
    row *own = &rows[i];
    uint64_t state = atomic_load(&own->state);
    if (state == FREE && atomic_compare_exchange_strong(&own->state, &state, CLAIMED)) {
      const size_t length = strlen(name);
      memcpy(own->name, name, length < most ? length : most);
      atomic_store(&own->state, NAMED);
    } else if (state != NAMED || strncmp(own->name, name, most) != 0) {
      continue;
    }
    atomic_fetch_add_explicit(&own->count, 1, memory_order_relaxed);
    return;
  }
}
