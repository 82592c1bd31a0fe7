#pragma once

#include <cstdint>

#include <flatbuffers/flatbuffers.h>

#include "core/wire.hpp"

// Messages that have a FlatBuffers schema.
namespace repliq::detail {

template <class Table>
Message finish(flatbuffers::FlatBufferBuilder& builder, flatbuffers::Offset<Table> root) {
  builder.Finish(root);
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

template <class Object>
Message encode(const Object& object) {
  flatbuffers::FlatBufferBuilder builder;
  return finish(builder, Object::TableType::Pack(builder, &object));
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
