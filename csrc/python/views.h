/* From a torch.Tensor to its address, sizes and strides, and back. */
#ifndef FAR_PYTHON_VIEWS_H
#define FAR_PYTHON_VIEWS_H

#include "base/error.h"
#include "python/bound.h"

#define FAR_REFUSE(...) FAR_FAIL(&reader->error, FAR_INVALID_ARGUMENT, __VA_ARGS__)

/* Both enums are those of _native/options.py and _native/passes.py. */
typedef enum far_axes {
  FAR_TOKENS_FIRST, /* [batch, tokens, heads, head_size] */
  FAR_HEADS_FIRST,  /* [batch, heads, tokens, head_size] */
  FAR_MERGED_HEADS, /* [batch, tokens, heads * head_size] */
  FAR_NO_BATCH,     /* [tokens, heads, head_size] */
} far_axes;

enum {
  FAR_WANTS_LSE = 1,
  FAR_FOR_GRADIENTS = 2,  /* The backward pass will follow, and wants the remainders. */
  FAR_UNCHECKED = 4,      /* The arguments are a user's, so whatever needs Python's attention is refused. */
  FAR_RECORDING = 8,      /* Autograd is, so a tensor that will get no gradient may not require one. */
  FAR_UNGROUPED = 16,     /* q must have as many heads as k. */
  FAR_SPARE_ENTRIES = 32, /* k and v may have more entries than q. */
  FAR_ONLY_INT8 = 64,     /* A call that would run exact is refused. */
};

/* What the tensors of one call have in common. */
typedef struct far_reader {
  int flags;
  PyObject *device; /* Owned; that of the first tensor. */
  far_error error;
} far_reader;

typedef struct far_view {
  void *data; /* NULL without elements. */
  int32_t dtype;
  int rank;
  int64_t sizes[4], strides[4];
} far_view;

/* Refuses a tensor that has no memory of its own, more than four axes, or another device than the first. */
far_status far_read_view(far_reader *reader, const char *name, PyObject *tensor, bool gets_gradient, far_view *view);

/* Gives the view the axes FAR_TOKENS_FIRST, or returns false. */
bool far_reorder(far_view *view, far_axes axes, int64_t merged_head_size);

/* Refuses a view without this dtype and these sizes, or whose last `dense_axes` axes are not contiguous. */
#define FAR_EXPECT(reader, name, view, dtype, dense_axes, ...)                                          \
  far_expect(reader, name, view, dtype, dense_axes, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
             (int64_t[]){__VA_ARGS__})
far_status far_expect(far_reader *reader, const char *name, const far_view *view, int32_t dtype, int dense_axes,
                      size_t rank, const int64_t *sizes);
far_status far_misfit(far_reader *reader, const char *name);

static inline far_tensor far_as_tensor(const far_view *view) {
  return view->data ? (far_tensor){view->data, view->strides[0], view->strides[1], view->strides[2]} : (far_tensor){0};
}

/* Allocates through torch, beside `like`, with one of far_bound's functions. `strides` is for new_empty_strided, and
 * empty_like has no `sizes` either. Any failure is Python's, and leaves its exception set. */
far_status far_allocate(PyObject *function, PyObject *like, int rank, const int64_t *sizes, const int64_t *strides,
                        PyObject **tensor, void **data);

#endif
