#include "plan/catalog.h"

const far_object far_objects[FAR_OBJECT_COUNT] = {
#include "manifest_rows.h"
};

static const far_object *first_that_holds(const far_family *family, far_source source, int64_t tiling, int32_t dtype,
                                          int64_t head_size) {
  if (!(family->builds[source][tiling] >> dtype & 1)) return NULL;
  for (const far_object *object = far_objects; object < far_objects + FAR_OBJECT_COUNT; object++) {
    if (object->source == source && object->tiling == tiling && object->head_size >= head_size) return object;
  }
  return NULL;
}

const far_object *far_find_object(const far_family *family, far_source source, int64_t tiling, int32_t dtype,
                                  int64_t head_size) {
  const far_object *usual = first_that_holds(family, source, 0, dtype, head_size);
  const far_object *wanted = usual && tiling > 0 ? first_that_holds(family, source, tiling, dtype, head_size) : NULL;
  return wanted && wanted->head_size == usual->head_size ? wanted : usual;
}

bool far_declares(const far_object *object, far_entry entry, far_features needs) {
  const far_declaration *declared = &object->entries[entry];
  return declared->name && !(needs & ~declared->supported) && !(declared->required & ~needs);
}

bool far_serves(const far_variant *variant, far_entry entry, const far_forward_args *args) {
  if (!far_has_entry(variant, entry)) return false;
  const int64_t widest_stride = INT32_MAX / far_dtype_bytes(args->dtype) / variant->entries[entry].keys;
  const bool is_long = args->k.token_stride > widest_stride || args->v.token_stride > widest_stride;
  return far_declares(variant->object, entry, far_needs(args) | (is_long ? FAR_NEEDS_LONG_STRIDES : 0));
}

const void *far_tile_row(const void *table, size_t row_bytes, int head_size) {
  const char *row = table;
  while (*(const int *)row != head_size) row += row_bytes;
  return row;
}
