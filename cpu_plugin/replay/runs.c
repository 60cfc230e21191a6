// Makes a run of recorded calls. Between two matmuls, the interpreter has left the caches,
// and a call from Python takes longer than most kernels.

#include "vectors.h"

enum { MAX_INTEGERS = 14 };

// runs.py writes these in the same order.
typedef struct {
  int64_t function, has_status, float_bits, integers[MAX_INTEGERS];
} Call;

// On Linux, x86-64 and AArch64 give each pointer or integer a register or eight bytes of the
// caller's stack, and floats registers of their own. So this type can call every kernel.
typedef int (*Kernel)(float, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                      int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

// Stops at the first call that returns an error.
int run(const Call *calls, int64_t count) {
  for (const Call *call = calls; call < calls + count; call++) {
    const int64_t *i = call->integers;
    const int status = ((Kernel)call->function)(*(const float *)&call->float_bits, i[0], i[1],
        i[2], i[3], i[4], i[5], i[6], i[7], i[8], i[9], i[10], i[11], i[12], i[13]);
    if (call->has_status && status) return status;
  }
  return 0;
}

// As torch.add. Each residual connection would otherwise end a run.
void add(const void *a, const void *b, void *out, int64_t size, Type type) {
  for (int64_t i = 0; i < size; i += LANES)
    store(out, i, size, type, load(a, i, size, type) + load(b, i, size, type));
}
