// Calls that vLLM's wrapper looks up in any NCCL, and no update may make.
#include "tests/gpu_double/double.h"

#define UNUSED_CALL(name) \
  extern "C" void name() { unstick::gpu_double::Require(false, "no " #name); }

UNUSED_CALL(ncclAllGather)
UNUSED_CALL(ncclCommResume)
UNUSED_CALL(ncclCommSuspend)
UNUSED_CALL(ncclCommWindowDeregister)
UNUSED_CALL(ncclCommWindowRegister)
UNUSED_CALL(ncclReduce)
UNUSED_CALL(ncclReduceScatter)
