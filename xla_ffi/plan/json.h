// Strict reading of the JSON in a custom call's attribute.
#pragma once

#include <cudnn_frontend/thirdparty/nlohmann/json.hpp>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace jax_cudnn_ops {

using Json = nlohmann::json;

inline void Require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(std::string("invalid program: ") + rule);
}

// An unknown field comes from a newer release, and ignoring it would change the result.
inline void AllowFields(const Json& object, std::initializer_list<std::string_view> known) {
  Require(object.is_object(), "expected an object");
  for (const auto& field : object.items()) {
    if (std::find(known.begin(), known.end(), field.key()) == known.end()) {
      throw std::invalid_argument("invalid program: unknown field " + field.key());
    }
  }
}

inline const Json& List(const Json& value) {
  Require(value.is_array(), "expected a list");
  return value;
}

// An integer in [low, high].
inline int64_t Integer(const Json& value, int64_t low, int64_t high) {
  Require(value.is_number_integer(), "expected an integer");
  const auto integer = value.get<int64_t>();
  Require(low <= integer && integer <= high, "an integer is out of range");
  return integer;
}

inline std::vector<int64_t> Integers(const Json& values, int64_t low, int64_t high) {
  std::vector<int64_t> integers;
  for (const Json& value : List(values)) integers.push_back(Integer(value, low, high));
  return integers;
}

template <typename T>
T Choose(const Json& name, std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& [key, value] : choices) {
    if (key == name.get_ref<const std::string&>()) return value;
  }
  throw std::invalid_argument("invalid program: unknown name " + name.dump());
}

}  // namespace jax_cudnn_ops
