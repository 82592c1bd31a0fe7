#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/fail.hpp"

// Control messages. The ranks of a job run one build, so values travel as they lie in memory.
namespace repliq::detail {

using Message = std::string;

template <class T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_pointer_v<T>;

class MessageWriter {
 public:
  template <Plain T>
  MessageWriter& put(const T& value) {
    message_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  MessageWriter& put_text(std::string_view text) {
    put(text.size());
    return put_bytes(text.data(), text.size());
  }
  template <Plain T>
  MessageWriter& put_list(const std::vector<T>& values) {
    put(values.size());
    return put_bytes(values.data(), values.size() * sizeof(T));
  }
  MessageWriter& put_bytes(const void* data, std::size_t bytes) {
    message_.append(static_cast<const char*>(data), bytes);
    return *this;
  }

  Message take() { return std::move(message_); }

 private:
  Message message_;
};

/// Reads what a MessageWriter wrote, in the same order. Throws rather than read past the end.
class MessageReader {
 public:
  explicit MessageReader(std::string_view message) : rest_(message) {}

  template <Plain T>
  T get() {
    T value{};
    std::memcpy(&value, get_bytes(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view get_text() { return get_bytes(get<std::size_t>()); }
  template <Plain T>
  std::vector<T> get_list() {
    std::vector<T> values;
    get_into(values, get<std::size_t>());
    return values;
  }
  template <Plain T>
  void get_into(std::vector<T>& values, std::size_t count) {
    const std::string_view bytes = get_bytes(count, sizeof(T));
    values.resize(count);
    if (count > 0) std::memcpy(values.data(), bytes.data(), bytes.size());
  }
  std::string_view get_bytes(std::size_t count, std::size_t bytes_each = 1) {
    if (count > rest_.size() / bytes_each) fail(ErrorCode::transport, "a message was cut short");
    const std::string_view bytes = rest_.substr(0, count * bytes_each);
    rest_.remove_prefix(bytes.size());
    return bytes;
  }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace repliq::detail
