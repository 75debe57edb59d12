// Keeps compiled kernels, plans and the outcomes of timing for later processes.
//
// An entry can always be made again, so nothing here fails: one that cannot be written is dropped,
// and one that is not exactly what was written for its key is missing.
#pragma once

#include <optional>
#include <string>

namespace jax_cudnn_ops::disk_cache {

// With an empty one, nothing is kept.
void SetFolder(std::string folder);
bool IsEnabled();

// The key must hold all that the value depends on.
std::optional<std::string> Read(const std::string& key);
void Write(const std::string& key, const std::string& value);

}  // namespace jax_cudnn_ops::disk_cache
