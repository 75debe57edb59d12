#include "plan/disk_cache.h"

#include <filesystem>
#include <fstream>
#include <iomanip>
#include <mutex>
#include <random>
#include <sstream>

namespace jax_cudnn_ops::disk_cache {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestSize = 16;
constexpr size_t kLargestEntry = size_t{1} << 28;

std::mutex mutex;
auto& current_folder = *new fs::path;  // Never destroyed: XLA's threads may outlive it.

fs::path Folder() {
  const std::lock_guard lock(mutex);
  return current_folder;
}

// FNV-1a. An entry holds its whole key, so two keys with one digest only displace each other.
std::string Digest(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  digits << std::hex << std::setfill('0') << std::setw(kDigestSize) << hash;
  return digits.str();
}

// An entry is a digest of the rest, this header, and the value.
std::string Header(const std::string& key) { return std::to_string(key.size()) + "\n" + key; }

}  // namespace

void SetFolder(std::string folder) {
  const std::lock_guard lock(mutex);
  current_folder = std::move(folder);
}

bool IsEnabled() { return !Folder().empty(); }

std::optional<std::string> Read(const std::string& key) {
  const fs::path folder = Folder();
  if (folder.empty()) return std::nullopt;
  const fs::path path = folder / Digest(key);
  const std::string header = Header(key);
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return std::nullopt;
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const size_t size = file.tellg();  // Of the open file, which another writer cannot replace.
  if (!file || size < kDigestSize + header.size() || size > kLargestEntry) return std::nullopt;
  std::string entry(size, '\0');
  if (!file.seekg(0).read(entry.data(), size)) return std::nullopt;
  const std::string_view rest = std::string_view(entry).substr(kDigestSize);
  if (entry.compare(0, kDigestSize, Digest(rest)) || rest.compare(0, header.size(), header)) {
    return std::nullopt;
  }
  return std::string(rest.substr(header.size()));
}

void Write(const std::string& key, const std::string& value) {
  const fs::path folder = Folder();
  if (folder.empty()) return;
  const std::string name = Digest(key), rest = Header(key) + value;
  const fs::path draft = folder / (name + "." + std::to_string(std::random_device()()));
  std::error_code error;
  fs::create_directories(folder, error);
  std::ofstream file(draft, std::ios::binary);
  file << Digest(rest) << rest;
  file.close();
  if (file) fs::rename(draft, folder / name, error);  // Readers see all of it or none.
  if (!file || error) fs::remove(draft, error);
}

}  // namespace jax_cudnn_ops::disk_cache
