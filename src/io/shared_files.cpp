#include "io/shared_files.hpp"

#include <algorithm>

#include "core/random.hpp"

namespace repliq::detail {
namespace {

/// Empty if some file cannot be marked.
Message describe_marked(std::span<const InputFile* const> files) {
  MessageWriter writer;
  for (const InputFile* file : files) {
    const std::uint64_t position = unique_number() >> 3 | std::uint64_t{1} << 61;
    std::error_code error;
    const Path path = std::filesystem::absolute(file->path(), error);
    if (error || !file->mark(position)) return {};
    writer.put_text(path.native()).put(position).put(file->stamp());
  }
  return writer.take();
}

bool open_marked(MessageReader described, std::deque<InputFile>& opened) try {
  while (!described.done()) {
    InputFile& file = opened.emplace_back(Path(described.get_text()));
    // A client of a network file system may still be caching what the file held before.
    if (!file.has_mark(described.get<std::uint64_t>()) ||
        file.stamp() != described.get<InputFile::Stamp>())
      return false;
    file.spare_descriptor();
  }
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace

Readers find_ranks_that_share(Call& call, std::span<const InputFile* const> files, int root,
                              std::deque<InputFile>& opened) {
  if (call.ranks() == 1) return {};
  const bool is_root = call.rank() == root;
  const Message described = call.broadcast(is_root ? describe_marked(files) : Message(), root);
  if (described.empty()) return {};
  bool shares = is_root;
  call.attempt([&] { shares = is_root || open_marked(MessageReader(described), opened); });
  if (!shares) opened.clear();

  Readers readers;
  for (int rank = 0; const Message& answer : call.all_gather(shares ? "y" : "")) {
    if (!answer.empty()) readers.ranks.push_back(rank);
    ++rank;
  }
  if (readers.ranks.size() == 1) return {};
  if (is_root) readers.origins.assign(files.begin(), files.end());
  for (const InputFile& file : opened) readers.origins.push_back(&file);
  const std::vector<int>& node_of = call.peers().node_of();
  if (std::ranges::any_of(readers.ranks,
                          [&](int rank) { return node_of[rank] != node_of[root]; })) {
    for (const Origin* origin : readers.origins)
      static_cast<const InputFile*>(origin)->forgo_readahead();
  }
  return readers;
}

}  // namespace repliq::detail
