#pragma once

#include <cstdint>

#include <flatbuffers/flatbuffers.h>

#include "core/wire.hpp"

// Messages that have a FlatBuffers schema.
namespace repliq::detail {

/// Lets a FlatBufferBuilder work in the memory of a Message.
struct MessageAllocator : flatbuffers::Allocator {
  std::uint8_t* allocate(std::size_t size) override {
    message.resize(size);
    return reinterpret_cast<std::uint8_t*>(message.data());
  }
  void deallocate(std::uint8_t* /*start*/, std::size_t /*size*/) override {}

  Message message;
};

/// Builds a message that is known to take at most `bytes`, with no second buffer.
class MessageBuilder : MessageAllocator, public flatbuffers::FlatBufferBuilder {
 public:
  explicit MessageBuilder(std::size_t bytes) : FlatBufferBuilder(bytes, this) {}

  template <class Table>
  Message finish(flatbuffers::Offset<Table> root) {
    Finish(root);
    return std::move(message.erase(0, message.size() - GetSize()));
  }
};

template <class Object>
Message encode(const Object& object) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Object::TableType::Pack(builder, &object));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

/// The table in `message`, or null if any offset or length in it leads outside.
template <class Table>
const Table* verified(const Message& message) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(message.data());
  const bool is_sound = message.size() < FLATBUFFERS_MAX_BUFFER_SIZE &&
                        flatbuffers::Verifier(bytes, message.size()).VerifyBuffer<Table>(nullptr);
  return is_sound ? flatbuffers::GetRoot<Table>(bytes) : nullptr;
}

/// The verifier does not check that the 8-byte entries of a list lie where they can be read.
template <class Entry>
bool is_aligned(const flatbuffers::Vector<Entry>* list) {
  return list == nullptr || list->size() == 0 ||
         reinterpret_cast<std::uintptr_t>(list->Data()) % 8 == 0;
}

}  // namespace repliq::detail
