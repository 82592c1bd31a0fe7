#include <algorithm>

#include <fmt/core.h>

#include <repliq/checkpoint.hpp>
#include <repliq/error.hpp>

#include "cli/job.hpp"
#include "cli/output.hpp"

namespace repliq::cli {
namespace {

void print_json(const CheckpointInfo& info, std::size_t bytes) {
  JsonOutput json;
  json.text("files").StartArray();
  for (const auto& file : info.files) json.text(file.native());
  json.EndArray();
  json.text("bytes").Uint64(bytes);
  json.text("metadata").StartObject();
  for (const auto& [key, value] : info.metadata) json.text(key).text(value);
  json.EndObject();
  json.text("arrays").StartArray();
  for (const ArrayInfo& array : info.arrays) {
    json.StartObject();
    json.text("name").text(array.name);
    json.text("dtype").text(to_string(array.dtype));
    json.text("shape").StartArray();
    for (const std::int64_t extent : array.shape) json.Int64(extent);
    json.EndArray();
    json.text("bytes").Uint64(array.bytes);
    json.EndObject();
  }
  json.EndArray();
  json.print();
}

void print_table(const CheckpointInfo& info, std::size_t bytes) {
  constexpr std::size_t widest_column = 80;
  std::size_t name_width = 0;
  std::size_t type_width = 0;
  const auto type_of = [](const ArrayInfo& array) {
    return fmt::format("{}{}", to_string(array.dtype), to_string(array.shape));
  };
  for (const ArrayInfo& array : info.arrays) {
    name_width = std::min(std::max(name_width, printable(array.name).size()), widest_column);
    type_width = std::min(std::max(type_width, type_of(array).size()), widest_column);
  }
  for (const ArrayInfo& array : info.arrays) {
    fmt::print("{:<{}}  {:<{}}  {:>10}\n", printable(array.name), name_width, type_of(array),
               type_width, format_size(array.bytes));
  }
  for (const auto& [key, value] : info.metadata) {
    fmt::print("metadata {} = {}\n", printable(key), printable(value));
  }
  fmt::print("{}, {}, in {}\n", count_of(info.arrays.size(), "array"), format_size(bytes),
             count_of(info.files.size(), "file"));
}

ExitStatus report(const InspectArguments& arguments) {
  CheckpointInfo info;
  try {
    info = repliq::inspect(arguments.checkpoint);
  } catch (const std::exception& error) {
    fmt::print(stderr, "repliq: {}\n", error.what());
    return exit_failed;
  }
  for (const std::string& warning : info.warnings) {
    fmt::print(stderr, "repliq: warning: {}\n", warning);
  }
  std::size_t bytes = 0;
  for (const ArrayInfo& array : info.arrays) bytes += array.bytes;
  arguments.json ? print_json(info, bytes) : print_table(info, bytes);
  return exit_done;
}

}  // namespace

ExitStatus inspect(const InspectArguments& arguments) {
  return end_as_speaker(speaks_for_job() ? report(arguments) : exit_done);
}

}  // namespace repliq::cli
