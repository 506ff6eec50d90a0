#include "python/ops.h"

#include <stdatomic.h>
#include <string.h>

#include "base/error.h"
#include "python/arguments.h"

#define INVALID(...) FAR_FAIL(error, FAR_INVALID_ARGUMENT, __VA_ARGS__)

/* ---- Devices ---- */

enum { MOST_GPUS = 128 }; /* torch's device index is a signed byte. */
static far_device *cpu;
static far_device *_Atomic gpus[MOST_GPUS];

far_status far_open_torch_gpu(const far_device_info *info, far_error *error) {
  if (info->index < 0 || info->index >= MOST_GPUS) return INVALID("device index %d is out of range", info->index);
  if (atomic_load(&gpus[info->index])) return FAR_OK;
  far_device *device = NULL;
  FAR_TRY(far_device_open(info, &device, error));
  atomic_store(&gpus[info->index], device);
  return FAR_OK;
}

far_device *far_torch_cpu(void) { return cpu; }

far_status far_find_torch_gpu(int index, far_device **device, far_error *error) {
  *device = index >= 0 && index < MOST_GPUS ? atomic_load(&gpus[index]) : NULL;
  return *device ? FAR_OK : INVALID("GPU %d has not been opened; call flash_attn_func rather than the raw op", index);
}

/* ---- The ops ---- */

#define LAUNCH "int stream, int threads, bool uncounted"
#define TILED_LAUNCH "int tiling, " LAUNCH
/* These two are the fields of Scoring and Extras in _native/options.py. */
#define SCORING                                                                                               \
  "Tensor alibi_slopes, Tensor attn_mask, float softmax_scale, float softcap, bool causal, int window_left, " \
  "int window_right, "
#define EXTRAS                                                                                                        \
  "float dropout_p, Tensor dropout_seed, Tensor query_offsets, Tensor key_offsets, int most_queries, int most_keys, " \
  "Tensor key_starts, Tensor key_lengths, Tensor key_batches, Tensor block_table, int appended_keys, int splits, "
#define FORWARD "Tensor q, Tensor k, Tensor v, " SCORING "Tensor(a!) out, Tensor(b!) lse, Tensor(c!) workspace, "

typedef struct torch_op {
  const char *name, *schema;
  torch_boxed_fn function;
  int slots[FAR_SLOT_COUNT]; /* Of each argument, found by its name in the schema. */
} torch_op;

enum { FORWARD_OP, EXTENDED_FORWARD_OP, BACKWARD_OP, APPEND_OP, OP_COUNT };
static void run_op(int op, const torch_value *stack, uint64_t arguments);

#define BOXED(name, op)                                                        \
  static void name(torch_value *stack, uint64_t arguments, uint64_t results) { \
    (void)results;                                                             \
    run_op(op, stack, arguments);                                              \
  }
BOXED(forward_out, FORWARD_OP)
BOXED(extended_forward_out, EXTENDED_FORWARD_OP)
BOXED(backward_out, BACKWARD_OP)
BOXED(append_out, APPEND_OP)

#define OP(name, arguments) {#name, #name "(" arguments ") -> ()", name, {0}}
static torch_op ops[OP_COUNT] = {
    /* Each argument costs time even when it is absent, so the commonest call has an op of its own. */
    [FORWARD_OP] = OP(forward_out, FORWARD TILED_LAUNCH),
    [EXTENDED_FORWARD_OP] =
        OP(extended_forward_out, FORWARD "Tensor(d!) out_remainder, Tensor(e!) lse_remainder, " EXTRAS TILED_LAUNCH),
    [BACKWARD_OP] =
        OP(backward_out, "Tensor q, Tensor k, Tensor v, " SCORING "Tensor out, Tensor lse, Tensor out_remainder, "
                         "Tensor lse_remainder, Tensor out_gradient, Tensor lse_gradient, Tensor(a!) q_gradient, "
                         "Tensor(b!) k_gradient, Tensor(c!) v_gradient, Tensor(d!) workspace, " EXTRAS TILED_LAUNCH),
    [APPEND_OP] = OP(append_out,
                     "Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor new_k, Tensor new_v, Tensor rotary_cos, "
                     "Tensor rotary_sin, bool rotary_interleaved, Tensor(c!) rotated_q, bool causal, int window_left, "
                     "int window_right, Tensor key_starts, Tensor key_lengths, Tensor key_batches, Tensor block_table, "
                     "int appended_keys, " LAUNCH),
};

static far_status run_call(int op, far_op_call *call, far_error *error) {
  FAR_TRY(far_read_views(call, error));
  const far_view *q = &call->views[SLOT_q];
  far_device *device = cpu;
  if (q->device_type != far_torch.device_type_cpu()) FAR_TRY(far_find_torch_gpu(q->device_index, &device, error));

  const far_forward_args forward = far_forward_args_of(call);
  if (op == BACKWARD_OP) {
    const far_backward_args args = far_backward_args_of(call, &forward);
    return far_backward(device, &args, error);
  }
  if (op == APPEND_OP) {
    const far_append_args args = far_append_args_of(call, &forward);
    return far_append(device, &args, error);
  }
  return far_forward(device, &forward, error);
}

static void run_op(int op, const torch_value *stack, uint64_t arguments) {
  far_op_call call = {0};
  for (uint64_t i = 0; i < arguments; i++) call.values[ops[op].slots[i]] = stack[i];
  far_error error;
  const far_status status = run_call(op, &call, &error);
  for (int slot = 0; slot < FAR_TENSOR_COUNT; slot++) {
    if (call.values[slot]) far_torch.delete_tensor_object(far_as_pointer(call.values[slot]));
  }
  if (status != FAR_OK) far_torch.check(false, ops[op].name, "flash_attn_rocm", 0, error.message);
}

/* ---- Registration ---- */

/* The slot whose name `text` starts with, up to a comma or a parenthesis; or -1. */
static int slot_named(const char *text) {
  for (int slot = 0; slot < FAR_SLOT_COUNT; slot++) {
    const size_t length = strlen(far_slot_names[slot]);
    if (strncmp(text, far_slot_names[slot], length) == 0 && (text[length] == ',' || text[length] == ')')) return slot;
  }
  return -1;
}

static bool find_slots(torch_op *op) {
  int *slot = op->slots;
  for (const char *type = op->schema; type; type = strchr(type + 1, ',')) {
    *slot = slot_named(strchr(type + 2, ' ') + 1);
    if (*slot++ < 0) return false;
  }
  return true;
}

/* The library handles are never deleted, since that would unregister the op. */
static bool define_op(torch_op *op) {
  static const char space[] = "flash_attn_rocm";
  static const char *const keys[] = {"CPU", "CUDA"}; /* ROCm tensors dispatch as CUDA. */
  torch_library *library = NULL;
  if (!find_slots(op) || far_torch.library_init_fragment(space, space, 0, &library)) return false;
  if (far_torch.library_def(library, op->schema)) return false;
  for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
    if (far_torch.library_init_impl(space, keys[i], space, 0, &library)) return false;
    if (far_torch.library_impl(library, op->name, op->function)) return false;
  }
  return true;
}

far_status far_register_ops(far_error *error) {
  if (cpu) return FAR_OK;
  FAR_TRY(far_load_torch_shim(error));
  for (torch_op *op = ops; op < ops + OP_COUNT; op++) {
    if (!define_op(op)) return FAR_FAIL(error, FAR_RUNTIME_ERROR, "torch refused to register the op %s", op->name);
  }
  const far_device_info info = {.struct_size = sizeof info, .target = "cpu"};
  return far_device_open(&info, &cpu, error);
}
