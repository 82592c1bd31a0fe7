// A rank of a job that a test kills and freezes. It trains until the file in its argument exists,
// and prints each step, which tests/survive/test_chaos.py replays.

#include <cmath>
#include <filesystem>
#include <iostream>
#include <numeric>

#include <repliq/repliq.hpp>

namespace {

using repliq::Array;
using repliq::DType;

/// The weights repeat after so many, so that a part of an average that is wrong shows.
constexpr int period = 251;
constexpr std::int64_t weights = std::int64_t{period} * 400;

class Trainer {
 public:
  void run(const std::filesystem::path& stop_file) {
    for (bool is_over = false; !is_over;) {
      try {
        if (context_.should_regroup()) regroup();
        is_over = step(exists(stop_file));
      } catch (const repliq::FatalError& error) {
        if (error.code() != repliq::ErrorCode::rank_lost) throw;
      }
    }
  }

 private:
  void regroup() {
    const std::vector<int> newcomers = context_.regroup().newcomers;
    if (context_.is_newcomer()) std::cout << "joined" << std::endl;
    if (newcomers.empty()) return;
    int root = 0;
    while (std::ranges::count(newcomers, root) > 0) ++root;
    store_.broadcast({{"state", Array::borrow(state_)}}, root);

    const bool is_new = context_.is_newcomer();
    const Array sent = transfer_["state"];
    context_.memory().copy(sent, Array::borrow(state_));
    using enum repliq::MulticastRole;
    repliq::start_multicast(transfer_, is_new ? target : source).wait();
    std::vector<std::int64_t> stored(state_.size());
    context_.memory().copy(Array::borrow(stored), store_.get("state"));
    context_.memory().copy(Array::borrow(state_), sent);
    if (stored != state_) throw std::runtime_error("the store and the multicast differ");
  }

  /// Says whether any rank wants it to be the last.
  bool step(bool is_last) {
    std::vector<float> slopes(weights + 1);
    for (std::int64_t at = 0; at < weights; ++at)
      slopes[at] =
          static_cast<float>((state_[at] + 7 * context_.rank() + at) % period * context_.ranks());
    slopes.back() = is_last ? 1 : 0;
    if (!gradient_.copy.valid()) gradient_.copy.zero();
    context_.memory().copy(gradient_.copy["slopes"], Array::borrow(slopes));
    state_.back() % 2 == 0 ? repliq::average({gradient_})
                           : repliq::start_average({gradient_}).wait();
    context_.commit_step();

    context_.memory().copy(Array::borrow(slopes), gradient_.copy["slopes"]);
    for (std::int64_t at = 0; at < weights; ++at) {
      state_[at] = (3 * state_[at] + std::lround(slopes[at])) % 8191;
      if (state_[at] != state_[at % period]) throw std::runtime_error("an average is torn");
    }
    std::cout << "step " << ++state_.back() << ' ' << context_.ranks() << ' '
              << std::accumulate(state_.begin(), state_.begin() + period, 0L) << std::endl;
    return slopes.back() > 0;
  }

  repliq::Context context_{{.survive = true}};
  repliq::Store store_{context_, "state", {.mode = repliq::Sync::lazy}};
  repliq::Contribution gradient_{
      {context_, context_.device(0), {{"slopes", DType::f32, {weights + 1}}}}};
  repliq::WorkingCopy transfer_{
      context_, context_.device(0), {{"state", DType::i64, {weights + 1}}}};
  /// The weights, and then the number of the step. A newcomer's must never count.
  std::vector<std::int64_t> state_ =
      std::vector<std::int64_t>(weights + 1, context_.is_newcomer() ? 77 : 0);
};

}  // namespace

int main(int /*argc*/, char** argv) try {
  Trainer().run(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
