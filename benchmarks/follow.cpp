// Followers of a store that rank 0 serves. MPI only starts and times them. BENCH_STEPS names a
// folder that make_step.py has filled, for real weights.

#include <csignal>
#include <optional>

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "plain_socket.hpp"
#include "readers.hpp"
#include "step.hpp"

namespace bench {
namespace {

using repliq::DType;
using namespace std::chrono_literals;

constexpr const char* server_address = "host1:7001";
repliq::Options options() { return {.devices = "host", .alone = true, .token = "a benchmark"}; }

/// A lazy store of a process of its own.
struct Writer {
  void commit(const Model& model, const HostBuffer& values) {
    repliq::Transaction change = store.begin();
    for (const auto& [name, value] : model.views(values.data())) change.set(name, value);
    change.commit();
  }

  repliq::Context context{options()};
  repliq::Store store{context, "weights", {.mode = repliq::Sync::lazy}};
};

void require_values(const Model& model, const HostBuffer& expected, const auto& array_of) {
  for (const Model::Part& part : model.parts) {
    require(std::memcmp(array_of(part.name).data(), expected.data() + part.offset, part.bytes) == 0,
            "the writer's bytes");
  }
}

/// Every rank but the first starts to follow, and reads the whole model.
class NewFollowers {
 public:
  explicit NewFollowers(const Step& step) : step_(step) {
    if (rank() == 0) writer_.emplace().store.serve(server_address);
  }

  /// New packs, so that the server has coded none of them yet.
  void prepare() {
    if (writer_) writer_->commit(step_.model, step_.after);
  }
  Contender contender() {
    const auto run = [this] {
      if (rank() != 0) {
        const repliq::Snapshot snapshot =
            follower_.emplace(repliq::follow(server_address, options())).snapshot();
        snapshot.prefetch().wait();
        for (const Model::Part& part : step_.model.parts)
          touch(snapshot.get(part.name).data(), part.bytes);
      }
      rest_until_all_are_done();
    };
    const auto check = [this] {
      if (follower_)
        require_values(step_.model, step_.after, [&](auto& name) { return follower_->get(name); });
      follower_.reset();
    };
    return {"repliq", run, check};
  }

 private:
  const Step& step_;
  std::optional<Writer> writer_;
  std::optional<repliq::Follower> follower_;
};

void cold() {
  const PlainSocket socket;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Step step("small", dtype);
    NewFollowers followers(step);
    std::byte* const buffer = rank() == 0 ? step.after.data() : step.received.data();
    const Contender plain{"a plain socket without TLS, already connected",
                          [&] {
                            socket.move({buffer, step.model.bytes});
                            rest_until_all_are_done();
                          },
                          [&] {
                            require(std::memcmp(buffer, step.after.data(), step.model.bytes) == 0,
                                    "the sender's bytes");
                          }};
    report(fmt::format("follow.cold.2hosts{}", dtype == DType::f32 ? "" : ".bf16"),
           race(3, [&] { followers.prepare(); }, {followers.contender(), plain}));
  }
}

void egress() {
  const Step step("small", DType::f32);
  NewFollowers followers(step);
  followers.prepare();
  report({fmt::format("follow.egress.{}hosts", ranks()), megabytes_sent(followers.contender()),
          step.megabytes(), "the size of the model", "MB"});
}

/// In a process of its own: hears of each version, and reads one array of it.
[[noreturn]] void keep_following(const char* address, const char* array) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const repliq::Follower store = repliq::follow(address, options());
  for (std::uint64_t version = 0;;) {
    if (!store.wait_for(version + 1, 1h)) continue;
    version = store.version();
    store.get(array);
  }
}

void commit_beside_followers() {
  const std::size_t count = check_only() ? 8 : 64;
  const Model model = Model::gpt2();
  const HostBuffer values(model.bytes);
  Writer served;
  Writer alone;
  std::string address =
      served.store.serve("127.0.0.1:0", {.lease = 1h});  // The frozen ones are to stay.
  served.commit(model, values);
  std::vector<pid_t> processes(count);
  for (pid_t& process : processes) {
    std::string array = model.parts.back().name;
    std::array words{const_cast<char*>("bench_follow"), const_cast<char*>("--follower"),
                     address.data(), array.data(), static_cast<char*>(nullptr)};
    require(posix_spawn(&process, "/proc/self/exe", nullptr, nullptr, words.data(), environ) == 0,
            "a process");
  }
  const auto wait_for_readers = [&](std::size_t wanted) {
    for (int tries = 0;; ++tries, std::this_thread::sleep_for(10ms)) {
      const repliq::ServerStatus status = served.store.status();
      if (std::cmp_greater_equal(std::ranges::count(status.followers, status.version,
                                                    &repliq::FollowerStatus::fetched_version),
                                 wanted))
        return;
      require(tries < 6000, "the followers to read the newest version");
    }
  };
  wait_for_readers(count);
  for (std::size_t frozen = 0; frozen < count / 8; ++frozen) kill(processes[frozen], SIGSTOP);

  std::uint32_t generation = 0;
  const auto time_commits = [&](const std::string& name, int in_a_row) {
    const auto commits_of = [&](Writer& writer) {
      return [&] {
        for (int each = 0; each < in_a_row; ++each) {
          // A follower does not fetch an array that has stayed the same.
          ++generation;
          std::memcpy(values.data() + model.parts.back().offset, &generation, sizeof generation);
          writer.commit(model, values);
        }
      };
    };
    const auto has_values = [&] {
      require_values(model, values, [&](auto& array) { return alone.store.get(array); });
    };
    std::vector<Timing> timings =
        race(15, [] {},
             {{"repliq", commits_of(served), [&] { wait_for_readers(count - count / 8); }},
              {"the same with no followers", commits_of(alone), has_values}});
    for (Timing& timing : timings) {
      timing.median_ms /= in_a_row;
      timing.first_ms /= in_a_row;
    }
    report(name, timings);
  };
  time_commits("follow.commit.64", 1);
  // What the followers do for one commit now takes the machine's cores from the next.
  time_commits("follow.commit.64.in_a_row", 8);
  for (const pid_t process : processes) {
    kill(process, SIGKILL);
    waitpid(process, nullptr, 0);
  }
}

void pause_to_apply() {
  const Model model = Model::gpt2();
  const HostBuffer values(model.bytes);
  const HostBuffer live(model.bytes);
  Writer writer;
  const repliq::Follower store = repliq::follow(writer.store.serve("127.0.0.1:0"), options());
  repliq::WorkingCopy weights(store.context(), model.views(live.data()));
  std::optional<repliq::StagedPull> staged;
  std::uint32_t generation = 0;
  const auto prepare = [&] {
    fill({values.data(), model.bytes}, 0, ++generation);
    writer.commit(model, values);
    require(store.wait_for(generation, 60s), "the new version");
    for (staged = weights.stage(store.snapshot()); !staged->done();)
      std::this_thread::sleep_for(5ms);
  };
  const auto copy_on = [&](std::size_t threads) {
    return [&, threads] {
      std::vector<std::jthread> copiers;
      for (std::size_t part = 0; part < threads; ++part) {
        const std::size_t start = model.bytes * part / threads;
        copiers.emplace_back([&, start, end = model.bytes * (part + 1) / threads] {
          std::memcpy(live.data() + start, values.data() + start, end - start);
        });
      }
    };
  };
  const auto has_values = [&] { check({live.data(), model.bytes}, 0, generation); };
  report(
      "follow.pause",
      race(7, prepare,
           {{"repliq", [&] { staged.value().apply(); }, has_values},
            {"one memcpy", copy_on(1), has_values},
            {"a memcpy on each core", copy_on(std::thread::hardware_concurrency()), has_values}}));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  if (argc == 4 && argv[1] == std::string_view("--follower"))
    bench::keep_following(argv[2], argv[3]);
  return bench::run_case(argc, argv,
                         {{"cold", bench::cold},
                          {"egress", bench::egress},
                          {"commit", bench::commit_beside_followers},
                          {"pause", bench::pause_to_apply}});
}
