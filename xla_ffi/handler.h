// The XLA FFI handler, which runs any `Program`.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_cudnn_ops {

struct Handler {
  XLA_FFI_Handler* instantiate;
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
  XLA_FFI_TypeId* state_id;
  const XLA_FFI_TypeInfo* state_info;
};

// One that is `replayed` makes CUDA graphs of its own, and XLA does not capture it.
Handler GetHandler(bool replayed);

}  // namespace jax_cudnn_ops
