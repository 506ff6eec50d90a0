/* Each pass reads its request, asks Python's `choose` for the launch, allocates through torch, validates, and runs. */
#include "python/passes.h"

#include "api/run.h"
#include "api/validate.h"
#include "base/features.h"
#include "python/arguments.h"
#include "python/devices.h"

enum { OUT, LSE, OUT_REMAINDER, LSE_REMAINDER, ROTATED_Q, SINK_GRADIENTS, WORKSPACE, TENSOR_COUNT };

typedef struct job {
  far_request request;
  PyObject *k, *v, *options, *choose; /* Borrowed. */
  PyObject *made[TENSOR_COUNT];       /* Owned, or NULL. */
  int64_t index;                      /* Of the GPU, or -1. */
  far_device *device;
  bool has_written;
} job;

/* ---- What all passes do ---- */

static bool has_truth(PyObject *tensor, PyObject *name) {
  PyObject *value = PyObject_GetAttr(tensor, name);
  const bool is_true = value == far_bound.true_;
  Py_DecRef(value);
  return is_true;
}

static far_status read_job(job *self, int64_t appended_keys) {
  far_reader *reader = &self->request.reader;
  PyObject *q = self->request.q;
  FAR_TRY(far_read_request(&self->request, self->k, self->v, self->options, appended_keys));
  self->index = -1;
  if (has_truth(q, far_bound.is_cuda)) {
    PyObject *index = PyObject_CallMethodObjArgs(q, far_bound.get_device, NULL);
    if (index) self->index = PyLong_AsLongLong(index);
    Py_DecRef(index);
  }
  return self->index >= 0 || has_truth(q, far_bound.is_cpu) ? FAR_OK
                                                            : FAR_REFUSE("there are no kernels for q's device");
}

/* Fills in the launch of a normalised problem. */
static far_status choose(job *self, far_pass pass, far_forward_args *problem) {
  far_request *request = &self->request;
  const far_mask *mask = &problem->mask;
  PyObject *choice = PyObject_CallFunction(
      self->choose, "(iLOLLIi)(LLLLLL)(iLLL)", (int)pass, (long long)self->index,
      PyTuple_GetItem(far_bound.dtypes, problem->dtype), (long long)problem->head_size,
      (long long)problem->value_head_size, (unsigned)far_needs(problem), request->reader.flags & FAR_FOR_GRADIENTS,
      (long long)problem->batch, (long long)problem->query_heads, (long long)problem->key_heads,
      (long long)problem->query_length, (long long)problem->key_length, (long long)request->room, request->mask_rank,
      (long long)mask->head_stride, (long long)mask->query_stride, (long long)mask->key_stride);
  long long tiling = 0, threads = 0, int8 = FAR_INT8_IF_FASTER;
  PyObject *stream = NULL;
  int order = 0;
  if (choice && PyArg_ParseTuple(choice, "LOLpi|L", &tiling, &stream, &threads, &problem->uncounted, &order, &int8)) {
    problem->stream = PyLong_AsVoidPtr(stream);
  }
  Py_DecRef(choice);
  if (PyErr_Occurred()) return FAR_RUNTIME_ERROR;
  far_error *error = &request->reader.error;
  FAR_TRY(far_check_range("tiling", tiling, FAR_SHARED_LOOP, FAR_TILINGS - 1, error));
  FAR_TRY(far_check_range("threads", threads, 1, INT16_MAX, error));
  FAR_TRY(far_check_range("the order", order, -1, FAR_LIKE_QUERY, error));
  FAR_TRY(far_check_range("int8", int8, FAR_NO_INT8, FAR_INT8_ALWAYS, error));
  if (problem->int8 == FAR_INT8_IF_FASTER) problem->int8 = int8;
  problem->tiling = tiling;
  problem->threads = threads;
  problem->parallel_for = far_torch_threads();
  if (order >= 0) request->out_order = order;
  FAR_TRY(far_find_torch_device(self->index, &self->device, error));
  if (!(request->reader.flags & FAR_ONLY_INT8) || far_runs_int8(self->device, problem)) return FAR_OK;
  return FAR_FAIL(error, FAR_INVALID_ARGUMENT, "8 bits would not be faster");
}

/* A launch may wait too, for room in the stream's queue. */
static far_status run_without_the_gil(job *self, const far_call *call, size_t *needed_bytes) {
  PyThreadState *thread = PyEval_SaveThread();
  const far_status status = far_run(self->device, call, needed_bytes, &self->request.reader.error);
  PyEval_RestoreThread(thread);
  return status;
}

/* `problem` is the call's. */
static far_status run(job *self, const far_call *call, far_forward_args *problem) {
  FAR_TRY(run_without_the_gil(self, call, &problem->workspace_bytes));
  if (problem->workspace_bytes == 0) return FAR_OK;
  const int64_t floats = (int64_t)((problem->workspace_bytes + sizeof(float) - 1) / sizeof(float));
  FAR_TRY(far_allocate(far_bound.new_floats, self->request.q, 1, &floats, NULL, &self->made[WORKSPACE],
                       &problem->workspace));
  return run_without_the_gil(self, call, NULL);
}

/* Returns the first `count` tensors from `first` on, or raises. */
static PyObject *finish(job *self, far_status status, int first, int count) {
  static const char *const formats[] = {"", "O", "OO", "OOO", "OOOO"};
  PyObject *result = NULL, *some[4] = {0};
  for (int i = 0; i < count; i++) some[i] = self->made[first + i] ? self->made[first + i] : far_bound.none;
  if (status == FAR_OK && !PyErr_Occurred()) result = Py_BuildValue(formats[count], some[0], some[1], some[2], some[3]);
  for (int i = 0; i < TENSOR_COUNT; i++) Py_DecRef(self->made[i]);
  Py_DecRef(self->request.reader.device);
  if (result || PyErr_Occurred()) return result;
  const bool is_refusal = status == FAR_INVALID_ARGUMENT && !self->has_written;
  return PyErr_Format(is_refusal ? far_bound.RefusedError : PyExc_RuntimeError, "%s",
                      self->request.reader.error.message);
}

/* Not `= {0}`, which would clear the kilobyte of the error's message on every call. */
static void begin(job *self) {
  self->request.reader.flags = self->request.mask_rank = 0;
  self->request.reader.device = NULL;
  self->request.is_backward = self->has_written = false;
  for (int i = 0; i < TENSOR_COUNT; i++) self->made[i] = NULL;
}

/* ---- Appending ---- */

typedef struct appending {
  PyObject *new_k, *new_v, *rotary_cos, *rotary_sin, *interleaved; /* A NewTokens. */
  far_forward_args problem;
  far_append_args args;
} appending;

static far_status read_rotary(job *self, appending *new) {
  far_reader *reader = &self->request.reader;
  const far_view *q = &self->request.queries;
  far_view cos, sin;
  FAR_TRY(far_read_view(reader, "rotary_cos", new->rotary_cos, false, &cos));
  FAR_TRY(far_read_view(reader, "rotary_sin", new->rotary_sin, false, &sin));
  FAR_TRY(FAR_EXPECT(reader, "rotary_cos", &cos, q->dtype, 2, cos.sizes[0], cos.sizes[1]));
  FAR_TRY(FAR_EXPECT(reader, "rotary_sin", &sin, q->dtype, 2, cos.sizes[0], cos.sizes[1]));
  if (cos.sizes[0] < self->request.room) {
    return FAR_REFUSE("rotary_cos has the wrong shape: %lld rows for the cache's %lld positions",
                      (long long)cos.sizes[0], (long long)self->request.room);
  }
  if (!cos.data || !far_is_exactly(new->interleaved, far_bound.Bool)) {
    return far_misfit(reader, "rotary_cos");
  }
  far_append_args *args = &new->args;
  args->rotary_cos = cos.data;
  args->rotary_sin = sin.data;
  args->rotary_positions = cos.sizes[0];
  args->rotary_size = 2 * cos.sizes[1];
  args->rotary_interleaved = new->interleaved == far_bound.true_;
  args->rotated_q = (far_tensor){NULL, q->sizes[1] * q->sizes[2] * q->sizes[3], q->sizes[2] * q->sizes[3], q->sizes[3]};
  return far_allocate(far_bound.new_empty, self->request.q, 4, q->sizes, NULL, &self->made[ROTATED_Q],
                      &args->rotated_q.data);
}

/* Reads the job too. */
static far_status prepare_append(job *self, PyObject *record, appending *new) {
  far_request *request = &self->request;
  far_reader *reader = &request->reader;
  if (!PyArg_ParseTuple(record, "OOOOO", &new->new_k, &new->new_v, &new->rotary_cos, &new->rotary_sin,
                        &new->interleaved)) {
    return FAR_RUNTIME_ERROR;
  }
  far_view k;
  FAR_TRY(far_read_view(reader, "new_k", new->new_k, false, &k));
  FAR_TRY(read_job(self, k.sizes[1]));
  const far_forward_args *args = &request->args;
  FAR_TRY(far_read_problem(&new->problem, args, false, &reader->error));
  FAR_TRY(FAR_EXPECT(reader, "new_k", &k, args->dtype, 1, args->batch, k.sizes[1], args->key_heads, args->head_size));
  new->args = (far_append_args){sizeof(far_append_args), &new->problem, .new_k = far_as_tensor(&k)};
  FAR_TRY(far_read_like(request, "new_v", new->new_v, FAR_TOKENS_FIRST, &k, args->value_head_size, &new->args.new_v));
  if (new->rotary_cos != far_bound.none || new->rotary_sin != far_bound.none) FAR_TRY(read_rotary(self, new));
  FAR_TRY(far_validate_append(&new->args, &reader->error));
  return choose(self, FAR_APPEND_PASS, &new->problem);
}

static far_status run_append(job *self, appending *new) {
  FAR_TRY(run(self, &(far_call){FAR_APPEND_PASS, &new->problem, .append = &new->args}, &new->problem));
  self->has_written = true;
  return FAR_OK;
}

PyObject *far_python_append(PyObject *module, PyObject *arguments) {
  (void)module;
  job self;
  begin(&self);
  PyObject *record = NULL;
  if (!PyArg_ParseTuple(arguments, "OOOOOO", &self.request.q, &self.k, &self.v, &self.options, &self.choose, &record)) {
    return NULL;
  }
  appending new;
  const far_status status = prepare_append(&self, record, &new);
  return finish(&self, status == FAR_OK ? run_append(&self, &new) : status, ROTATED_Q, 1);
}

/* ---- Forward ---- */

/* The batch, token and head axes of the output, outermost first. Like the query, where its strides settle that. */
static bool find_order(const far_request *request, int order[3]) {
  static const int orders[FAR_LIKE_QUERY][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
  const far_view *q = &request->queries;
  for (int index = 0; index < FAR_LIKE_QUERY; index++) {
    bool descends = true;
    int64_t inner = 0;
    for (int place = 2; place >= 0; place--) {
      const int axis = order[place] = orders[index][place];
      if (q->sizes[axis] == 1) continue;
      descends &= q->strides[axis] > inner;
      inner = q->strides[axis];
    }
    if (request->out_order == FAR_LIKE_QUERY ? descends : request->out_order == index) return true;
  }
  return false;
}

static far_status allocate_out(job *self, far_forward_args *problem) {
  far_request *request = &self->request;
  far_reader *reader = &request->reader;
  const int64_t *q = request->queries.sizes, channels = problem->value_head_size;
  int order[3];
  if (!find_order(request, order) || (request->out_axes == FAR_MERGED_HEADS && order[2] != 2)) {
    return FAR_REFUSE("the output cannot lie in that order");
  }
  int64_t s[3], step = channels;
  for (int place = 2; place >= 0; place--) {
    s[order[place]] = step;
    step *= q[order[place]] > 0 ? q[order[place]] : 1;
  }
  problem->out = (far_tensor){NULL, s[0], s[1], s[2]};
  far_drop_unused_strides(&problem->out, far_query_extents(problem));
  const int64_t *of_q = request->queries.strides;
  const bool has_qs_shape = request->out_axes == request->axes && channels == q[3] && problem->head_size > 1;
  if (has_qs_shape && (of_q[0] == s[0] || request->axes == FAR_NO_BATCH) && of_q[1] == s[1] && of_q[2] == s[2]) {
    return far_allocate(far_bound.empty_like, request->q, 0, NULL, NULL, &self->made[OUT], &problem->out.data);
  }
  const struct {
    int rank;
    int64_t sizes[4], strides[4];
  } shapes[] =
      {
          [FAR_TOKENS_FIRST] = {4, {q[0], q[1], q[2], channels}, {s[0], s[1], s[2], 1}},
          [FAR_HEADS_FIRST] = {4, {q[0], q[2], q[1], channels}, {s[0], s[2], s[1], 1}},
          [FAR_MERGED_HEADS] = {3, {q[0], q[1], q[2] * channels}, {s[0], s[1], 1}},
          [FAR_NO_BATCH] = {3, {q[1], q[2], channels}, {s[1], s[2], 1}},
      },
    *shape = &shapes[request->out_axes];
  return far_allocate(far_bound.new_empty_strided, request->q, shape->rank, shape->sizes, shape->strides,
                      &self->made[OUT], &problem->out.data);
}

/* [batch, heads, queries], or with `channels` one axis more. A call without a batch axis has none here either. */
static int per_row_sizes(const far_request *request, int64_t channels, int64_t sizes[4]) {
  const int64_t *q = request->queries.sizes;
  int rank = 0;
  if (request->out_axes != FAR_NO_BATCH) sizes[rank++] = q[0];
  sizes[rank++] = q[2];
  sizes[rank++] = q[1];
  if (channels) sizes[rank++] = channels;
  return rank;
}

static far_status allocate_per_row(job *self, int which, int64_t channels, void **data) {
  int64_t sizes[4];
  const int rank = per_row_sizes(&self->request, channels, sizes);
  return far_allocate(channels ? far_bound.new_empty : far_bound.new_floats, self->request.q, rank, sizes, NULL,
                      &self->made[which], data);
}

static far_status allocate_results(job *self, far_forward_args *problem) {
  const int flags = self->request.reader.flags;
  void *lse = NULL, *lse_remainder = NULL;
  FAR_TRY(allocate_out(self, problem));
  if (flags & (FAR_WANTS_LSE | FAR_FOR_GRADIENTS)) FAR_TRY(allocate_per_row(self, LSE, 0, &lse));
  if (flags & FAR_FOR_GRADIENTS) FAR_TRY(allocate_per_row(self, LSE_REMAINDER, 0, &lse_remainder));
  problem->lse = lse;
  problem->lse_remainder = lse_remainder;
  if (!(flags & FAR_FOR_GRADIENTS) || problem->dtype == FAR_FLOAT32) return FAR_OK;
  return allocate_per_row(self, OUT_REMAINDER, problem->value_head_size, &problem->out_remainder);
}

/* With new tokens, both passes are validated before the cache is written to. */
static far_status forward(job *self, PyObject *record) {
  far_request *request = &self->request;
  far_error *error = &request->reader.error;
  const bool appends = record && record != far_bound.none;
  appending new;
  FAR_TRY(appends ? prepare_append(self, record, &new) : read_job(self, -1));
  if (self->made[ROTATED_Q]) request->args.q = new.args.rotated_q;

  far_forward_args problem;
  FAR_TRY(far_read_problem(&problem, &request->args, self->index >= 0, error));
  if (request->reader.flags & FAR_FOR_GRADIENTS) FAR_TRY(far_validate_backward_sizes(&problem, error));
  FAR_TRY(choose(self, FAR_FORWARD_PASS, &problem));
  FAR_TRY(allocate_results(self, &problem));
  FAR_TRY(far_validate_forward(&problem, self->index >= 0, error));
  if (appends) FAR_TRY(run_append(self, &new));
  return run(self, &(far_call){FAR_FORWARD_PASS, .forward = &problem}, &problem);
}

PyObject *far_python_forward(PyObject *module, PyObject *arguments) {
  (void)module;
  job self;
  begin(&self);
  PyObject *record = NULL;
  if (!PyArg_ParseTuple(arguments, "OOOOOi|O", &self.request.q, &self.k, &self.v, &self.options, &self.choose,
                        &self.request.reader.flags, &record)) {
    return NULL;
  }
  return finish(&self, forward(&self, record), OUT, 4);
}

/* ---- Backward ---- */

/* None and an empty tensor give NULL. */
static far_status read_per_row(job *self, const char *name, PyObject *tensor, int64_t channels, void **data) {
  far_request *request = &self->request;
  far_view view = {0};
  if (tensor != far_bound.none) FAR_TRY(far_read_view(&request->reader, name, tensor, false, &view));
  *data = view.data;
  int64_t sizes[4];
  const int rank = per_row_sizes(request, channels, sizes), dtype = channels ? request->args.dtype : FAR_FLOAT32;
  return view.data ? far_expect(&request->reader, name, &view, dtype, rank, (size_t)rank, sizes) : FAR_OK;
}

static far_status read_results(job *self, PyObject *const results[4]) {
  far_request *request = &self->request;
  far_forward_args *args = &request->args;
  const int64_t channels = args->value_head_size;
  void *lse = NULL, *lse_remainder = NULL;
  FAR_TRY(far_read_like(request, "out", results[OUT], request->out_axes, &request->queries, channels, &args->out));
  FAR_TRY(read_per_row(self, "lse", results[LSE], 0, &lse));
  FAR_TRY(read_per_row(self, "lse_remainder", results[LSE_REMAINDER], 0, &lse_remainder));
  args->lse = lse;
  args->lse_remainder = lse_remainder;
  return read_per_row(self, "out_remainder", results[OUT_REMAINDER], channels, &args->out_remainder);
}

static far_status backward(job *self, PyObject *const results[4], PyObject *const incoming[2],
                           PyObject *const gradients[3]) {
  far_request *request = &self->request;
  far_error *error = &request->reader.error;
  FAR_TRY(read_job(self, -1));
  FAR_TRY(read_results(self, results));
  far_forward_args problem;
  FAR_TRY(far_read_problem(&problem, &request->args, self->index >= 0, error));
  FAR_TRY(far_validate_backward_sizes(&problem, error));

  /* Only the pass that autograd recorded has a remainder. */
  far_backward_args args = {sizeof args, &problem, .splits = problem.splits,
                            .has_all_keys = problem.lse_remainder != NULL};
  const far_view *q = &request->queries, *k = &request->keys;
  const int64_t size = problem.head_size, value_size = problem.value_head_size;
  void *lse_gradient = NULL;
  FAR_TRY(far_read_like(request, "out_gradient", incoming[0], request->out_axes, q, value_size, &args.out_gradient));
  FAR_TRY(read_per_row(self, "lse_gradient", incoming[1], 0, &lse_gradient));
  args.lse_gradient = lse_gradient;
  FAR_TRY(far_read_like(request, "q_gradient", gradients[0], request->axes, q, size, &args.q_gradient));
  FAR_TRY(far_read_like(request, "k_gradient", gradients[1], request->axes, k, size, &args.k_gradient));
  FAR_TRY(far_read_like(request, "v_gradient", gradients[2], request->axes, k, value_size, &args.v_gradient));
  void *sink_gradients = NULL;
  if (problem.sinks) FAR_TRY(allocate_per_row(self, SINK_GRADIENTS, 0, &sink_gradients));
  args.sink_gradients = sink_gradients;
  FAR_TRY(far_validate_backward(&args, self->index >= 0, error));
  FAR_TRY(choose(self, FAR_BACKWARD_PASS, &problem));
  return run(self, &(far_call){FAR_BACKWARD_PASS, &problem, .backward = &args}, &problem);
}

PyObject *far_python_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  job self;
  begin(&self);
  self.request.is_backward = true;
  PyObject *results[4], *incoming[2], *gradients[3];
  if (!PyArg_ParseTuple(arguments, "OOOOOi(OOOO)OO(OOO)", &self.request.q, &self.k, &self.v, &self.options,
                        &self.choose, &self.request.reader.flags, &results[0], &results[1], &results[2], &results[3],
                        &incoming[0], &incoming[1], &gradients[0], &gradients[1], &gradients[2])) {
    return NULL;
  }
  return finish(&self, backward(&self, results, incoming, gradients), SINK_GRADIENTS, 1);
}
