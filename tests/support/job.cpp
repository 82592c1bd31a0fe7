#include "support/job.hpp"

#include <algorithm>
#include <array>
#include <iostream>

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

namespace repliq::test {

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

std::uint64_t sum_over_ranks(std::uint64_t value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  return value;
}

::testing::AssertionResult holds(Context& context, const Store& store, std::string_view name,
                                 const Array& expected) {
  const Bytes wanted = read_back(context, expected);
  for (const Device device : context.devices()) {
    const Array found = store.get(name, device);
    const auto failure = [&] {
      return ::testing::AssertionFailure() << name << " on " << to_string(device);
    };
    if (found.device() != device) return failure() << " lies on " << to_string(found.device());
    if (found.dtype() != expected.dtype() || found.shape() != expected.shape()) {
      return failure() << " is " << to_string(found.dtype()) << to_string(found.shape());
    }
    if (const Bytes bytes = read_back(context, found); bytes != wanted) {
      return failure() << " differs from byte "
                       << std::mismatch(bytes.begin(), bytes.end(), wanted.begin()).first -
                              bytes.begin();
    }
  }
  return ::testing::AssertionSuccess();
}

SharedFolder::SharedFolder() {
  std::string path = "/tmp/repliq-test-XXXXXX";  // Virtual hosts each have their own TMPDIR.
  if (world_rank() == 0 && mkdtemp(path.data()) == nullptr)
    throw std::runtime_error("mkdtemp failed");
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  path_ = path;
}

SharedFolder::~SharedFolder() {
  barrier();
  std::error_code ignored;
  if (world_rank() == 0) std::filesystem::remove_all(path_, ignored);
}

std::vector<std::string> SharedFolder::names() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    names.push_back(entry.path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

// NOLINTBEGIN(concurrency-mt-unsafe)
/// Makes every context of this process meet the others over TCP, at a port that rank 0 reserves.
void meet_over_tcp() {
  std::array<char, 128> address{};
  if (world_rank() == 0) {
    // While this socket is bound, the port goes to no other program. It never listens.
    const int reservation = socket(AF_INET, SOCK_STREAM, 0);
    const int on = 1;
    sockaddr_in place{};
    place.sin_family = AF_INET;
    socklen_t size = sizeof place;
    auto* generic = reinterpret_cast<sockaddr*>(&place);
    if (setsockopt(reservation, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(reservation, generic, size) != 0 || getsockname(reservation, generic, &size) != 0)
      throw std::runtime_error("cannot reserve a port");
    const std::string host = std::getenv("TEST_OVER_TCP_AT");
    (host + ":" + std::to_string(ntohs(place.sin_port))).copy(address.data(), address.size() - 1);
  }
  MPI_Bcast(address.data(), address.size(), MPI_CHAR, 0, MPI_COMM_WORLD);
  setenv("REPLIQ_RENDEZVOUS", address.data(), 1);
  setenv("RANK", std::to_string(world_rank()).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(world_size()).c_str(), 1);
  setenv("REPLIQ_TOKEN", "for the tests", 1);
  setenv("REPLIQ_START_TIMEOUT", "60", 1);
}

bool over_tcp() { return std::getenv("TEST_OVER_TCP_AT") != nullptr; }
// NOLINTEND(concurrency-mt-unsafe)

/// Stands in for the usual printer on every rank but the first.
class FailurePrinter : public ::testing::EmptyTestEventListener {
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "rank " << world_rank() << ": " << result << std::endl;
  }
};

}  // namespace repliq::test

// These exist under AddressSanitizer. Open MPI leaks as it starts and as it ends.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();
extern "C" [[gnu::weak]] void __lsan_do_leak_check();
// NOLINTEND(bugprone-reserved-identifier)

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test.
  const auto if_present = [](void (*function)()) {
    if (function != nullptr) function();
  };
  int provided = 0;
  if_present(__lsan_disable);
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  if_present(__lsan_enable);
  if (repliq::test::over_tcp()) repliq::test::meet_over_tcp();
  ::testing::InitGoogleMock(&argc, argv);
  if (repliq::test::world_rank() != 0) {
    auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new repliq::test::FailurePrinter);
  }
  const int status = RUN_ALL_TESTS();
  if_present(__lsan_do_leak_check);
  MPI_Finalize();
  return ::testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : status;
}
