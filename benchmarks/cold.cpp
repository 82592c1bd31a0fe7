// The only run of a job that loads once: every page is fresh.

#include <fstream>
#include <optional>

#include <fmt/core.h>
#include <sys/mman.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

class ColdLoad {
 public:
  ColdLoad() {
    const HostBuffer values(model_.bytes);
    fill({values.data(), model_.bytes}, 0, 1);
    renew();
    store_->broadcast(model_.views(values.data()), 0);
    if (rank() == 0) repliq::save(*store_, path_);
  }
  ~ColdLoad() {
    if (rank() == 0) std::filesystem::remove(path_);
  }

  /// Gives back to the system all that the last run took.
  void renew() {
    buffer_.reset();
    store_.reset();
    context_.emplace(repliq::Options{.devices = "host"});
    store_.emplace(*context_, "weights");
  }

  Contender ours() {
    const auto run = [this] {
      repliq::load(*store_, path_);
      for (const Model::Part& part : model_.parts) touch(store_->get(part.name).data(), part.bytes);
    };
    const auto check_replicas = [this] {
      for (const Model::Part& part : model_.parts)
        check(std::as_bytes(store_->get(part.name).values<float>()), part.offset, 1);
    };
    return {"repliq", run, check_replicas};
  }

  Contender plain(const std::string& name, bool huge_pages) {
    const auto run = [this, huge_pages] {
      constexpr std::size_t huge_page = 2 << 20;
      const std::size_t room = (model_.bytes / huge_page + 1) * huge_page;
      buffer_.reset(static_cast<char*>(std::aligned_alloc(huge_page, room)));
      if (huge_pages) madvise(buffer_.get(), room, MADV_HUGEPAGE);
      if (rank() == 0) read_payload(buffer_.get());
      MPI_Bcast(buffer_.get(), static_cast<int>(model_.bytes), MPI_BYTE, 0, MPI_COMM_WORLD);
      touch(buffer_.get(), model_.bytes);
    };
    // The file has the arrays in an order of its own.
    const auto check_copies = [this] {
      const auto hash = std::hash<std::string_view>()({buffer_.get(), model_.bytes});
      const auto digest = static_cast<double>(hash >> 32);
      require(sum_over_ranks(digest) == digest * ranks(), "the same bytes on every rank");
    };
    return {name, run, check_copies};
  }

 private:
  void read_payload(char* target) const {
    const auto bytes = static_cast<std::streamsize>(model_.bytes);
    std::ifstream file(path_, std::ios::binary);
    require(file.seekg(-bytes, std::ios::end).read(target, bytes).good(), "to read the file");
  }

  Model model_ = Model::gpt2();
  std::filesystem::path path_ = temporary_checkpoint();
  std::optional<repliq::Context> context_;
  std::optional<repliq::Store> store_;
  std::unique_ptr<char, void (*)(void*)> buffer_{nullptr, std::free};
};

void load() {
  ColdLoad work;
  const std::vector<Timing> timings =
      race(7, [&] { work.renew(); },
           {work.ours(), work.plain("one read and one MPI_Bcast, into fresh buffers", false),
            work.plain("", true)});
  report({fmt::format("load.cold.{}ranks", ranks()), timings[0].median_ms, timings[1].median_ms,
          timings[1].name, "ms",
          fmt::format("the same in huge pages {:.4g} ms", timings[2].median_ms)});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_case(argc, argv, {{"load", bench::load}}); }
