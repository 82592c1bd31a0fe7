#include <algorithm>
#include <bit>
#include <cstring>
#include <memory_resource>
#include <unordered_set>

#include "core/array_access.hpp"
#include "core/text.hpp"
#include "io/header.hpp"
#include "io/json.hpp"

namespace repliq::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::size_t length_bytes = sizeof(std::uint64_t);

/// A shape may have any number of dimensions. What is wrong with it is said at either end.
std::string shortened(std::string_view message) {
  constexpr std::size_t half = 1200;
  if (message.size() <= 2 * half) return std::string(message);
  return as_utf8(
      fmt::format("{} ... {}", message.substr(0, half), message.substr(message.size() - half)));
}

/// Says what a file is, if it is one of the things that people take for a checkpoint.
void reject_lookalike(const InputFile& file) {
  const std::string start = file.read_text(0, std::min<std::uint64_t>(file.size(), 64));
  reject_lfs_pointer(file.path(), start);
  const bool pickle = start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (pickle || start.starts_with("PK\x03\x04")) {
    fail_file(file.path(),
              "it is a pickle or zip archive, such as a PyTorch .bin, and not safetensors; convert "
              "it with safetensors.torch.save_file");
  }
  if (start.starts_with("GGUF")) fail_file(file.path(), "it is GGUF, not safetensors");
  if (start.starts_with("<!") || start.starts_with("<html")) {
    fail_file(file.path(), "it is a web page, not safetensors; the download went wrong");
  }
}

std::uint64_t read_header_length(const InputFile& file) {
  if (file.size() < length_bytes) {
    fail_file(file.path(), "it is truncated or not safetensors: it has only {} bytes", file.size());
  }
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > largest_header_bytes) {
    reject_lookalike(file);
    fail_file(file.path(),
              "it is not safetensors, or its header of {} bytes is past the format's limit of {}",
              length, largest_header_bytes);
  }
  if (length > file.size() - length_bytes) {
    fail_file(file.path(), "it is truncated: its header alone needs {} bytes, and it has {}",
              length + length_bytes, file.size());
  }
  return length;
}

/// The parser lets an escape through that stands for half a character.
void require_unicode(std::string_view text) {
  if (!is_utf8(text)) reject("{} is not valid Unicode", quote(text));
}

Metadata read_metadata(const JsonValue& value) {
  Metadata metadata;
  if (value.IsNull()) return metadata;
  if (!value.IsObject()) reject("it is not an object");
  for (const auto& item : value.GetObject()) {
    if (!item.value.IsString())
      reject("the value of {} is not a string", quote(text_of(item.name)));
    require_unicode(text_of(item.name));
    require_unicode(text_of(item.value));
    metadata[std::string(text_of(item.name))] = text_of(item.value);
  }
  return metadata;
}

/// The reference reader also takes an entry as a list of its three fields.
const JsonValue& field(const JsonValue& entry, const char* name, rapidjson::SizeType position) {
  if (entry.IsArray() && entry.Size() == 3) return entry[position];
  const JsonValue* value = member(entry, name);
  if (value == nullptr) reject("it has no \"{}\"", name);
  return *value;
}

std::vector<std::int64_t> read_counts(const JsonValue& list, std::string_view name) {
  if (!list.IsArray()) reject("its \"{}\" is not a list", name);
  std::vector<std::int64_t> counts;
  for (const JsonValue& item : list.GetArray()) {
    if (item.IsNumber() && item.GetDouble() >= 0x1p63 && !item.IsInt64()) {
      reject("a number in its \"{}\" overflows 64 bits", name);
    }
    if (!item.IsInt64() || item.GetInt64() < 0) {
      reject("its \"{}\" has something other than whole numbers from 0 up", name);
    }
    counts.push_back(item.GetInt64());
  }
  return counts;
}

Header::Entry read_entry(std::string_view name, const JsonValue& entry) {
  const JsonValue& dtype_name = field(entry, "dtype", 0);
  if (!dtype_name.IsString()) reject("its \"dtype\" is not a string");
  const std::optional<DType> dtype = parse_dtype(text_of(dtype_name));
  if (!dtype) reject("its dtype {} is unknown", quote(text_of(dtype_name)));

  const Shape shape = read_counts(field(entry, "shape", 1), "shape");
  const std::size_t bytes = byte_size(*dtype, shape);
  const auto range = read_counts(field(entry, "data_offsets", 2), "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != static_cast<std::int64_t>(bytes)) {
    reject("{} takes {} bytes, but its data_offsets are {}", describe(*dtype, shape), bytes,
           to_string(range));
  }
  return {{std::string(name), *dtype, shape, bytes}, static_cast<std::uint64_t>(range[0])};
}

/// Puts the entries in the file's order, with offsets from its start.
void check_coverage(const InputFile& file, std::vector<Header::Entry>& entries,
                    std::uint64_t data_start) {
  const auto place = [](const auto& entry) { return std::pair(entry.offset, entry.info.bytes); };
  // Most headers are in that order already, and entries are slow to move.
  if (!std::ranges::is_sorted(entries, {}, place)) std::ranges::sort(entries, {}, place);
  std::uint64_t end = 0;
  for (Header::Entry& entry : entries) {
    if (entry.offset != end) {
      fail_file(file.path(), "array {} starts at {} and not {}, so it {}", quote(entry.info.name),
                entry.offset, end, entry.offset < end ? "overlaps another" : "leaves a gap");
    }
    end += entry.info.bytes;
    entry.offset += data_start;
  }
  end += data_start;
  if (end > file.size()) {
    fail_file(file.path(), "it is truncated: its header describes {} bytes, and it has {}", end,
              file.size());
  }
  if (end < file.size()) {
    fail_file(file.path(), "it has {} stray bytes after its last array", file.size() - end);
  }
}

}  // namespace

Header read_header(const InputFile& file) {
  const std::uint64_t length = read_header_length(file);
  const JsonDocument json =
      parse_json_object(file.read_text(length_bytes, length), file.path(), "its header");

  Header header;
  header.entries.reserve(json.MemberCount());
  std::pmr::monotonic_buffer_resource nodes(std::pmr::new_delete_resource());
  std::pmr::unordered_set<std::string_view> names(json.MemberCount(), &nodes);
  for (const auto& item : json.GetObject()) {
    const std::string_view name = text_of(item.name);
    if (!names.insert(name).second)
      fail_file(file.path(), "the name {} is a duplicate", quote(name));
    try {
      require_unicode(name);
      if (name == "__metadata__") {
        header.metadata = read_metadata(item.value);
      } else {
        header.entries.push_back(read_entry(name, item.value));
      }
    } catch (const Error& error) {
      fail_file(file.path(), "entry {} is malformed: {}", quote(name), shortened(error.what()));
    }
  }
  check_coverage(file, header.entries, length_bytes + length);
  return header;
}

}  // namespace repliq::detail
